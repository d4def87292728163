"""Giving way to those who wait in the ledger's line, by the policy in `scheduling.give_way`."""

import math
from dataclasses import replace

from ...ledger import WaiterRecord
from ...scheduling import Scheduler
from ...scheduling.give_way import Holder, choose
from .device import DeviceState
from .evictions import Evictions
from .outbox import Outbox
from .queues import Queues
from .resident import Resident
from .residents import Residents
from .runs import Runs


class Waiters:
    def __init__(
        self,
        out: Outbox,
        scheduler: Scheduler,
        queues: Queues,
        residents: Residents,
        evictions: Evictions,
        runs: Runs,
    ) -> None:
        self._out, self._queues, self._residents = out, queues, residents
        self._scheduler, self._evictions, self._runs = scheduler, evictions, runs

    def give_way(self, device: DeviceState) -> None:
        """Evict as much as the first waiter lacks."""
        here, usage, now = self._residents.on(device), device.usage, self._out.now
        if device.unreadable or device.freeings_read < device.freeings or not here:
            return
        place, lacking = usage.shortfall(lambda stalled: self._could_free(device, stalled))
        lacking, reason = (
            (lacking, f"{place.label} waits for its memory") if place else _overdrawn(device, here)
        )
        lacking -= sum(each.reserved for each in here if each.phase == "evicting")
        holders = {each: it for each in here if lacking > 0 and (it := self._holder(each, device, place))}
        for resident in here:
            resident.wanted_on.pop(device, None)
        for resident in choose(holders, place.as_asker(now, usage.at) if place else None, lacking, now):
            if holders[resident].running_since is None:
                self._evictions.evict(resident, reason)
            else:
                resident.wanted_on[device] = reason
        if usage.held_up:
            self._end_turns(device, usage.held_up[0])

    def _end_turns(self, device: DeviceState, place: WaiterRecord) -> None:
        """A model can't be evicted while its task waits, so it must not take one such task after another."""
        holders, now = {}, self._out.now
        for each in self._residents.on(device):
            # One with threads may be waiting for a task of its own.
            if not each.threaded and (holder := self._holder(each, device, place)) and holder.blocked:
                holders[each] = replace(holder, blocked=False)
        for resident in choose(holders, place.as_asker(now, device.usage.at), place.size, now):
            resident.wanted_on[device] = f"{place.label} waits for its memory"

    def _holder(self, resident: Resident, device: DeviceState, place: WaiterRecord | None) -> Holder | None:
        """None for one that can't be evicted."""
        if place and resident.phase == "loading":
            since = place.as_asker(self._out.now, device.usage.at).since
            hung = self._scheduler.is_hung(resident, place.own_rank, since, self._out.now)
            return Holder(resident.reserved, math.inf, 0, 0, math.inf) if hung else None
        preempted, bare = place is not None and self._preempts(place, resident), resident.entry.model.is_bare
        stays = not resident.ready or resident.pinned or not resident.reserved or (bare and not preempted)
        if stays and resident.phase != "asleep":
            return None
        calls = [] if preempted else list(resident.calls.values())
        keys = filter(
            self._queues.available, self._queues.run_by(resident.entry) if resident.ready and not bare else ()
        )
        awaited = resident.shares[device].id in device.usage.blocked
        return Holder(
            resident.reserved,
            min(map(self._queues.rank, keys), default=math.inf),
            resident.ready_at,
            resident.load_seconds,
            resident.since,
            running_since=min((call.started or self._out.now for call in calls), default=None),
            claimed=resident.claimed is not None,
            asleep=resident.phase == "asleep" and not resident.is_spare,
            asked=device in resident.wanted_on or (not place and not calls and _is_over(resident)),
            blocked=any(awaited or call.waits for call in calls),
        )

    def _preempts(self, place: WaiterRecord, resident: Resident) -> bool:
        """By the waiter's own lane, not the rank that it has gained by waiting."""
        if resident.phase != "running" or resident.pinned or not resident.queue:
            return False
        return place.own_rank < resident.queue.lane and self._runs.may_preempt(resident)

    def _could_free(self, device: DeviceState, place: WaiterRecord) -> bool:
        """Whether preempting tasks here would serve a waiter that takes them to be immovable."""
        ids = {each.shares[device].id for each in self._residents.on(device) if self._preempts(place, each)}
        return bool(ids) and device.usage.fits_beside(
            replace(place, size=0) if place.exclusive else place,
            lambda entry: not entry.evictable and entry.id not in ids,
            device.usage.ceiling(place.budget),
        )


def _is_over(resident: Resident) -> bool:
    return resident.holds > max(resident.granted, resident.entry.size_on(resident.device))


def _overdrawn(device: DeviceState, here: list[Resident]) -> tuple[int, str]:
    usage = device.usage
    needed = sum(each.entry.size for each in here if each.phase != "asleep")
    if needed > device.budget:
        return needed - device.budget, "the budget has been lowered"
    overrun = sum(each.reserved for each in here if each.phase != "evicting") - device.budget
    if overrun > 0 and len(here) > 1 and any(map(_is_over, here)):
        return overrun, "a runner has taken more than its share"
    if usage.foreign and not usage.doubt and all(each.ready for each in here):
        return (
            usage.unheld - usage.reading.free,
            "other processes have taken memory that it needs at its peak",
        )
    return 0, ""
