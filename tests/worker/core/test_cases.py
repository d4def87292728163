"""Single situations, played through a whole core."""

import functools
import math
import random
from dataclasses import replace

import pytest

from celery_gpu.errors import DeviceError
from celery_gpu.ledger import Ledger, Waiter
from celery_gpu.models.model import no_model
from celery_gpu.scheduling import QueueKey
from celery_gpu.units import GIB
from celery_gpu.worker.core import events
from celery_gpu.worker.core.entry import Found
from celery_gpu.worker.core.instructions import GiveUp, Release, Tell, Wait
from celery_gpu.worker.telemetry.forecast import Forecast

from .bench import Bench, Job


def one_worker(*cards, **models):
    bench = Bench()
    devices = [bench.device(gib) for gib in cards]
    for name, options in models.items():
        bench.model(name, **options)
    return bench, bench.add_worker(devices, alone=False)


def finish(bench, *jobs):
    bench.run(lambda: all(job.outcome for job in jobs))


def test_a_locked_ledger_holds_up_loads_but_not_resident_models():
    bench, _ = one_worker(24, warm={"gib": 4}, cold={"gib": 4})
    finish(bench, bench.send("batch.warm"))
    bench.lock_ledger(bench.devices[0], 2.0)
    began, cold, warm = (
        bench.clock.now,
        bench.send("realtime.cold"),
        bench.send("realtime.warm", at=bench.clock.now + 1),
    )
    finish(bench, cold, warm)
    assert warm.started - began == pytest.approx(1.0, abs=0.005)
    assert cold.started - began > 2.0


@pytest.mark.parametrize("seed", range(10))
def test_short_calls_that_are_taken_back_during_slow_handlers_all_run_once(seed):
    bench, _ = one_worker(24, a={"gib": 4})
    finish(bench, *(bench.send("batch.a", 0.001) for _ in range(20)))
    bench.handler_seconds = functools.partial(random.Random(seed).choice, [0.001, 0.03, 0.06])
    finish(bench, *(jobs := [bench.send("batch.a", 0.001) for _ in range(200)]))
    assert {len(job.runs) for job in jobs} == {1}


@pytest.mark.parametrize("in_ram", [False, True])
@pytest.mark.parametrize("locked", [False, True])
def test_a_waiter_costs_no_more_evictions_than_it_needs(in_ram, locked):
    def release_and_lock(instruction):
        release(instruction)
        bench.lock_ledger(device, 0.1 * locked)

    bench = Bench()
    device = bench.device(24)
    bench.add_ram(100 * GIB)
    for name in "abc":
        bench.model(name, 7, in_ram=in_ram)
    handlers = bench.add_worker([device], alone=False).driver.handlers
    release, handlers[Release] = handlers[Release], release_and_lock
    for name in "abc":
        finish(bench, bench.send(f"batch.{name}"))
    waiter = Waiter([Ledger(device.folder, device, None)], 7 * GIB, rank=0, label="another program")
    bench.clock.run_until(bench.clock.now + 0.8)
    assert waiter.try_reserve(0)
    assert bench.records["evicted"] == 1


def test_one_models_stuck_handler_does_not_keep_a_broken_models_tasks_from_failing():
    def stuck_for_a(question):
        bench.broker.end(question.job, "FAILURE") if question.job.key.model == "a" else give_up(question)

    bench, worker = one_worker(24, a={"gib": 2}, b={"gib": 2})
    give_up, worker.driver.handlers[GiveUp] = worker.driver.handlers[GiveUp], stuck_for_a
    bench.load_faults = {"a": ["raise"], "b": ["raise"] * 999}
    finish(bench, bench.send("batch.a"))
    finish(bench, *[bench.send("batch.b") for _ in range(100)])
    assert bench.clock.now < 15


def test_a_restart_also_ends_a_runner_that_is_dropping_its_model():
    def restart_once_told(instruction):
        worker.driver.handlers[Tell] = tell
        tell(instruction)
        worker.report(events.Restart())

    bench = Bench()
    bench.add_ram(100 * GIB)
    for name in "ab":
        bench.model(name, 14, in_ram=True)
    worker = bench.add_worker([bench.device(24)], alone=False)
    finish(bench, bench.send("batch.a"))
    [before] = bench.runners()
    tell, worker.driver.handlers[Tell] = worker.driver.handlers[Tell], restart_once_told
    finish(bench, bench.send("batch.b"))
    assert not before.alive


def test_a_task_that_another_waits_for_passes_a_waiter_that_needs_the_parents_memory():
    bare = {"gib": 20, "cache": False, "loader": no_model}
    bench, _ = one_worker(24, parent={"gib": 20}, leaf={"gib": 1}, big=bare)
    parents = [bench.send("batch.parent", child=Job(QueueKey("batch", "leaf"), 1.0)) for _ in range(30)]
    bench.run(lambda: bench.blocked)
    big = bench.send("realtime.big")
    finish(bench, big, *parents)
    assert big.started < parents[3].started
    assert bench.clock.now < 100


