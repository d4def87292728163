"""Tasks with several models, whose weights are files that a test can replace. The card has 8 GB."""

import os
import time

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from .journal import flag, note, wait_at

app = celery_gpu.install(Celery("studio"))


class Weights:
    """Its version is the text of the flag with its name. Some versions misbehave."""

    def __init__(self, name, size):
        file = flag(name.partition(":")[0])
        self.name, self.size, self.version = name, size, file.read_text() if file.exists() else "first"
        note("read", model=name, version=self.version)
        if self.version == "corrupt":
            raise OSError("the weights are corrupt")
        if self.version.startswith("slow"):
            wait_at(self.version)

    def to(self, device):
        if self.version == "immovable":
            raise ValueError("the weights can't be moved")
        self.memory = allocate(self.size)
        return self

    def __str__(self):
        return self.name + getattr(self, "adapter", "")


@gpu_model(vram="2GB")
def speech():
    return Weights("speech", "2GB")


@gpu_model(vram="1GB")
def speakers():
    return Weights("speakers", "1GB")


@gpu_model(vram="1GB")
def faces(device):
    yield Weights("faces", "1GB").to(device)
    note("cleaned", model="faces")


@gpu_model(vram="7GB")
def video():
    return Weights("video", "7GB")


@gpu_model(vram="1GB", variants=["en", "de"])
def grammar(variant):
    return Weights(f"grammar:{variant}", "1GB")


@gpu_model(vram="1GB", variants=["x", "y"], switch=lambda model, name: setattr(model, "adapter", f":{name}"))
def writer():
    return Weights("writer", "1GB")


def seen(*models):
    assert all(each.memory for each in models)
    return {
        "names": [*map(str, models)],
        "versions": [each.version for each in models],
        "ids": [*map(id, models)],
        "pid": os.getpid(),
    }


@gpu_task(name="studio.one", model=speech)
def one(model, seconds=0):
    time.sleep(seconds)
    return seen(model)


@gpu_task(name="studio.both", model=[speech, speakers])
def both(speech, speakers, word=""):
    return seen(speech, speakers) | {"word": word}


@gpu_task(name="studio.reversed", model=["Speakers", " speech "], bind=True)
def backwards(self, speakers, speech):
    return seen(speakers, speech) | {"task": self.name}


@gpu_task(name="studio.mixed", model=(speakers, faces))
def mixed(speakers, faces):
    return seen(speakers, faces)


@gpu_task(name="studio.batched", model=[speech, speakers], batch_size=4)
def batched(speech, speakers, words):
    note("batch", words=words)
    return [f"{speech} {speakers} {word}" for word in words]


@gpu_task(name="studio.edit", model=[speakers, "grammar:en", "writer:x"])
def edit(speakers, grammar, writer):
    return seen(speakers, grammar, writer)


@gpu_task(name="studio.write", model="writer:x")
def write(writer):
    return seen(writer)


@gpu_task(name="studio.nested", model=[speech, speakers])
def nested(speech, speakers):
    return [seen(speech, speakers), one(), backwards(), mixed()]


@gpu_task(name="studio.calls_faces", model=speech)
def calls_faces(speech):
    return one.apply(model="faces").get(disable_sync_subtasks=False)


@gpu_task(name="studio.too_big", model=[speech, video])
def too_big(speech, video):
    raise AssertionError("it can't fit")


@gpu_task(name="studio.hold", model=[speech, speakers])
def hold(speech, speakers, gate):
    note("holding", gate=gate)
    wait_at(gate)
