"""Which model a device loads next, and when."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

from ..units import format_duration
from .decisions import Load
from .eviction import Room, make_room, protected
from .placement import (
    better_rooms,
    holders,
    is_cheap,
    is_left_to,
    start_delay,
    waits_for_free_device,
    wants_copy,
)
from .state import RESCUE, Device, Queue, Rank, Resident, State, starving

CANDIDATES = 12  # per lane, so that a decision costs about the same however many queues wait
PATIENCE = 3.0  # a swap's harm outlasts the reloads: the victims' queues have grown meanwhile
MAX_PATIENCE = 8.0  # for the sake of the queue's own lane, in times that the victims would be away


@dataclass(slots=True)
class Plan:
    """A load for a waiting queue. While its room has blockers, it holds the victims' memory."""

    queue: Queue
    rank: Rank
    room: Room
    claim: bool
    second_best: bool  # another device of this worker could do it better, and is to be asked first

    def decision(self, now: float) -> Load:
        room, queue = self.room, self.queue
        reason = f"{queue.depth} waiting in {queue.key.lane} for {format_duration(now - queue.since)}"
        if holders(queue):
            reason = f"another copy, with {reason}"
        key = queue.key if self.claim else None
        return Load(room.device.name, queue.model.spec.name, room.size, tuple(room.victims), key, reason)


@dataclass(slots=True)
class LoadPlan:
    plan: Plan | None = None
    pressed: bool = False  # some load is waiting for memory


def look_ahead(state: State, device: Device, now: float) -> LoadPlan:
    """The load to start on `device` now, or else the one it holds memory for."""
    load_plan = LoadPlan()
    candidates = list(_candidates(state, device, load_plan, now))
    if len(candidates) > 1:
        candidates.sort(key=lambda each: (each[0], each[2], -_urgency(state, each[1])))
    for rank, queue, copy in candidates:
        hold = load_plan.plan
        if hold and not ends_first(state, queue, hold, now, state.load_time(queue.model)):
            continue
        cheap = is_cheap(state, queue)
        if cheap and (
            waits_for_free_device(state, device, queue, rank, now)
            or _runs_first(state, device, queue, rank, now)
        ):
            continue
        room = make_room(state, device, queue.model, queue, rank, now)
        if room is None or (hold and room.blockers):
            load_plan.pressed = True
            continue
        if copy and not starving(rank) and not _starts_soon(state, device, queue, now):
            continue
        if not starving(rank) and not state.reached(patient_until(state, room, queue, copy, now), now):
            continue
        if plan := _plan(state, room, queue, rank, cheap or not copy, now):
            load_plan.plan = plan
            if not room.blockers:
                break
    return load_plan


def _plan(state: State, room: Room, queue: Queue, rank: Rank, wants_claim: bool, now: float) -> Plan | None:
    second_best = False
    for better in better_rooms(state, room, queue, rank, now):
        if is_left_to(state, better, queue, now):
            return None
        second_best |= not better.device.peer
    claim = wants_claim and (rank[0] == RESCUE or may_hold(state, room.device, queue, now, room.victims))
    if claim or state.reached(queue.model.unclaimed_load_after, now):
        return Plan(queue, rank, room, claim, second_best)
    return None


def ends_first(state: State, queue: Queue, hold: Plan, now: float, load: float = 0.0) -> bool:
    """Whether a task from `queue` would be over before what `hold` waits for."""
    run = state.run_time(queue)
    return run is not None and hold.rank[0] != RESCUE and load + run < hold.room.delay(now)


def patient_until(state: State, room: Room, queue: Queue, copy: bool, now: float) -> float:
    """When the queue will have waited as much as this load would make others wait.

    A swap costs the same for one task as for many, so one that displaces models in steady use is
    put off until it is worth it. A first copy never waits for a lower lane's sake.
    """
    victims = [r.model for r in room.victims if len(r.model.copies) == 1]
    if not victims or (queue.lane == 0 and not copy):
        return -math.inf
    away = state.load_time(queue.model) + sum([state.load_time(model) for model in victims])
    harm, most, quiet = 0.0, MAX_PATIENCE * away, -math.inf
    for model in victims:
        demand = state.demand(model, now, math.inf if copy else queue.lane)
        if demand and (usual := model.usual):
            harm += demand * away * usual.weight
            quiet = max(quiet, model.wanted_at + max(away, 3 * model.gap.value))
            if usual.lane < queue.lane or copy:
                most = math.inf
    waiting = sum([q.depth * q.weight for q in queue.model.queues])
    # Saving loads up only pays as far as loading on demand would fill the devices' time.
    loading = sum(
        [state.demand(m, now) * state.load_time(m) for m in state.recent if not m.copies or m in victims]
    )
    harm *= min(1.0, loading / (len(state.devices) + len(state.peers))) ** 2
    return min(queue.since + min(most, PATIENCE * harm * away / waiting), quiet)


def _candidates(
    state: State, device: Device, load_plan: LoadPlan, now: float
) -> Iterator[tuple[Rank, Queue, bool]]:
    """Each lane's longest-waiting queues whose models could be loaded, and whether as copies."""
    residents, barred = device.residents, device.barred
    for lane, waiting in enumerate(state.waiting):
        found, reach, room = 0, -1, -1  # sizes from which a model can't fit; worked out on first need
        for queue in waiting:
            model = queue.model
            spec = model.spec
            if spec.name in residents or spec.name in barred or not spec.takes_turns:
                continue
            if reach < 0:
                reach = max(0, device.reach - device.context + 1)
            if spec.size >= reach or 0 <= room <= spec.size:
                continue
            if not state.reached(model.load_after, now):
                continue
            held = holders(queue) if model.copies else []
            if held and not wants_copy(state, queue, held, now):
                continue
            rank = state.rank(device, queue, now)
            if room < 0:
                # No later queue of this lane outranks the first, so none can get more room.
                kept = [
                    r for r in residents.values() if not r.model.spec.pin and protected(state, r, rank, now)
                ]
                room = max(0, reach - sum([r.size for r in kept]))
            yield rank, queue, bool(held)
            found += 1
            if found == CANDIDATES or room <= state.least_size(lane):
                break
        if 0 <= room < reach:
            load_plan.pressed = True


def _runs_first(state: State, device: Device, queue: Queue, rank: Rank, now: float) -> bool:
    """Whether it is free, and has the model of a queue whose turn comes before this one's."""
    own = (q for r in device.having("idle") for q in r.model.queues if q.depth and device.takes(q))
    return device.is_free and any((state.rank(device, q, now), q.since) <= (rank, queue.since) for q in own)


def _urgency(state: State, queue: Queue) -> float:
    """The waiting that each second of this load would end."""
    return sum([q.depth * q.weight for q in queue.model.queues]) / state.load_time(queue.model)


def _starts_soon(state: State, device: Device, queue: Queue, now: float) -> bool:
    return start_delay(state, device, queue, now) <= state.load_time(queue.model)


def may_hold(
    state: State, device: Device, queue: Queue, now: float, victims: Container[Resident] = ()
) -> bool:
    """Whether a load may claim a message, which is then out of other workers' reach.

    Not while another claimed message waits here, or behind a task that is long or of unknown length.
    """
    if not _starts_soon(state, device, queue, now):
        return False
    for r in device.residents.values():
        if r in victims:
            continue
        if r.phase == "idle" and r.held:
            return False
        if r.phase == "running" and r.expected is None and r.queue and r.queue.lane <= queue.lane:
            return False
    return True
