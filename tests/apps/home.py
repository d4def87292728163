"""Tasks that treat their process as their own: they fork, leave things to send, and read options."""

import atexit
import contextvars
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import click
import psutil
from celery import Celery, bootsteps, signals

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import note

app = celery_gpu.install(Celery("home"))
app.user_options["preload"].add(click.Option(["--region"], default="nowhere"))
app.user_options["worker"].add(click.Option(["--precision"], default="fp32"))
app.user_options["worker"].add(click.Option(["--prompts"], type=click.File()))
chosen, kept = {}, []
set_by_loader = contextvars.ContextVar("set_by_loader", default=False)


@signals.user_preload_options.connect
def choose_region(options, **_):
    chosen["region"] = options["region"]


class Precision(bootsteps.StartStopStep):
    def __init__(self, parent, precision=None, **options):
        chosen["precision"] = precision

    def start(self, parent):
        note("step started")


class Late(bootsteps.Step):
    requires = ("celery_gpu.worker.steps:GpuWorker",)

    def __init__(self, parent, **options):
        note("other step built")
        parent.app.conf.late = "set"


app.steps["worker"] |= {Precision, Late}


@signals.worker_process_init.connect
def start_telemetry(**_):
    if not (url := os.environ.get("COLLECTOR")):
        return
    import sentry_sdk
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                time.sleep(60 if span.name == "unsendable" else 0.1)
                note("span", name=span.name)

    sentry_sdk.init(url, auto_enabling_integrations=False)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Exporter(), schedule_delay_millis=600_000))
    trace.set_tracer_provider(provider)


def load(device):
    atexit.register(note, "atexit")
    set_by_loader.set(True)
    try:
        yield
    finally:
        note("clean-up")


plain = gpu_model(name="plain", vram="5GB")(load)
gpu_model(name="threaded", vram="5GB", concurrency=2)(load)


@gpu_model(vram="1GB")
def broken(device):
    report.function(None, "from the loader")
    raise ValueError("no weights")


@gpu_model(vram="1GB")
def forking(device):
    if not (pid := os.fork()):
        sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@gpu_task(name="home.look", model=plain)
def look(model):
    found = {"late": app.conf.get("late"), "variable": set_by_loader.get()}
    return {"pid": os.getpid(), "model": model, **chosen, **found}


@gpu_task(name="home.report", model=plain)
def report(model, text):
    import sentry_sdk
    from opentelemetry import trace

    with trace.get_tracer(__name__).start_as_current_span(text):
        sentry_sdk.capture_message(text)
    kept.append(tempfile.TemporaryDirectory())
    return {"pid": os.getpid(), "folder": kept[-1].name}


@gpu_task(name="home.keep_helpers", model=plain)
def keep_helpers(model):
    pool, memory = ProcessPoolExecutor(1), SharedMemory(create=True, size=10)
    kept.extend([pool, memory, multiprocessing.Manager()])
    return pool.submit(abs, -1).result(), memory.name


@gpu_task(name="home.fork", model=plain)
def fork(model, how):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if how == "return":
        return "the child's result"
    raise {"exit": SystemExit(3), "plain exit": SystemExit(), "raise": ValueError("in the child")}[how]


@gpu_task(name="home.orphans", model=plain)
def orphans(model):
    """Returns the statuses of its own children, which it asks for only once the orphans are gone."""
    child = subprocess.Popen(["sh", "-c", "exit 5"])
    if not (forked := os.fork()):
        os._exit(6)
    for _ in range(5):
        os.system("sleep 0.05 &")
    while len(psutil.Process().children()) > 2:
        time.sleep(0.05)
    return child.wait(), os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1])
