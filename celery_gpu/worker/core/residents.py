"""The table of this worker's residents, with their entries in the ledger."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from ...scheduling import Phase, Scheduler
from .device import DeviceState
from .entry import ModelEntry
from .instructions import Note, Release, Requeue
from .outbox import Outbox
from .resident import Resident, Share


class Residents:
    def __init__(self, out: Outbox, scheduler: Scheduler) -> None:
        self.version = 0  # grows when one comes, has loaded or goes
        self._out, self._scheduler = out, scheduler
        # Dicts serve as ordered sets. All but the first are indexes.
        self._all: dict[Resident, None] = {}
        self._on: defaultdict[DeviceState, dict[Resident, None]] = defaultdict(dict)
        self._of: defaultdict[ModelEntry, dict[Resident, None]] = defaultdict(dict)
        self._in: defaultdict[Phase, dict[Resident, None]] = defaultdict(dict)
        self.beside: dict[Resident, None] = {}  # those that take no turns

    def __iter__(self) -> Iterator[Resident]:
        return iter(list(self._all))

    def __len__(self) -> int:
        return len(self._all)

    def on(self, device: DeviceState) -> list[Resident]:
        """Those that have a share of it."""
        return [each for each in self._on[device] if each.shares]

    def planned_on(self, device: DeviceState) -> list[Resident]:
        """Also those that wait for their memory."""
        return list(self._on[device])

    def of(self, entry: ModelEntry) -> list[Resident]:
        return [each for each in self._of[entry] if not each.is_spare]

    def holding(self, entry: ModelEntry) -> list[Resident]:
        """Its own, and those of the sets that have it."""
        sets = (each for each in self._all if entry in each.entry.guests and not each.is_spare)
        return [*self.of(entry), *(sets if entry.hosts else ())]

    def having(self, phase: Phase) -> list[Resident]:
        return list(self._in[phase])

    def quiet_start(self, devices: Iterable[DeviceState]) -> Resident | None:
        """A load that anything else on these devices would disturb."""
        for each in self._in["loading"]:
            if each.has_runner and each.entry.model.traits.quiet_start and set(devices) & set(each.devices):
                return each
        return None

    def add(self, resident: Resident) -> None:
        self._scheduler.add(resident, resident.claimed.key if resident.claimed else None, self._out.now)
        for index in self._indexes(resident):
            index[resident] = None
        self.version += 1

    def move(self, resident: Resident, phase: Phase, **run: Any) -> None:
        """Every change of phase comes through here. To "running", `run` is for `Scheduler.run_started`."""
        before, now = resident.phase, self._out.now
        self.set_waits(resident, False)
        if phase == "running":
            self._scheduler.run_started(resident, now=now, **run)
            resident.use.observed_at = now
        else:
            self._scheduler.move(resident, phase, now)
        resident.timer.cancel()
        del self._in[before][resident]
        self._in[phase][resident] = None
        if {before, phase} != {"idle", "running"}:
            self.version += 1
        if phase == "evicting":
            self.drop_claim(resident)
            for device, share in resident.shares.items() if before != "loading" else ():
                share.foreign_before = device.usage.foreign
        elif phase == "gone":
            self.release(resident)
            for index in self._indexes(resident):
                del index[resident]

    def promote(self, new: Resident) -> Resident | None:
        """It takes its model's name, and so its tasks. Returns whichever had that name on its device."""
        spec = new.entry.spec
        if old := cast("Resident | None", new.schedule.residents.get(spec.name)):
            self.drop_claim(old)
            self._scheduler.rename(old, replace(spec, name=f"{spec.name} (old)", pin=False, preload=False))
        self._scheduler.rename(new, spec)
        new.trial = False
        self.hold(new, new.shares)
        return old

    def set_waits(self, resident: Resident, waits: bool) -> None:
        """Whether its task waits for another task."""
        if resident.waits != waits and resident.phase == "running":
            self._scheduler.run_waits(resident, waits)
            self.note(resident, waits=waits)

    def _indexes(self, resident: Resident) -> Iterator[dict[Resident, None]]:
        yield from (self._all, self._of[resident.entry], self._in[resident.phase])
        yield from (self._on[device] for device in resident.devices)
        if not resident.takes_turns:
            yield self.beside

    def drop_claim(self, resident: Resident) -> None:
        if job := resident.claimed:
            resident.claimed = None
            self._out.give(Requeue([job]))
            self._scheduler.run_dropped(resident, self._out.now)

    # The ledger

    def hold(self, resident: Resident, shares: dict[DeviceState, Share]) -> None:
        resident.shares, entry = shares, resident.entry
        self.note(
            resident,
            children=True,
            pinned=resident.pinned,
            evictable=not (resident.pinned or entry.model.is_bare),
        )

    def note(self, resident: Resident, **changes: Any) -> None:
        for share in resident.shares.values():
            self.note_share(share, **changes)

    def note_share(self, share: Share, **changes: Any) -> None:
        share.held = changes.get("held", share.held)
        self._out.give(Note(share.id, changes))

    def resize(self, resident: Resident, size: int) -> None:
        for device in resident.shares:
            device.freeings += size < resident.reserved
        resident.reserved = size
        self.note(resident, size=size, exclusive=False)
        self._scheduler.resize(resident, size)

    def release(self, resident: Resident) -> None:
        while resident.shares:
            device, share = resident.shares.popitem()
            device.freeings += 1
            self._out.give(Release(share.id))
