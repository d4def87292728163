"""Models and tasks that record what happens to them, and misbehave on request. Cards hold 8 GiB."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.log import get_task_logger

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

from .journal import AcceleratorError, flag, folder, note, notes, wait_at

app = Celery("lab")
celery_gpu.install(app)
logger = get_task_logger(__name__)


def load(name, size):
    note("loading", model=name)
    if flag(f"slow-{name}").exists():
        wait_at(f"load-{name}")
    if flag(f"broken-{name}").exists() or os.environ.get("LAB_BROKEN") == name:
        raise FileNotFoundError(f"no weights for {name}")
    if flag(f"deadly-{name}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    memory = allocate(size) if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else None
    note("loaded", model=name, card=os.environ.get("CUDA_VISIBLE_DEVICES"))
    return SimpleNamespace(name=name, memory=memory)


def declare(name, size, takes=None, **options):
    return gpu_model(name=name, vram=size, **options)(lambda device: load(name, takes or size))


small = declare("small", "256MB")
a, b, c = (declare(name, "3GB") for name in "abc")
declare("big", "7GB")
declare("huge", "100GB")
declare("pinned", "1GB", pin=True, keep_alive=0)
declare("brief", "1GB", keep_alive="200ms")
declare("uncached", "1GB", cache=False)
declare("impatient", "1GB", load_timeout=0.5)
declare("liar", "1GB", takes="6GB")
declare("impossible", "1GB", takes="9GB")
declare("early", "1GB", preload="LAB_PRELOAD" in os.environ)
declare("single", "1GB", max_copies=1)
declare("modest", "5GB", takes="1GB")
declare("parallel", "1GB", concurrency=3)
declare("picky", "1GB", where={"name": "a100", "compute_capability": ">=8.0", "zone": "EU"})
declare("roomy", "7GB", cpu_fallback="1s")
declare("scarce", "7GB", cpu_fallback=0.3, max_copies=1)
declare("unsized", "auto", takes="2GB")
declare("local", "1GB", files=os.environ.get("LAB_FILES", "/nowhere/weights"))


def load_across(name, size):
    count = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    model = load(name, size)
    model.rest = [allocate(size, index) for index in range(1, count)]
    return model


gpu_model(name="pair", vram="6GB", gpus=2)(lambda device: load_across("pair", "6GB"))
gpu_model(name="giant", vram="20GB", gpus="auto")(lambda device: load_across("giant", "5GB"))


@gpu_model(vram="1GB", keep_alive="200ms")
def tidy(device):
    yield load("tidy", "1GB")
    note("cleaned")


@gpu_model(vram="1GB", variants=lambda: [path.name for path in (folder() / "tunes").glob("*")])
def tuned(device, variant):
    return load(f"tuned:{variant}", "1GB")


@gpu_model(vram="1GB", variants=["Anime", "photo"])
def styled(device, variant):
    return load(f"styled:{variant}", "1GB")


@gpu_model(vram="1GB", cache=False)
def numeric(device):
    had_it = "numpy" in sys.modules
    import numpy

    return had_it, float(numpy.random.rand())


def act(task, model, word):
    """A word such as "wait:gate", "crash:2" or "use:4GB" says what to do. Others just come back."""
    verb, _, detail = str(word).partition(":")
    tries = len(notes("run", word=word)) if verb in ("crash", "flaky") else 0
    if verb == "wait":
        wait_at(detail)
    elif verb == "sleep":
        time.sleep(float(detail))
    elif verb == "raise":
        raise ValueError(detail)
    elif verb == "flaky" and tries < 2:
        raise ConnectionError(detail)
    elif verb == "retry" and not task.request.retries:
        raise task.retry(countdown=0.1)
    elif verb == "crash" and tries <= int(detail.split()[0]):
        os.kill(os.getpid(), signal.SIGKILL)
    elif verb == "spoil":
        raise AcceleratorError("CUDA error: device-side assert triggered")
    elif verb == "use":
        with allocate(detail):
            time.sleep(0.1)
    elif verb == "hog":
        taken = []
        while True:
            taken.append(allocate("1GB"))
            time.sleep(0.1)
    elif verb == "progress":
        task.update_state(state="PROGRESS", meta={"gate": detail})
        wait_at(detail)
    return f"{model.name}/{word}"


def run_one(task, model, word="hi"):
    note(
        "run",
        word=word,
        model=model.name,
        worker=task.request.hostname,
        device=task.request.get("gpu_device"),
    )
    return act(task, model, word)


def run_many(task, model, words, suffix=""):
    note("batch", words=words, suffix=suffix)
    for word in words:
        note("run", word=word, model=model.name)
    if "short" in words:
        return words[1:]
    with_memory = [allocate(word[5:]) for word in words if word.startswith("each:")]
    del with_memory
    return [KeyError(word) if word == "bad" else act(task, model, word) + suffix for word in words]


RETRIES = {"autoretry_for": (ConnectionError,), "default_retry_delay": 0.05}
do = gpu_task(name="do", model=small, bind=True, **RETRIES)(run_one)
early_ack = gpu_task(name="early_ack", model=small, bind=True, acks_late=False)(run_one)
limited = gpu_task(name="limited", model=small, bind=True, rate_limit="5/s")(run_one)
yielding = gpu_task(name="yielding", model="big", bind=True, preemptible=True)(run_one)
quick = gpu_task(name="quick", model=small, bind=True, expected_time="10ms")(run_one)
many = gpu_task(name="many", model=small, bind=True, batch_size=8, **RETRIES)(run_many)
patient = gpu_task(name="patient", model=small, bind=True, batch_size=3, batch_wait=1.5)(run_many)


def train(task, word):
    with allocate("2GB"):
        return run_one(task, SimpleNamespace(name="none"), word)


training = gpu_task(name="training", vram="2GB", max_copies=3, bind=True)(train)
background = gpu_task(name="background", vram="6GB", preemptible=True, bind=True)(train)
whole = gpu_task(name="whole", gpus=2, bind=True)(train)


@gpu_task(name="describe", model="small", lane="interactive", project="lab", bind=True)
def describe(task, model):
    request = task.request
    queue = request.delivery_info["routing_key"]
    return [model.name, request.gpu_lane, request.get("gpu_project"), queue]


@gpu_task(name="whatever", model=small)
def whatever(model, value=None):
    return model if isinstance(model, tuple) else value


@gpu_task(name="arrays", model=small)
def arrays(model):
    import numpy

    return {
        "vector": numpy.arange(3, dtype="float32"),
        numpy.int64(7): [numpy.bool_(True), (numpy.float16(0.5),)],
    }


@gpu_task(name="nested", model=small)
def nested(model):
    return [do("inner"), many("inner"), do.apply(["eager"]).get(disable_sync_subtasks=False), os.getpid()]


@gpu_task(name="graceful", model=small, soft_time_limit=0.2)
def graceful(model):
    try:
        wait_at("never")
    except SoftTimeLimitExceeded:
        return "stopped in time"


@gpu_task(name="parent", model=small)
def parent(model):
    sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
    return [subprocess.Popen(sleeper, start_new_session=own).pid for own in (False, True)]


@gpu_task(name="talk", model=small)
def talk(model):
    logger.warning("logged from a task")
    print("printed from a task")


@app.task(name="ordinary")
def ordinary(value=None):
    return ["ordinary", value]


@app.task(name="on_error")
def on_error(request, error, traceback):
    note("errback", id=request.id, error=repr(error))


if "LAB_SIGNALS" in os.environ:

    def record(signal, sender=None, request=None, task_id=None, **_):
        task_id = task_id or (request or getattr(sender, "request", None) or SimpleNamespace(id=None)).id
        stored = task_id and app.AsyncResult(task_id).state
        note("signal", name=signal.name, id=task_id, stored=stored)

    for each in ["received", "prerun", "postrun", "success", "failure", "retry", "revoked"]:
        getattr(signals, f"task_{each}").connect(record)
    signals.worker_process_init.connect(record)
    signals.worker_process_shutdown.connect(record)


if "LAB_VISIBLE" in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LAB_VISIBLE"]
