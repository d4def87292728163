"""What a device does unasked: unloading idle models, and loading ahead of demand."""

from ..units import format_duration
from .decisions import Evict, Load
from .eviction import make_room, worth
from .state import LAST, Device, Model, Schedule, State

WARM_ARRIVALS = 3  # fewer say nothing about demand
WARM_WORTH = 0.005  # the least waiting that a warmed copy must save each second
WARM_MARGIN = 2.0  # over what it displaces, so that two models don't trade places for ever
WARM_EVERY = 0.2  # of a typical load time


def expired(state: State, schedule: Schedule, now: float) -> Evict | None:
    for resident in schedule.residents.values():
        spec = resident.model.spec
        if resident.phase != "idle" or resident.queue or resident.pinned:
            continue
        if resident.used and not spec.cache:
            return Evict(resident, "it is not cached")
        if any(queue.depth and schedule.takes(queue) for queue in resident.model.queues):
            continue
        if state.reached(resident.since + (spec.keep_alive if spec.cache or spec.preload else 0), now):
            return Evict(resident, f"idle for {format_duration(now - resident.since)}")
    return None


def preload(state: State, device: Device, now: float) -> Load | None:
    """Only into free memory, on the device that has the most, or with `binpack` the least."""
    if not state.preloads or not all(state.stalled(r, now) for r in device.having("loading")):
        return None
    for model in state.preloads:
        size = _room_is_free(state, device, model, now)
        sign = -1 if state.binpack else 1
        better = (d for d in state.devices.values() if not d.closed and sign * d.free > sign * device.free)
        if size and not any(_room_is_free(state, other, model, now) for other in better):
            return Load(device.name, model.spec.name, size, (), None, "preload")
    return None


def warm(state: State, device: Device, now: float) -> Load | None:
    """A further copy of a model in demand whose holders are often busy, in place of spare ones."""
    if state.binpack or not (state.peers or len(state.devices) > 1) or device.warmed_for == state.news:
        return None
    if not state.reached(device.warm_after, now):
        return None
    if any(r.phase in ("loading", "evicting") for r in device.residents.values()):
        return None
    gains = {
        model: worth(state, model, device, now)
        for model in state.recent
        if model.copies and _may_load(state, device, model, now) and _may_warm(model, now)
    }
    for model in sorted(gains, key=lambda model: -gains[model] / max(1, device.needs(model)))[:3]:
        room = make_room(state, device, model, None, LAST, now) if gains[model] > WARM_WORTH else None
        if not room or room.blockers or room.cost(state, now) * WARM_MARGIN >= gains[model]:
            continue
        if all(len(r.model.copies) > 1 for r in room.victims):
            victims = tuple(room.victims)
            return Load(device.name, model.spec.name, room.size, victims, None, "warming: it is in demand")
    if gains:
        device.warm_after, device.warmed_for = now + WARM_EVERY * state.beat, state.news
    return None


def _may_load(state: State, device: Device, model: Model, now: float) -> bool:
    if model.spec.name in device.residents or model.spec.name in device.barred or not model.spec.takes_turns:
        return False
    return state.reached(max(model.load_after, model.unclaimed_load_after), now)


def _room_is_free(state: State, device: Device, model: Model, now: float) -> int:
    """The size to load it with, or 0 if anything would have to go."""
    if device.needs(model) > device.free or not _may_load(state, device, model, now):
        return 0
    room = make_room(state, device, model, None, LAST, now)
    return room.size if room and not (room.victims or room.blockers) else 0


def _may_warm(model: Model, now: float) -> bool:
    spec = model.spec
    if spec.pin or spec.exclusive or not spec.cache or now >= model.wanted_at + spec.keep_alive:
        return False
    if not model.copies or any(r.phase == "loading" for r in model.copies):
        return False
    return sum([queue.arrivals for queue in model.queues]) >= WARM_ARRIVALS
