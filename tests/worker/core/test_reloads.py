"""Reloads, played through a whole core."""

import itertools

import pytest

from celery_gpu.units import GIB

from .bench import Bench
from .test_cases import finish
from .test_sets import names


def loaded(cards, in_ram=False, **options):
    bench = Bench()
    bench.add_ram(100 * GIB)
    bench.model("a", 10, 5.0, in_ram, load_timeout=20, **options)
    bench.model("b", 10)
    worker = bench.add_worker([bench.device(gib) for gib in cards], alone=False)
    finish(bench, bench.send("batch.a"))
    return bench, worker


def under_traffic(bench, worker):
    """The reload, and tasks from before it until after it."""
    jobs = [bench.send("realtime.a", 0.1, at=bench.clock.now + step / 4) for step in range(100)]
    reload = bench.reload(worker, "a")
    finish(bench, *jobs)
    assert {(job.outcome, len(job.runs)) for job in jobs} == {("SUCCESS", 1)}
    return reload, jobs


def longest_gap(jobs):
    return max(later.started - job.started for job, later in itertools.pairwise(jobs))


@pytest.mark.parametrize("options", [{}, {"in_ram": True}, {"gpus": 2}, {"concurrency": 3}, {"pin": True}])
def test_where_there_is_room_the_old_copy_serves_until_the_new_one_has_loaded(options):
    bench, worker = loaded([24] * options.get("gpus", 1), **options)
    reload, jobs = under_traffic(bench, worker)
    versions = [job.weights["a"] for job in jobs]
    assert (reload.state, versions[0], versions[-1], versions) == ("done", 0, 1, sorted(versions))
    assert longest_gap(jobs) < 0.3
    assert [(each.name, each.pinned) for each in worker.core.residents] == [("a", "pin" in options)]


@pytest.mark.parametrize(("in_ram", "pause"), [(False, 5.5), (True, 1.0)])
def test_with_no_room_tasks_wait_only_for_the_load(in_ram, pause):
    bench, worker = loaded([16], in_ram)
    reload, jobs = under_traffic(bench, worker)
    assert (reload.state, jobs[-1].weights, longest_gap(jobs) < pause) == ("done", {"a": 1}, True)


@pytest.mark.parametrize(("card", "in_ram"), [(24, False), (24, True), (16, True)])
@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "no such file"), ("crash", "signal 11"), ("hang", "20 s")]
)
def test_if_the_new_weights_fail_the_old_ones_stay(card, in_ram, fault, cause):
    bench, worker = loaded([card], in_ram)
    bench.load_faults["a"] = [fault]
    reload, jobs = under_traffic(bench, worker)
    assert {job.weights["a"] for job in jobs} == {0}
    assert (reload.state, cause in reload.detail, "The old weights stay" in reload.detail) == (
        "failed",
        True,
        True,
    )
    assert not worker.core.catalog.entries["a"].breakers
    bench.stop()


def only_in_ram(**options):
    """`b` has taken the card, and has a backlog that outlasts the reload."""
    bench, worker = loaded([16], in_ram=True, **options)
    finish(bench, bench.send("batch.b"))
    assert names(worker) == ["b"]
    return bench, worker, [bench.send("batch.b", 1) for _ in range(200)]


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"max_copies": 1}])
def test_a_model_that_is_only_in_ram_is_tried_on_a_busy_device(options):
    bench, worker, backlog = only_in_ram(**options)
    reload = bench.reload(worker, "a")
    bench.run(lambda: reload.state != "running")
    assert (reload.state, backlog[-1].outcome) == ("done", "")
    finish(bench, job := bench.send("batch.a"), *backlog)
    assert (job.weights, {(each.outcome, len(each.runs)) for each in backlog}) == ({"a": 1}, {("SUCCESS", 1)})
    bench.stop()


