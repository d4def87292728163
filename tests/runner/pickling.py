"""A batch whose results are rows of one tensor, under pickle."""

from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

app = celery_gpu.install(Celery("pickling"))
app.conf.update(accept_content=["pickle", "json"], task_serializer="pickle", result_serializer="pickle")


@gpu_model(vram="1GB")
def ones(device):
    import torch

    return torch.ones(4)


@gpu_task(model=ones, batch_size=8, serializer="pickle")
def scale(model, numbers):
    rows = model.new_tensor(numbers)[:, None] * model
    return [{"row": row, "of": len(numbers)} for row in rows]
