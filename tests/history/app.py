import os
import sys

from celery.exceptions import WorkerLostError

from celery_gpu import gpu_model, gpu_task

from ..apps.lab import app, declare, do, many  # noqa: F401

declare("wide", "1GB", gpus=2)


@gpu_task(name="refuse", model="small")
def refuse(model, text):
    raise ValueError(f"can't read {text!r}")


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
