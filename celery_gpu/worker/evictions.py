"""Evicting: ending a runner, or putting it to sleep, and seeing its memory come back."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import DeviceError
from ..runner.protocol import Sleep
from ..units import MIB, format_size
from .io.runners import Runner
from .lodgings import Lodging
from .resident import PendingCall, Resident

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)

_RETURN_SECONDS = 5.0  # a driver can show freed memory late
_RETURN_SLACK = 32 * MIB
_KILL_SECONDS = 10.0
_SLEEP_SECONDS = 120.0


class Evictions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.asleep: list[Resident] = []
        self._postponed: list[Callable[[], None]] = []

    def evict(
        self,
        resident: Resident,
        reason: str,
        on_abort: Callable[[PendingCall], None] | None = None,
        *,
        for_good: bool = False,
        failed: bool = False,
    ) -> None:
        """`ending` decides what becomes of running calls; without it, they count as preempted."""
        engine, phase = self._engine, resident.phase
        if phase == "leaving":
            return
        logger.info("Evicting %s from %s: %s", resident.name, resident.where, reason)
        if phase == "loading" and not failed:
            engine.recorder.load_aborted(resident, reason)
        self._mark_leaving(resident)
        engine.runs.drop_held(resident)
        if phase == "waiting":
            engine.loads.waiting.remove(resident)
            self._release(resident)
            return
        if phase == "ready":
            engine.recorder.evicted(resident, reason)
        engine.runs.recall(resident)
        if phase == "loading" or resident.calls:
            resident.on_abort = on_abort or engine.recovery.preempted
            resident.runner.kill()
            # A process stuck in the driver can take minutes to die, and its tasks needn't wait for that.
            resident.timer = engine.loop.later(_KILL_SECONDS, lambda: engine.recovery.runner_ended(resident))
        elif phase == "ready" and resident.listing.model.traits.sleeps and not (on_abort or for_good):
            self._when_quiet(resident, lambda: resident.runner.send(Sleep()))
            resident.timer = engine.loop.later(_SLEEP_SECONDS, resident.runner.kill)
        else:
            self._when_quiet(resident, resident.runner.stop)

    def _when_quiet(self, resident: Resident, action: Callable[[], None]) -> None:
        if any(card.exclusive_loader for card in resident.cards):
            self._postponed.append(lambda: self._when_quiet(resident, action))
        elif resident.runner.status is None:
            action()

    def after_quiet(self) -> None:
        """A load has ended, so whatever waited for that may go on."""
        postponed, self._postponed = self._postponed, []
        for action in postponed:
            action()
        self._engine.loads.start_waiting()

    def _mark_leaving(self, resident: Resident) -> None:
        resident.timer.cancel()
        if resident.phase in ("ready", "asleep"):
            for card, reservation in zip(resident.cards, resident.reservations, strict=True):
                reservation.foreign_before = card.usage.foreign
        resident.phase = "leaving"
        if resident.site.residents.get(resident.name) is resident:
            resident.site.scheduler.evict_started(resident.site.id, resident.name, time.monotonic())

    def on_exit(self, resident: Resident) -> None:
        engine, phase = self._engine, resident.phase
        if phase != "leaving":
            self._mark_leaving(resident)
            runner = resident.runner
            logger.error(
                "The runner of %s on %s ended unexpectedly: %s.%s",
                resident.name, resident.where, runner.exit_reason, runner.stack and f"\n{runner.stack}",
            )  # fmt: skip
            if runner.pid:
                engine.recorder.crashed(resident, runner.exit_reason)
            if phase == "loading":
                engine.loads.died_loading(resident)
            elif phase == "ready":
                engine.recorder.evicted(resident, f"its runner ended: {resident.runner.exit_reason}")
            engine.runs.drop_held(resident)
        resident.timer.cancel()
        engine.recovery.runner_ended(resident)
        resident.note(pid=0, held=0)
        self._confirm(resident, time.monotonic() + _RETURN_SECONDS, 0.002)

    def _confirm(self, resident: Resident, deadline: float, pause: float) -> None:
        """The reservations stand until the driver agrees that the memory is back."""
        engine = self._engine
        try:
            lingering = max(
                each.ledger.usage().foreign - each.foreign_before for each in resident.reservations
            )
        except DeviceError:
            lingering = 0  # the card admits nothing until it can be read
        if lingering > _RETURN_SLACK and not engine.stopping:
            if time.monotonic() < deadline:
                engine.loop.later(pause, lambda: self._confirm(resident, deadline, min(2 * pause, 0.1)))
                return
            logger.warning(
                "%s still shows %s more in use by other processes after %s left.",
                resident.where, format_size(lingering), resident.name,
            )  # fmt: skip
        self._release(resident)
        self.after_quiet()

    def _release(self, resident: Resident) -> None:
        for reservation in resident.reservations:
            reservation.release()
        for card in resident.cards:
            card.tenants.pop(resident, None)
        if resident in self.asleep:
            self.asleep.remove(resident)
        self._vacate(resident)

    def _vacate(self, resident: Resident) -> None:
        engine, site = self._engine, resident.site
        if site.residents.get(resident.name) is resident:
            del site.residents[resident.name]
            site.scheduler.gone(site.id, resident.name, time.monotonic())
            if isinstance(site, Lodging):
                engine.lodgings.all.remove(site)
        for card in resident.cards:
            card.read_at = 0.0
        if resident.passed_on:
            engine.peers.defer(resident.listing, 1.0, "it is another worker's turn")
        engine.peers.count_copies(resident.listing)
        engine.reservations.due_at = 0.0
        if resident.listing.pin and resident.listing.preload and resident.listing.lodges:
            engine.reservations.asked_for.add(resident.listing)

    # Sleep: a server that is slow to start keeps its process, and a little memory

    def on_message(self, resident: Resident, message: Any) -> None:
        if not isinstance(message, Sleep):
            return
        resident.timer.cancel()
        try:
            for reservation in resident.reservations:
                reservation.update(held=0)
                left = reservation.settle()
                reservation.update(size=left, exclusive=False)
        except DeviceError:
            resident.runner.stop()
            return
        resident.phase, resident.size = "asleep", max(each.entry.size for each in resident.reservations)
        self.asleep.append(resident)
        self._vacate(resident)
        self.after_quiet()

    def wake(self, resident: Resident) -> Runner | None:
        """The sleeping runner that `resident` takes over, if there is one on its devices."""
        for sleeper in self.asleep:
            if (
                sleeper.listing is resident.listing
                and sleeper.cards == resident.cards
                and sleeper.phase == "asleep"
            ):
                # The runner keeps the old entries alive, so those are the ones to carry on with.
                for card, old, new in zip(
                    resident.cards, sleeper.reservations, resident.reservations, strict=True
                ):
                    old.update(size=new.entry.size, held=0)
                    new.release()
                    card.tenants[resident] = card.tenants.pop(sleeper)
                resident.reservations = sleeper.reservations
                self.asleep.remove(sleeper)
                return sleeper.runner
        return None
