"""The time that streaming adds to a chunk: `python -m benchmarks.chunk_cost [CHUNKS]`."""

import asyncio
import statistics
import sys
import time

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import Cluster

app = Celery("chunk_cost")
celery_gpu.install(app)


@gpu_model(vram="1GB")
def clock(device):
    return None


@gpu_task(name="tick", model=clock)
def tick(model, count):
    held = []
    for _ in range(count):
        time.sleep(0.005)
        yield (started := time.perf_counter())
        held.append(time.perf_counter() - started)
    return held


async def delays_async(result):
    return [time.perf_counter() - sent async for sent in celery_gpu.stream(result)]


def show(what, seconds):
    cuts = statistics.quantiles(seconds, n=100)
    print(f"{what:28} median {cuts[49] * 1000:.2f} ms, 99th percentile {cuts[98] * 1000:.2f} ms")


if __name__ == "__main__":
    chunks = int(sys.argv[1]) if sys.argv[1:] else 2000
    with Cluster("benchmarks.chunk_cost") as cluster:
        cluster.start_worker("-Q", "batch")
        tick.delay(1).get(timeout=60)
        result = tick.delay(chunks)
        show("yield to `for`", [time.perf_counter() - sent for sent in celery_gpu.stream(result)])
        show("task held up at its yield", result.get(timeout=60))
        show("yield to `async for`", asyncio.run(delays_async(tick.delay(chunks))))
