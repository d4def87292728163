"""Sentence embeddings, batched by celery_gpu."""

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .embedding import encode, load
from .spec import SPEC

app = Celery("plugin", broker=SPEC["broker"], backend=SPEC["broker"])
celery_gpu.install(app)

minilm = gpu_model(name="minilm", vram="1GiB")(load)
embed = gpu_task(name="embed", model=minilm, batch_size=SPEC["batch_size"])(encode)
