"""Sentence embeddings, batched by celery-batches."""

from typing import Any

from celery import Celery
from celery_batches import Batches  # type: ignore[import-untyped]

from .embedding import encode, load
from .spec import SPEC

app = Celery("batches", broker=SPEC["broker"], backend=SPEC["broker"], set_as_current=False)
app.conf.update(task_acks_late=True, task_default_queue="work", worker_prefetch_multiplier=128)


@app.task(name="embed_many", base=Batches, flush_every=SPEC["batch_size"], flush_interval=0.01, shared=False)
def embed_many(requests: list[Any]) -> None:
    vectors = encode(load(SPEC["device"]), [request.args[0] for request in requests])
    for request, vector in zip(requests, vectors.tolist(), strict=True):
        app.backend.mark_as_done(request.id, vector, request=request)
