"""Reading devices, and working out from each reading who holds what."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from ...scheduling import Scheduler
from ...units import MIB
from .device import DeviceState
from .instructions import Read, Reading
from .outbox import Outbox
from .resident import Resident
from .residents import Residents

_FRESH = 0.05  # how old a reading may be when a load is planned on it
_LONGEST_PAUSE = 0.5
_MEASURING = 0.025
_ONE_PROCESS = "which is in EXCLUSIVE_PROCESS mode and holds one runner"
_NO_RAM = "whose host has no RAM for another runner"


def pause_after(waited: float) -> float:
    """Between looks at the ledger for a waiter's sake. A long wait need not be watched so closely."""
    return min(max(_FRESH, waited / 20), _LONGEST_PAUSE)


class Readings:
    def __init__(self, out: Outbox, scheduler: Scheduler, residents: Residents) -> None:
        self._out, self._scheduler, self._residents = out, scheduler, residents
        self._asked: Counter[DeviceState] = Counter()
        self._watched: set[DeviceState] = set()
        self._fresh: dict[DeviceState, None] = {}

    def read(
        self, devices: Sequence[DeviceState], then: Callable[[], None] | None = None, if_waiters: bool = False
    ) -> None:
        left = len(devices)

        def answered(device: DeviceState, freeings: int, reading: Reading | None) -> None:
            nonlocal left
            self._asked[device] -= 1
            if reading:
                device.freeings_read = freeings
                self._take(device, reading)
            left -= 1
            if then and not left:
                then()

        for device in devices:
            self._asked[device] += 1
            self._out.ask(
                Read(device.label, if_waiters), functools.partial(answered, device, device.freeings)
            )

    def refresh(self, device: DeviceState, older_than: float = _FRESH) -> bool:
        """Whether a new reading has been asked for. One that a locked ledger holds up is not waited for."""
        if stale := self._out.now - device.read_at > older_than and not self._asked[device]:
            self.read([device])
        return stale

    def take_fresh(self) -> list[DeviceState]:
        """Those that have been read since the last call."""
        fresh, self._fresh = self._fresh, {}
        return list(fresh)

    def settle(self, resident: Resident) -> int:
        """Note the most that it holds, which the driver may show only as a rise in total use."""
        for device, share in resident.shares.items():
            if device.device.is_gpu and not device.unreadable:
                rise = min(max(0, device.usage.foreign - share.foreign_before), resident.reserved)
                self._residents.note_share(share, held=device.usage.measured.get(share.id, rise))
                if share.id not in device.usage.measured:
                    self.read([device])  # the last reading took its memory to be foreign
        return resident.holds

    def scheduled_shares(self, device: DeviceState) -> set[str]:
        return {
            each.shares[device].id
            for each in self._residents.on(device)
            if _in_schedule(each, device) or each.reusable
        }

    def _take(self, device: DeviceState, reading: Reading) -> None:
        if reading.error and not device.unreadable:
            self._out.log.error("%s Nothing starts there until it can be read again.", reading.error)
        elif device.unreadable and not reading.error:
            self._out.log.warning("%s can be read again.", device.label)
        device.read_at, device.unreadable, self._fresh[device] = self._out.now, reading.error, None
        residents = self._residents.on(device)
        if reading.usage:
            device.usage = reading.usage
            device.crowded = device.device.is_gpu and reading.host_memory < 2 * device.runner_memory
            self._account(device, residents)
        measuring = any(each.exclusive and (each.entry.measuring or each.entry.unknown) for each in residents)
        if (measuring or (residents and device.usage.waiters)) and device not in self._watched:
            self._watched.add(device)
            waited = min((device.usage.at - place.since for place in device.usage.waiters), default=0.0)
            self._out.later(
                _MEASURING if measuring else pause_after(waited), lambda: self._read_again(device)
            )

    def _read_again(self, device: DeviceState) -> None:
        self._watched.remove(device)
        self.read([device])

    def _account(self, device: DeviceState, residents: list[Resident]) -> None:
        usage, listed = device.usage, {entry.id for entry in device.usage.entries}
        unsettled, unexplained, mine = False, usage.doubt, 0
        for resident in residents:
            share = resident.shares[device]
            measured = usage.measured.get(share.id)
            unsettled |= resident.phase == "evicting" or (resident.phase == "loading" and measured is None)
            if resident.staying and device.device.is_gpu:
                self._measure(resident, device, measured)
            if share.id in listed and _in_schedule(resident, device):
                # Without the driver's figure, a model's own growth looks foreign, but leaves with it.
                spare = max(0, resident.reserved - share.held)
                doubt = 0 if measured or not resident.ready else min(spare, unexplained)
                unexplained -= doubt
                mine += resident.reserved + doubt
                self._scheduler.resize(resident, resident.reserved + doubt)
            elif share.id in listed and resident.reusable:
                mine += resident.reserved  # a spare runner is taken over, or ended, for any load
        outside = -(-max(0, device.budget - mine - usage.room) // MIB) * MIB
        own = self.scheduled_shares(device)
        if device.device.one_process and own and listed <= own:
            outside = usage.foreign - usage.doubt  # the rest is there for whatever replaces its resident
        device.reserved_outside = sum(entry.size for entry in usage.entries if entry.id not in own)
        # Memory on its way in or out looks foreign too, and must not cause evictions.
        if unsettled:
            outside = min(outside, max(device.outside, device.reserved_outside))
        device.outside = outside
        if device.schedule:
            crowded = _ONE_PROCESS if device.device.one_process else _NO_RAM * device.crowded
            self._scheduler.set_outside(device.label, outside, crowded=crowded)

    def _measure(self, resident: Resident, device: DeviceState, measured: int | None) -> None:
        share = resident.shares[device]
        if measured and measured != share.held:
            self._residents.note_share(share, held=measured)  # for processes that can't match its pid
        if resident.exclusive and not measured and resident.has_runner:
            resident.use.rise = max(
                resident.use.rise, share.held + device.usage.foreign - share.foreign_before
            )
        if not resident.use.torch.held:
            resident.use.peak, resident.use.low = (
                max(resident.use.peak, share.held),
                min(resident.use.low, share.held),
            )
        if share.held > resident.reserved and not resident.exclusive:
            resident.use.overran_at = self._out.now
            self._residents.resize(resident, share.held)


def _in_schedule(resident: Resident, device: DeviceState) -> bool:
    return device.schedule is not None and device.schedule.residents.get(resident.name) is resident
