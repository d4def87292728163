"""For moments at which one message between a worker and its runner overtakes another."""

import ctypes
import os

from celery import Celery, signals

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import flag, note, wait_at

app = Celery("overtaking")
celery_gpu.install(app)


@gpu_model(name="late_gated", vram="1GB")
def gated(device):
    note("loading")
    wait_at("load")
    note("loaded")


@gpu_model(name="late_threads", vram="1GB", concurrency=2)
def threads(device):
    pass


def act(task, model, word="hi"):
    note("run", word=word, retries=task.request.retries)
    verb, _, gate = word.partition(":")
    if verb == "retry" and not task.request.retries:
        raise task.retry(countdown=0)
    if verb == "gil":  # a C call that keeps the GIL until the test writes to the pipe
        fifo = os.open(flag("fifo"), os.O_RDWR)
        note("holding")
        ctypes.PyDLL(None).read(fifo, ctypes.create_string_buffer(1), 1)
    if gate:
        wait_at(gate)
    return word


alone = gpu_task(name="overtaking.alone", model=gated, bind=True)(act)
beside = gpu_task(name="overtaking.beside", model=threads, bind=True)(act)


@signals.task_retry.connect
def end_after_the_retry_has_begun(**_):
    wait_at("retried")
