"""A model on its devices, from the decision to load it until its memory is back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from ..hosting import Health
from ..ledger import Reservation
from ..scheduling import QueueKey, Scheduler
from .io.loop import Timer
from .io.runners import Runner

if TYPE_CHECKING:
    from .catalog import ModelEntry
    from .device_state import DeviceState
    from .job import Job


class Site(Protocol):
    """A device as some scheduler knows it: a card, or a lodging."""

    id: str
    scheduler: Scheduler
    residents: dict[str, Resident]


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
    max_concurrent: int = 0  # the most calls that have run beside it
    slow: bool = False
    waits: bool = False  # for another task
    on_abort: Callable[[PendingCall], None] | None = None  # what becomes of it, if the worker stops it

    def cancel_timers(self) -> None:
        for timer in self.timers:
            timer.cancel()


@dataclass(eq=False)
class Resident:
    listing: ModelEntry
    exact_name: str  # as the loader spells it
    site: Site
    cards: list[DeviceState]
    size: int  # on each, with the context
    since: float  # when it was decided on, and then when it was ready
    exclusive: bool
    rank: int
    held: Job | None  # the message that it is being loaded for
    reservations: list[Reservation] = field(default_factory=list)
    phase: Literal["waiting", "loading", "ready", "leaving", "asleep"] = "waiting"
    runner: Runner = field(init=False)
    timer: Timer = field(default_factory=Timer)
    load_seconds: float = 0.0
    used_at: float = 0.0
    peak: int = 0  # the most seen on one device, with the context
    peak_noted: int = -1
    rise: int = 0  # in the use of a device that it has to itself, where nothing better is known
    overran: bool = False  # it has just run out of memory, so its peak says nothing of its needs
    context: int = 0  # what it holds beyond PyTorch's own figure
    disturbed: bool = False  # a task has run beside its start, which needs quiet
    threaded: bool = False
    hosted: bool = False
    health: Health | None = None
    queue: QueueKey | None = None  # whose tasks it is running
    calls: dict[int, PendingCall] = field(default_factory=dict)
    accepts_more: bool = False  # more calls may be sent before these end
    tasks_run: int = 0
    retiring: str = ""  # why it is evicted once it is idle
    passed_on: bool = False  # it leaves so that another worker can load it
    wanted_on: dict[DeviceState, str] = field(
        default_factory=dict
    )  # the same, for as long as a waiter needs it
    on_abort: Callable[[PendingCall], None] | None = None  # what becomes of its calls, if the worker kills it

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def card(self) -> DeviceState:
        return self.cards[0]

    @property
    def where(self) -> str:
        return ", ".join(card.id for card in self.cards)

    @property
    def must_leave(self) -> str:
        return self.retiring or next(iter(self.wanted_on.values()), "")

    def note(self, **changes: object) -> None:
        """In the ledger, where others see it."""
        for reservation in self.reservations:
            reservation.update(**changes)
