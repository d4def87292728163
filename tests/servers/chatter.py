"""Tasks that yield."""

import os
import signal
import threading
import time

from celery import Celery
from celery.exceptions import Ignore, SoftTimeLimitExceeded

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from ..apps.journal import note, notes, wait_at

app = Celery("chatter")
celery_gpu.install(app)


@gpu_model(vram="5GB")
def talker(device):
    return "talker"


@gpu_model(vram="5GB")
def rival(device):
    return "rival"


@gpu_model(vram="1GB")
def broken(device):
    raise FileNotFoundError("no weights")


def say(task, model, *words, result=None):
    """Yields each word, except that some are orders."""
    note("began", id=task.request.id)
    first = len(notes("began", id=task.request.id)) == 1
    for word in words:
        verb, _, detail = word.partition(":") if isinstance(word, str) else ("", "", "")
        if verb == "wait":
            wait_at(detail)
        elif verb == "raise":
            raise KeyError(detail)
        elif verb == "ignore":
            raise Ignore
        elif verb == "crash" and (first or detail == "always"):
            os.kill(os.getpid(), signal.SIGKILL)
        elif verb == "retry" and first:
            raise task.retry(countdown=0.01)
        elif verb == "array":
            import numpy

            yield numpy.arange(2)
        elif verb == "object":
            yield object()
        elif verb not in ("crash", "retry"):
            yield word
    return result


talk = gpu_task(name="chatter.talk", model=talker, bind=True)(say)
ramble = gpu_task(name="chatter.ramble", model=talker, bind=True, preemptible=True, expected_time="1h")(say)
mutter = gpu_task(name="chatter.mutter", model=talker, bind=True, ignore_result=True)(say)


@gpu_task(name="chatter.hurried", model=talker, soft_time_limit=1)
def hurried(model):
    try:
        while True:
            yield "."
    except SoftTimeLimitExceeded:
        yield "goodbye"
        return "out of time"


@gpu_task(name="chatter.plain", model=rival, lane="realtime")
def plain(model):
    return model


@gpu_task(name="chatter.silent", model=talker, ignore_result=True)
def silent(model, gate=None):
    if gate:
        wait_at(gate)


@gpu_task(name="chatter.silent_batch", model=talker, ignore_result=True, batch_size=4)
def silent_batch(model, words):
    return [KeyError(word) if word == "bad" else word for word in words]


@gpu_model(vram="1GB", concurrency=2)
def crowd(device):
    return "crowd"


def forever(task, model):
    note("began", id=task.request.id)
    try:
        while True:
            yield "."
            time.sleep(0.005)
    finally:
        note("closed", id=task.request.id)


endless = gpu_task(name="chatter.endless", model=talker, bind=True)(forever)


@gpu_task(name="chatter.hands_over", model=talker, bind=True)
def hands_over(self, model):
    return forever(self, model)


@gpu_task(name="chatter.fed", model=talker, bind=True)
def fed(self, model, gate):
    threading.Thread(target=wait_at, args=[gate]).start()
    yield from forever(self, model)
