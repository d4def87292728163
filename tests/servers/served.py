"""Servers beside a Python model. SERVED lists them, as JSON."""

import json
import os

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

import celery_gpu
from celery_gpu import gpu_model, gpu_task, servers
from celery_gpu.testing import allocate

from ..apps.journal import note

app = Celery("served")
celery_gpu.install(app)


@gpu_model(vram="5GB")
def python(device):
    return allocate("5GB")


def declare():
    for kind, name, options in json.loads(os.environ["SERVED"]):
        getattr(servers, kind)(name, **options)


declare()


@gpu_task(model=python)
def compute(model):
    return "computed"


@gpu_task(model=python)
def chat(server, prompt, **options):
    note("chat", prompt=prompt)
    yield from server.chat(prompt, **options)


@gpu_task(model=python, soft_time_limit=1)
def impatient(server):
    try:
        return list(server.chat("forever"))
    except SoftTimeLimitExceeded:
        return "out of time"


@gpu_task(model=python)
def ask(server, path, body=None):
    return server.get(path) if body is None else server.post(path, body)


@gpu_task(model=python)
def draw(server, kind):
    return server.files(server.run({"1": {"class_type": kind}}))


@gpu_task(model=python)
def with_clients(server, native=False):
    import ollama
    from openai import OpenAI

    messages = [{"role": "user", "content": "a b"}]
    if native:
        answer = ollama.Client(server.url).chat(server.model, messages, options={"num_predict": 4})
        return answer.message.content
    client = OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key)
    return (
        client.chat.completions.create(model=server.model, messages=messages, max_tokens=4)
        .choices[0]
        .message.content
    )
