"""Making room: which residents give way to a load, and what that costs."""

import math
from dataclasses import dataclass

from .give_way import yields_at
from .state import RESCUE, Device, Model, Queue, Rank, Resident, Schedule, State, starving

ABORT_BEFORE = 0.75  # the share of a load up to which the top lane may abort it
NEARLY_DONE = 0.9  # from here the next load may start, since a runner starts before it uploads
MAX_ABORTS = 2  # in a row
LAST_RESORT = 1e6  # more than any resident's worth


@dataclass(slots=True)
class Room:
    """A way to fit `model` on `device`."""

    device: Device
    model: Model
    size: int
    victims: list[Resident]
    blockers: list[Resident]  # residents that must finish something first

    def cost(self, state: State, now: float) -> float:
        return sum([worth(state, r.model, r.schedule, now) for r in self.victims])

    def delay(self, now: float) -> float:
        return max([r.time_left(now) for r in self.blockers], default=0.0)


def worth(state: State, model: Model, device: Schedule, now: float) -> float:
    """The waiting that a copy of `model` on `device` saves each second, weighted by lane."""
    usual, saved = model.usual, state.load_time(model)
    if usual is None:
        return 0.0
    if others := [r.schedule for r in model.copies if r.schedule is not device]:
        # A spare copy saves about one run, and only when every other holder is busy.
        saved = min(saved, state.run_guess(usual)) * math.prod([state.busy(other, now) for other in others])
    return state.demand(model, now) * usual.weight * saved


def protected(state: State, resident: Resident, rank: Rank, now: float) -> bool:
    """Whether it has queued work that comes before a newcomer of this rank."""
    device, model = resident.schedule, resident.model
    queues = model.queues
    if model.guests and resident.phase == "loading":
        queues = [q for q in queues if q.model is model]
    queued = [state.rank(device, q, now) for q in queues if q.depth and device.takes(q)]
    if not queued or resident.phase == "evicting":
        return False
    moment = yields_at(min(queued), rank, resident.ready_at, state.load_time(model))
    if moment < math.inf and (resident.phase == "loading" or rank[0] == RESCUE):
        return False
    return not state.reached(moment, now)


def may_preempt(state: State, resident: Resident, queue: Queue, now: float) -> bool:
    """Whether to stop its task for `queue`: not if waiting would cost less than a reload."""
    if not resident.preemptible or resident.pinned or starving(resident.rank):
        return False
    if resident.phase != "running" or not resident.queue or resident.queue.lane <= queue.lane:
        return False
    if resident.expected is None:
        return True
    ends, reload = resident.since + resident.expected, state.load_time(resident.model)
    return ends - now > reload or state.reached(ends + reload, now)


def is_hung(state: State, resident: Resident, since: float, starve_after: float, now: float) -> bool:
    """Whether a stalled load has kept someone waiting too long. Each try gets longer, so a slow one ends."""
    if resident.pinned or not state.stalled(resident, now):
        return False
    return state.reached(max(since, resident.since) + starve_after * 4 ** min(resident.model.aborts, 10), now)


def may_abort(state: State, resident: Resident, queue: Queue, now: float) -> bool:
    """Whether to end its load for `queue`. One that no task waits for gives way to any lane."""
    model = resident.model
    if state.stalled(resident, now):
        return is_hung(state, resident, queue.since, queue.starve_after, now)
    if resident.phase != "loading" or model.spec.pin or starving(resident.rank) or model.aborts >= MAX_ABORTS:
        return False
    lanes = [q.lane for q in model.queues if q.depth or q is resident.queue]
    if (lanes and (queue.lane > 0 or min(lanes) == 0)) or (not lanes and model.spec.preload):
        return False
    return now - resident.since < ABORT_BEFORE * (resident.expected or 0.0)


