"""Choosing between devices, this worker's and its peers' alike."""

import heapq
from collections.abc import Iterator

from .eviction import Room, make_room
from .state import Device, Queue, Rank, Resident, Schedule, State, starving

HEARING = 0.005  # time enough for another worker to act, if it is going to
STUCK = 2.0  # a queue unserved for this many load times is copied, whatever its holders say
FROZEN = 1.0  # and sooner, if they say they are idle
DISPLACEMENT = 10.0  # how many load times a victim is taken to stay away
SHARING = 2.0  # a task that starts beside another loses time, and costs the other as much
CHEAP = 0.25  # of its task's run time: a load so short is not worth waiting for a busy device
RIVALS = 8  # devices compared for one load


def holders(queue: Queue) -> list[Resident]:
    return [r for r in queue.model.copies if r.schedule.takes(queue)]


def is_cheap(state: State, queue: Queue) -> bool:
    """Whether any free device is as good for it as one that has its model."""
    several = state.peers or len(state.devices) > 1
    return bool(several) and state.load_time(queue.model) < CHEAP * state.run_guess(queue)


def waits_for_free_device(state: State, device: Schedule, queue: Queue, rank: Rank, now: float) -> bool:
    """Nobody knows which device will be free first, so a cheap queue's task is not given to a busy one.

    It starts beside a lower lane's task only when waiting has cost it as much as that would.
    """
    if starving(rank) or not is_cheap(state, queue) or device.is_free:
        return False
    if not isinstance(device, Device) or not (others := _others(state, device, queue)):
        return False
    if not state.admits(device, queue, now):
        return True
    run = state.run_guess(queue)
    soon = min([_free_in(state, each, now) for each in others]) < SHARING * run
    return soon and not state.reached(queue.since + run, now)


def start_delay(state: State, device: Schedule, queue: Queue, now: float) -> float:
    """How long other work on `device` would hold up a task from `queue`."""
    delay = 0.0
    for r in device.residents.values():
        if r.phase == "running":
            beside = r.queue is not None and queue.lane < r.queue.lane
            delay += min(r.time_left(now), state.run_guess(queue)) if beside else r.time_left(now)
        if r.model is not queue.model and r.phase != "evicting":
            ahead = [q.depth * state.run_guess(q) for q in r.model.queues if q.lane < queue.lane]
            delay += sum(ahead) / len(r.model.copies)
    return delay


def wants_copy(state: State, queue: Queue, held: list[Resident], now: float) -> bool:
    """Whether its holders would take longer over this queue than another load does."""
    model, load = queue.model, state.load_time(queue.model)
    queues, free = [q for q in model.queues if q.lane <= queue.lane], sum([r.schedule.is_free for r in held])
    work = sum([q.depth * state.run_guess(q) for q in queues]) - free * state.run_guess(queue)
    if sum([q.depth for q in queues]) > free and (work >= load * len(held) or is_cheap(state, queue)):
        return True
    occupied = [r for r in held if r.phase == "running" or not state.admits(r.schedule, queue, now)]
    if len(occupied) == len(held) and min([r.schedule.time_left(now) for r in held]) > load:
        return True
    if any(r.phase == "loading" and not r.schedule.peer for r in held):
        return False
    wait = STUCK * load
    if all(r.schedule.peer and r.phase == "idle" and not r.schedule.having("running") for r in held):
        wait = min(wait, FROZEN)
    return state.reached(queue.passed_over_since + wait, now)


def better_rooms(state: State, room: Room, queue: Queue, rank: Rank, now: float) -> Iterator[Room]:
    """The ways in which other devices could do this load at a lower price."""
    name = queue.model.spec.name
    others = [device for device in _others(state, room.device, queue) if name not in device.residents]
    if room.device.is_free and is_cheap(state, queue):
        others = [device for device in others if device.is_free]
    if not others:
        return
    load = state.load_time(queue.model)

    def price(room: Room) -> float:
        wait = max(room.delay(now) + load, start_delay(state, room.device, queue, now))
        fullness = 1 - room.device.free / max(room.device.capacity, 1)  # breaks ties
        if state.binpack:  # an idle device is no better than a busy one
            return DISPLACEMENT * room.cost(state, now) + len(room.victims) + 1 - fullness
        return queue.weight * wait + (DISPLACEMENT * room.cost(state, now) + 0.01 * fullness) * load

    def promise(device: Device) -> tuple[bool, int]:
        fits = state.binpack and device.needs(queue.model) <= device.free
        return fits, -device.free if fits else device.free

    ours = price(room)
    for device in heapq.nlargest(RIVALS, others, key=promise):
        theirs = make_room(state, device, queue.model, queue, rank, now)
        if theirs and price(theirs) < ours * 0.999:
            yield theirs


def is_left_to(state: State, better: Room, queue: Queue, now: float) -> bool:
    """Whether to leave the load to that device. Not for long: a peer may be dead."""
    # A load that lands on the wrong card undoes the packing for as long as the model stays.
    wait = FROZEN if state.binpack and not (better.device.peer or better.victims) else 2 * HEARING
    wait += state.load_time(queue.model) if better.blockers else 0
    return not state.reached(queue.passed_over_since + wait, now)


def runs_better_elsewhere(state: State, resident: Resident, queue: Queue, now: float) -> bool:
    """Whether to leave this queue to devices that will be free before starting here has paid off."""
    if not (state.peers or len(state.devices) > 1) or not resident.takes_turns:
        return False
    if not (delay := start_delay(state, resident.schedule, queue, now)):
        return False
    load, name = state.load_time(queue.model), resident.name
    waits = (
        _free_in(state, device, now) + (0.0 if name in device.residents else load)
        for device in _others(state, resident.schedule, queue)
    )
    sooner = sum(wait < SHARING * delay for wait in waits)
    return sooner >= queue.depth and not state.reached(queue.since + delay, now)


def _others(state: State, own: Schedule, queue: Queue) -> list[Device]:
    return [
        device
        for devices in (state.devices.values(), *state.peers.values())
        for device in devices
        if device is not own and device.takes(queue) and queue.model.spec.name not in device.barred
    ]


def _free_in(state: State, device: Device, now: float) -> float:
    claims = [r.queue for r in device.residents.values() if r.phase != "running" and r.queue]
    return device.time_left(now) + sum([state.run_guess(queue) for queue in claims])
