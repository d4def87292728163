"""An app in which every name that may look like markup does."""

from celery import Celery
from celery.exceptions import Reject

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from ..apps.journal import flag, wait_at
from .names import markup

app = Celery("shop")
celery_gpu.install(app)

VARIANT = markup("variant")


@gpu_model(vram="2GB", variants=["plain", VARIANT])
def styled(device, variant):
    return allocate("2GB")


@gpu_model(vram="1GB")
def fragile(device):
    if not flag("mended").exists():
        raise RuntimeError(markup("error"))


@gpu_model(vram="100GB")
def huge(device):
    return None


@gpu_model(vram="100MB", variants=[f"a-long-name-that-differs-only-at-the-end-{n:02}" for n in range(40)])
def many(device, variant):
    return None


@gpu_model(vram="1GB", to_device=lambda model, device: model)
def kept():
    return bytes(2**20)


@gpu_task(name=markup("task"), model="styled:plain")
def paint(model, gate=None):
    if gate:
        wait_at(gate)
    return "painted"


@gpu_task(name="picky", model="styled:plain")
def picky(model, gate):
    if not flag(gate).exists():
        raise Reject(requeue=False)
    return "accepted"


@app.task(name="flower.ordinary")
def ordinary():
    return "done"
