"""Tasks that take and return arrays and images, and that callers await."""

import sys

import pydantic
from celery import Celery
from celery.worker.control import inspect_command

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import note, wait_at

app = celery_gpu.install(Celery("media", result_extended=True))


class Caption(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    text: str
    extra: object = None


@inspect_command()
def media_has_torch(state):
    return "torch" in sys.modules


@gpu_model(vram="1GB")
def mirror(device):
    return {}


@gpu_task(name="media.hold", model=mirror)
def hold(model, gate, *_):
    note("holding", gate=gate)
    wait_at(gate)
    return gate


@gpu_task(name="media.echo", model=mirror, arrays=True)
def echo(model, value):
    return value


@gpu_task(name="media.listed", model=mirror)
def listed(model, value):
    return value


@gpu_task(name="media.double", model=mirror, arrays=True, bind=True)
def double(self, model, value, retry=False):
    if retry and not self.request.retries:
        raise self.retry(countdown=0)
    value *= 2
    return value


@gpu_task(name="media.shift", model=mirror, arrays=True, batch_size=8)
def shift(model, rows, by):
    import numpy

    note("batch", words=len(rows))
    buffer = model.setdefault(by.shape, numpy.empty((8, *by.shape), by.dtype))
    return numpy.add(rows, by, out=buffer[: len(rows)])


@gpu_task(name="media.rows", model=mirror, arrays=True)
def rows(model, array):
    yield from array


@gpu_task(name="media.caption", model=mirror)
def caption(model, extra=None):
    return Caption(text="a cat", extra=extra)


@gpu_task(name="media.objects", model=mirror, arrays=True)
def objects(model):
    import numpy

    return numpy.array([{}, 1])


@gpu_task(name="media.fail", model=mirror)
def fail(model, *_):
    raise KeyError("no such frame")


@app.task(name="media.ordinary")
def ordinary(value):
    return value
