"""What users wait for, at a usual size and at the limits: `python -m benchmarks.timings`."""

import os
import statistics
import subprocess
import sys
import time

import psutil

import celery_gpu
from celery_gpu.scheduling import LaneSpec, ModelSpec, QueueKey, Resident, Run, Scheduler
from celery_gpu.testing import Cluster, wait_until

GIB = 2**30
IMPORT = (
    "import time, celery.app.task, celery.app.base; t = time.perf_counter(); import celery_gpu; "
    "celery_gpu.install(celery.Celery()); print(time.perf_counter() - t)"
)


def seconds(action, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def show(what, figure):
    print(f"{what:64} {figure}", flush=True)


def ms(value):
    return f"{value * 1000:.3g} ms" if value < 1 else f"{value:.2f} s"


def imports():
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    show("import and install(), beyond Celery's own import", ms(statistics.median(times)))


def decisions(models, devices, depth):
    lanes = [LaneSpec("realtime", 30), LaneSpec("interactive", 120), LaneSpec("batch", 600)]
    scheduler = Scheduler(lanes)
    schedules = [scheduler.add_device(f"GPU {index}", 24 * GIB, 0) for index in range(devices)]
    declared = [scheduler.declare(ModelSpec(f"m{index}", 4 * GIB)) for index in range(models)]
    for index in range(models):
        for lane in lanes:
            scheduler.set_depth(QueueKey(lane.name, f"m{index}"), depth, 0)
    residents = [Resident(declared[index], schedules[index // 6], 4 * GIB) for index in range(6 * devices)]
    for resident in residents:
        scheduler.add(resident, None, 0)
        scheduler.move(resident, "idle", 1)
    for resident in residents[:-6:6]:  # so that every device is looked at before the free one
        scheduler.run_started(resident, QueueKey("realtime", resident.name), 1, expected=5)
    assert isinstance(scheduler.decide(2), Run)
    show(
        f"a decision: {models:,} models, {devices} devices, every queue {depth:,} deep",
        ms(seconds(lambda: scheduler.decide(2), 200)),
    )


def worker(models, devices):
    size = f"{models:,} models, {devices} device{'s' * (devices > 1)}"
    env = {"TIMINGS_MODELS": str(models)}
    with Cluster("benchmarks.timed_app", cards=["24GB"] * devices, env=env) as cluster:
        app = cluster.app
        echo, plain = app.tasks["echo"], app.tasks["plain"]
        start = time.perf_counter()
        process = cluster.start_worker("-Q", "realtime", "--loglevel=WARNING", wait=False)
        wait_until(lambda: celery_gpu.status(app)["workers"], 60)
        show(f"worker start: {size}", ms(time.perf_counter() - start))
        show("  the first task, with a loader that does nothing", ms(seconds(lambda: echo.delay(1).get())))
        show("  a later task, there and back", ms(seconds(lambda: echo.delay(1).get(), 200)))
        text = "x" * 10_000_000
        show("  a 10 MB argument, and the same as its result", ms(seconds(lambda: echo.delay(text).get(), 3)))
        time.sleep(12)  # until the history is written
        tree = [psutil.Process(process.pid), *process.descendants()]

        def used():
            return sum(sum(each.cpu_times()[:2]) for each in tree if each.is_running())

        before = used()
        time.sleep(20)
        show("  idle: the worker and all its processes, of one core", f"{(used() - before) / 20:.2%}")

        def reserve():
            with celery_gpu.reserve(vram="1GB"):
                pass

        show("  reserve() and release", ms(seconds(reserve, 50)))
        process.stop()
        pairs = [[seconds(lambda task=task: task.delay(1), 20) for task in (plain, echo)] for _ in range(100)]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        show("  delay(), against an ordinary task's", f"{ms(ours)}, {ours / theirs - 1:+.1%}")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    imports()
    for sizes in ((100, 1, 10), (1000, 1, 10), (1000, 1, 1_000_000), (1000, 16, 10)):
        decisions(*sizes)
    worker(100, 1)
    worker(1000, 16)
