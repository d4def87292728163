"""How long a realtime task waits for memory that another worker's idle model holds.

    python -m benchmarks.handover

Two workers share one simulated card, which holds one of their two models. The time runs from the send to the
task's first line, less the loader's own time. A real driver adds the time that it takes to free the memory.
"""

import argparse
import random
import statistics
import sys
import time
from typing import Any

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import Cluster, allocate

TARGET_SECONDS = 1.0
LOAD_SECONDS = 0.2

app = Celery("handover")
celery_gpu.install(app)


def load(device: str) -> tuple[Any, float]:
    began, memory = time.time(), allocate("6GB")
    time.sleep(LOAD_SECONDS)
    return memory, time.time() - began


def start(model: tuple[Any, float]) -> float:
    """When the task would have begun, had its load taken no time."""
    return time.time() - model[1]


background = gpu_task(name="background", model=gpu_model(name="idle", vram="6GB")(load))(start)
urgent = gpu_task(name="urgent", model=gpu_model(name="wanted", vram="6GB")(load), lane="realtime")(start)


def measure(rounds: int) -> list[float]:
    waits, pauses = [], random.Random(0)
    with Cluster("benchmarks.handover", cards="8GB") as cluster:
        for lane in ("batch", "realtime"):
            cluster.start_worker("-Q", lane)
        for _ in range(rounds):
            background.delay().get(timeout=60)
            time.sleep(pauses.uniform(0.5, 1))  # so that sends don't fall in step with the workers' polling
            sent_at = time.time()
            waits.append(urgent.delay().get(timeout=60) - sent_at)
        if cluster.cards[0].out_of_memory_count:
            sys.exit("The card ran out of memory, so the times mean nothing.")
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    if (rounds := parser.parse_args().rounds) < 1:
        parser.error("--rounds must be at least 1")
    waits = measure(rounds)
    print(
        f"{rounds} handovers, beyond the load: median {statistics.median(waits):.2f} s, "
        f"slowest {max(waits):.2f} s (target: under {TARGET_SECONDS:g} s)"
    )
    sys.exit(max(waits) >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
