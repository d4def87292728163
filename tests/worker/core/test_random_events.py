"""Seeded mixes of arrivals and faults. The bench checks every step, and all work must end."""

import contextlib
import os
import random
from dataclasses import replace

import pytest

from celery_gpu.errors import ConfigurationError
from celery_gpu.models.model import no_model
from celery_gpu.scheduling import QueueKey
from celery_gpu.units import GIB
from celery_gpu.worker.core import events
from celery_gpu.worker.simulated.broker import Task

from .bench import LANES, Bench, Job

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 20))
    for seed in range(int(os.environ.get("BENCH_SEEDS", 60)))
]
SPAN = 20.0
TASKS = [Task(), Task(), Task("preemptible", preemptible=True), Task("batched", batch_size=4)]


def build(rng):
    bench = Bench()
    devices = [bench.device(24) for _ in range(rng.choice([1, 1, 2, 3]))]
    in_ram = rng.choice([0, 0.5, 1])
    bench.add_ram(rng.choice([12, 30, 200]) * GIB)
    bench.model("leaf", 1, 0.2, load_timeout=60)
    for index in range(rng.randint(1, 5)):
        options = rng.choice(
            [
                {}, {}, {},
                {"keep_alive": rng.choice([0, 2])},
                {"cache": False},
                {"preload": True},
                {"concurrency": 3},
                {"max_copies": 1},
                {"gpus": min(2, len(devices))},
                {"cache": False, "loader": no_model},
            ]
        )  # fmt: skip
        size, load = rng.choice([2, 2, 6, 6, 10, 14, 20]), rng.choice([0.0, 0.3, 2.0])
        kept = rng.random() < in_ram and "loader" not in options
        bench.model(f"m{index}", size, load, kept, load_timeout=60, **options)
        if rng.random() < 0.2 and "loader" not in options:
            shared = bench.models[f"m{index}"] = replace(
                bench.models[f"m{index}"], variants=("a", "b"), switch=max
            )
            bench.models |= {f"m{index}:a": shared, f"m{index}:b": shared}
    plain = [name for name, model in bench.models.items() if name[0] == "m" and name == model.name]
    for _ in range(rng.choice([0, 1, 3])):
        with contextlib.suppress(ConfigurationError, ValueError):  # some can't share a runner, or are too few
            names = rng.sample(plain, rng.choice([2, 2, 3]))
            if sum(bench.models[each].vram for each in names) <= 22 * GIB:
                bench.combine(*names)
    several = any(model.gpus > 1 for model in bench.models.values())
    layouts = [[devices], [devices, devices], [devices, devices[:1]]]
    for group in rng.choice(layouts if several else [*layouts, [[each] for each in devices]]):
        bench.add_worker(group, alone=False, max_tasks_per_child=rng.choice([5, float("inf"), float("inf")]))
    return bench


def arrivals(bench, rng, habits=({},)):
    jobs = []
    for _ in range(rng.randint(5, 25)):
        queue, at = f"{rng.choice(LANES).name}.{rng.choice(list(bench.models))}", rng.uniform(0, SPAN)
        seconds, task = rng.choice([0.001, 0.001, 0.1, 1.0, 4.0]), rng.choice(TASKS)
        for _ in range(rng.choice([1, 1, 1, 12]) if seconds < 1 else 1):
            habit = {} if queue.endswith("leaf") else rng.choice(habits)
            jobs.append(bench.send(queue, seconds, at, task=task, **habit))
    return jobs


