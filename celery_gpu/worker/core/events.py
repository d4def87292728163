"""What the worker tells the core."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...broker import Changes
from ...hosting import Health
from ...runner.protocol import Loaded, LoadFailed, Report, Sleep
from .instructions import Question
from .job import Job
from .ram_copy import RamCopy
from .resident import Resident


class Answer(NamedTuple):
    question: Question[Any]
    value: Any = None


class Connected(NamedTuple):
    """Work may be claimed from now on."""


class Disconnected(NamedTuple):
    lease_lost: bool = False  # every claim has gone to other workers


class Upkeep(NamedTuple):
    """Comes six times a lease."""


class Refresh(NamedTuple):
    """Someone is about to look at the core, or to steer it."""


class RunnerStarted(NamedTuple):
    resident: Resident
    pid: int


class RunnerSaid(NamedTuple):
    resident: Resident
    message: Loaded | LoadFailed | Report | Health | Sleep
    rss: int = 0  # in KiB, with a report, if there is a limit on it


class RunnerEnded(NamedTuple):
    resident: Resident
    reason: str
    unstarted: Collection[int]  # tickets
    stack: str = ""  # where a native crash struck
    gone: bool = True  # False for one that was killed but is stuck in the driver; it is reported again


class ReaderSaid(NamedTuple):
    copy: RamCopy
    message: Any  # Sized, Kept or NotKept


class Terminate(NamedTuple):
    job: Job
    signal: int
    soft: bool  # the signal is Celery's way of raising SoftTimeLimitExceeded


class Select(NamedTuple):
    queue: str
    wanted: bool


class Restart(NamedTuple):
    """Celery's `pool_restart`."""

    tasks: frozenset[str] = frozenset()  # as in `Setup`, with any that it has imported


class Outdated(NamedTuple):
    """A new runner would be of another release than the worker."""

    reason: str  # empty once that is over


class Stop(NamedTuple):
    abort: bool  # running tasks go back to their queues too


type Event = (
    Answer | Changes | Connected | Disconnected | Upkeep | Refresh | RunnerStarted | RunnerSaid | RunnerEnded
    | ReaderSaid | Terminate | Select | Restart | Outdated | Stop
)  # fmt: skip
type Reporter = Callable[[Event], None]
