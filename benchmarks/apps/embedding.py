"""The sentence model, as every contestant loads and calls it."""

import functools
from typing import Any

from .spec import SPEC


@functools.cache
def load(device: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(SPEC["model"], device=device)


def encode(model: Any, sentences: list[str]) -> Any:
    return model.encode(sentences, batch_size=SPEC["batch_size"], show_progress_bar=False)
