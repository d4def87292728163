"""Annotations often name a model's library, which a sender must never import."""

import subprocess
import sys
import textwrap

APP = """
    import functools, sys
    from typing import TYPE_CHECKING

    import pydantic
    from celery import Celery

    import celery_gpu
    from celery_gpu import gpu_model, gpu_task
    from celery_gpu.cli.arguments import read_arguments

    lazy from wave import Wave_read as Heavy

    if TYPE_CHECKING:
        from sentence_transformers import SentenceTransformer
        from torch import Tensor

    app = celery_gpu.install(Celery("typed"))

    @gpu_model(vram="1MB")
    def minilm(device: Heavy) -> SentenceTransformer:
        return 2

    @gpu_model(vram="1MB")
    @functools.cache
    def cached(device: str) -> SentenceTransformer:
        return 3

    class Loader:
        def __init__(self, device: Heavy, size: Tensor = 1): ...
        def __call__(self, device: Heavy): ...
        def load(self, name: Heavy, device: Heavy): ...

    for number, loader in enumerate([Loader, Loader("cpu"), functools.partial(Loader("cpu").load, "name")]):
        gpu_model(vram="1MB", name=f"loader{number}")(loader)

    @gpu_task(model=minilm, autoretry_for=[OSError])
    def embed(model: Heavy, text: str, scale: Tensor | None = None) -> Tensor:
        return text * model

    @gpu_task(model=cached, batch_size=4)
    def embed_all(model: SentenceTransformer, texts: list[str]) -> list[Heavy]:
        return [text * model for text in texts]

    def declare():
        class Query(pydantic.BaseModel):
            text: str

        @gpu_task(model=minilm, pydantic=True)
        def one(model: Heavy, query: Query, scale: Tensor | None = None) -> Query:
            return Query(text=query.text * model)

        @gpu_task(model=minilm, pydantic=True, batch_size=4)
        def many(model: SentenceTransformer, queries: list["Later"]) -> list[Query | Exception]:
            return [Query(text=query.text * model) for query in queries]

        return one, many

    one, many = declare()

    class Later(pydantic.BaseModel):
        text: str

    print(embed("a"), embed_all("b"), one({"text": "c"}), many({"text": "d"}))
    print(read_arguments(embed, ["12", "12"]), read_arguments(embed_all, ["12"]), "wave" in sys.modules)
"""


def test_only_the_annotations_that_pydantic_needs_are_evaluated(gpu_cards):
    gpu_cards("1GB")
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(APP)], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "aa bbb {'text': 'cc'} {'text': 'dd'}",
        "(['12', 12], {}) (['12'], {}) False",
    ], done.stderr
