"""Models that are kept in RAM, and some that can't be. The card holds one of the large ones."""

import functools
import os
import threading

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from .journal import flag, note, wait_at

app = celery_gpu.install(Celery("kept"))


def _remembering(last=None):
    def remember(name):
        nonlocal last
        last = name

    return remember


class Slotted:
    __slots__ = ("name",)


remember, slotted, long_list = _remembering(), Slotted(), [None] * 1000
stash = []


class Weights:
    def __init__(self, name, size="5GB", padding=0):
        note("read", model=name, visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
        self.name, self.size, self.changes, self.padding = name, size, [], bytes(padding)

    def to(self, device):
        self.memory = allocate(self.size)
        return self


class Unrestorable(Weights):
    def __setstate__(self, state):
        raise ImportError("its code was fetched by the loader")


def declare(name, make=Weights, **options):
    gpu_model(name=name, vram="5GB", **options)(lambda: make(name))


for each in ("a", "b"):
    declare(each)
for each in ("fat", "stout"):
    declare(each, lambda name: Weights(name, padding=40 << 20))
declare("obese", lambda name: Weights(name, padding=80 << 20))
declare("nested", lambda name: ("tokenizer", {"parts": [Weights(name)]}))
declare("custom", lambda name: [Weights(name)], to_device=lambda parts, device: parts[0].to(device))
declare("locked", lambda name: (Weights(name), threading.Lock()))
declare("cuda-at-once", lambda name: (Weights(name, "1MB"), allocate("1GB")))
declare("unrestorable", Unrestorable)
declare("immovable", lambda name: Weights(name).name)
declare("slow", lambda name: (note("reading"), wait_at("read"), Weights(name))[-1])
declare("early", preload="KEPT_PRELOAD" in os.environ)


@gpu_model(vram="5GB")
def plain(device):
    return Weights("plain").to(device)


@gpu_model(vram="5GB")
def tidy():
    yield Weights("tidy")
    note("cleaned")


@gpu_model(vram="2GB", variants=["x", "y"])
def tune(variant):
    return Weights(f"tune:{variant}", "2GB")


def use_adapter(model, name):
    note("switch", name=name)
    if name == "broken":
        raise OSError("no such adapter")
    model.adapter = name


@gpu_model(
    vram="5GB", variants=lambda: ["x", "y", "broken", *["new"] * flag("new").exists()], switch=use_adapter
)
def base():
    return Weights("base")


app.conf.ballast = "x" * int(os.environ.get("KEPT_BALLAST", "0"))
first_name, remembered = None, functools.cache(lambda name: name)


@gpu_task(name="kept.use", model="a")
def use(model, action=""):
    if isinstance(model, tuple):
        model = model[0] if isinstance(model[0], Weights) else model[1]["parts"][0]
    if action == "change":
        model.changes.append(1)
        os.environ["CHANGED"] = "1"
    elif action == "keep model":
        stash.append(model)
    elif action == "keep in a global":
        global first_name
        first_name = first_name or model.name
    elif action == "keep in a cache":
        remembered(model.name)
    elif action == "keep in a closure":
        remember(model.name)
    elif action == "keep in a slot":
        slotted.name = model.name
    elif action == "keep far down a list":
        long_list[-1] = model.name
    elif action == "keep on the task":
        use.first_name = model.name
    elif action == "keep memory":
        stash.append(allocate("1GB"))
    on_card = hasattr(model, "memory")
    return {
        "name": getattr(model, "name", model),
        "pid": os.getpid(),
        "on_card": on_card,
        "environment": os.environ.get("CHANGED"),
        "changes": getattr(model, "changes", 0),
    }


@gpu_task(name="kept.adapters", model=base, batch_size=8)
def adapters(model, items):
    note("batch", words=[f"{model.adapter}{item}" for item in items])
    return [model.adapter] * len(items)


@gpu_task(name="kept.on_y", model="base:y")
def on_y(model):
    return model.adapter


@gpu_task(name="kept.nest", model="base:x")
def nest(model):
    return [model.adapter, on_y(), model.adapter, [chunk + model.adapter for chunk in chunks_on_y()]]


@gpu_task(name="kept.chunks_on_y", model="base:y")
def chunks_on_y(model):
    for _ in range(2):
        yield model.adapter


@gpu_task(name="kept.hold", model="base:x")
def hold(model, gate):
    note("holding", gate=gate)
    wait_at(gate)
