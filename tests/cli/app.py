"""A few models for an 8 GiB card, and tasks that show what they were sent."""

import os
import time

from celery import Celery
from celery.worker.control import control_command

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from ..apps.journal import flag, note, wait_at

app = Celery("commands")
celery_gpu.install(app)

HOSTILE = "[bold]<b>\x1b]0;owned\x07"


def declare(name, size, **options):
    def load(device):
        note("loading", model=name)
        if flag(f"slow-{name}").exists():
            wait_at(f"load-{name}")
        if flag(f"broken-{name}").exists():
            raise FileNotFoundError(f"no weights {HOSTILE}")
        return allocate(size)

    return gpu_model(name=name, vram=size, **options)(load)


for name, size in {"tiny": "256MB", "left": "3GB", "right": "3GB", "most": "7GB", "vast": "100GB"}.items():
    declare(name, size)
declare("fleeting", "1GB", cache=False)
declare("warm", "256MB", preload="COMMANDS_PRELOAD" in os.environ)

if url := os.environ.get("COMMANDS_SERVER"):
    from celery_gpu import servers

    servers.ollama("chat", url=url, remote=True)
    servers.llama_cpp("coder", "./missing.gguf", vram="1GB", program="no-such-server")


@gpu_task(name="commands.work", model="tiny")
def work(model, gate="", seconds=0):
    note("run", word=gate)
    if gate:
        wait_at(gate)
    time.sleep(seconds)
    return gate


@gpu_task(name="commands.echo", model="tiny", bind=True)
def echo(task, model, *args, **kwargs):
    return [args, kwargs, task.request.gpu_lane, task.request.gpu_model, task.request.get("gpu_project")]


@gpu_task(name="commands.say", model="tiny", autoretry_for=(OSError,))
def say(model, text: str, max_words: int = 0):
    if text == "fail":
        raise ValueError(HOSTILE)
    return text


@gpu_task(name="commands.say_all", model="tiny", batch_size=4)
def say_all(model, texts: list[str]):
    return texts


@app.task(name="commands.ordinary")
def ordinary(gate):
    note("run", word=gate)
    wait_at(gate)


@control_command()
def hold_up_gpu_thread(panel):
    """As a slow driver call does."""
    panel.consumer.controller.gpu.ask(lambda core: time.sleep(2.5))
    return "held up"
