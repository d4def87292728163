"""A FastAPI search service whose queries go ahead of a re-index, on the same copy of the model.

$ celery -A search worker -Q realtime,batch
$ uvicorn search:api
$ curl -X PUT localhost:8000/index --json '["Cats purr.", "Rent is due on Friday."]'
$ curl 'localhost:8000/search?q=kitten'
"""

import asyncio
from typing import Annotated

import numpy
from celery import Celery, group
from fastapi import BackgroundTasks, Body, FastAPI, Query

import celery_gpu
from celery_gpu import gpu_task, huggingface

app = celery_gpu.install(Celery("search", broker="redis://localhost", backend="redis://localhost"))
minilm = huggingface.sentence_transformer("sentence-transformers/all-MiniLM-L6-v2")


@gpu_task(model=minilm, batch_size=32, arrays=True)
def embed(model, texts: list[str]):
    return model.encode(texts, normalize_embeddings=True)


api = FastAPI()
api.state.index = [], None  # texts and their vectors; a real service keeps them in a database


async def rebuild(texts: list[str]):
    sent = await asyncio.to_thread(group(embed.s(text) for text in texts).delay)  # thousands take a while
    api.state.index = texts, numpy.stack(await sent)


@api.put("/index", status_code=202)
async def reindex(texts: Annotated[list[str], Body(min_length=1)], background: BackgroundTasks):
    background.add_task(rebuild, texts)
    return {"indexing": len(texts)}


@api.get("/search")
async def search(q: str, top: Annotated[int, Query(ge=1)] = 3):
    texts, vectors = api.state.index
    if not texts:
        return {"indexed": 0, "hits": []}
    async with asyncio.timeout(120):
        scores = vectors @ await embed.apply_async([q], lane="realtime")
    return {"indexed": len(texts), "hits": [texts[row] for row in scores.argsort()[::-1][:top]]}
