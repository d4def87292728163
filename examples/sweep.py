"""A sweep of training runs, two at a time, while the same GPU answers realtime calls.

$ celery -A sweep worker -Q realtime,batch
$ python sweep.py
"""

import time

from celery import Celery, group
from training import LIBRARIES, fine_tune

import celery_gpu
from celery_gpu import gpu_task, huggingface

app = celery_gpu.install(Celery("sweep", broker="redis://localhost", backend="redis://localhost"))
app.conf.gpu_preload_imports = LIBRARIES

distilbert = huggingface.pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
)
TICKETS = {
    "I was charged twice": "billing",
    "Please send the invoice": "billing",
    "The app crashes on start": "bug",
    "I get an error when saving": "bug",
}


@gpu_task(model=distilbert, lane="realtime")
def sentiment(model, text: str):
    return model(text)[0]["label"].lower()


@gpu_task(vram="1GB", max_copies=2)  # no model: each call gets a fresh process and memory of its own
def train(learning_rate: float):
    *_, loss = fine_tune(TICKETS, learning_rate)
    return {"learning_rate": learning_rate, "loss": loss}


if __name__ == "__main__":
    print("Before training:", sentiment.delay("What a lovely day.").get())
    runs = group(train.s(rate) for rate in (2e-8, 2e-6, 2e-4)).apply_async()
    while not runs.ready():
        sent = time.monotonic()
        label = sentiment.delay("This is taking far too long.").get()
        print(f"While training: {label}, in {time.monotonic() - sent:.2f} s")
        time.sleep(1)
    for run in sorted(runs.get(), key=lambda run: run["loss"]):
        print("Learning rate {learning_rate:g}: loss {loss:.3f}".format(**run))
