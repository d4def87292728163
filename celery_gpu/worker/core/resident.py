"""A model on its devices, from the decision to load it until its memory is back."""

import enum
import math
from dataclasses import dataclass, field

from ... import scheduling
from ...core.timers import Timer
from ...core.torch_memory import Memory
from ...hosting import Health
from .device import DeviceState
from .entry import ModelEntry
from .job import Job


class Abort(enum.Enum):
    """What becomes of a call that the worker cuts short."""

    PREEMPTED = enum.auto()
    BLAMELESS = enum.auto()  # it goes back to its queue, and nothing is counted against it
    SUSPECTED = enum.auto()  # it may have been the cause, so next time it runs with nothing beside it
    SERVER_DIED = enum.auto()
    TIMED_OUT = enum.auto()
    REVOKED = enum.auto()


@dataclass(eq=False, slots=True)
class PendingCall:
    """A call that has been sent to the runner, and not reported on yet."""

    ticket: int
    jobs: list[Job]
    last: bool  # of those sent together
    resident: Resident
    size: int
    started: float | None = None  # once the worker knows
    ended: float | None = None
    load_seconds: float = 0.0  # if its model was loaded for it
    timers: tuple[Timer, ...] = ()
    storing: float = 0.0  # seconds spent waiting for the backend, which its time limits leave out
    max_concurrent: int = 0  # the most calls that have run beside it
    slow: bool = False
    waits: bool = False  # for another task, or for a signal handler
    abort: Abort | None = None
    revoked: tuple[tuple[Job, int], ...] = ()  # each with its signal

    def cancel_timers(self) -> None:
        for timer in self.timers:
            timer.cancel()


@dataclass(slots=True)
class Share:
    """A resident's entry in one device's ledger."""

    id: str
    foreign_before: int  # what other processes used before its load, and later before its eviction
    held: int = 0


@dataclass(slots=True)
class Use:
    """What a resident uses of one device, with the context. It is observed after its tasks."""

    observed_at: float = 0.0  # or when it last began to run
    tasks: int = 0  # since then
    peak: int = 0  # since then, without PyTorch's cache
    rise: int = 0  # in the use of a device that it has to itself, where nothing better is known
    rest: int = 0  # between tasks
    low: float = math.inf  # the least since then
    settled: int | None = None  # `rest` after its first tasks
    rises: int = 0  # how often `rest` has grown
    torch: Memory = field(default=Memory())
    context: int = 0  # what it holds beyond PyTorch's figure
    overran_at: float = -math.inf  # when it was last found over its reservation
    ran_out: bool = False  # it has just run out of memory, so its peak says nothing of its needs


@dataclass(eq=False, kw_only=True)
class Resident(scheduling.Resident):
    """The scheduler's own record, with what the rest of the core adds to it."""

    entry: ModelEntry
    devices: tuple[DeviceState, ...]
    reserved: int  # on each; `size` may add what it seems to have grown by
    granted: int  # what `reserved` was at first
    exclusive: bool  # it has its devices to itself
    claimed: Job | None = None  # the message that it is being loaded for
    shares: dict[DeviceState, Share] = field(default_factory=dict)
    timer: Timer = field(default_factory=Timer)

    trial: bool = False  # it loads new weights, and takes the old one's place if that works
    failure: str = ""  # why its load failed

    # Its runner
    has_runner: bool = False
    pid: int = 0
    threaded: bool = False
    hosted: bool = False
    reusable: bool = False  # it can drop its model and take another from RAM
    sleeper: Resident | None = None  # whose runner it is about to take over
    foreign_at_load: int = 0
    dropping: bool = False  # it has been told to drop its model
    beside: dict[str, float] = field(default_factory=dict)  # as in its runner's last report
    health: Health | None = None
    disturbed: bool = False  # a task has run beside its start, which needs quiet

    # Its calls
    calls: dict[int, PendingCall] = field(default_factory=dict)
    accepts_more: bool = False  # more calls may be sent before these end
    submitting: int = 0  # unanswered `Submit`s, some perhaps for calls that were taken back
    tasks_left: float  # before max_tasks_per_child

    use: Use = field(default_factory=Use)

    # Its end
    retiring: str = ""  # why it is evicted once it is idle
    wanted_on: dict[DeviceState, str] = field(default_factory=dict)  # the same, while a waiter needs it
    abort: Abort | None = None  # for its calls, if the worker has killed it

    @property
    def device(self) -> DeviceState:
        return self.devices[0]

    @property
    def holds(self) -> int:
        return max([share.held for share in self.shares.values()], default=0)

    @property
    def room(self) -> int:
        """For PyTorch, within its model's size."""
        return self.entry.size_on(self.device) - self.use.context

    @property
    def where(self) -> str:
        return self.schedule.name

    @property
    def is_spare(self) -> bool:
        """All that is left of it is a runner with a context, for the next model."""
        return self.reusable and self.phase == "asleep"

    @property
    def ready(self) -> bool:
        return self.phase in ("idle", "running")

    @property
    def staying(self) -> bool:
        return self.phase in ("loading", "idle", "running")
