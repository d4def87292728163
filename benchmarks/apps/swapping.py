"""Real pipelines that take turns on a budget that holds one, each declared in two ways."""

import time
from typing import Any

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task, huggingface

app = celery_gpu.install(Celery("swapping"))
PIPELINES = {
    "sentiment": ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "names": ("token-classification", "dslim/bert-base-NER"),
}


def declare(name: str, task: str, repository: str) -> None:
    kept = huggingface.pipeline(task, repository, name=f"plugin-{name}", vram="1GB")
    gpu_model(name=f"reload-{name}", vram="1GB")(lambda device: kept(device))


for each, source in PIPELINES.items():
    declare(each, *source)


@gpu_task(name="start", model="plugin-names")
def start(model: Any, text: str) -> tuple[float, str]:
    return time.time(), repr(model(text))
