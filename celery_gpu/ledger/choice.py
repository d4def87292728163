"""Which devices a waiter takes or aims at, and why it waits. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..units import MIB, format_size, format_some
from .records import Entry, WaiterRecord
from .usage import Usage

_ALIKE = 0.8  # a model that is split evenly is held to its fullest card
_QUIET_MEMORY = 256 * MIB
_QUIET_UTILIZATION = 10


@dataclass(frozen=True)
class Candidate:
    """One device, as one waiter sees it."""

    index: int  # among the waiter's candidates
    label: str
    usage: Usage
    place: WaiterRecord
    objection: str = ""  # why the waiter won't take it now, even if there is room

    @cached_property
    def available(self) -> int:
        return self.usage.available(self.place)

    @property
    def ready(self) -> bool:
        return self.place.size <= self.available and not self.objection

    @property
    def busy(self) -> bool:
        """Whether it is computing, or has any user but models."""
        usage = self.usage
        return (
            (usage.reading.utilization or 0) > _QUIET_UTILIZATION
            or usage.foreign - usage.doubt > _QUIET_MEMORY
            or any(map(self._lasts, usage.entries))
        )

    @cached_property
    def distance(self) -> tuple[int, int]:
        """The bytes that must come from entries that can't be evicted, and the bytes missing in all."""
        usage, place = self.usage, self.place
        ahead, ceiling = usage.ahead_of(place), usage.ceiling(place.budget)
        need = ceiling if place.exclusive else place.size
        lasting = usage.taken_by(self._lasts) + sum(other.size for other in ahead if not other.evictable)
        missing = need + sum(other.size for other in ahead) - usage.room
        return max(0, need + lasting - ceiling), max(0, missing)

    def _lasts(self, entry: Entry) -> bool:
        return entry.pinned or not entry.evictable or entry.id in self.place.inside

    def describe(self) -> str:
        usage, parts = self.usage, []
        if usage.entries:
            entries = sorted(usage.entries, key=lambda entry: -entry.size)
            parts.append(f"reserved by {format_some([_holder(entry) for entry in entries])}")
        if foreign := usage.foreign:
            unsure = " or the driver doesn't say whose it is" if usage.doubt else ""
            parts.append(f"{format_size(foreign)} is used by other processes{unsure}")
        if ahead := usage.ahead_of(self.place):
            parts.append(
                f"ahead in line: {format_some([f'{each.label} ({_amount(each)})' for each in ahead])}"
            )
        if self.objection:
            parts.append(self.objection)
        if not usage.can_satisfy(self.place):
            parts.append("waiting for reservations to end would not be enough")
        free = f"{format_size(max(0, usage.room))} of its {format_size(self.place.budget)} budget free"
        return f"{self.label} has {free}{': ' if parts else ''}{'; '.join(parts)}."


def to_take(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best `count` of the devices that have room now, or none."""
    ready = sorted((each for each in candidates if each.ready), key=lambda each: (each.busy, -each.available))
    if len(ready) < count:
        return []
    alike = (
        [each for each in ready if _ALIKE * top.available <= each.available <= top.available][:count]
        for top in ready
    )
    return min(
        (group for group in alike if len(group) == count),
        key=lambda group: (sum(each.busy for each in group), -sum(each.available for each in group)),
        default=ready[:count],
    )


def to_aim_at(candidates: Sequence[Candidate], count: int, aimed: Collection[int]) -> list[Candidate]:
    """The `count` devices to wait for, or none. Changing aim wastes evictions, so it needs a plain gain."""
    hopeful = [each for each in candidates if each.usage.can_satisfy(each.place)]
    if len(hopeful) < count:
        return []

    def cost(each: Candidate) -> tuple[int, int, bool, bool]:
        weight = 1 if each.index in aimed else 2
        lasting, missing = each.distance
        return weight * lasting, 0 if lasting else weight * missing, each.index not in aimed, each.busy

    return sorted(hopeful, key=cost)[:count]


def waits_for_itself(candidates: Sequence[Candidate], count: int) -> bool:
    """Whether a nested waiter can be served only once its own caller has ended.

    That may be by way of other nested waiters, and then the one that came last gives way.
    """
    me = candidates[0].place

    def fits(usage: Usage, place: WaiterRecord, held: Collection[str]) -> bool:
        return usage.fits_beside(place, lambda entry: entry.pinned or entry.id in held, place.budget)

    stuck = [
        (each.usage, replace(other, size=0) if other.exclusive else other)
        for each in candidates
        for other in each.usage.waiters
        if other.inside and (other.since, other.id) < (me.since, me.id)
    ]
    while True:
        held = {*me.inside, *(entry for _, other in stuck for entry in other.inside)}
        blocked = {other.id for usage, other in stuck if not fits(usage, other, held)}
        if all(other.id in blocked for _, other in stuck):
            return sum(fits(each.usage, each.place, held) for each in candidates) < count
        stuck = [(usage, other) for usage, other in stuck if other.id in blocked]


def _amount(item: Entry | WaiterRecord) -> str:
    return "the whole device" if item.exclusive else format_size(item.size)


def _holder(entry: Entry) -> str:
    state = ", pinned" if entry.pinned else ", leaves when idle" if entry.evictable else ""
    return f"{entry.label} ({_amount(entry)}{f', pid {entry.pid}' if entry.pid else ''}{state})"
