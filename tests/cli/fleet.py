"""An app with as many models as FLEET_MODELS says, for timing.py."""

import os
import time

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

app = Celery("fleet")
celery_gpu.install(app)

for number in range(int(os.environ["FLEET_MODELS"])):
    gpu_model(name=f"m{number}", vram="6GB")(lambda device: None)


@gpu_task(name="hold", model="m0")
def hold(model, seconds=3600):
    time.sleep(seconds)
