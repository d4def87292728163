"""Steps that say where they ran, errbacks, and tasks that decide their own ends. The card holds 8 GiB."""

import ctypes
import faulthandler
import os
import sys

from celery import Celery, signature
from celery.exceptions import Ignore, Reject

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import OutOfMemoryError, allocate

from .journal import note, notes

app = celery_gpu.install(Celery("workflows"))


@gpu_model(vram="1GB", variants=["base", "tuned", "critic"])
def net(device, variant):
    return f"net:{variant}"


@gpu_model(vram="1GB")
def other(device):
    return "other"


@gpu_model(vram="7500MiB")
def large(device):
    return "large"


def seen(task, model, before=()):
    """The steps before it, and then this one."""
    flat = [each for step in before for each in ([step] if isinstance(step, str) else step)]
    return [*flat, f"{model} {task.request.gpu_lane} {task.request.gpu_project}"]


step = gpu_task(name="step", model="net:base", bind=True)(seen)
judge = gpu_task(name="judge", model="net:critic", bind=True)(seen)
urgent = gpu_task(name="urgent", model=other, lane="realtime", bind=True)(seen)


@gpu_task(name="swap", model="net:base", bind=True)
def swap(task, model, replacement):
    return task.replace(signature(replacement))


@gpu_task(name="swap_in_batch", model="net:base", bind=True, batch_size=4)
def swap_in_batch(task, model, replacements):
    return [task.replace(signature(each)) for each in replacements]


@gpu_task(name="swap_bare", vram="1MB", bind=True)
def swap_bare(task, replacement):
    return task.replace(signature(replacement))


@gpu_task(name="bare", vram="1MB")
def bare(number):
    return number * 2


@app.task(name="relay")
def relay(before=()):
    return before


@app.task(name="dispatch", bind=True)
def dispatch(task, replacement, retry=None):
    if retry is not None and not task.request.retries:
        raise task.retry(countdown=0, **retry)
    return task.replace(signature(replacement))


@gpu_task(name="fail", model=large)
def fail(model, *args):
    raise KeyError("lost", object)


@app.task(name="fail_on_cpu")
def fail_on_cpu(*args):
    raise KeyError("lost", object)


@gpu_task(name="crash", model=other, batch_size=4)
def crash(model, addresses):
    faulthandler.enable(sys.__stderr__)  # as people do when they hunt for a crash
    return [len(ctypes.string_at(address, 1)) for address in addresses]


def record(model, request, error, traceback, tag=""):
    note(
        "errback", id=request.id, args=request.args, error=type(error).__name__, model=model, tag=tag,
        traceback=traceback, card=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )  # fmt: skip


on_error = gpu_task(name="on_error_with_model", model="net:base")(record)


@gpu_task(name="on_error_bound", model=other, bind=True)
def on_error_bound(task, model, request, error, traceback):
    if not task.request.retries:
        raise task.retry(countdown=0)
    record(model, request, error, traceback, "bound")


@gpu_task(name="on_error_by_id", model=other)
def on_error_by_id(model, task_id, tag):
    note("errback", id=task_id, tag=tag)


def decide(task, model, word):
    note("decided", word=word)
    text = "CUDA out of memory. CUDA error: device-side assert triggered"
    if word.startswith("ignore"):
        raise Ignore(text)
    if word.startswith("reject"):
        raise Reject(text, requeue=False)
    if word.startswith("retry") and task.request.retries < 2:
        try:
            allocate("9GB")
        except OutOfMemoryError as error:
            raise task.retry(exc=RuntimeError(f"{error} {text}"), countdown=0) from error
    return len(notes("decided", word=word)), os.getpid()


decides = gpu_task(name="decides", model=other, bind=True)(decide)


@gpu_task(name="decides_in_batch", model=other, bind=True, batch_size=4)
def decides_in_batch(task, model, words):
    return [decide(task, model, word) for word in words]
