"""Celery without the plugin, as an expert sets it up: late acks, ordered queues, an LRU cache by size."""

import os
from collections import OrderedDict
from typing import Any

from celery import Celery

from .spec import SPEC
from .work import Call, load, read, run

app = Celery("stock", broker=SPEC["broker"], backend=SPEC["broker"])
app.conf.update(task_acks_late=True, broker_transport_options={"queue_order_strategy": "priority"})
cache: OrderedDict[str, Any] = OrderedDict()
in_ram = {name: read(name) for name in SPEC["models"] if SPEC["in_ram"] and "BENCH_CACHE_MIB" in os.environ}


def cached(name: str) -> Any:
    if name not in cache:
        while sum(SPEC["models"][held][0] for held in [name, *cache]) > int(os.environ["BENCH_CACHE_MIB"]):
            cache.popitem(last=False)
        cache[name] = load(name, in_ram.get(name))
    cache.move_to_end(name)
    return cache[name]


@app.task(name="infer")
def infer(name: str, call: Call) -> str:
    return run(cached(name), [call])[0]


if SPEC["batch_size"] > 1:
    from celery_batches import Batches  # type: ignore[import-untyped]

    @app.task(name="infer_many", base=Batches, flush_every=SPEC["batch_size"], flush_interval=0.01)
    def infer_many(requests: list[Any]) -> None:
        results = run(cached(requests[0].args[0]), [request.args[1] for request in requests])
        for request, result in zip(requests, results, strict=True):
            app.backend.mark_as_done(request.id, result, request=request)
