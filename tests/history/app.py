import os
import sys
import time

from celery.exceptions import WorkerLostError

from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from ..apps.lab import app, declare, do, many  # noqa: F401

declare("wide", "1GB", gpus=2)


@gpu_task(name="refuse", model="small")
def refuse(model, text):
    raise ValueError(f"can't read {text!r}")


@gpu_task(name="overflow", model="a")
def overflow(model, text):
    try:
        allocate("100GB")
    except RuntimeError as error:
        raise ValueError(text) from error


@gpu_model(vram="1GB", load_timeout=0.2)
def endless(device):
    time.sleep(60)


@gpu_model(vram="1GB")
def fatal(device):
    os._exit(1)


@gpu_task(name="end_once", model="small", acks_late=False)
def end_once(model):
    os._exit(1)


@gpu_task(name="pass_on", model="small")
def pass_on(model):
    """As when it has waited for another task's result."""
    raise WorkerLostError("The runner of other ended during this task: exit code 1 (try 3).")


@app.task(name="imported")
def imported():
    """Under the solo pool, this looks at the worker's own process."""
    return sorted({"sqlalchemy", "alembic"} & sys.modules.keys())
