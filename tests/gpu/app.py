"""Models and tasks that put real memory on a card. PyTorch is imported only where it is used."""

import contextlib
import math
import os
import time
from pathlib import Path

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task
from celery_gpu.testing import allocate

REHEARSAL = bool(os.environ.get("GPU_TESTS_REHEARSAL"))
CARD_MIB = int(os.environ.get("GPU_TESTS_CARD_MIB", 1024))
SCRATCH_MIB = 8 if REHEARSAL else 512  # for activations, and the libraries' kernels and workspaces
WIDTH = 512  # a layer is 1 MiB
KEPT_MIB = min(4096, CARD_MIB // 4)
MIXED = {  # twice the card in all
    f"{kind}{number}": share
    for number, (kind, share) in enumerate(
        zip(["linear", "convolution", "attention"] * 3, [0.45, 0.35, 0.3, 0.3, 0.25, 0.2, 0.15], strict=False)
    )
}

app = Celery("real_card")
celery_gpu.install(app)


def mib(share):
    return int(CARD_MIB * share)


@contextlib.contextmanager
def noting_errors():
    """The plugin recovers from some errors, so a test can't tell from results that they happened."""
    try:
        yield
    except RuntimeError as error:
        with Path(os.environ["GPU_TESTS_ERRORS"]).open("a") as file:
            file.write(f"{type(error).__name__}: {str(error).splitlines()[0]}\n")
        raise


def random_layer(name):
    import torch

    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(sum(name.encode()))) / WIDTH**0.5


class Model:
    """A random layer, repeated on the card to fill `share` of it. Every answer reads all the copies."""

    def __init__(self, name, share, device):
        self.name, self.device, count = name, device, max(1, mib(share))
        with noting_errors():
            if REHEARSAL:
                self.memory, count = allocate(f"{count}MiB"), 2
            self.layers = random_layer(name).to(device).expand(count, -1, -1).contiguous()

    def answer(self, seed):
        with noting_errors():
            return forward(self.name, self.layers.mean(0), seed)

    def pick(self, row):
        """A row that isn't there is a device-side assert."""
        import torch

        with noting_errors():
            if REHEARSAL and row:
                raise torch.AcceleratorError("CUDA error: device-side assert triggered")
            return len(self.layers[torch.tensor([row], device=self.device), 0].tolist())


def forward(name, layer, seed):
    import torch
    from torch.nn import functional

    x = torch.randn(1, 64, WIDTH, generator=torch.Generator().manual_seed(seed)).to(layer.device)
    if name.startswith("convolution"):
        y = functional.conv2d(x.view(1, 32, 32, 32), layer.view(-1, 32, 4, 4))
    elif name.startswith("attention"):
        y = functional.scaled_dot_product_attention(*[(x @ layer)[None]] * 3)
    else:
        y = x @ layer
    return y.flatten()[:8].tolist()


def declare(name, share, **options):
    @gpu_model(name=name, vram=f"{mib(share) + SCRATCH_MIB}MiB", **options)
    def load(device):
        return Model(name, share, device)


for model_name, model_share in MIXED.items():
    declare(model_name, model_share)
declare("small", 0)
declare("large", 0.7)
declare("brief", 0.35, keep_alive=3)


class Kept:
    """A model that is read into RAM, with an `answer` like `Model`'s."""

    def __init__(self, name):
        self.name, self.layers = (
            name,
            random_layer(name).expand(2 if REHEARSAL else KEPT_MIB, -1, -1).contiguous(),
        )

    def to(self, device):
        self.memory = REHEARSAL and allocate(f"{mib(0.3)}MiB")
        self.layers = self.layers.to(device)
        return self

    answer = Model.answer


for model_name in ("linear-kept", "attention-kept"):  # each is declared too large to fit beside the other
    gpu_model(name=model_name, vram=f"{mib(0.6)}MiB")(lambda *, name=model_name: Kept(name))


@gpu_task(name="bare_upload", model="small")
def bare_upload(model):
    import torch

    kept, started = Kept("linear-kept").layers, time.perf_counter()
    kept.to(model.device, copy=True)
    if not REHEARSAL:
        torch.cuda.synchronize()
    return time.perf_counter() - started


@gpu_task(name="started_at", model="small")
def started_at(model):
    return time.time()


@gpu_task(name="answer", model="small")
def answer(model, seed):
    return {"values": model.answer(seed), "pid": os.getpid()}


@gpu_task(name="look", model="small")
def look(model):
    import torch

    if REHEARSAL:
        return {"uuids": [os.environ["CUDA_VISIBLE_DEVICES"]], "device": model.device}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {"uuids": [f"GPU-{card.uuid}" for card in cards], "device": str(model.layers.device)}


@gpu_task(name="overreach", model="small")
def overreach(model, share):
    """Takes far more than its model declared."""
    return Model("scratch", share, model.device).answer(0)


@gpu_task(name="overreach_together", model="small", batch_size=4, batch_wait=2)
def overreach_together(model, seeds):
    """Three items fit, and stay allocated for as long as the fourth's traceback lives."""
    scratch = {}
    for seed in seeds:
        scratch[seed] = Model("scratch", 0.3, model.device)
    return [scratch[seed].answer(seed) for seed in seeds]


@gpu_task(name="index_out_of_range", model="small")
def index_out_of_range(model):
    return model.pick(10**6)


@gpu_task(name="index_together", model="small", batch_size=4, batch_wait=2)
def index_together(model, rows):
    return [model.pick(row) for row in rows]


@gpu_task(name="index_and_retry", model="small", bind=True)
def index_and_retry(task, model):
    try:
        return model.pick(0 if task.request.retries else 10**6)
    except RuntimeError as error:
        raise task.retry(exc=error, countdown=0) from error


@gpu_task(name="attend", model="small", batch_size=8, batch_wait=2)
def attend(model, shares):
    """Pads every input to the longest, whose attention scores take that share of the card."""
    import torch

    with noting_errors():
        if REHEARSAL:
            allocate(f"{max(1, mib(max(shares) * len(shares)))}MiB").free()
            return [1.0] * len(shares)
        length = max(8, math.isqrt(mib(max(shares)) * 2**20 // 4))
        tokens = torch.ones(len(shares), length, 4, device=model.device)
        return torch.bmm(tokens, tokens.mT)[:, -1, -1] / 4


@gpu_task(name="allocator", model="small")
def allocator(model):
    """MiB that PyTorch has in use, and that it holds."""
    import torch

    return [torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20]


@gpu_task(name="spin", model="small")
def spin(model, started_file):
    Path(started_file).touch()
    while True:
        model.answer(0)


@gpu_model(vram=f"{SCRATCH_MIB}MiB", cache=False)
def stopwatch(device):
    entered = time.time()
    import torch

    imported = time.time()
    torch.ones(1, device=device).item()
    return {"entered": entered, "imported": imported, "ready": time.time(), "pid": os.getpid()}


@gpu_task(name="load_times", model=stopwatch)
def load_times(times):
    return times