@pytest.mark.parametrize("fault", ["raise", "crash", "hang"])
def test_weights_that_are_only_in_ram_stay_if_the_new_ones_fail_on_a_device(fault):
    bench, worker, _ = only_in_ram()
    bench.load_faults["a"] = [fault]
    reload = bench.reload(worker, "a")
    bench.run(lambda: reload.state != "running")
    assert (reload.state, "The old weights stay in RAM" in reload.detail) == ("failed", True)
    finish(bench, job := bench.send("realtime.a"))
    assert (job.outcome, job.weights) == ("SUCCESS", {"a": 0})


@pytest.mark.parametrize("command", [("drain",), ("unload", "a")])
def test_a_reload_stops_waiting_for_room_when_there_is_nothing_left_to_try(command):
    bench, worker = loaded([16], in_ram=True)
    long = bench.send("batch.b", 500)
    bench.run(lambda: long.runs)
    reload = bench.reload(worker, "a")
    bench.run(lambda: "waits for room" in reload.detail)
    bench.steer(worker, *command)
    bench.run(lambda: reload.state == "done")
    assert long.outcome == ""
    finish(bench, long)
    bench.stop()


def test_a_reload_that_has_no_device_to_try_on_fails_and_keeps_the_old_weights():
    bench, worker, _ = only_in_ram()
    bench.steer(worker, "pin", "b")
    reload = bench.reload(worker, "a")
    bench.run(lambda: reload.state != "running")
    assert (reload.state, "can't be tried, since pinned models" in reload.detail) == ("failed", True)
    bench.steer(worker, "unpin", "b")
    finish(bench, job := bench.send("realtime.a"))
    assert job.weights == {"a": 0}


def test_a_trial_gets_its_turn_beside_endless_work_of_the_top_lane():
    bench, worker = loaded([16], in_ram=True)
    backlog = [bench.send("realtime.b", 1) for _ in range(200)]
    bench.run(lambda: backlog[0].outcome)
    reload = bench.reload(worker, "a")
    bench.run(lambda: reload.state != "running")
    assert (reload.state, "is reloaded in RAM" in reload.detail, backlog[130].outcome) == ("done", True, "")


def test_a_reload_says_when_an_operator_has_dropped_the_old_weights_during_its_trial():
    bench, worker, _ = only_in_ram()
    bench.load_faults["a"] = ["hang"]
    reload = bench.reload(worker, "a")
    bench.run(lambda: "are loading" in reload.detail)
    bench.steer(worker, "unload", "a")
    bench.run(lambda: reload.state == "failed")
    assert reload.detail.endswith("The old weights are no longer in RAM.")


def test_an_idle_model_makes_room_for_the_second_copy():
    bench, worker = loaded([24])
    finish(bench, bench.send("batch.b"))
    _, jobs = under_traffic(bench, worker)
    assert (names(worker), longest_gap(jobs) < 0.3) == (["a"], True)


@pytest.mark.parametrize(("card", "kept"), [(40, ["a+b", "a+c"]), (35, ["a+b"])])
def test_another_holder_of_the_old_weights_makes_room_last_and_is_named(card, kept):
    bench = Bench()
    for name, gib in {"a": 6, "b": 6, "c": 6, "other": 8}.items():
        bench.model(name, gib)
    sets = [bench.combine("a", "b"), bench.combine("a", "c")]
    worker = bench.add_worker([bench.device(card)], alone=False)
    for name in (*sets, "other"):
        finish(bench, bench.send(f"batch.{name}"))
    bench.load_faults["a+b"] = ["raise"]
    reload = bench.reload(worker, "a")
    bench.run(lambda: reload.state == "failed")
    assert [name for name in names(worker) if name != "other"] == kept
    assert ("but not those of a+c" in reload.detail) == (len(kept) == 1)


def test_a_running_task_ends_on_the_old_weights():
    bench, worker = loaded([24])
    long = bench.send("batch.a", 30)
    bench.run(lambda: long.runs)
    reload = bench.reload(worker, "a")
    finish(bench, urgent := bench.send("realtime.a", at=bench.clock.now + 6))
    assert (urgent.weights, long.outcome, reload.state) == ({"a": 1}, "", "running")
    bench.run(lambda: reload.state == "done")
    assert (long.outcome, len(long.runs), long.weights) == ("SUCCESS", 1, {"a": 0})
