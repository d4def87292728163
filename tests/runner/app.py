"""A small transformer with random weights, behind every kind of task. Its worker has a budget of 5 GB."""

import os
import time

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from ..apps.journal import note, wait_at

WIDTH = 64

app = celery_gpu.install(Celery("pytorch"))


class Encoder:
    def __init__(self, device):
        import torch

        torch.manual_seed(0)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.device = device
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True).eval().to(device)
        self.output = torch.empty(8, 4, device=device)  # filled anew by each call, as a CUDA graph's is

    def __call__(self, seeds):
        """A negative seed gives an input of the wrong width, which PyTorch's C++ refuses."""
        import torch

        def tokens(seed):
            return torch.randn(5, WIDTH + (seed < 0), generator=torch.Generator().manual_seed(abs(seed)))

        inputs = [tokens(seed).to(self.device) @ torch.eye(WIDTH, device=self.device) for seed in seeds]
        return self.layer(torch.stack(inputs))[:, 0, :4]


encoder = gpu_model(name="encoder", vram="1GB")(Encoder)
shared = gpu_model(name="shared", vram="1GB", concurrency=3)(Encoder)
gpu_model(name="large", vram="4.2GB")(Encoder)


@gpu_task(name="pytorch.hold", model=encoder)
def hold(model, gate):
    note("holding", gate=gate)
    wait_at(gate)
    model([0] * 8)
    time.sleep(0.02)  # behind a task that is known to be short, the next would be claimed early
    return os.getpid()


@gpu_task(name="pytorch.encode", model=encoder, batch_size=8)
def encode(model, seeds):
    note("batch", words=seeds)
    while "spin" in seeds:
        model([0])
    return model.output[: len(seeds)].copy_(model(seeds))


@gpu_task(name="pytorch.forgiving", model=encoder, batch_size=8)
def forgiving(model, seeds):
    """Catches PyTorch's error, as libraries do when they try a fast path first."""
    note("batch", words=seeds)
    try:
        return model(seeds)
    except RuntimeError:
        return model([abs(seed) for seed in seeds])


@gpu_task(name="pytorch.one", model=encoder)
def one(model, seed, gate=None):
    if gate:
        note("holding", gate=gate)
        wait_at(gate)
    vector = model([seed])[0]
    return {"vector": vector, "pid": os.getpid(), "grad": vector.requires_grad}


@gpu_task(name="pytorch.spin", model=encoder)
def spin(model):
    note("spinning")
    while True:
        model([0]).sum().item()


@gpu_task(name="pytorch.generate", model=encoder)
def generate(model, seeds):
    for seed in seeds:
        yield model.output[0].copy_(model([seed])[0])


@gpu_task(name="pytorch.damage", model=encoder)
def damage(model):
    model.layer.linear2.weight.zero_()


def modes_now():
    import torch

    product = torch.ones(2, 2, device="cpu") @ torch.ones(2, 2, device="cpu")
    return {
        "grad": torch.is_grad_enabled(),
        "inference": product.is_inference(),
        "dtype": str(product.dtype),
        "device": torch.empty(1).device.type,
        "threads": torch.get_num_threads(),
    }


@gpu_model(vram="1GB", concurrency=2)
def moody(device):
    import torch

    torch.set_num_threads(3)
    torch.set_default_device("meta")
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        yield modes_now()


@gpu_task(name="pytorch.modes", model=moody)
def modes(model):
    return model, modes_now()
