from celery import Celery

import celery_gpu
from celery_gpu import gpu_model, gpu_task

app = Celery("quickstart", broker="redis://localhost", backend="redis://localhost")
celery_gpu.install(app)


@gpu_model(vram="500MB")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


@gpu_task(model=minilm, lane="realtime")
def embed(model, text):
    return model.encode(text)
