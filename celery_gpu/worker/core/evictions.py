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
            self._postponed[resident] = (
                ready and resident.entry.model.traits.sleeps and not (abort or for_good)
            )
            self.resume()

    def resume(self) -> None:
        for resident, sleeps in list(self._postponed.items()):
            if self._residents.quiet_start(resident.devices):
                continue
            del self._postponed[resident]
            self._out.give(Tell(resident, Sleep()) if sleeps else Signal(resident, "stop"))
            if sleeps:
                kill = functools.partial(self._out.give, Signal(resident, "kill"))
                resident.timer = self._out.later(_SLEEP_SECONDS, kill)

    def fell_asleep(self, resident: Resident) -> None:
        """A server that is slow to start keeps its process, and a little memory."""

        def settle() -> None:
            if not resident.has_runner:
                return
            if any(device.unreadable for device in resident.devices):
                self._out.give(Signal(resident, "stop"))
                return
            self._residents.resize(resident, self._readings.settle(resident))
            self._residents.move(resident, "asleep")
            self._readings.read(resident.devices)

        self._residents.note(resident, held=0)
        self._readings.read(resident.devices, settle)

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

        resident.has_runner = False
        resident.timer.cancel()
        self._postponed.pop(resident, None)
        self._residents.note(resident, pid=0, held=0)
        check(0.002)
