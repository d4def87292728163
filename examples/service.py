"""A service for two customers, who take turns on the same models. Each one's API key is its name.

$ celery -A service worker -Q realtime,batch --loglevel INFO
$ uvicorn service:api
$ curl localhost:8000/calls --oauth2-bearer acme --data-binary @note.wav
$ curl -X POST 'localhost:8000/backlog?copies=500' --oauth2-bearer globex --data-binary @note.wav
$ curl -X DELETE localhost:8000/backlog --oauth2-bearer globex
$ celery -A service gpu reload sentiment --wait

For chat, use `openai.OpenAI(base_url="http://localhost:8000/v1", api_key="acme")` with `stream=True`.
"""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import numpy
from celery import Celery, group
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from scipy import signal
from scipy.io import wavfile

import celery_gpu
from celery_gpu import gpu_task, huggingface

app = celery_gpu.install(Celery("service", broker="redis://localhost", backend="redis://localhost"))
app.conf.gpu_projects = {"acme": {"weight": 2}, "globex": {"max_depth": 1000}}

whisper = huggingface.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
sentiment = huggingface.pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", name="sentiment"
)
smollm = huggingface.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")


@gpu_task(model=[whisper, sentiment])
def review(whisper, sentiment, audio: numpy.ndarray):
    text = whisper(audio, return_timestamps=True, generate_kwargs={"num_beams": 1})["text"].strip()
    return {"text": text, "mood": sentiment(text, truncation=True)[0]["label"].lower()}


@gpu_task(model=smollm, lane="realtime")
def chat(pipeline, messages: list[dict], max_tokens: int):
    from transformers import StoppingCriteriaList, TextIteratorStreamer

    pieces = TextIteratorStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True)
    closed = threading.Event()
    options = {"streamer": pieces, "stopping_criteria": StoppingCriteriaList([lambda *_: closed.is_set()])}
    with ThreadPoolExecutor(1) as thread:
        generation = thread.submit(pipeline, messages, max_new_tokens=max_tokens, **options)
        generation.add_done_callback(lambda _: pieces.end())
        try:
            yield from filter(None, pieces)
        finally:
            closed.set()
        generation.result()


def customer(key: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    if key.credentials not in app.conf.gpu_projects:
        raise HTTPException(401, "Unknown API key.")
    return key.credentials


async def recording(request: Request):
    try:
        rate, samples = wavfile.read(io.BytesIO(await request.body()))
    except ValueError:
        raise HTTPException(415, "Send a WAV file.") from None
    mono = samples.reshape(len(samples), -1).mean(axis=1)
    return signal.resample_poly(mono / (abs(mono).max() or 1), 16_000, rate).astype("float32")


Customer = Annotated[str, Depends(customer)]
Audio = Annotated[numpy.ndarray, Depends(recording)]
api = FastAPI()


@api.post("/calls")
async def call(project: Customer, audio: Audio):
    return await review.apply_async([audio], project=project)


@api.post("/backlog", status_code=202)
def flood(project: Customer, audio: Audio, copies: Annotated[int, Query(ge=1, le=1000)]):
    return {"queued": len(group(review.s(audio) for _ in range(copies)).apply_async(project=project))}


@api.delete("/backlog")
def cancel(project: Customer):
    try:
        return {"cancelled": celery_gpu.cancel(app, project=project)}
    except celery_gpu.NothingToCancel:
        return {"cancelled": 0}


class Chat(BaseModel):
    messages: list[dict]
    stream: Literal[True]
    max_tokens: int = 120


@api.post("/v1/chat/completions")
def complete(project: Customer, body: Chat):
    result = chat.apply_async([body.messages, body.max_tokens], project=project)

    async def events():
        async for text in celery_gpu.stream(result, cancel_on_close=True):
            choice = {"index": 0, "delta": {"content": text}}
            chunk = {"id": result.id, "object": "chat.completion.chunk", "choices": [choice]}
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
