"""Times the commands and Flower: python -m benchmarks.commands MODELS DEVICES WORKERS TASKS

The first worker has DEVICES simulated cards, and the others one each. Every card runs a long task, so the
queues stand still: each model has a task in each of two lanes, and TASKS more are in one queue. There
are as many dead letters as models.
"""

import contextlib
import os
import sys
import time

import psutil

import celery_gpu
from celery_gpu.broker import DeadLetter, open_admin, open_consumer
from celery_gpu.client.plugin import plugin_for
from celery_gpu.flower.feed import RECENT
from celery_gpu.testing import Cluster, wait_until
from tests.flower.support import BASIC_AUTH, flower_for


def fill(app, call, models, tasks):
    """Returns the ids of the deep queue's first, middle and last task."""
    sample = app.tasks["hold"].apply_async(model=f"m{models - 1}").id
    message = call("RPOP", f"batch.m{models - 1}")
    for number in range(models):
        for lane in ("interactive", "batch"):
            call("LPUSH", f"{lane}.m{number}", message.replace(sample.encode(), f"{lane}-{number}".encode()))
    ids = [f"{number:08}{sample[8:]}" for number in range(tasks)]
    for start in range(0, tasks, 5000):
        call(
            "LPUSH",
            "batch.m0",
            *(message.replace(sample.encode(), i.encode()) for i in ids[start : start + 5000]),
        )
    return ids[0], ids[tasks // 2], ids[-1]


def dead_letter(app, call, count):
    message = call("LINDEX", "batch.m0", 0)
    call("LPUSH", "nobody.m0", *[message] * count)
    with contextlib.closing(open_consumer(app, plugin_for(app).settings)) as intake:
        intake.connect([])
        for number, claim in enumerate(intake.claim("nobody.m0", count)[0]):
            intake.dead_letter(
                claim, DeadLetter(f"dead-{number}", "hold", "batch.m0", "Timing.", "w", time.time())
            )
        intake.flush()


def processor_time(cluster):
    """Of the commands that have ended, and of Redis."""
    return sum(os.times()[2:4]) + sum(psutil.Process(cluster.redis.pid).cpu_times()[:2])


def seconds(cluster, *words):
    """The best of three runs, by the clock and in processor time. In `words`, {} stands for 3, 2 and 1."""
    runs = []
    for number in (3, 2, 1):
        began, used = time.perf_counter(), processor_time(cluster)
        done = cluster.celery(*(word.format(number) for word in words), timeout=120)
        runs.append((time.perf_counter() - began, processor_time(cluster) - used))
        assert done.returncode == 0, done.stderr
        assert "ot answering" not in done.stdout
    return [min(each) for each in zip(*runs, strict=True)]


def stopwatch(cluster):
    """Returns a function that prints what a command takes beyond Celery's own start."""
    start = seconds(cluster, "list", "--help")
    print(f"  Clock     CPU\n{start[0]:5.2f} s {start[1]:5.2f} s  Celery's own start; beyond it:")

    def show(command, *flags):
        clock, cpu = seconds(cluster, "gpu", *command.split(), *flags)
        print(f"{clock - start[0]:5.2f} s {cpu - start[1]:5.2f} s  {command}")

    return show


def time_flower(cluster, task_id):
    """Each page after a quiet spell, when the workers must be asked, and again at once."""
    print("  First   Again")
    with flower_for(cluster, BASIC_AUTH) as flower:
        flower.http.get("/api/gpu")  # or the tab would have nothing to draw
        for path in ("/gpu", "/gpu/live", "/api/gpu", f"/api/gpu/task/{task_id}", "/metrics"):
            runs = []
            for _ in range(3):
                time.sleep(RECENT + 1)
                runs.append([flower.http.get(path).raise_for_status().elapsed for _ in range(2)])
            first, again = (min(each).total_seconds() for each in zip(*runs, strict=True))
            print(f"{first:5.2f} s {again:5.2f} s  Flower's {path}")


def main(models, devices, workers, tasks):
    env = {"FLEET_MODELS": str(models), "CELERY_GPU_HISTORY": "off", "CELERY_GPU_LEASE": "60"}
    cards = devices + workers - 1
    with Cluster("tests.cli.fleet", cards=["8GB"] * cards, env=env) as cluster:
        app = cluster.app
        for own in [range(devices), *([card] for card in range(devices, cards))]:
            visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, own))}
            cluster.start_worker("-P", "solo", "-Q", "realtime,interactive,batch", env=visible, wait=False)
        for worker in cluster.workers:
            worker.wait_until_ready(600)
        for number in range(cards):
            app.tasks["hold"].apply_async(model=f"m{number}", lane="realtime")
        wait_until(lambda: not celery_gpu.status(app, 30)["queues"], 300)
        with contextlib.closing(open_admin(app, plugin_for(app).settings)) as store:
            call = store.link.call
            first, middle, last = fill(app, call, models, tasks)
            dead_letter(app, call, models)
            call("CONFIG", "SET", "slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
            call("SLOWLOG", "RESET")
            show = stopwatch(cluster)
            for command in (
                "status", "status --json", "models", "queues", "queues --tasks", f"why {first}",
                f"why {last}", f"why {middle}", f"why --thorough {middle}",
                "unpin m1", "submit hold", "doctor", "dead list", "dead show dead-0",
                "dead retry dead-1{}", "dead purge dead-2{} --yes", "cancel --model m3{} --yes",
                "load m4{}", "unload m4{}", "reload m4{}", "pin m5{}", "budget 9{}%",
            ):  # fmt: skip
                asks_workers = not command.startswith(("submit", "doctor", "dead", "cancel"))
                show(command, *["--timeout", "30"] * asks_workers)
            longest = max((entry[2] for entry in call("SLOWLOG", "GET", -1)), default=0)
            print(f"Redis's longest command: {longest / 1000:.0f} ms")
        time_flower(cluster, middle)
        for command in ("drain --device 0", "drain", "resume"):
            show(command, "--timeout", "30")
        for worker in cluster.workers:
            worker.signal(9)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
