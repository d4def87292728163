"""Models that call, wait for and hold up each other. The card holds 8 GiB."""

import os

from celery import Celery, group, signals
from celery.worker.request import Request

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.hosting import Traits
from celery_gpu.testing import allocate

from .journal import flag, note, notes, wait_at

app = celery_gpu.install(Celery("neighbours"))


def declare(name, size, **options):
    gpu_model(name=name, vram=size, **options)(lambda device: (name, allocate(size)))


for each in "abc":
    declare(each, "3GB")
declare("tiny", "100MB")
declare("other", "100MB")
declare("pinned", "3GB", pin=True)


def name_of(model):
    return model[0]


on = {name: gpu_task(name=f"on_{name}", model=name)(name_of) for name in ("a", "b", "c", "tiny", "other")}


@gpu_task(name="call_directly", model="a")
def call_directly(model, gate, names):
    note("run", word=gate)
    wait_at(gate)
    return [on[name]() for name in names]


@gpu_task(name="wait_for", model="tiny")
def wait_for(model, how):
    result = on["other"].delay()
    if how == "group":
        return group([on["other"].s()]).delay().get(30, disable_sync_subtasks=False)[0]
    while how == "poll" and not result.ready():
        pass
    return result.get(30, disable_sync_subtasks=False)


@gpu_model(vram="100MB")
def hung(device):
    note("loading", model="hung")
    wait_at("hung")
    return ["hung"]


def slowly(what, value):
    """In a worker, it ends only when the test says so."""
    if "NEIGHBOURS_WORKER" in os.environ and flag(f"slow-{what}").exists():
        note("slow", what=what)
        wait_at(what)
    return value


def listed():
    return slowly("listing", ["old", "new"] if flag("slow-listing").exists() else ["old"])


@gpu_model(vram="100MB", variants=listed)
def tune(device, variant):
    return [variant]


def estimate():
    if not flag("slow-estimate").exists():
        raise celery_gpu.ServerError("its server is away")
    return slowly("estimate", 100 << 20)


@gpu_model(vram="auto", traits=Traits(estimate=estimate))
def estimated(device):
    return ["estimated"]


@gpu_model(vram="100MB", traits=Traits(quiet_start=True, fetch=lambda: slowly("fetch", None)))
def touchy(device):
    """Its start fails if a task has run meanwhile, as vLLM's can."""
    before, attempt = len(notes("beside")), len(notes("loading", model="touchy"))
    note("loading", model="touchy")
    wait_at(f"touchy-{attempt}")
    if len(notes("beside")) > before:
        raise RuntimeError("the free memory changed")
    return ["touchy"]


@gpu_task(name="beside", model="tiny")
def beside(model):
    note("beside")


def handler(signal):
    def slow(request=None, args=None, **_):
        if list(request.args if request else args) == [signal.name]:
            slowly(signal.name, None)

    signal.connect(slow, weak=False)


for each in (signals.task_received, signals.task_revoked, signals.task_failure):
    handler(each)


class SlowRequest(Request):
    def on_success(self, outcome, **options):
        slowly(self.args[0], None)
        return super().on_success(outcome, **options)


@gpu_task(name="handled", model="other", Request=SlowRequest, time_limit=1)
def handled(model, step):
    if step == "task_failure":
        wait_at("never")
