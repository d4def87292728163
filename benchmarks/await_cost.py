"""What `await` adds to a call: python -m benchmarks.await_cost [WAITERS]

Calls go one at a time to a real worker, by get() and by await in turn, while others wait for a later result.
"""

import asyncio
import statistics
import sys
import time

from celery_gpu.testing import Cluster

from . import timed_app

CALLS = 1000


async def measure(waiters: int) -> None:
    call, seconds = timed_app.echo.delay, {"get()": [], "await": []}
    await call(0)
    for _ in range(4):
        for _ in range(CALLS // 4):  # with no waiter, as a program without await would
            began = time.perf_counter()
            call(0).get()
            seconds["get()"].append(time.perf_counter() - began)
        others = [asyncio.ensure_future(timed_app.app.AsyncResult(f"later-{n}")) for n in range(waiters)]
        await asyncio.sleep(1)
        for _ in range(CALLS // 4):
            began = time.perf_counter()
            await call(0)
            seconds["await"].append(time.perf_counter() - began)
        for other in others:
            other.cancel()
        await asyncio.sleep(3)  # until the shared threads have ended
    for way, times in seconds.items():
        cuts = statistics.quantiles(times, n=100)
        print(f"{way}: median {cuts[49] * 1000:.2f} ms, 99th percentile {cuts[98] * 1000:.2f} ms")


if __name__ == "__main__":
    with Cluster("benchmarks.timed_app") as cluster:
        cluster.start_worker("-Q", "realtime")
        asyncio.run(measure(int(sys.argv[1]) if sys.argv[1:] else 1000))
