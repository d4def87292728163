"""Replaying requests on simulated workers, which have the real worker's core."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core import headers
from ..hosting import Traits
from ..models.model import GpuModel
from ..scheduling import LaneSpec, ModelSpec, QueueKey
from ..units import MIB
from ..worker.simulated.broker import Message, Task
from ..worker.simulated.world import World

_TASKS = {False: Task(), True: Task("preemptible task", preemptible=True)}


@dataclass(frozen=True)
class Request:
    at: float
    model: str
    lane: str
    run: float
    preemptible: bool = False


@dataclass(frozen=True)
class SimulatedModel:
    spec: ModelSpec
    load: float
    upload: float | None = None  # the part of that which is left once it is in RAM, if it can be kept there


@dataclass(frozen=True)
class Fleet:
    cards: Sequence[int]  # the memory of each
    one_worker: bool = False  # one worker drives all the cards, rather than one each
    headroom: int = 512 * MIB
    context: int = 512 * MIB
    ram: int = 1 << 50  # the budget for copies in RAM


@dataclass
class Outcome:
    """`waits` has one entry per request: from sending to the result, less its own compute."""

    waits: list[float | None]  # None if it never ran
    reasons: dict[QueueKey, str] = field(default_factory=dict)  # for those
    loads: int = 0
    preemptions: int = 0
    makespan: float = 0.0
    busy: float = 0.0  # the share of all cards' time that was spent computing


def simulate(
    requests: Sequence[Request], models: Sequence[SimulatedModel], lanes: Sequence[LaneSpec], fleet: Fleet
) -> Outcome:
    """Replay `requests` until all have finished, or those left can never run."""
    world = World(lanes)
    populate(world, models, fleet)
    return replay(world, requests)


def populate(world: World, models: Sequence[SimulatedModel], fleet: Fleet) -> None:
    world.models = {each.spec.name: declared(each.spec, in_ram=each.upload is not None) for each in models}
    world.load_seconds = {each.spec.name: each.load for each in models}
    world.upload_seconds = {each.spec.name: each.upload for each in models if each.upload is not None}
    if world.upload_seconds:
        world.add_ram(fleet.ram)
    devices = [
        world.add_device(f"GPU {index}", memory - fleet.headroom, fleet.context)
        for index, memory in enumerate(fleet.cards)
    ]
    for group in [devices] if fleet.one_worker else [[each] for each in devices]:
        world.add_worker(group)


def replay(world: World, requests: Sequence[Request]) -> Outcome:
    clock, broker = world.clock, world.broker
    messages = [
        Message(QueueKey(each.lane, each.model), each.run, _TASKS[each.preemptible]) for each in requests
    ]
    for request, message in zip(requests, messages, strict=True):
        clock.at(request.at, broker.send, message)
    last = max((each.at for each in requests), default=0.0)
    clock.run_until(last)
    while broker.unfinished and clock.step():
        pass
    ended = [each.ended for each in messages if each.outcome]
    outcome = Outcome(
        [
            it.ended - each.at - each.run if it.outcome else None
            for each, it in zip(requests, messages, strict=True)
        ],
        world.workers[0].core.reasons({each.key for each in messages if not each.outcome}),
        world.records["loaded"],
        sum(each.mark(headers.PREEMPTIONS) for each in messages),
        max(ended, default=0.0),
    )
    if outcome.makespan:
        outcome.busy = (
            sum(each.compute.busy for each in world.devices) / len(world.devices) / outcome.makespan
        )
    return outcome


def declared(spec: ModelSpec, *, in_ram: bool = False) -> GpuModel[Any]:
    return GpuModel(
        spec.family or spec.name, spec.size, auto=False, gpus=1, keep_alive=spec.keep_alive, pin=spec.pin,
        preload=spec.preload, cache=spec.cache, load_timeout=0, concurrency=1, max_copies=None,
        cpu_fallback=None, where=(), files="", traits=Traits(read=str if in_ram else None),
        loader=lambda device: None, variants=None,
    )  # fmt: skip
