"""What the core asks the worker to do. Instructions are carried out in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, dataclass_transform

from ...ledger import Usage, WaiterRecord
from ...runner.protocol import Failure, Interrupt, Sleep
from ...scheduling import QueueKey
from .entry import Found, ModelEntry
from .job import Job
from .ram_copy import RamCopy
from .resident import PendingCall, Resident, Share


@dataclass_transform(eq_default=False)
class Instruction:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls, eq=False)


class Question[T](Instruction):
    """An instruction that gets one `Answer`. The broker's are answered at once, and the rest at any time."""


# The broker


class Claim(Question[tuple[list[Job], int | None]]):
    """Answered with the messages that can be read and are due, and the depth that is left if it is known."""

    queue: QueueKey
    limit: int
    beside: Job | None = None  # whose batch they are to fill


class RegisterLoad(Question[bool]):
    """Answered with False if another worker has just begun this load."""

    model: str


class Publish(Instruction):
    topic: str
    notice: Any


class Requeue(Instruction):
    """With `marks`, even empty ones, the jobs count as redelivered. Without, they never began."""

    jobs: Sequence[Job]
    marks: Mapping[str, Any] | None = None
    state: str = "REQUEUED"  # for the history
    error: str = ""


class Delay(Instruction):
    job: Job
    seconds: float


# Celery's part in a task's life


class Receive(Instruction):
    """For a job that is being loaded for. `Submit` does it for the others."""

    job: Job


class Accept(Instruction):
    call: PendingCall
    jobs: Sequence[Job]


class Succeed(Instruction):
    job: Job
    result: str
    runtime: float


class Raise(Instruction):
    """The runner has stored the failure, or sent the retry, already."""

    job: Job
    failure: Failure


class Revoke(Question[None]):
    job: Job
    signal: int | None = None  # if it was running


class TimeOut(Instruction):
    job: Job
    soft: bool


class RetryLost(Instruction):
    """For a task with `retry_on_worker_lost`."""

    job: Job
    error: Exception


class GiveUp(Question[None]):
    """Fail the task, which releases its callers and its chord, and keep its message as a dead letter."""

    job: Job
    error: Exception
    reason: str
    traceback: str = ""


# Runners


class StartLoad(Instruction):
    resident: Resident
    exact_name: str
    sleeper: Resident | None  # whose runner it takes over
    copies: Sequence[RamCopy | None]  # one for each model of a set


class Withdrawn(Exception):
    """The jobs can't start after all: one has been revoked, or their runner or the broker has gone."""


class Submit(Question[Exception | None]):
    """Answered once the runner has the calls, or with why it can't have them."""

    resident: Resident
    calls: Sequence[PendingCall]


class Recall(Question[set[int]]):
    """Answered at once, with the tickets of the calls that have not started and now never will."""

    resident: Resident


class Tell(Instruction):
    resident: Resident
    message: Interrupt | Sleep


class Signal(Instruction):
    resident: Resident
    signal: Literal["soft limit", "stop", "kill"]  # "stop" lets the loader clean up


class LearnImports(Instruction):
    family: str
    imports: list[str]


# Copies in RAM


class StartRead(Instruction):
    copy: RamCopy
    exact_name: str


class KeepCopy(Instruction):
    copy: RamCopy


class DropCopy(Instruction):
    """Also ends its reader."""

    copy: RamCopy


class RecordRead(Instruction):
    entry: ModelEntry
    size: int
    seconds: float


# Devices and the ledger


class Reading(NamedTuple):
    usage: Usage | None
    error: str = ""
    host_memory: float = float("inf")  # available


class Read(Question[Reading | None]):
    """With `if_waiters`, it is answered with None unless someone is in the device's line."""

    device: str
    if_waiters: bool = False


class Reserve(Question[Share | str]):
    """Answered with "" if there is no room, or with why the ledger can't be written."""

    device: str
    size: int
    label: str
    rank: int


class Terms(NamedTuple):
    label: str
    devices: tuple[str, ...]
    size: int
    gpus: int
    rank: int
    exclusive: bool
    evictable: bool


class Turn(NamedTuple):
    shares: dict[str, Share]  # by device, once its turn has come
    size: int  # of the least of them
    place: WaiterRecord
    aimed: list[str]
    reason: str


class Wait(Question[Turn]):
    """Join the line, or ask again. On new terms it keeps the turn of `earlier`."""

    waiter: object
    terms: Terms
    earlier: WaiterRecord | None


class LeaveLine(Instruction):
    waiter: object


class Note(Instruction):
    share: str
    changes: Mapping[str, Any]


class Release(Instruction):
    share: str


class SetBudget(Instruction):
    device: str
    budget: int


# The rest


class LookUp(Question[Found]):
    entry: ModelEntry
    estimate: bool


class Fetch(Question[None]):
    entry: ModelEntry


class Record(Instruction):
    what: Literal["loaded", "load failed", "load aborted", "evicted", "out of memory", "crashed"]
    resident: Resident
    detail: str = ""
    seconds: float = 0.0  # of a load
    job: Job | None = None  # that a load was for
