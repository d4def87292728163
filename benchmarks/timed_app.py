"""The app that benchmarks.timings and benchmarks.projects use."""

import os
import time

from celery import Celery

import celery_gpu

app = celery_gpu.install(Celery("timings"))

for index in range(int(os.environ.get("TIMINGS_MODELS", "1"))):
    celery_gpu.gpu_model(name=f"m{index}", vram="1GB")(lambda device: None)


@celery_gpu.gpu_task(name="echo", model="m0", lane="realtime")
def echo(model, value):
    return value


@app.task(name="plain")
def plain(value):
    return value


@celery_gpu.gpu_task(name="nap", model="m0")
def nap(model, seconds):
    """Returns when it began."""
    began = time.time()
    time.sleep(seconds)
    return began
