"""What a worker and a runner say to each other.

Calls travel over a socket, and a ticket for each over a pipe that both sides can read. The runner
takes a ticket just before it starts a call, so the worker can take back whatever has not started,
and after a crash knows what had, with no help from the runner.
"""

import enum
import io
import math
import pickle
import struct
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery.utils.serialization import create_exception_cls

from ..core.settings import Settings
from ..core.torch_memory import Memory
from ..devices.base import Device
from ..hosting import Health
from .faults import corrupts_context, describe, is_out_of_memory
from .locate import AppLocation

STOP_SECONDS = 1.0  # for a call on a thread to stop when asked
STORING_EVERY = 0.05  # how often a runner tells of calls that wait to store something
TICKET = struct.Struct("Q")
_LENGTH = struct.Struct("Q")


@dataclass(frozen=True)
class Boot:
    """Sent first. A runner that has had only this is a spare, with no model and no device memory."""

    app: AppLocation
    hostname: str
    settings: Settings
    devices: tuple[Device, ...]  # that it is pinned to
    gpus: tuple[Device, ...]  # all of the worker's
    server_known: bool = False  # another runner has told the worker what their fork server has imported


@dataclass(frozen=True)
class LoadModel:
    """To a runner that is asleep, this means waking."""

    name: str
    reservations: list[str]
    size: int
    in_ram: tuple[bool, ...]  # for each model of a set, whether it has a copy
    fds: tuple[int, ...] = ()  # of those copies; they travel beside the message


@dataclass(frozen=True)
class ReadModel:
    """In place of LoadModel: run a loader for a copy in RAM. Answered with Sized or NotKept."""

    name: str


@dataclass(frozen=True)
class Sized:
    size: int
    imports: list[str]


@dataclass(frozen=True)
class Keep:
    """Answered with Kept or NotKept."""

    fds: tuple[int, ...] = ()  # one, to write to


@dataclass(frozen=True)
class Kept:
    pass


@dataclass(frozen=True)
class NotKept:
    reason: str
    detail: str = ""  # which may quote the user's text
    lasting: bool = True


@dataclass(frozen=True)
class Sleep:
    """Sent to ask for it, and back once the memory is given up. A plain runner drops its model."""


@dataclass(frozen=True)
class Interrupt:
    """Raise SoftTimeLimitExceeded in a call on a thread, or stop it. Any other stops at its next chunk."""

    ticket: int
    soft: bool


@dataclass(frozen=True)
class Yields:
    """A call has given a generator, so an Interrupt can stop it."""

    ticket: int


class Call(NamedTuple):
    """One call of a task's function: for one request, or for a batch."""

    ticket: int
    task: str
    requests: list[dict[str, Any]]
    report: bool  # the last of those sent together
    room: float = math.inf  # what PyTorch may go on holding afterwards


@dataclass(frozen=True)
class Failure:
    """An exception, in a form that the worker can read without importing PyTorch for its class."""

    module: str
    name: str
    text: str
    traceback: str
    pickled: bytes = b""
    out_of_memory: bool = False
    context_corrupt: bool = False

    @classmethod
    def of(cls, error: BaseException, formatted: str = "") -> Failure:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        formatted = formatted or "".join(traceback.format_exception(error))
        kind = type(error)
        return cls(
            kind.__module__, kind.__name__, describe(error), formatted, pickled,
            is_out_of_memory(error), corrupts_context(error),
        )  # fmt: skip

    def exception(self) -> Exception:
        try:
            error = _ImportsNothing(io.BytesIO(self.pickled)).load()
        except Exception:
            error = None
        # Celery takes a MemoryError or a SystemExit as the worker's own.
        if isinstance(error, Exception) and not isinstance(error, MemoryError):
            return error
        stand_in: Exception = create_exception_cls(self.name, self.module)(self.text)
        return stand_in


class _ImportsNothing(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)


class End(enum.IntEnum):
    SUCCEEDED = enum.auto()
    RAISED = enum.auto()  # and Celery has dealt with it: failure, retry, reject or ignore
    UNRECORDED = enum.auto()  # Celery could not even store the failure
    OUT_OF_MEMORY = enum.auto()
    RUN_ALONE = enum.auto()  # its batch ended with no way to tell whose fault it was
    STOPPED = enum.auto()  # as the worker asked
    SERVER_LOST = enum.auto()


type Outcome = tuple[End, Any, float]  # with the result's repr or a Failure, and the run time


@dataclass(frozen=True)
class Loaded:
    pid: int
    host_memory: int
    memory: Memory
    imports: list[str]  # that a fork server could have done beforehand
    threaded: bool  # its calls run on threads, and are interrupted by message
    hosted: bool
    reusable: bool = False  # it may be asked to drop its model, and be given another
    bad_copies: dict[int, NotKept] = field(default_factory=dict)  # by place in a set: why it ran the loader


@dataclass(frozen=True)
class LoadFailed:
    failure: Failure


@dataclass
class Report:
    """Calls that have ended, with their results stored."""

    calls: list[tuple[int, float, float, list[Outcome]]] = field(default_factory=list)  # ticket, start, end
    memory: Memory | None = None
    context_corrupt: bool = False  # the CUDA context is unusable, so the runner starts nothing more
    spoilt: bool = False  # a switch has failed
    beside: dict[str, float] = field(default_factory=dict)  # models loaded for direct calls, and since when
    waits: bool = False  # a call that has not ended is waiting for another task
    health: Health | None = None  # after a server was lost
    batch_limits: dict[str, int] = field(default_factory=dict)  # by task: the most that fitted in memory


@dataclass(frozen=True)
class Storing:
    """Calls that wait for the backend or the broker, which does not count against their time limits."""

    seconds: dict[int, float]  # by ticket, since it was last told


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        ):
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
