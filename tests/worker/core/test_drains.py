"""Draining one device of several, played through a whole core."""

import pytest

from celery_gpu.core.device_names import named
from celery_gpu.errors import ConfigurationError
from celery_gpu.units import GIB

from .bench import Bench
from .test_cases import finish


def started(*cards, **options):
    bench = Bench()
    bench.add_ram(100 * GIB)
    bench.model("a", 10, **options)
    return bench, bench.add_worker([bench.device(gib) for gib in cards], alone=False)


def places(worker):
    return [each.where for each in worker.core.residents]


def wait(bench, seconds=30):
    bench.clock.run_until(bench.clock.now + seconds)


@pytest.mark.parametrize("options", [{}, {"in_ram": True}, {"concurrency": 3}, {"max_copies": 1}])
def test_a_running_task_finishes_and_later_ones_go_to_the_other_device(options):
    bench, worker = started(24, 24, **options)
    running = bench.send("batch.a", 20)
    wait(bench, 10)
    [first] = places(worker)
    assert bench.steer(worker, "drain", first) == f"{first} is draining: running tasks will finish first"
    finish(bench, running, *(later := [bench.send("batch.a") for _ in range(50)]))
    wait(bench)
    assert {(job.outcome, len(job.runs)) for job in (running, *later)} == {("SUCCESS", 1)}
    assert len(places(worker)) == 1 and first not in places(worker)


@pytest.mark.parametrize("busy", [False, True])
def test_a_pinned_model_moves_to_the_other_device(busy):
    bench, worker = started(24, 24)
    bench.steer(worker, "pin", "a")
    bench.send("batch.a", 15 if busy else 0.1)
    wait(bench, 10)
    [first] = places(worker)
    bench.steer(worker, "drain", first)
    wait(bench)
    assert [(each.where != first, each.pinned) for each in worker.core.residents] == [(True, True)]


@pytest.mark.parametrize(("cards", "options"), [((24, 8), {}), ((24, 24), {"gpus": 2})])
def test_a_model_that_needs_the_drained_device_waits_and_others_are_told(cards, options):
    bench, worker = started(*cards, **options)
    finish(bench, bench.send("batch.a"))
    bench.steer(worker, "drain", label := bench.devices[0].label)
    job = bench.send("batch.a")
    wait(bench)
    profile = worker.core.peers.profile()
    assert (job.runs, places(worker), profile.models, profile.drained) == ([], [], set(), {"a"})
    assert "it is drained" in str(bench.reasons())
    with pytest.raises(ConfigurationError, match=f"{label} is drained"):
        bench.steer(worker, "load", "a")
    assert bench.steer(worker, "resume", label) == f"{label} is taking work again"
    finish(bench, job)


def test_the_last_device_drains_the_worker_and_one_can_be_resumed_alone():
    bench, worker = started(24, 24)
    first, second = (each.label for each in bench.devices)
    bench.steer(worker, "drain", first)
    assert bench.steer(worker, "drain", second) == f"{second} was its last device, so the worker is drained"
    assert worker.core.queues.drained
    bench.steer(worker, "resume", second)
    finish(bench, *(bench.send("batch.a", 1) for _ in range(50)))
    assert places(worker) == [second]
    assert bench.steer(worker, "resume", second) == f"{second} was not drained"
    assert bench.steer(worker, "resume") == "taking work again"


DEVICES = [("GPU 0", "GPU-7f3a"), ("GPU 1:0", "MIG-11aa"), ("GPU 1:1", "MIG-11bb"), ("GPU 10", "GPU-0c")]


@pytest.mark.parametrize(
    ("name", "positions"), [("0", [0]), (" gpu0 ", [0]), ("1", [1, 2]), ("GPU 1:1", [2]), ("gpu-7F", [0])]
)
def test_a_device_is_named_as_people_type_it(name, positions):
    assert named(name, DEVICES) == positions


@pytest.mark.parametrize(("name", "count"), [("2", "no"), (" ", "no"), ("GPU", "more than one")])
def test_a_name_that_fits_no_device_or_several_is_refused(name, count):
    with pytest.raises(ConfigurationError, match=f"There is {count} device"):
        named(name, DEVICES)
