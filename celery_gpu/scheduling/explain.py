"""Why a queue waits, in one sentence, which comes from the checks that the policy itself makes."""

from collections.abc import Container
from enum import IntEnum, auto

from ..units import format_duration, format_size
from .eviction import make_room, protected
from .loading import Plan, look_ahead, patient_until
from .placement import holders, wants_copy
from .specs import QueueKey
from .state import Device, Queue, Resident, Schedule, State, starving


class _Prospect(IntEnum):
    """Of a queue on one device, best first. Only the best is told."""

    RUNS = auto()
    LOADING = auto()
    RESIDENT = auto()
    LOADS_NEXT = auto()
    LOADS_LATER = auto()
    NO_ROOM = auto()
    BARRED = auto()
    CLOSED = auto()


type _Reason = tuple[_Prospect, str]


def explain(state: State, now: float, only: Container[QueueKey] | None) -> dict[QueueKey, str]:
    plans: dict[Schedule, Plan | None] = {
        device: look_ahead(state, device, now).plan for device in state.devices.values()
    }
    return {
        queue.key: _why(state, queue, plans, now)
        for lane in state.waiting
        for queue in lane
        if only is None or queue.key in only
    }


def _why(state: State, queue: Queue, plans: dict[Schedule, Plan | None], now: float) -> str:
    name, model = queue.model.spec.name, queue.model
    devices, held = state.devices.values(), holders(queue)
    if not devices:
        return f"{name} can't load: this worker has no device."
    largest = max(devices, key=lambda device: device.capacity - device.context)
    if model.spec.takes_turns and largest.needs(model) > largest.capacity:
        return (
            f"{name} needs {format_size(largest.needs(model))}, so it never fits here: "
            f"the largest budget is {format_size(largest.capacity)}, on {_title(largest)}."
        )
    if serving := [_title(r.schedule) for r in held if r.phase == "running" and r.queue is queue]:
        where = " and ".join(serving) if len(serving) <= 2 else f"{len(serving)} devices"
        return f"Earlier tasks from this queue are running on {where}."
    schedules = [r.schedule for r in held]
    if model.spec.takes_turns and (not held or wants_copy(state, queue, held, now)):
        schedules = [device for device in devices if device.needs(model) <= device.capacity]
    reasons = (_on(state, queue, each, plans.get(each), now) for each in schedules)
    return min(reasons, key=lambda reason: reason[0], default=(None, ""))[1]


def _on(state: State, queue: Queue, device: Schedule, plan: Plan | None, now: float) -> _Reason:
    name, where = queue.model.spec.name, _title(device)
    if device.closed:
        return _Prospect.CLOSED, f"{where} takes no work: {device.closed.rstrip('.')}."
    sets = (r for r in device.residents.values() if state.stands_in(r, queue.model, now))
    if resident := device.residents.get(name) or next(sets, None):
        if resident.phase in ("loading", "evicting"):
            prospect = _Prospect.LOADING if resident.phase == "loading" else _Prospect.LOADS_LATER
            return prospect, f"On {where}, {_doing(resident, now)}."
        if resident.phase == "running":
            return _Prospect.RESIDENT, f"On {where}, {_doing(resident, now)}."
        if running := device.having("running"):
            return (
                _Prospect.RESIDENT,
                f"{name} waits for its turn on {where}, where {_all_doing(running, now)}.",
            )
        if plan and resident in plan.room.victims:
            return (
                _Prospect.LOADS_LATER,
                f"{name} is about to leave {where}, to make room for {plan.queue.model.spec.name}.",
            )
        return _Prospect.RUNS, f"{name} is about to run on {where}."
    assert isinstance(device, Device)  # any other schedule holds its one resident
    if name in device.barred:
        return (
            _Prospect.BARRED,
            f"{name} is not loaded on {where} for now: {device.barred[name].rstrip('.')}.",
        )
    return _unloaded(state, queue, device, plan, now)


def _unloaded(state: State, queue: Queue, device: Device, plan: Plan | None, now: float) -> _Reason:
    name, model, where = queue.model.spec.name, queue.model, _title(device)
    rank = state.rank(device, queue, now)
    needed = "a device to itself" if model.spec.exclusive else format_size(device.needs(model))
    short = f"{name} needs {needed}, but {where} has {format_size(max(0, device.free))} free"
    roomy = device.needs(model) <= device.free and not model.spec.exclusive
    if roomy:
        short = f"{name} waits to load on {where}"
        short += f", {device.crowded}" if device.crowded else ""

    room = make_room(state, device, model, queue, rank, now)
    if room is None:
        causes = [f"{_sized(r)} is pinned" for r in device.pinned]
        if device.outside and not roomy:
            causes.insert(0, f"other processes hold {format_size(device.outside)}")
        if device.needs(model) <= device.reach:
            kept = [r for r in device.residents.values() if protected(state, r, rank, now)]
            causes += [f"{_sized(r)} has waiting tasks that go first" for r in kept if not r.model.spec.pin]
            causes += [
                f"{_sized(r)} runs a task that waits for another" for r in device.having("running") if r.waits
            ]
        return _Prospect.NO_ROOM, f"{short}: {'; '.join(causes)}."
    if room.blockers:
        return _Prospect.LOADS_LATER, f"{short}: {_all_doing(list(dict.fromkeys(room.blockers)), now)}."
    until = patient_until(state, room, queue, bool(holders(queue)), now)
    if until > now and not starving(rank):
        victims = " and ".join(map(_sized, room.victims))
        left = format_duration(min(until, queue.since + queue.starve_after) - now)
        put_off = f"the load would evict {victims}, in steady use, so it is put off for about {left}"
        return _Prospect.LOADS_LATER, f"{short}: {put_off}."
    waits = f"{name} waits to load on {where}"
    if plan and plan.queue is not queue:
        return _Prospect.LOADS_LATER, f"{waits}: {plan.queue.key.model} ({plan.queue.key.lane}) goes first."
    if now < model.load_after:
        return _Prospect.LOADS_LATER, f"{waits}: another worker has just taken the load or the memory."
    if running := device.having("running"):
        return _Prospect.LOADS_LATER, f"{waits}, where {_all_doing(running, now)}."
    return _Prospect.LOADS_NEXT, f"{name} is about to load."


def _title(device: Schedule) -> str:
    return f"{device.name} of {device.peer}" if device.peer else device.name


def _sized(resident: Resident) -> str:
    return f"{resident.name} ({format_size(resident.size)})"


def _all_doing(residents: list[Resident], now: float) -> str:
    return "; ".join(_doing(resident, now) for resident in residents)


def _doing(resident: Resident, now: float) -> str:
    if resident.phase == "evicting":
        return f"{_sized(resident)} is being evicted"
    if resident.phase == "idle":
        return f"{_sized(resident)} has a claimed task to run"
    lane = f" in {resident.queue.key.lane}" if resident.queue else ""
    action = "is loading" if resident.phase == "loading" else f"is running a task{lane}"
    spent, expected = now - resident.since, resident.expected
    if expected is not None and spent < expected:
        return f"{_sized(resident)} {action}, about {format_duration(expected - spent)} left"
    return f"{_sized(resident)} {action}, for {format_duration(spent)} so far"
