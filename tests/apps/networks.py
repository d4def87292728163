"""Small PyTorch networks whose weights are files in the cluster's folder."""

import torch
from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

from .journal import folder

app = celery_gpu.install(Celery("networks"))


def read(name):
    network = torch.nn.Linear(4, 4)
    network.load_state_dict(torch.load(folder() / f"{name}.pt"))
    return network


@gpu_model(vram="1GB")
def encoder():
    return read("encoder")


@gpu_model(vram="1GB")
def decoder():
    return read("decoder")


@gpu_task(name="networks.translate", model=[encoder, decoder], batch_size=4)
def translate(encoder, decoder, rows):
    with torch.no_grad():
        return decoder(encoder(torch.tensor(rows)))


@gpu_task(name="networks.encode", model=encoder)
def encode(encoder, row):
    with torch.no_grad():
        return encoder(torch.tensor(row))
