"""A small language model's answer, streamed from a worker to the terminal.

$ pip install torch '.[transformers,local-redis]'     # in the clone
$ python -m examples.stream_llm "Why is the sky blue?"

It starts a private Redis and a worker, on a GPU if there is one, and stops them afterwards.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

import celery_gpu
from celery_gpu import gpu_task, huggingface

app = Celery("stream_llm", broker="redis://127.0.0.1", backend="redis://127.0.0.1")
celery_gpu.install(app)

smollm = huggingface.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")


@gpu_task(model=smollm, lane="realtime")
def answer(pipeline, question: str):
    from transformers import StoppingCriteriaList, TextIteratorStreamer

    pieces = TextIteratorStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True)
    chat, closed = [{"role": "user", "content": question}], threading.Event()
    stop = StoppingCriteriaList([lambda *_, **__: closed.is_set()])
    with ThreadPoolExecutor(1) as thread:
        generation = thread.submit(
            pipeline, chat, streamer=pieces, stopping_criteria=stop, max_new_tokens=120
        )
        generation.add_done_callback(lambda _: pieces.end())  # also when it fails
        try:
            yield from filter(None, pieces)
        finally:
            closed.set()  # a revoke closes the generator
        generation.result()


def main(question: str) -> None:
    from celery_gpu.testing import Cluster

    with Cluster("examples.stream_llm", cards=()) as cluster:
        print(f"Loading {smollm.name}. The first run downloads 270 MB.", file=sys.stderr)
        cluster.start_worker("-Q", "realtime")
        for piece in celery_gpu.stream(answer.delay(question), timeout="10m", cancel_on_close=True):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    from examples import stream_llm  # tasks are named after their module, which is not the worker's __main__

    stream_llm.main(" ".join(sys.argv[1:]) or "Why is the sky blue?")
