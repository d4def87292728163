"""Batched tasks that look at their requests, keep rows in a database, and have hooks."""

import contextvars
import os
import sqlite3
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pydantic
from celery import Celery, Task, current_task, signals
from celery.exceptions import Ignore, SoftTimeLimitExceeded
from celery.utils.log import get_task_logger

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import folder, note, wait_at

app = celery_gpu.install(Celery("customers"))
logger = get_task_logger(__name__)


@gpu_model(vram="1GB")
def rows(device):
    return [[0] for _ in range(8)]  # an output buffer, which each call fills anew


def batched(name, **options):
    return gpu_task(name=f"customers.{name}", model=rows, bind=True, batch_size=8, **options)


@gpu_task(name="customers.hold", model=rows)
def hold(model, gate):
    note("holding", gate=gate)
    wait_at(gate)
    time.sleep(0.02)  # behind a task that is known to be short, the next would be claimed early


@app.task(name="customers.child", bind=True)
def child(task, word):
    note("child", word=word, parent=task.request.parent_id)


def swallow(task):
    try:
        return task.request.gpu_project
    except Exception:
        return "nobody"


def cut_chain(task):
    task.request.chain = None


def in_a_thread(function, *args):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *args).result()


def report_from_threads(task):
    for request in task.batch_requests:
        in_a_thread(task.update_state, request.id, "PROGRESS")
    return [task.AsyncResult(request.id).state for request in task.batch_requests]


READERS = {
    "project": lambda task: getattr(task.request, "gpu_project", None),
    "current": lambda task: current_task.request.get("gpu_project"),
    "header": lambda task: task.request.headers.get("gpu_project"),
    "all headers": lambda task: dict(task.request.headers).get("gpu_project"),
    "vars": lambda task: vars(task.request).get("gpu_project"),
    "swallow": swallow,
    "id": lambda task: task.request.id,
    "tenant": lambda task: [task.request.headers["tenant"], task.request.tenant, task.request.gpu_lane],
    "log": lambda task: logger.warning("inside a batch"),
    "send": lambda task: child.delay("sent") and None,
    "stack": lambda task: [
        threading.current_thread().name,
        [each.name for each in traceback.extract_stack()],
    ],
    "cut": cut_chain,
    "thread": lambda task: in_a_thread(lambda: len(task.batch_requests)),
    "passed to threads": report_from_threads,
    "nothing": lambda task: None,
}


@batched("read")
def read(task, model, words, what):
    seen = READERS[what](task)
    note("batch", words=words)
    return [seen] * len(words)


@batched("each")
def each(task, model, words):
    note("batch", words=words)
    for word, request in zip(words, task.batch_requests, strict=True):
        if not request.called_directly:
            task.update_state(request.id, "PROGRESS", word)
            assert task.AsyncResult(request.id).info == word
    return [[request.id, request.gpu_project] for request in task.batch_requests]


@batched("scribble")
def scribble(task, model, words):
    note("batch", words=words)
    found = [
        [request.get("mark"), request.get("shared"), bool(request.chain)] for request in task.batch_requests
    ]
    if "bad" in words:
        task.request.shared = "by a call that failed"
        for request in task.batch_requests:
            request.mark, request.chain = "by a call that failed", None
        raise ValueError("bad")
    return found


@batched("conclude")
def conclude(task, model, words, state):
    note("batch", words=words, states=[task.AsyncResult(each.id).state for each in task.batch_requests])
    if "guilty" in words:
        task.update_state(state=state, meta="its own" if state == "SUCCESS" else ValueError("its own"))
        raise Ignore
    task.update_state(state="PROGRESS")
    return words


@batched("tenfold")
def tenfold(task, model, numbers):
    for row, number in zip(model, numbers, strict=False):
        row[0] = number * 10.0
    return model[: len(numbers)]


@batched("tenfold_lazily")
def tenfold_lazily(task, model, numbers):
    for number in numbers:
        model[0][0] = number * 10
        yield model[0]


@gpu_task(name="customers.tenfold_one", model=rows)
def tenfold_one(model, number):
    model[0][0] = number * 10
    return model[0]


@batched("patient", soft_time_limit=0.3, max_retries=1)
def patient(task, model, words):
    note("batch", words=words)
    if "slow" in words and len(words) > 1:
        raise ValueError("split")
    try:
        if words == ["slow"] and not task.request.retries:
            wait_at("never")
    except SoftTimeLimitExceeded as error:
        raise task.retry(countdown=0) from error
    return words


def connect():
    connection = sqlite3.connect(folder() / "site.db", autocommit=True)
    connection.execute("create table if not exists labels (name)")
    return connection


class Atomic(Task):
    """A transaction around each call."""

    def __call__(self, *args, **kwargs):
        self.database = connect()
        self.database.execute("begin")
        note("step", name="begin", args=repr(args))
        try:
            result = super().__call__(*args, **kwargs)
            self.database.execute("commit")
            return result
        finally:
            self.database.close()
            note("step", name="end")


class Label(pydantic.BaseModel):
    name: str


def save(task, names):
    task.database.executemany("insert into labels values (?)", [[name] for name in names if name != "torn"])
    if "raise" in names:
        raise ValueError("unreadable")


@batched("label", base=Atomic, autoretry_for=[ConnectionError], default_retry_delay=0)
def label(task, model, names):
    save(task, [name for name in names if name not in ("flaky", "again")])
    if "again" in names and not task.batch_requests[names.index("again")].retries:
        raise task.retry()
    first_try = {
        name for name, request in zip(names, task.batch_requests, strict=True) if not request.retries
    }
    errors = {"torn": ValueError("torn")} | dict.fromkeys({"flaky"} & first_try, ConnectionError())
    return [errors.get(name, name) for name in names]


@batched("typed", base=Atomic, pydantic=True)
def typed(task, model, labels: list[Label]) -> list[Label]:
    note("batch", words=[each.name for each in labels])
    return [Label(name=each.name.upper()) for each in labels]


@batched("tally")
def tally(task, model, words):
    note("batch", words=words)
    for request, word in zip(task.batch_requests, words, strict=True):
        request.seen["by"].append(word)
    if "bad" in words:
        raise ValueError("bad")
    return [request.seen["by"] for request in task.batch_requests]


customer = contextvars.ContextVar("customer", default="nobody")
running = contextvars.ContextVar("running", default="unknown")


class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        if args[0] == "refused":
            raise ConnectionError("not this one")
        os.environ["CUSTOMER"] = self.request.gpu_project
        customer.set(self.request.gpu_project)
        running.set(self.request.gpu_project if args[0] in "abc" else task_id)
        self.request.word = args[0]
        note("step", name="before_start", word=args[0])

    def on_success(self, value, task_id, args, kwargs):
        note("success", word=self.request.word, own=running.get() in (task_id, self.request.gpu_project))


@batched("hooked", base=Hooked, track_started=True, autoretry_for=[ConnectionError])
def hooked(task, model, words):
    note("batch", words=words)
    assert [request.word for request in task.batch_requests] == words
    states = [task.AsyncResult(request.id).state for request in task.batch_requests]
    return [[os.environ["CUSTOMER"], customer.get(), running.get(), state] for state in states]


@signals.task_prerun.connect(sender=app.tasks["customers.label"])
@signals.task_postrun.connect(sender=app.tasks["customers.label"])
def on_signal(signal, task, args, **_):
    note("step", name=signal.name, word=task.request.args[0])
