"""Models that don't all fit on a card, and tasks that record each run and each publish in the journal."""

import os
import signal
import time
from types import SimpleNamespace

import psutil
from celery import Celery, signals

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import OutOfMemoryError, allocate

from ..apps.journal import note
from .workload import LEAK, MODELS, SPECIAL, answer

app = Celery("chaos")
app.conf.task_create_missing_queue_type = os.environ.get("CHAOS_QUEUES", "classic")
celery_gpu.install(app)

WORKER = os.environ.get("CHAOS_WORKER")  # differs after a restart, unlike the node's name
if WORKER:
    note("process", born=psutil.Process().create_time())


def take(size, purpose):
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    note("take", purpose=purpose, card=card)
    try:
        return allocate(size)
    except OutOfMemoryError:
        note("refused", purpose=purpose, card=card)
        raise


def declare(name, size, **options):
    @gpu_model(name=name, vram=size, **options)
    def load(device):
        note("loading", model=name, worker=WORKER)
        memory = [take(size, "load")]
        time.sleep(float(os.environ.get("CHAOS_LOAD_SECONDS", "0.15")))
        return SimpleNamespace(name=name, memory=memory)


for each in MODELS.items():
    declare(*each)
for name, options in SPECIAL.items():
    declare(name, "1GB", **options)


def spend(keys, seconds):
    note("run", keys=keys, seconds=seconds, worker=WORKER)
    time.sleep(seconds)
    note("ran", keys=keys)


def work(task, model, given=None, *, seconds=0.0, retries=0, deadly=False, leaks=False, ending=""):
    key = f"{task.request.id}/{task.request.retries}"
    if leaks:
        model.memory.append(take(LEAK, "leak"))
    if deadly:
        note("run", keys=[key], seconds=0, worker=WORKER)
        note("fault", kind="crash", runners=[os.getpid()], since=time.time(), until=time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    spend([key], seconds)
    if task.request.retries < retries:
        raise task.retry(countdown=0.5)
    if ending == "raises":
        raise ValueError("on purpose")
    result = answer(task.request.id, model.name, given, ending)
    return streamed(result) if ending == "streams" else result


def streamed(result):
    yield from result
    return result


# Each release adds a task. The client, which is told no release, has them all.
for release in range(1 + int(os.environ.get("CHAOS_RELEASE", "200"))):
    gpu_task(name=f"work-{release}", model="small", bind=True)(work)


@gpu_task(name="batched", model="small", batch_size=16)
def batched(model, ids):
    spend([f"{id}/0" for id in ids], 0.02)
    return [answer(id, model.name) for id in ids]


@gpu_task(name="blank", model="small")
def blank(model, fail=False):
    """For the soak, which keeps no journal of runs."""
    if fail:
        raise ValueError("on purpose")


@gpu_task(name="blanks", model="small", batch_size=16)
def blanks(model, items):
    return items


@signals.before_task_publish.connect
@signals.after_task_publish.connect
def publishing(signal, sender, headers, **_):
    if sender.startswith(("work-", "batched")):
        event = "send" if signal is signals.before_task_publish else "sent"
        note(event, keys=[f"{headers['id']}/{headers['retries']}"], worker=WORKER)
