"""The app of the broker tests. BROKER_TEST_CONF holds more settings, as JSON."""

import json
import os
import time

from celery import Celery, signals

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from ..apps.journal import folder, note, wait_at

app = Celery("brokers")
celery_gpu.install(app)
_defaults = {}


def configure():
    """The test process keeps one app for all brokers, so it calls this again for each."""
    wanted = json.loads(os.environ.get("BROKER_TEST_CONF", "{}"))
    for name in wanted:
        _defaults.setdefault(name, app.conf.get(name))
    app.conf.update(_defaults | wanted)
    for cached in ("queues", "router", "send_task_message", "default_queue"):
        vars(app.amqp).pop(cached, None)


configure()


def load(name):
    time.sleep(float(os.environ.get("LOAD_SECONDS", "0.1")))  # or another copy would cost nothing
    note("loaded", model=name)
    return name


for _name in ("a", "b"):
    gpu_model(name=_name, vram="1GB", max_copies=int(os.environ.get("MAX_COPIES", "0")) or None)(
        lambda device, name=_name: load(name)
    )


@gpu_model(vram="1GB", variants=lambda: [path.name for path in (folder() / "tunes").glob("*")])
def tuned(device, variant):
    return load(f"tuned:{variant}")


def act(task, model, word="hi"):
    """A word such as "wait:gate" or "sleep:2" says what to do."""
    note("run", word=word, model=model, worker=task.request.hostname)
    verb, _, detail = word.partition(":")
    if verb == "wait":
        wait_at(detail)
    elif verb == "sleep":
        time.sleep(float(detail))
    elif verb == "fail":
        raise ValueError(word)
    elif verb == "crash":
        os._exit(1)
    elif verb == "retry" and not task.request.retries:
        raise task.retry(countdown=0.2)
    note("done", word=word, worker=task.request.hostname)
    return f"{model}/{word}"


do = gpu_task(name="brokers.do", model="a", bind=True)(act)
once = gpu_task(name="brokers.once", model="a", bind=True, acks_late=False)(act)
if not os.environ.get("OLD_RELEASE"):
    added = gpu_task(name="brokers.added", model="a", bind=True)(act)

    @gpu_task(name="brokers.added_errback", model="a")
    def added_errback(model, request, error, traceback):
        return type(error).__name__


@gpu_task(name="brokers.many", model="a", batch_size=8)
def many(model, words):
    note("batch", words=words)
    return [word.upper() for word in words]


@app.task(name="brokers.ordinary")
def ordinary(value=None):
    return value


@signals.task_received.connect
def dawdle(request, **_):
    """Holds up the worker's GPU thread, as a slow handler of a user's would."""
    verb, _, seconds = str(request.args and request.args[0]).partition(":")
    if verb == "dawdle":
        time.sleep(float(seconds))
    elif verb == "handler":
        note("handler")
        wait_at(seconds)
