"""Tasks written in the other ways that people write them."""

import contextlib
import functools
import multiprocessing
import time
from collections import UserDict

import pydantic
from celery import Celery, Task

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import AcceleratorError, note, wait_at

app = celery_gpu.install(Celery("habits"))
app.conf.worker_pool_restarts = True


def decorated(function):
    return functools.wraps(function)(lambda *args: function(*args))


@gpu_model(vram="1GB")
@decorated
def wrapped(device):
    yield "wrapped"


@gpu_model(vram="1GB")
@contextlib.contextmanager
def managed(device):
    yield "managed"


@gpu_model(vram="1GB")
def faulty(device):
    raise ValueError("no weights")


@gpu_task(name="join", model=wrapped)
def join(model, *words):
    note("run", word=words)
    return " ".join([model, *map(str, words)])


@gpu_task(name="prefix", model=wrapped, batch_size=8, bind=True)
def prefix(task, model, documents):
    note("batch", size=len(documents), tenant=task.request.get("tenant"))
    for document in documents:
        document["text"] = "query: " + document["text"]
    return [document["text"] for document in documents]


@gpu_task(name="misshapen", model=wrapped, batch_size=2)
def misshapen(model, kinds):
    return UserDict(a=1, b=2) if kinds[0] == "mapping" else (["label"] * 2, [0.5] * 2)


class Document(pydantic.BaseModel):
    text: str


@gpu_task(name="shout", model=wrapped, batch_size=8, pydantic=True)
def shout(model, documents: list[Document]) -> list[Document | Exception]:
    return [Document(text=document.text.upper()) for document in documents]


@gpu_task(name="late_error", model=wrapped)
def late_error(model):
    """As with CUDA, the error comes when the result is read."""
    import numpy

    class Poisoned(numpy.ndarray):
        def tolist(self):
            raise AcceleratorError("CUDA error: device-side assert triggered")

    return numpy.zeros(1).view(Poisoned)


@gpu_task(name="fork", model=wrapped)
def fork(model):
    context = multiprocessing.get_context("fork")
    running = context.Event()
    child = context.Process(target=lambda: (running.set(), time.sleep(300)))
    child.start()
    running.wait()
    child.terminate()
    child.join()
    return child.exitcode


class Careful(Task):
    acks_late = False

    def on_failure(self, *_):
        note("handling")
        wait_at("handled")


@gpu_task(name="once", model=faulty, base=Careful)
def once(model):
    pass


@gpu_task(name="hold", model=wrapped)
def hold(model, gate):
    note("run", word=gate)
    wait_at(gate)


@app.task(name="plain")
def plain(gate=None):
    note("run", word=gate)
    if gate:
        wait_at(gate)
    return "plain"
