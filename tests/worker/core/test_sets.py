"""Sets of models, played through a whole core."""

import random

import pytest

from celery_gpu.scheduling import QueueKey

from .bench import Bench, Job
from .test_cases import finish, forecast
from .test_random_events import SEEDS, arrivals


def build(cards=(24,), **changes):
    bench = Bench()
    devices = [bench.device(gib) for gib in cards]
    for name, gib in {"a": 6, "b": 8, "c": 12}.items():
        bench.model(name, gib, **changes.get(name, {}))
    bench.combine("a", "b"), bench.combine("a", "c")
    return bench, bench.add_worker(devices, alone=False)


def names(worker):
    return sorted(each.name for each in worker.core.residents if each.staying)


@pytest.mark.parametrize("cards", [[16], [48], [48, 48]])
def test_tasks_for_a_set_and_for_its_models_need_one_load(cards):
    bench, worker = build(cards)
    for queue in ["batch.a+b", "realtime.a", "batch.b"] * 5:
        finish(bench, bench.send(queue))
    assert (names(worker), bench.records["loaded"]) == (["a+b"], 1)


def test_a_set_waits_for_its_models_running_task_and_replaces_that_copy():
    bench, worker = build([48])
    first = bench.send("batch.a", 5)
    both = bench.send("batch.a+b", at=2)
    bench.run(lambda: "a+b" in names(worker))
    assert (first.outcome, names(worker)) == ("SUCCESS", ["a+b"])
    finish(bench, both)


def test_a_flood_for_one_model_does_not_keep_its_set_out():
    bench, _ = build()
    for _ in range(200):
        bench.send("batch.a", 0.5)
    finish(bench, both := bench.send("batch.a+b", at=3))
    assert both.started < 10


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_set_that_cannot_load_costs_its_models_nothing_lasting(fault):
    bench, _ = build([16])
    finish(bench, bench.send("batch.a"))
    bench.load_faults["a+b"] = [fault] * 5
    bench.send("batch.a+b")
    finish(bench, alone := bench.send("realtime.a", at=bench.clock.now + 0.5))
    assert (alone.outcome, alone.ended < 15) == ("SUCCESS", True)


@pytest.mark.parametrize(("parent", "child"), [("a+b", "a"), ("a", "a+b")])
def test_a_task_may_wait_for_one_that_shares_a_model_with_it(parent, child):
    bench, _ = build([48])
    finish(bench, bench.send(f"batch.{parent}", child=Job(QueueKey("batch", child), 0.1)))
    assert bench.clock.now < 15


def test_a_set_takes_over_a_pin_and_hands_it_back_when_its_other_model_is_in_the_way():
    bench, worker = build([20], a={"pin": True, "preload": True})
    bench.run(lambda: bench.records["loaded"])
    for queue, held in [("a+b", ["a+b"]), ("c", ["a", "c"]), ("a+c", ["a+c"]), ("a+b", ["a+b"])]:
        finish(bench, bench.send(f"batch.{queue}"))
        bench.clock.run_until(bench.clock.now + 5)
        assert names(worker) == held
        assert [each.name for each in worker.core.residents if each.pinned] == held[:1]
    assert bench.clock.now < 40


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
def test_a_pinned_model_starves_nothing_from_inside_a_set_and_is_there_at_the_end(seed):
    rng = random.Random(seed)
    bench, worker = build([20] * rng.choice([1, 2]), a={"pin": True, "preload": True})
    jobs = arrivals(bench, rng)
    for _ in range(3):
        bench.clock.at(rng.uniform(0, 20), bench.reload, worker, rng.choice(list(bench.models)))
    bench.clock.run_until(25)
    bench.run(limit=500)
    bench.clock.run_until(bench.clock.now + 10)
    assert {job.outcome for job in jobs} == {"SUCCESS"}
    assert any(each.pinned and each.ready and each.name.startswith("a") for each in worker.core.residents)


def test_a_set_counts_as_a_copy_of_each_of_its_models():
    bench, worker = build([24, 24], a={"max_copies": 1})
    jobs = [bench.send(f"batch.{queue}", 1.0) for queue in ["a", "a+b", "a+c"] * 10]
    while not all(job.outcome for job in jobs):
        bench.clock.step()
        assert len(names(worker)) <= 1


def test_there_is_an_expected_start_for_a_models_task_behind_its_sets():
    bench, worker = build()
    for queue in ["batch.a+b"] * 3 + ["batch.a"] * 3:
        finish(bench, bench.send(queue, 0.5))
    worker.core.paces.remember()
    for _ in range(4):
        bench.send("realtime.a+b", 0.5)
    job = bench.send("batch.a", 0.5, at=bench.clock.now + 0.1)
    bench.clock.run_until(began := bench.clock.now + 0.2)
    expected = forecast(worker, "batch.a", 0)
    finish(bench, job)
    assert expected == pytest.approx(job.started - began, abs=0.3)