def test_a_ledger_that_cannot_be_written_is_named_and_tried_again_at_leisure(monkeypatch):
    def full(*_):
        raise DeviceError("No space left on device")

    bench, _ = one_worker(24, a={"gib": 4})
    monkeypatch.setattr(bench.devices[0].folder, "keep", full)
    job = bench.send("batch.a")
    bench.clock.run_until(12)
    assert "No space left" in str(bench.reasons())
    assert bench.events < 1000
    monkeypatch.undo()
    finish(bench, job)


@pytest.mark.parametrize("layout", ["one device", "two devices", "two workers"])
def test_a_hung_loader_gives_way_to_a_starving_queue_every_time(layout):
    gpus = 2 if layout == "two devices" else 1
    bench, worker = one_worker(
        *[24] * gpus, hung={"gib": 20, "gpus": gpus}, other={"gib": 10, "cache": False}
    )
    if layout == "two workers":
        bench.add_worker(bench.devices, alone=False).report(events.Select("batch", False))
        worker.report(events.Select("realtime", False))
    finish(bench, bench.send("batch.hung"))
    bench.steer(worker, "unload", "hung")
    bench.load_faults["hung"] = ["hang"] * 3
    last = bench.send("batch.hung")
    for longest in (3, 12, 48):
        bench.run(lambda: any(each.phase == "loading" and each.has_runner for each in worker.core.residents))
        bench.clock.run_until(began := bench.clock.now + 30)
        finish(bench, job := bench.send("realtime.other"))
        assert job.started - began < longest + 2
    finish(bench, last)


def test_a_task_that_waits_for_a_model_that_cannot_fit_beside_it_holds_up_no_other():
    bench, _ = one_worker(24, parent={"gib": 10}, child={"gib": 20}, tiny={"gib": 1})
    bench.send("batch.parent", child=Job(QueueKey("batch", "child"), 1.0))
    bench.clock.run_until(5)
    finish(bench, bench.send("batch.tiny"))
    assert bench.clock.now < 7
    assert "runs a task that waits for another" in str(bench.reasons())


@pytest.mark.parametrize("lane", ["realtime", "batch"])
def test_a_load_that_needs_a_waiting_tasks_memory_does_not_keep_its_child_out(lane):
    bench, _ = one_worker(24, parent={"gib": 9}, child={"gib": 6}, big={"gib": 18})
    parent = bench.send("batch.parent", child=Job(QueueKey("batch", "child"), 1.0))
    bench.run(lambda: parent.started < math.inf)
    others = [bench.send(f"{lane}.big") for _ in range(5)]
    finish(bench, parent, *others)
    assert bench.clock.now < 10


def test_a_lower_budget_evicts_a_model_on_several_devices():
    bench, worker = one_worker(24, 24, pair={"gib": 20, "gpus": 2})
    finish(bench, bench.send("batch.pair"))
    bench.steer(worker, "budget", "10GB")
    worker.report(events.Refresh())
    bench.run(lambda: not worker.core.residents, limit=5)


def test_the_bench_notices_a_lost_task():
    bench, worker = one_worker(24, a={"gib": 4})
    bench.send("batch.a")
    bench.run(lambda: worker.core.residents)
    next(iter(worker.core.residents)).claimed = None
    with pytest.raises(AssertionError, match="lost"):
        bench.run()


def forecast(worker, queue, ahead):
    worker.report(events.Refresh())
    worker.driver.settle()
    start_in, per_second = Forecast(worker.core, {}, QueueKey(*queue.split(".")), ahead).play()
    return start_in and start_in + (ahead and ahead / per_second)


@pytest.mark.parametrize("cards", [[24], [48], [24, 24]])
@pytest.mark.parametrize("lane", ["realtime", "interactive", "batch"])
@pytest.mark.parametrize("ahead", [0, 3, 20])
def test_the_expected_start_is_close_to_the_real_one(cards, lane, ahead):
    bench, worker = one_worker(*cards, a={"gib": 16, "load": 2}, b={"gib": 16, "load": 2})
    for queue in ["batch.b"] * 3 + ["batch.a"] * 3:
        finish(bench, bench.send(queue, 0.5))
    for _ in range(8):
        bench.send("interactive.a", 0.5)
    bench.clock.run_until(bench.clock.now + 0.2)
    *_, job = [bench.send(f"{lane}.b", 0.5) for _ in range(ahead + 2)]
    bench.clock.run_until(began := bench.clock.now + 0.01)
    expected = forecast(worker, f"{lane}.b", bench.broker.queues[job.key].index(job))
    finish(bench, job)
    assert expected == pytest.approx(job.started - began, rel=0.25, abs=0.3)


def test_there_is_no_expected_start_behind_a_task_of_unknown_length_or_foreign_memory():
    bench, worker = one_worker(24, a={"gib": 4}, b={"gib": 4}, big={"gib": 12})
    finish(bench, bench.send("batch.big"), bench.send("batch.b"))
    bench.steer(worker, "unload", "big")
    unknown = bench.send("batch.a", 1000)
    bench.run(lambda: unknown.runs)
    bench.take_memory(bench.devices[0], 15 * GIB, 1000)
    for queue in ("batch.b", "realtime.big"):
        bench.send(queue)
    bench.clock.run_until(bench.clock.now + 0.3)
    assert (forecast(worker, "batch.b", 0), forecast(worker, "realtime.big", 0)) == (None, None)


