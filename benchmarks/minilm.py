"""Throughput with a real model: one sentence per task, against a bare loop over the same batches.

Each model is warm, and each worker is paused while its tasks are queued, so that the sender's speed is
no part of the figure. The clock runs from the worker's release to the last result.
"""

import json
import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from celery_gpu.devices import Device

from .bed import Bed, open_bed
from .results import Figures, Result

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = 1000
BATCH_SIZE = 32
CONTESTANTS = ("bare", "batches", "plugin")
PHRASES = (
    ("the customer", "our new printer", "a tired driver", "the night train", "my old phone", "the team"),
    ("arrived", "stopped working", "was praised", "waited outside", "made a strange noise", "came back"),
    ("", "after the storm", "without any warning", "in the middle of a long meeting", "near the station"),
    ("today", "last week", "and nobody knew why", "although the manual said that it never would", "again"),
)

type Run = Callable[[Sequence[str]], tuple[float, Any]]  # gives the seconds taken and the vectors


def run(
    names: Sequence[str], device: Device, count: int, repeats: int, random_weights: bool, timeout_s: float
) -> Result:
    """Needs a fresh process."""
    os.environ.update(device.env)
    import numpy

    rng = random.Random(0)
    sentences = [" ".join(filter(None, map(rng.choice, PHRASES))).capitalize() + "." for _ in range(count)]
    runs: dict[str, list[Figures]] = {name: [] for name in CONTESTANTS if name in ("bare", *names)}
    spec = {"model": "model" if random_weights else MODEL, "device": device.target, "batch_size": BATCH_SIZE}
    with open_bed(spec) as bed:
        os.chdir(bed.folder)  # the workers' folder too, where "model" is
        if random_weights:
            _write_random_model(bed.folder / "model")
        contestants = {name: _start(name, bed, device, timeout_s) for name in runs}
        bed.await_workers()
        warm_up = {name: contestant(sentences) for name, contestant in contestants.items()}
        for _ in range(repeats):
            seconds = {}
            for name in rng.sample(list(runs), len(runs)):
                seconds[name], vectors = contestants[name](sentences)
                right = numpy.abs(numpy.array(vectors) - warm_up["bare"][1]).max(axis=1) <= 1e-3
                figures = {"makespan_s": seconds[name], "tasks_per_s": count / seconds[name]}
                runs[name].append(figures | {"faults": int(count - right.sum())})
            for name, rows in runs.items():
                rows[-1]["percent_of_bare"] = 100 * seconds["bare"] / seconds[name]
    weights = "random" if random_weights else "trained"
    return Result(
        race="minilm",
        about=f"{count:,} sentences through all-MiniLM-L6-v2",
        hardware=f"{device.name}, with PyTorch",
        method=f"{weights} weights, batches of {BATCH_SIZE}, {repeats} repeats",
        metrics=["makespan_s"],
        runs=runs,
    )


def _start(name: str, bed: Bed, device: Device, timeout_s: float) -> Run:
    from .apps import embedding

    def bare(sentences: Sequence[str]) -> tuple[float, Any]:
        model, started = embedding.load(device.target), time.perf_counter()
        batches = (list(sentences[at : at + BATCH_SIZE]) for at in range(0, len(sentences), BATCH_SIZE))
        vectors = [vector for batch in batches for vector in embedding.encode(model, batch)]
        return time.perf_counter() - started, vectors

    def through_worker(sentences: Sequence[str]) -> tuple[float, Any]:
        os.kill(pid, signal.SIGSTOP)
        try:
            ids = [task.delay(sentence).id for sentence in sentences]
        finally:
            started = time.time()
            os.kill(pid, signal.SIGCONT)
        answers = bed.await_answers(ids, timeout_s)
        return max(answer.at for answer in answers) - started, [answer.value for answer in answers]

    task: Any
    if name == "bare":
        return bare
    if name == "batches":
        from .apps.embedding_batches import embed_many as task

        pid = bed.start_worker("benchmarks.apps.embedding_batches", ["-P", "solo", "-c", "1"], {})
    else:
        from .apps.embedding_plugin import embed as task

        env = {"CELERY_GPU_DEVICES": "auto" if device.is_gpu else "cpu"}
        pid = bed.start_worker("benchmarks.apps.embedding_plugin", ["-Q", "batch"], env)
    return through_worker


def _write_random_model(folder: Path) -> None:
    """The same architecture, with a tokenizer that knows these sentences' words."""
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    words = sorted({word for phrases in PHRASES for phrase in phrases for word in phrase.split()})
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words]))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
