"""One device as the worker runs it: its readings, its residents and its health."""

import logging
import time
from typing import TYPE_CHECKING

from ..core.breaker import Breaker
from ..devices import Reading, host_memory_available
from ..errors import DeviceError
from ..ledger import Entry, Ledger, Reservation, Usage
from ..ledger.usage import usage_of
from ..units import MIB, format_duration
from .resident import Resident

if TYPE_CHECKING:
    from .catalog import ModelEntry
    from .engine import Engine

logger = logging.getLogger(__name__)

_FORGET_FAILURES_AFTER = 600.0
_PROBE_SECONDS = 10.0  # a probe that has lasted this long holds nothing else back


class DeviceState:
    def __init__(self, engine: Engine, ledger: Ledger, *, scheduled: bool = True) -> None:
        self.ledger, self.device = ledger, ledger.device
        self.id, self.scheduler = self.device.label, engine.scheduler
        self.residents: dict[str, Resident] = {}  # those in its schedule
        self.tenants: dict[Resident, Reservation] = {}  # all of this worker's that hold a reservation on it
        # Until the first `refresh`, since the ledger may be locked just now.
        self.usage: Usage = usage_of(self.device, ledger.budget, Reading(0, 0), [], [], lambda _: (), 0.0)
        self.read_at = self.tended_at = 0.0
        self.unreadable = ""
        self.crowded = False
        self.breaker = Breaker()
        self.model_breakers: dict[str, Breaker] = {}
        self.runner_memory = 256 * MIB  # of the host's RAM; the most that one has taken
        self._engine, self._scheduled = engine, scheduled
        self._outside = 0
        if scheduled:
            self.scheduler.add_device(self.id, ledger.budget, self.device.context)

    def refresh(self) -> None:
        """Read the driver and the ledger, and tell the scheduler."""
        self.read_at = now = time.monotonic()
        try:
            self.usage = self.ledger.usage()
        except DeviceError as error:
            if not self.unreadable:
                logger.error("%s Nothing starts there until it can be read again.", error)
            self.unreadable = str(error)
        else:
            if self.unreadable:
                logger.warning("%s can be read again.", self.id)
            self.unreadable = ""
            self._account()
            self.crowded = self.device.is_gpu and host_memory_available() < 2 * self.runner_memory
        for name, breaker in list(self.model_breakers.items()):
            if now - breaker.last_at > _FORGET_FAILURES_AFTER:
                self.model_worked(name)
        self.tell()

    def _account(self) -> None:
        usage = self.usage
        unsettled, unexplained, mine = False, usage.doubt, 0
        for resident, reservation in self.tenants.items():
            measured = reservation.measure(usage)
            unsettled |= resident.phase == "leaving" or (resident.phase == "loading" and measured is None)
            if resident.phase in ("loading", "ready") and self.device.is_gpu:
                self._measure(resident, reservation, measured)
            if self.residents.get(resident.name) is resident:
                # Without the driver's figure, a model's own growth looks foreign, but leaves with it.
                spare = max(0, resident.size - reservation.entry.held)
                doubt = 0 if measured or resident.phase != "ready" else min(spare, unexplained)
                unexplained -= doubt
                mine += resident.size + doubt
                self.scheduler.resize(self.id, resident.name, resident.size + doubt)
        outside = -(-max(0, self.ledger.budget - mine - usage.room) // MIB) * MIB
        # Memory on its way in or out looks foreign too, and must not cause evictions.
        if unsettled:
            outside = min(outside, max(self._outside, self.reserved_outside))
        self._outside = outside

    @property
    def reserved_outside(self) -> int:
        """By anything that is not in its schedule."""
        scheduled = {self.tenants[each].entry.id for each in self.residents.values() if each in self.tenants}
        return sum(entry.size for entry in self.usage.entries if entry.id not in scheduled)

    def neighbours(self, resident: Resident | None = None) -> list[Entry]:
        """Reservations that will end, but not on this worker's say. With `resident`, any others that will."""
        own = [resident] if resident else self.residents.values()
        ids = {self.tenants[each].entry.id for each in own if each in self.tenants}
        return [
            entry for entry in self.usage.entries if entry.id not in ids and entry.size and not entry.pinned
        ]

    def room_alone(self, at_least: int) -> int:
        """For a model to be measured: all that it can soon have, if that may do; else all there is."""
        usage = self.usage
        ceiling = usage.ceiling(self.ledger.budget)
        soon = ceiling - usage.taken_by(lambda entry: entry.pinned or not entry.evictable)
        return soon if soon >= at_least else ceiling - usage.taken_by(lambda entry: entry.pinned)

    def _measure(self, resident: Resident, reservation: Reservation, measured: int | None) -> None:
        if measured and measured != reservation.entry.held:
            reservation.update(held=measured)  # for processes that can't match its pid
        held = measured or reservation.entry.held
        if resident.exclusive and not measured:
            resident.rise = max(resident.rise, held + self.usage.foreign - reservation.foreign_before)
        resident.peak = max(resident.peak, held)
        if held > resident.size and not resident.exclusive:
            self._engine.loads.resize(resident, held)

    def tell(self) -> None:
        if self._scheduled:
            self.scheduler.set_device(
                self.id,
                outside=self._outside,
                crowded=self.crowded,
                closed=self.closed,
                open_lanes=self.open_lanes,
            )
        self._engine.lodgings.tell_closed(self)

    @property
    def exclusive_loader(self) -> Resident | None:
        """A model that is loading, and that anything else on the device would disturb."""
        loading = (each for each in self.tenants if each.phase == "loading")
        return next((each for each in loading if each.listing.model.traits.quiet_start), None)

    @property
    def closed(self) -> str:
        """Why nothing may start here, apart from the tasks of `open_lanes`."""
        starting = self.exclusive_loader
        return self._problem or (
            f"{starting.name} is starting, and needs the device undisturbed" if starting else ""
        )

    @property
    def open_lanes(self) -> int:
        """A start can take minutes, so the top lane goes on, unless that has made this start fail before."""
        starting = self.exclusive_loader
        return int(starting is not None and not starting.listing.starts_alone and not self._problem)

    @property
    def _problem(self) -> str:
        state = self.breaker.state(time.monotonic())
        if self._engine.queues.drained:
            return "the worker is drained"
        if state == "open":
            return f"its circuit breaker is open after {self.breaker.describe()}"
        since = max(self.breaker.last_at + self.breaker.pause, time.monotonic() - _PROBE_SECONDS)
        calls = (call for each in self.tenants for call in each.calls.values())
        if state == "half-open" and any((call.started or since) >= since for call in calls):
            return "its circuit breaker is half-open, and a probe is running"
        return self.unreadable

    def fault(self, cause: str) -> None:
        """A runner crashed, or its CUDA context was spoilt."""
        self.breaker.fail(cause, time.monotonic())
        if pause := self.breaker.pause:
            logger.error("%s rests for %s after %s", self.id, format_duration(pause), self.breaker.describe())
            self._engine.loop.later(pause, self.tell)
        self.tell()

    def worked(self) -> None:
        if self.breaker.failures:
            self.breaker.succeed()
            self.tell()

    def model_failed(self, listing: ModelEntry, cause: str) -> Breaker:
        breaker = self.model_breakers.setdefault(listing.name, Breaker())
        breaker.fail(cause, time.monotonic())
        self._engine.peers.profile_changed = True
        if breaker.pause:
            # A device loads one copy of a model at a time, so what follows the pause is a single probe.
            self.sync_exclusions(listing)
            self._engine.loop.later(breaker.pause, lambda: self.sync_exclusions(listing))
        return breaker

    def model_worked(self, name: str) -> None:
        if self.model_breakers.pop(name, None):
            self._engine.peers.profile_changed = True
            self.sync_exclusions(self._engine.catalog[name])

    def refusal(self, listing: ModelEntry) -> str:
        """Why the model may not be loaded here, for now or for good."""
        breaker = self.model_breakers.get(listing.name)
        if breaker and breaker.state(time.monotonic()) == "open":
            return f"its circuit breaker is open after {breaker.describe()}"
        is_fallback = self not in self._engine.catalog.cards_for(listing)
        reason = listing.refusals.get(self) or self._engine.peers.refusal(listing, counted=not is_fallback)
        return reason or listing.awaits

    def sync_exclusions(self, listing: ModelEntry) -> None:
        if self._scheduled and not listing.lodges:
            self.scheduler.bar(self.id, listing.name, self.refusal(listing))

    @property
    def room_for_models(self) -> int:
        return self.ledger.budget - self.device.context