def test_a_read_that_times_out_is_a_failed_load():
    bench = Bench()
    bench.add_ram(30 * GIB)
    bench.model("hung", 4, load=1e6, in_ram=True, load_timeout=10)
    bench.add_worker([bench.device(24)])
    finish(bench, job := bench.send("batch.hung"))
    assert (job.outcome, job.ended) == ("GIVEN UP", pytest.approx(10, abs=0.1))
    bench.load_seconds["hung"], bench.upload_seconds["hung"] = 1, 0.1
    finish(bench, job := bench.send("batch.hung"))
    assert (job.outcome, bench.records["read"]) == ("SUCCESS", 1)


@pytest.mark.parametrize("known", ["from its files", "from an earlier read"])
def test_a_model_that_is_known_not_to_fit_in_ram_is_not_read(known):
    bench = Bench()
    bench.add_ram(8 * GIB)
    bench.model("large", 10, load=5, in_ram=True)
    worker = bench.add_worker([bench.device(24)])
    bench.clock.run_until(1)
    if known == "from its files":
        worker.core.catalog.entries["large"].found = Found(estimate=10 * GIB)
    else:
        finish(bench, bench.send("batch.large"))
        bench.steer(worker, "unload", "large")
    began = bench.clock.now
    finish(bench, job := bench.send("batch.large"))
    assert job.started - began == pytest.approx(5, abs=0.2)


def test_an_expected_start_allows_for_max_copies_and_for_variants_that_have_not_run():
    bench, worker = one_worker(*[24] * 8, whisper={"gib": 18, "max_copies": 1}, sdxl={"gib": 15, "load": 2})
    names = [f"v{number}" for number in range(30)]
    bench.models["sdxl"] = family = replace(bench.models["sdxl"], variants=tuple(names))
    for name in (f"sdxl:{each}" for each in names):
        bench.models[name], bench.load_seconds[name] = family, 2
    *_, job = [bench.send("batch.whisper", 3) for _ in range(100)]
    for name in names * 3:
        bench.send(f"batch.sdxl:{name}", 10, at=1)
    bench.clock.run_until(began := 40)
    expected = forecast(worker, "batch.whisper", bench.broker.queues[job.key].index(job))
    finish(bench, job)
    assert expected == pytest.approx(job.started - began, rel=0.25)


def test_a_model_that_fails_alike_on_two_devices_does_not_wait_to_fail_on_the_busy_ones():
    bench, _ = one_worker(*[24] * 8, busy={"gib": 20}, broken={"gib": 8})
    bench.load_faults["broken"] = ["raise"] * 999
    for _ in range(6):
        bench.send("realtime.busy", 500)
    bench.clock.run_until(began := 30)
    finish(bench, job := bench.send("interactive.broken"))
    assert (job.outcome, job.ended - began < 5) == ("GIVEN UP", True)


def test_several_devices_can_be_named_and_alike_ones_are_told_of_once():
    bench, worker = one_worker(24, 24, 24, a={"gib": 4})
    bench.steer(worker, "drain", "2, GPU 0")
    assert [each.drained for each in worker.core.devices.values()] == [True, False, True]
    told = bench.steer(worker, "budget", "50GB", "0,1")
    assert told == "GPU 0, GPU 1 each have a budget of 24 GiB, which is all of its memory"


def test_a_cheap_load_gets_its_turn_beside_another_models_backlog():
    bench = Bench()
    bench.add_ram(100 * GIB)
    for name in "ab":
        bench.model(name, 6, 2.0, in_ram=True)
    bench.add_worker([bench.device(24), bench.device(24)])
    for number in range(30):
        bench.send("batch.a", 2 + number % 3 / 10)
    bench.clock.run_until(began := 11)
    finish(bench, job := bench.send("batch.b", 2))
    assert job.started - began < 6


def test_a_lost_lease_spares_a_task_that_was_claimed_since():
    bench, worker = one_worker(24, a={"gib": 4})
    job = bench.send("batch.a", 5)
    bench.run(lambda: job.runs)
    worker.report(events.Disconnected(lease_lost=True))
    worker.report(events.Connected())
    finish(bench, job)
    assert len(job.runs) == 1


def test_a_long_wait_in_the_ledgers_line_is_watched_less_closely_but_ends_promptly():
    bench, worker = one_worker(10, a={"gib": 8}, b={"gib": 8})
    long = bench.send("batch.a", 100)
    bench.run(lambda: long.runs)
    bench.steer(worker, "load", "b")
    asked, ask = [], worker.driver.handlers[Wait]
    worker.driver.handlers[Wait] = lambda it: asked.append(bench.clock.now) or ask(it)
    bench.run(lambda: any(each.name == "b" for each in worker.core.residents))
    assert len(asked) < 300
    assert bench.clock.now - long.ended < 0.1