def faults(bench, rng, jobs):
    def crash():
        if runners := bench.runners():
            rng.choice(runners).end("signal 9")

    def spoil_load():
        bench.load_faults.setdefault(rng.choice(models), []).append(
            rng.choice(["slow", "hang", "raise", "crash"])
        )

    def steer():
        worker = rng.choice(bench.workers)
        with contextlib.suppress(ConfigurationError):
            bench.steer(worker, rng.choice(["load", "unload", "reload", "reload"]), rng.choice(models))

    def drain():
        worker = rng.choice(bench.workers)
        bench.steer(worker, "drain", rng.choice(["", rng.choice(worker.core.catalog.scheduled).label]))
        bench.clock.after(rng.uniform(0, 3), resume, worker)

    def resume(worker):
        try:
            bench.steer(worker, "resume")
        except ConfigurationError:  # it is outdated
            bench.clock.after(0.5, resume, worker)

    def outdate():
        (worker := rng.choice(bench.workers)).report(events.Outdated("a file has changed"))
        bench.clock.after(rng.uniform(0, 3), worker.report, events.Outdated(""))

    models = list(bench.models)
    kinds = [
        crash, spoil_load, steer, drain, outdate,
        lambda: bench.lose_lease(rng.choice(bench.workers)),
        lambda: bench.take_memory(rng.choice(bench.devices), rng.randint(1, 12) * GIB, rng.uniform(0, 5)),
        lambda: bench.lock_ledger(rng.choice(bench.devices), rng.uniform(0, 0.3)),
        lambda: bench.revoke(rng.choice(jobs)),
        lambda: rng.choice(bench.workers).report(rng.choice([events.Restart(), events.Upkeep()])),
    ]  # fmt: skip
    for _ in range(rng.randint(5, 30)):
        bench.clock.at(rng.uniform(0, SPAN), rng.choice(kinds))


def play(bench):
    bench.clock.run_until(SPAN + 5)
    bench.run()
    bench.stop()


@pytest.mark.parametrize("seed", SEEDS)
def test_with_no_faults_every_task_succeeds_and_runs_once_unless_preempted(seed):
    bench = build(rng := random.Random(seed))
    jobs = arrivals(bench, rng)
    play(bench)
    assert {job.outcome for job in jobs} == {"SUCCESS"}
    assert all(len(job.runs) == 1 for job in jobs if not job.task.preemptible)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_task_ends_once_whatever_goes_wrong(seed):
    bench = build(rng := random.Random(seed))
    habits = [{}] * 12 + [{"does": "crash"}, {"does": "raise"}, {"does": "overrun"}, {"limits": (0.5, 0.2)}]
    jobs = arrivals(bench, rng, habits)
    faults(bench, rng, jobs)
    bench.handler_seconds = lambda: rng.choice([0, 0.002, 0.03, 0.3]) * (seed % 2)
    play(bench)
    assert len(bench.broker.ended) == len(jobs)


@pytest.mark.parametrize("seed", SEEDS)
def test_nested_calls_end_wherever_there_is_room_for_them(seed):
    bench = build(rng := random.Random(seed))
    habits = [{}, {}, {"borrows": 2 * GIB}, {"child": Job(QueueKey(rng.choice(LANES).name, "leaf"), 0.1)}]
    jobs = arrivals(bench, rng, habits)
    play(bench)
    assert {job.outcome for job in jobs} == {"SUCCESS"}


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_reloads_under_traffic_cost_no_task_and_leave_no_old_weights(seed):
    def reload():
        with contextlib.suppress(ConfigurationError):  # a task without a model
            reload = bench.reload(worker := rng.choice(bench.workers), name := rng.choice(list(bench.models)))
            parts = worker.core.catalog.get(name).parts
            pending.append((worker, reload, {each.name: bench.weights[each.name] for each in parts}))

    bench, pending, newest = build(rng := random.Random(seed)), [], {}
    jobs = arrivals(bench, rng)
    for _ in range(6):
        bench.clock.at(rng.uniform(0, SPAN), reload)
    while pending or bench.clock.now < SPAN or bench.broker.unfinished:
        assert bench.clock.step()
        assert bench.clock.now < 1000, pending
        for worker, each, weights in [it for it in pending if it[1].state != "running"]:
            assert each.state == "done", each.detail
            pending.remove((worker, each, weights))
            newest.setdefault(worker, {}).update(weights)
        for worker, weights in newest.items():
            for runner in (each for each in worker.runners.of.values() if each.running and each.alive):
                assert all(has >= weights.get(name, 0) for name, has in runner.weights.items())
    bench.stop()
    assert {job.outcome for job in jobs} == {"SUCCESS"}
    assert all(len(job.runs) == 1 for job in jobs if not job.task.preemptible)
