"""The arithmetic of one device: who holds what, and what is left for whom. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ..devices.base import Device, Reading
from .records import ABSENT_AFTER, NAMESPACE, Entry, WaiterRecord

type Lineage = Callable[[int], Iterable[int]]  # a process's ancestors, nearest first


@dataclass(frozen=True)
class Usage:
    reading: Reading
    entries: list[Entry]
    holds: list[int]  # what each entry is known to hold
    foreign: int  # in use by processes that have no reservation, or not known to have one
    doubt: int  # how much of `foreign` may belong to entries that the driver gives no figure for
    room: int  # negative when the device is over its budget
    waiters: list[WaiterRecord]  # those that can be satisfied, in serving order
    held_up: list[
        WaiterRecord
    ]  # those that need a waiting task's memory. Others pass them, as it may need to
    unheld: int  # reserved, but not known to be in use yet
    capacity: int  # what would be free if every entry left
    measured: dict[str, int]  # by entry, what the driver says that it holds, where it says
    at: float  # by the wall clock

    def room_within(self, budget: int) -> int:
        room = min(budget - max(self.reading.used, sum(self.holds)), self.reading.free) - self.unheld
        return min(room, 0) if any(entry.exclusive for entry in self.entries) else room

    def taken_by(self, chosen: Callable[[Entry], bool]) -> int:
        pairs = zip(self.entries, self.holds, strict=True)
        return sum(max(entry.size, holds) for entry, holds in pairs if chosen(entry))

    def ceiling(self, budget: int) -> int:
        """The room if every entry left."""
        return min(budget - self.foreign + self.doubt, self.capacity)

    def fits_beside(self, place: WaiterRecord, stays: Callable[[Entry], bool], ceiling: int) -> bool:
        if any(stays(entry) and (place.exclusive or entry.exclusive) for entry in self.entries):
            return False
        return place.size <= ceiling - self.taken_by(stays)

    def can_satisfy(self, place: WaiterRecord, staying: Collection[str] = ()) -> bool:
        """Whether `place` would fit once all that can leave has left."""
        staying = {*staying, *place.inside}
        return not 0 <= place.max_foreign < self.foreign - self.doubt and self.fits_beside(
            place, lambda entry: entry.pinned or entry.id in staying, self.ceiling(place.budget)
        )

    @property
    def blocked(self) -> set[str]:
        """The entries that can't end until some waiter has been served."""
        return {entry for place in (*self.waiters, *self.held_up) for entry in place.inside}

    def shortfall(
        self, can_help: Callable[[WaiterRecord], bool] = lambda _: False
    ) -> tuple[WaiterRecord | None, int]:
        """The waiter to evict for, and how much it lacks. A stalled one counts if `can_help` says so.

        Nested waiters come first, since others may be waiting for what their callers hold.
        """
        waiters = [each for each in self.waiters if not each.stalled or can_help(each)]
        for place in waiters:
            if place.inside and (lacking := place.size - self.room_within(place.budget)) > 0:
                return place, lacking
        promised = 0
        for place in waiters:
            if place.exclusive:
                return (None, 0) if promised else (place, place.size)
            promised += place.size
            if promised > self.ceiling(place.budget) - self.taken_by(lambda entry: entry.pinned):
                break
            if (lacking := promised - self.room_within(place.budget)) > 0:
                return place, lacking
        return None, 0

    def ahead_of(self, place: WaiterRecord) -> list[WaiterRecord]:
        """The waiters that `place` must leave room for."""
        return [
            other
            for other in self.waiters
            if other.order < place.order
            # A model may use what a stalled waiter can't use yet, since it will leave when asked.
            and not (other.stalled and place.evictable)
            # Others may be waiting for what a nested waiter's caller holds.
            and (not place.inside or other.inside == place.inside)
        ]

    def available(self, place: WaiterRecord) -> int:
        """What `place` may take now; negative when not even an empty reservation may be made."""
        ahead = self.ahead_of(place)
        if any(other.exclusive for other in ahead) or any(entry.exclusive for entry in self.entries):
            return -1
        if (place.exclusive and (ahead or self.entries)) or 0 <= place.max_foreign < self.foreign:
            return -1
        promised, limits = 0, []
        for other in ahead:
            promised += other.size
            limits.append(self.room_within(other.budget) - promised)
        return min([self.room_within(place.budget) - promised, *limits])


def usage_of(
    device: Device,
    budget: int,
    reading: Reading,
    entries: list[Entry],
    places: Iterable[WaiterRecord],
    lineage: Lineage,
    now: float,
) -> Usage:
    if device.one_process:
        entries = [replace(entry, exclusive=True) for entry in entries]
        reading = replace(reading, free=0) if reading.computing and not entries else reading
    measured = by_holder(reading, entries, lineage)
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        groups[entry.namespace, entry.pid].append(index)
    holds, unmeasured, said = [entry.held for entry in entries], [], {}
    for (namespace, pid), indexes in groups.items():
        if namespace != NAMESPACE or pid not in measured:
            unmeasured += [entries[index] for index in indexes]
            continue
        left = max(0, measured[pid] - max(entries[index].base for index in indexes))
        for index in indexes:
            holds[index] = left if index == indexes[-1] else min(left, entries[index].size)
            left -= holds[index]
            said[entries[index].id] = holds[index]
    unheld = sum(max(0, entry.size - held) for entry, held in zip(entries, holds, strict=True))
    foreign = max(0, reading.used - sum(holds))
    doubt = _doubt(foreign, unmeasured)
    # The CPU's reading has no figure for use, so any entry may be why little is free.
    capacity = reading.free + sum(holds) + (doubt if device.is_gpu else unheld)
    usage = Usage(reading, entries, holds, foreign, doubt, 0, [], [], unheld, capacity, said, now)
    places = [place for place in places if is_present(place, now) and usage.can_satisfy(place)]
    callers = {entry for place in places for entry in place.inside}
    for place in sorted(places, key=lambda place: place.order):
        seen = replace(
            place, rank=place.rank_at(now), size=device.total + 1 if place.exclusive else place.size
        )
        waiting = {entry.id for entry in entries if entry.waits} | (set() if place.inside else callers)
        (usage.waiters if not waiting or usage.can_satisfy(place, waiting) else usage.held_up).append(seen)
    return replace(usage, room=usage.room_within(budget))


def is_present(place: WaiterRecord, now: float) -> bool:
    return abs(now - place.seen) < ABSENT_AFTER


def by_holder(reading: Reading, entries: Collection[Entry], lineage: Lineage) -> dict[int, int]:
    """The driver's figures for the entries' processes, with their descendants' where those count."""
    holders = {entry.pid for entry in entries if entry.namespace == NAMESPACE}
    parents = {entry.pid for entry in entries if entry.namespace == NAMESPACE and entry.children}
    sizes: Counter[int] = Counter()
    for pid, size in reading.by_pid.items():
        if pid in holders:
            sizes[pid] += size
        elif parents and (parent := next((each for each in lineage(pid) if each in holders), 0)) in parents:
            sizes[parent] += size
    sizes.pop(0, None)
    return sizes


def _doubt(foreign: int, unmeasured: Sequence[Entry]) -> int:
    """Only use that has appeared since an entry was made can be that entry's."""
    rises = [max(0, foreign - entry.foreign) for entry in unmeasured]
    shares = (min(rise, max(0, each.size - each.held)) for each, rise in zip(unmeasured, rises, strict=True))
    return min(sum(shares), max(rises, default=0))
