"""The policy's promises, checked at every step of random and of hostile traces."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_gpu.scheduling import LaneSpec, ModelSpec, QueueKey
from celery_gpu.simulation import Fleet, Request, SimulatedModel
from celery_gpu.simulation.replay import populate, replay
from celery_gpu.units import GIB
from celery_gpu.worker.core.instructions import StartLoad, Submit
from tests.scheduling.bench import LANES

from .bench import Bench

ORDER = [lane.name for lane in LANES]


class Watched(Bench):
    def __init__(self, requests, models, lanes, fleet):
        super().__init__(lanes)
        self.requests, self.fleet = requests, fleet
        populate(self, models, fleet)

    def run(self):
        return replay(self, self.requests)

    def _check_promises(self, worker, instruction):
        super()._check_promises(worker, instruction)
        assert self.events < 300 * (len(self.requests) + 10), "the policy is going round in circles"
        now = self.clock.now
        match instruction:
            case Submit(resident, [call, *_]) if not call.load_seconds and resident.since == now:
                lane = resident.queue.lane
                for other in resident.schedule.having("running"):
                    if other is not resident and other.queue.lane <= lane:
                        assert now >= other.since + self.lanes[lane].starve_after
            case StartLoad(resident):
                loads = [each for each in resident.schedule.having("loading") if each is not resident]
                assert sum(now < each.since + 3 * each.expected for each in loads) <= 1


def model(name, gib, load=10.0, **options):
    return SimulatedModel(ModelSpec(name, gib * GIB, **options), load)


@st.composite
def worlds(draw, pins=False):
    models = [
        model(
            f"m{index}",
            draw(st.sampled_from([1, 4, 8, 15, 22, 30])),
            draw(st.sampled_from([0.0, 1.0, 20.0])),
            keep_alive=draw(st.sampled_from([0, 5, 600, math.inf])),
            pin=pins and draw(st.booleans()),
            preload=draw(st.booleans()),
            cache=draw(st.sampled_from([True, True, True, False])),
        )
        for index in range(draw(st.integers(1, 6)))
    ]
    rng, span = random.Random(draw(st.integers(0, 1000))), draw(st.sampled_from([0, 30, 1000]))
    requests = [
        Request(
            rng.uniform(0, span),
            rng.choice(models).spec.name,
            rng.choice(ORDER),
            rng.choice([0, 0.005, 1, 1, 10, 200]),
            preemptible=rng.random() < 0.3,
        )
        for _ in range(draw(st.integers(1, 60)))
    ]
    cards = draw(st.lists(st.sampled_from([10 * GIB, 24 * GIB]), min_size=1, max_size=3))
    return Watched(requests, models, LANES, Fleet(cards, one_worker=draw(st.booleans())))


seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@seeded
@given(worlds())
def test_every_task_that_fits_a_card_runs_within_the_budget(world):
    outcome = world.run()
    room = max(device.total for device in world.devices) - world.fleet.context
    for request, wait in zip(world.requests, outcome.waits, strict=True):
        assert (wait is not None) == (world.models[request.model].vram <= room)


@seeded
@given(worlds(pins=True))
def test_with_pins_every_task_runs_or_waits_with_a_reason(world):
    outcome = world.run()
    for request, wait in zip(world.requests, outcome.waits, strict=True):
        if wait is None:
            reason = outcome.reasons[QueueKey(request.lane, request.model)]
            assert "can never run" in reason or "is pinned" in reason


def stream(name, lane, every, run, until=3000):
    return [Request(index * every, name, lane, run) for index in range(int(until / every))]


FLOODS = {
    "its own model": stream("victim", "realtime", 0.9, 1),
    "a model beside it": stream("small", "realtime", 0.9, 1),
    "a model in its place": stream("big", "realtime", 0.9, 1),
    "a trickle in its place": stream("big", "realtime", 3, 0.1),
    "its own lane": stream("big", "batch", 0.9, 1),
    "two that overlap": stream("half", "interactive", 6, 7) + stream("other", "realtime", 5, 3),
    "two that swap": stream("big", "realtime", 8, 1) + stream("rival", "realtime", 7, 1),
    "others that starve": [
        *stream("half", "realtime", 0.9, 1),
        *stream("half", "interactive", 10, 20),
        *stream("other", "interactive", 10, 20),
    ],
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_batch_task_is_served_soon_after_it_starves_whatever_the_flood(flood):
    sizes = {"victim": 20, "small": 1, "big": 20, "rival": 20, "half": 10, "other": 10}
    requests = [Request(100, "victim", "batch", 1), *FLOODS[flood]]
    outcome = Watched(requests, [model(*each) for each in sizes.items()], LANES, Fleet([24 * GIB])).run()
    assert outcome.waits[0] < 600 * 2


def test_rescues_take_at_most_a_tenth_of_a_flooded_device():
    lanes = [LaneSpec("realtime", 30), LaneSpec("interactive", 30), LaneSpec("batch", 5)]
    requests = [Request(0, "a", "realtime", 1)] * 1000 + [Request(0, "b", "batch", 10)] * 100
    outcome = Watched(requests, [model("a", 4, 1), model("b", 4, 1)], lanes, Fleet([24 * GIB])).run()
    flood_ends = max(outcome.waits[:1000])
    assert 5 <= sum(wait < flood_ends for wait in outcome.waits[1000:]) <= flood_ends / 100 + 1


def test_a_backlog_loads_each_model_once_and_mostly_during_compute():
    models = [model(f"m{index}", 10) for index in range(6)]
    requests = [Request(0, f"m{index % 6}", "batch", 1) for index in range(120)]
    outcome = Watched(requests, models, LANES, Fleet([24 * GIB])).run()
    assert outcome.loads == 6
    assert outcome.makespan < 120 + 2 * 10  # with no overlap, 120 + 6 * 10


@pytest.mark.parametrize("one_worker", [False, True])
def test_one_message_causes_one_load_however_many_cards_are_idle(one_worker):
    requests = [Request(5 + 30 * index, "a", "realtime", 1) for index in range(10)]
    outcome = Watched(requests, [model("a", 8)], LANES, Fleet([24 * GIB] * 4, one_worker)).run()
    assert outcome.loads == 1


@pytest.mark.parametrize("one_worker", [False, True])
def test_a_hot_model_spreads_to_every_card(one_worker):
    requests = [Request(0, "a", "batch", 1)] * 400
    outcome = Watched(requests, [model("a", 8)], LANES, Fleet([24 * GIB] * 4, one_worker)).run()
    assert outcome.loads == 4
    assert outcome.makespan < 400 / 4 + 3 * 10
