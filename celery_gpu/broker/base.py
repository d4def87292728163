"""What the plugin asks of a broker. Any call that needs it may raise BrokerUnavailable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import GpuError
from .dead_letter import DeadLetter
from .peek import Peek
from .turns import Meter, Turn


class LeaseLost(GpuError):
    """Every claim of this worker has gone back to its queue, where another worker may have it."""


@dataclass(slots=True, eq=False)
class Claim:
    """A message that this worker has taken, and must ack, release, delay or keep as a dead letter."""

    queue: str
    message: Any  # kombu's Message, or None if even its envelope can't be decoded
    receipt: Any  # the consumer's own
    turn: Turn | None = None  # if projects were sharing its queue
    started: bool = False  # the broker's copy has been marked so


@dataclass
class Changes:
    depths: dict[str, int] = field(default_factory=dict)
    notices: dict[tuple[str, str], Any] = field(default_factory=dict)  # by (worker, topic); None when gone
    revokes: Sequence[bytes] = ()  # for `revokes.read`; after `connect()`, all that are kept


class Admin(ABC):
    """The view from outside a worker. Connects on first use."""

    peek: Peek

    @abstractmethod
    def depths(self, queues: Iterable[str]) -> dict[str, int]: ...

    @abstractmethod
    def project_depths(self, queues: Iterable[str]) -> dict[str, dict[str, int]]:
        """Of the queues that hold messages, by `waits_as`."""

    def waits_as(self, project: str) -> str:
        """The label under which this one's messages wait. It may stand for several projects."""
        return project

    @abstractmethod
    def find_queues(self) -> set[str]:
        """The lanes' queues that hold messages, as far as the broker can list them."""

    @abstractmethod
    def purge(self, queues: Iterable[str]) -> None: ...

    @abstractmethod
    def remove(
        self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]
    ) -> Generator[list[Claim]]:
        """The wanted messages, queued or delayed, in pages. Each page is deleted when the next is asked for.

        `queues` and `projects` (none for all) only say where to look. Other messages keep their order.
        """

    @abstractmethod
    def count(self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]) -> int:
        """How many `remove` would find; at most, unless `peek.sees_messages`."""

    @abstractmethod
    def notices(self, topic: str) -> dict[str, Any]:
        """What each live worker has published under `topic`."""

    @abstractmethod
    def delayed(self) -> int | None:
        """How many messages wait for their ETA, if the broker knows."""

    @abstractmethod
    def dead_letters(self) -> Iterator[DeadLetter]:
        """Oldest first."""

    @abstractmethod
    def count_dead_letters(self) -> int: ...

    @abstractmethod
    def retry(self, letter: DeadLetter) -> bool:
        """Queue a dead letter's message again, without a worker's marks. False if it has gone meanwhile."""

    @abstractmethod
    def discard(self, letters: Sequence[DeadLetter]) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


class Consumer(ABC):
    """A worker's side, used by one thread. After BrokerUnavailable, `connect()` comes next."""

    meter: Meter

    @abstractmethod
    def connect(self, queues: Iterable[str]) -> None:
        """The first `changes()` afterwards covers `queues`, and any others that the broker can list."""

    @abstractmethod
    def fileno(self) -> int | None:
        """Readable when `changes()` has news."""

    @abstractmethod
    def due_at(self) -> float:
        """When, on the monotonic clock, to call `changes()` even without that."""

    @abstractmethod
    def changes(self) -> Changes: ...

    @abstractmethod
    def claim(self, queue: str, limit: int, beside: Claim | None = None) -> tuple[list[Claim], int]:
        """Up to `limit` messages in their turn, and the depth that is left. Flushes first.

        If they are to fill the batch of `beside`, its project's come first.
        """

    @abstractmethod
    def holds(self, claim: Claim) -> bool:
        """False once it has been ended, or lost with the lease."""

    def may_be_elsewhere(self, claims: Iterable[Claim]) -> bool:
        """Whether one of them has gone back with a broken connection, and so may be another worker's."""
        return False

    @abstractmethod
    def mark_started(self, claims: Sequence[Claim]) -> bool:
        """Whoever gets these next finds the header STARTED, unless they are released. False if lost."""

    # From here to `flush()`, they only take note. That carries them out, after an outage if need be.

    def charge(self, claim: Claim, seconds: float) -> None:
        """Count the GPU time that its task took towards its project's turns."""
        if claim.turn:
            self.meter.charge(claim.queue, claim.turn, seconds)

    @abstractmethod
    def ack(self, claim: Claim) -> None: ...

    @abstractmethod
    def release(self, claims: Sequence[Claim], marks: Mapping[str, Any] | None = None) -> None:
        """Back to the head of their queues, in order.

        With `marks`, even empty ones, they count as redelivered, and the marks join their headers.
        """

    @abstractmethod
    def delay(self, claim: Claim, seconds: float) -> None:
        """Back to its queue after `seconds`."""

    @abstractmethod
    def move(self, claim: Claim, queue: str, added: Mapping[str, Any]) -> None:
        """To the back of another queue, with more headers."""

    @abstractmethod
    def dead_letter(self, claim: Claim, letter: DeadLetter) -> None:
        """Keep as a dead letter. The consumer fills in `letter.message`."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def publish(self, topic: str, notice: Any) -> None:
        """Tell the other workers, for as long as this one lives or until it says otherwise."""

    @abstractmethod
    def register_load(self, model: str) -> bool:
        """False if another worker has begun loading `model` too lately for its notice to be here."""

    @abstractmethod
    def upkeep(self) -> list[Claim]:
        """Called six times a lease. Returns the claims of workers found dead, which are now this one's.

        Like `claim()` and `connect()`, it raises LeaseLost, after which all earlier claims are void.
        """

    @abstractmethod
    def close(self) -> None:
        """Flush, and give back whatever is still claimed."""
