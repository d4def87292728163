"""Evicting: ending a runner, or putting it to sleep, and seeing its memory come back."""

import functools

from ...runner.protocol import Sleep
from ...units import MIB, format_size
from .instructions import Record, Signal, Tell
from .outbox import Outbox
from .readings import Readings
from .resident import Abort, Resident
from .residents import Residents

_RETURN_SECONDS = 5.0  # a driver can show freed memory late
_RETURN_SLACK = 32 * MIB
_SLEEP_SECONDS = 120.0
_DROP_SECONDS = 10.0
_DROP_SHOWS_WITHIN = 0.25
_SIMULATED_CONTEXT = 512 * MIB
_SPARE_SECONDS = 60.0  # how long a runner waits for another model


class Evictions:
    def __init__(self, out: Outbox, residents: Residents, readings: Readings) -> None:
        self._out, self._residents, self._readings = out, residents, readings
        self._postponed: dict[Resident, bool] = {}  # until a quiet start is over; and whether each may sleep

    def evict(
        self, resident: Resident, reason: str, abort: Abort | None = None, *, for_good: bool = False
    ) -> None:
        """`abort` says what becomes of its running calls; without it, they count as preempted."""
        out, phase, ready = self._out, resident.phase, resident.ready
        if phase in ("evicting", "gone"):
            return
        if resident.is_spare:
            out.log.info("Ending an idle runner on %s: %s", resident.where, reason)
        else:
            out.log.info("Evicting %s from %s: %s", resident.name, resident.where, reason)
        if ready:
            out.give(Record("evicted", resident, reason))
        elif phase == "loading" and resident.has_runner and not for_good:
            out.give(Record("load aborted", resident, reason, out.now - resident.since, resident.claimed))
        self._residents.move(resident, "evicting")
        if not resident.has_runner:
            self._residents.move(resident, "gone")
            self._readings.read(resident.devices)
        elif phase == "loading" or resident.calls:
            resident.abort = abort or Abort.PREEMPTED
            out.give(Signal(resident, "kill"))
        else:
            may_sleep = resident.entry.model.traits.sleeps or resident.reusable
            self._postponed[resident] = ready and may_sleep and not (abort or for_good)
            resident.dropping = resident.reusable and self._postponed[resident]
            self.resume()

    def resume(self) -> None:
        for resident, sleeps in list(self._postponed.items()):
            if self._residents.quiet_start(resident.devices):
                continue
            del self._postponed[resident]
            self._out.give(Tell(resident, Sleep()) if sleeps else Signal(resident, "stop"))
            if sleeps:
                kill = functools.partial(self._out.give, Signal(resident, "kill"))
                resident.timer = self._out.later(_DROP_SECONDS if resident.reusable else _SLEEP_SECONDS, kill)

    def fell_asleep(self, resident: Resident) -> None:
        """It keeps its process and a little memory: a server that is slow to start, or a spare runner."""
        deadline = self._out.now + _DROP_SHOWS_WITHIN

        def check(pause: float) -> None:
            self._residents.note(resident, held=0)
            self._readings.read(resident.devices, lambda: settle(pause))

        def settle(pause: float) -> None:
            if not resident.has_runner:
                return
            held, unreadable = (
                self._readings.settle(resident),
                any(each.unreadable for each in resident.devices),
            )
            usage = resident.device.usage
            if resident.reusable and resident.shares[resident.device].id not in usage.measured:
                held = max(
                    held, usage.foreign - resident.foreign_at_load
                )  # what its tasks kept looks foreign
            # Libraries' kernels can double a context. A simulated card declares none, but may be given one.
            allowed = 2 * resident.device.device.context or _SIMULATED_CONTEXT
            too_much = resident.reusable and held > min(allowed, resident.reserved)
            if too_much and not unreadable and self._out.now < deadline:
                self._out.later(pause, lambda: check(2 * pause))
            elif too_much or unreadable or resident.retiring:
                why = resident.retiring or f"it still holds {format_size(held)}"
                self._out.log.info("The runner of %s ends: %s.", resident.name, why)
                resident.dropping = False
                self._out.give(Signal(resident, "stop"))
            else:
                resident.dropping = False
                self._residents.resize(resident, held)
                self._residents.move(resident, "asleep")
                if resident.reusable:
                    self._residents.note(resident, label="an idle runner", pinned=False, evictable=True)
                    resident.timer = self._out.later(
                        _SPARE_SECONDS, lambda: self.evict(resident, "no model came")
                    )
                else:
                    self._readings.read(resident.devices)

        check(0.002)

    def runner_gone(self, resident: Resident, *, hurry: bool) -> None:
        """Its shares stand until the driver agrees that the memory is back."""
        deadline = self._out.now + _RETURN_SECONDS

        def confirm(pause: float) -> None:
            lingering = max(
                0 if device.unreadable else device.usage.foreign - share.foreign_before
                for device, share in resident.shares.items()
            )
            if lingering > _RETURN_SLACK and not hurry:
                if self._out.now < deadline:
                    self._out.later(pause, lambda: check(min(2 * pause, 0.1)))
                    return
                self._out.log.warning(
                    "%s still shows %s more in use by other processes after %s left.",
                    resident.where, format_size(lingering), resident.name,
                )  # fmt: skip
            self._residents.move(resident, "gone")
            self._readings.read(resident.devices)

        def check(pause: float) -> None:
            self._readings.read(resident.devices, lambda: confirm(pause))

        resident.has_runner = resident.dropping = False
        resident.timer.cancel()
        self._postponed.pop(resident, None)
        self._residents.note(resident, pid=0, held=0)
        check(0.002)