def make_room(
    state: State, device: Device, model: Model, queue: Queue | None, rank: Rank, now: float
) -> Room | None:
    """The cheapest way to fit `model`, or None if residents that come first are in the way."""
    size, reach = device.needs(model), device.reach
    if size > reach:
        return None
    if model.spec.exclusive:
        size = reach
    evicting, victims, options = [], [], []
    for r in device.residents.values():
        # A set replaces the copies of its models, except one whose task may be waiting for it.
        replaced = r.model in model.guests and not r.waits
        must_go = replaced or r.model.spec.exclusive
        # It takes over their queues too, so only a higher lane's work comes first.
        against = (rank[0] - 0.25, rank[1]) if replaced and not starving(rank) else rank
        if r.phase == "evicting":
            evicting.append(r)
        elif r.model.guests and state.stands_in(r, model, now):
            return None
        elif r.model.spec.pin:
            continue
        elif (r.waits and not (queue and may_preempt(state, r, queue, now))) or protected(
            state, r, against, now
        ):  # perhaps for this very load
            if must_go:
                return None
        elif must_go or (queue and not state.stalled(r, now) and may_abort(state, r, queue, now)):
            victims.append(r)
        else:
            options.append(r)

    short = size - device.free
    lacking = short - sum([r.size for r in evicting + victims])
    if device.crowded and device.residents and not (victims or evicting):
        lacking = max(lacking, 1)
    if lacking > 0:
        chosen = _cheapest({r: _loss(state, r, queue, now) for r in options}, lacking)
        if not chosen:
            return None
        victims += chosen

    blockers = [r for r in victims if not _may_end(state, r, queue, now)]
    if short > sum([r.size for r in victims]) or (device.crowded and not victims):
        blockers += evicting
    loading = [r for r in device.having("loading") if r not in victims and not state.stalled(r, now)]
    if len(loading) > 1 or (loading and not _may_overlap(state, loading[0], queue, now)):
        blockers += loading
    return Room(device, model, size, victims, blockers)


def _may_end(state: State, resident: Resident, queue: Queue | None, now: float) -> bool:
    if resident.phase == "idle":
        return resident.queue is None
    return queue is not None and (
        may_preempt(state, resident, queue, now) or may_abort(state, resident, queue, now)
    )


def _may_overlap(state: State, loading: Resident, queue: Queue | None, now: float) -> bool:
    """Loads share one link, so they take turns, except that the top lane waits for no other."""
    model = loading.model
    if model.spec.exclusive or queue is None:
        return False
    if queue.lane == 0 and not any(q.lane == 0 and (q.depth or q is loading.queue) for q in model.queues):
        return True
    # Only on a measurement, and not when overdue: it may have far to go.
    ends = loading.since + (loading.expected or 0.0)
    measured = model.times.load.samples > 0
    return measured and now < ends and state.reached(ends - (ends - loading.since) * (1 - NEARLY_DONE), now)


def _loss(state: State, resident: Resident, queue: Queue | None, now: float) -> float:
    model = resident.model
    loss, usual = worth(state, model, resident.schedule, now), model.usual
    if resident.phase != "idle":
        loss += resident.time_left(now) / state.beat
    if usual is None or len(model.copies) > 1:
        return loss
    queued = sum([q.depth * q.weight for q in model.queues])
    # A higher lane's queue is nearly always empty, so its recent use stands for queued work.
    if (
        queue
        and usual.lane < queue.lane
        and now - model.wanted_at < max(3 * model.gap.value, 20 * state.beat)
    ):
        queued += usual.weight
    return loss + LAST_RESORT * queued


def _cheapest(losses: dict[Resident, float], lacking: int) -> list[Resident]:
    """Residents that free `lacking` bytes, and no more of them than needed.

    It takes them by least loss a byte, then least recent use, and tries each that would be enough
    as the last one.
    """
    best: list[Resident] = []
    taken: list[Resident] = []
    least = math.inf
    for last in sorted(losses, key=lambda r: (losses[r] / max(r.size, 1), r.since)):
        if last.size < lacking:
            taken.append(last)
            lacking -= last.size
            continue
        group, excess = [last], last.size - lacking
        for other in reversed(taken):
            if other.size <= excess:
                excess -= other.size
            else:
                group.append(other)
        if (loss := sum([losses[r] for r in group])) < least:
            best, least = group, loss
    return best
