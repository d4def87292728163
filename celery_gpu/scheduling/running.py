"""Which queue a device runs next."""

import math

from .decisions import Evict
from .eviction import may_preempt
from .loading import LoadPlan, ends_first
from .placement import holders, runs_better_elsewhere, waits_for_free_device
from .state import RESCUE, Queue, Rank, Resident, Schedule, State


def next_run(
    state: State, schedule: Schedule, load_plan: LoadPlan, now: float, ending: Resident | None = None
) -> tuple[Queue, Rank] | None:
    """The best queue that can start now, taking `ending` to be idle."""
    hold, best = load_plan.plan, None
    for resident in schedule.residents.values():
        if resident.phase != "idle" and resident is not ending:
            continue
        wanted = hold if hold and resident in hold.room.victims else None
        if held := resident.held:
            # A claimed message goes first in its lane, and as early as a load that waits for it.
            rank = min(resident.rank, state.rank(schedule, held, now, resident.ready_at))
            order = (min(rank, wanted.rank) if wanted else rank, -math.inf, resident.since)
            admitted = state.admits(schedule, held, now, ending) or (
                wanted and state.admits(schedule, wanted.queue, now, ending)
            )
            if admitted and (best is None or order < best[0]):
                best = (order, held, rank)
            continue
        for queue in resident.model.queues:
            if not queue.depth or not state.admits(schedule, queue, now, ending):
                continue
            if schedule.serves and not schedule.serves(queue.key):
                continue
            rank = state.rank(schedule, queue, now)
            if wanted and rank >= wanted.rank and not ends_first(state, queue, wanted, now):
                continue
            if resident is not ending and (
                waits_for_free_device(state, schedule, queue, rank, now)
                or runs_better_elsewhere(state, resident, queue, now)
            ):
                continue
            # The largest goes first while memory is short, so the next load overlaps the rest.
            order = (rank, -resident.size if load_plan.pressed else 0, queue.since)
            if best is None or order < best[0]:
                best = (order, queue, rank)
    if best is None:
        return None
    _, queue, rank = best
    if rank[0] == RESCUE and hold and hold.rank < rank:
        rank = (queue.lane - 0.5, rank[1])  # the turn stays with the load, which has waited longer
    return queue, rank


def preemption(state: State, schedule: Schedule, now: float) -> Evict | None:
    """A preemptible task whose runner a higher lane needs, and can't find elsewhere."""
    for resident in schedule.residents.values():
        if resident.phase != "running" or not resident.preemptible:
            continue
        for queue in resident.model.queues:
            if not (
                queue.depth
                and schedule.takes(queue)
                and state.admits(schedule, queue, now, resident)
                and may_preempt(state, resident, queue, now)
            ):
                continue
            spare = any(
                r.phase != "running" or (r.queue and r.queue.lane <= queue.lane) for r in holders(queue)
            )
            if not spare or state.reached(queue.since + 2 * state.load_time(queue.model), now):
                return Evict(resident, f"preempted: {queue.key.lane} needs its runner")
    return None
