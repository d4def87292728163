"""The races on celery_gpu, through its public names and with its default settings."""

from typing import Any

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .spec import SPEC
from .work import Call, load, read, run

app = Celery("plugin", broker=SPEC["broker"], backend=SPEC["broker"])
celery_gpu.install(app)


def declare(name: str, mib: int) -> None:
    vram = f"{mib + SPEC['scratch_mib']}MiB"
    if SPEC["in_ram"]:
        gpu_model(name=name, vram=vram, to_device=lambda kept, device: load(name, kept))(lambda: read(name))
    else:
        gpu_model(name=name, vram=vram)(lambda device: load(name))


def run_one(weights: Any, call: Call) -> str:
    return run(weights, [call])[0]


for model_name, (model_mib, _) in SPEC["models"].items():
    declare(model_name, model_mib)

DEFAULT_MODEL = next(iter(SPEC["models"]))
infer: Any
if SPEC["batch_size"] > 1:
    infer = gpu_task(name="infer", model=DEFAULT_MODEL, batch_size=SPEC["batch_size"])(run)
else:
    infer = gpu_task(name="infer", model=DEFAULT_MODEL)(run_one)
