"""Tasks that write to the backend in each way, once their gate opens."""

import itertools
import os
import signal
import time

import redis
from celery import Celery, chord, signals

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import flag, note, wait_at

app = celery_gpu.install(Celery("outages"))
plain = gpu_model(name="plain", vram="1GB")(lambda device: None)
threads = gpu_model(name="threads", vram="1GB", concurrency=16)(lambda device: None)
LIMITS = {"soft_time_limit": 2, "time_limit": 2.5}


def arrive(word):
    note("run", word=word)
    verb, _, gate = word.partition(":")
    wait_at(gate)
    return verb


class Noting(app.Task):
    def on_retry(self, *_):
        note("retried")

    def on_failure(self, error, task_id, args, *_):
        note("failed", word=args[0])


@gpu_task(name="outages.act", model=plain, bind=True, base=Noting, **LIMITS)
def act(self, model, word):
    match arrive(word):
        case "large":
            return "x" * 2_000_000
        case "raises":
            raise ValueError("a bad input")
        case "retries" if not self.request.retries:
            raise self.retry(countdown=0)
        case "overtaken" if not self.request.retries:
            retry = self.retry(countdown=0, throw=False)
            while not self.AsyncResult(self.request.id).ready():
                time.sleep(0.01)
            raise retry
        case "overtaken":
            raise ValueError("a bad input")
        case "progress":
            self.update_state(state="PROGRESS")
        case "overruns":
            self.update_state(state="PROGRESS")
            time.sleep(60)
        case "replaces":
            raise self.replace(chord([echo.s("a")], echo.s()))
    return "done"


@gpu_task(name="outages.chat", model=plain, **LIMITS)
def chat(model, word):
    yield "a"
    if arrive(word) == "breaks":
        raise ValueError("a bad input")
    yield "b"


@gpu_task(name="outages.many", model=plain, batch_size=2, batch_wait="5s", **LIMITS)
def many(model, words):
    return [ValueError("a bad input") if arrive(word) == "bad" else "done" for word in words]


@gpu_task(name="outages.dies", model=plain, acks_late=False, base=Noting)
def dies(model, word):
    arrive(word)
    os.kill(os.getpid(), signal.SIGKILL)


@gpu_task(name="outages.echo", model=plain)
def echo(model, value):
    return value


@gpu_task(name="outages.endless", model=plain)
def endless(model):
    try:
        for number in itertools.count():
            try:
                yield number
            except Exception:
                continue
    finally:
        note("closed")


@gpu_task(
    name="outages.quotes", model=plain, autoretry_for=(Exception,), max_retries=1, default_retry_delay=0
)
def quotes(model, text):
    note("quoted", text=text)
    raise redis.OutOfMemoryError(text) if "maxmemory" in text else RuntimeError(text)


@signals.before_task_publish.connect
def die_before_sending(body, **_):
    """Once, for a task that is to get the argument "fatal"."""
    if "fatal" in str(body[0]) and not flag("died").exists():
        flag("died").touch()
        os._exit(1)


@gpu_task(name="outages.first", model=plain)
def first(model, *parts):
    return parts[0]
