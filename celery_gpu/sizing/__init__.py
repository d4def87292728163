"""Where a model's files are, and how much memory it will need, from their headers alone."""

import os
import re

from ..errors import SizingError
from ..units import parse_count
from . import checkpoints, hub, llama
from .dtypes import parse_dtype
from .folders import Folder, local
from .layout import Component, find_components
from .locating import Located, cached, locate
from .result import Estimate, Kind
from .sources import Repository, parse_source

__all__ = ["Estimate", "Kind", "Located", "SizingError", "estimate", "locate", "parse_context"]

_LONGEST_CONTEXT = 2**27


def estimate(
    source: str | os.PathLike[str], *, dtype: str | None = None, context: int | None = None
) -> Estimate:
    """The peak device memory of the model in a file, a folder or a Hugging Face repository.

    `dtype` is the type that the weights are loaded in, or for GGUF the KV cache's; by default, as stored.
    `context` is in tokens; by default the model's own, up to 4,096 (512 for an encoder).
    """
    wanted = parse_dtype(dtype)
    tokens = None if context is None else parse_context(context)
    try:
        folder, components = _open(source)
        if components[0].format == "gguf":
            return llama.estimate(folder, components[0], wanted, tokens)
        return checkpoints.estimate(folder, components, wanted, tokens)
    except OSError as error:
        raise SizingError(f"{source} can't be read: {error}") from error


def parse_context(context: object) -> int:
    """In tokens, also as people type it: '8,192' or '8k'."""
    if match := re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,9}) *(k?)", str(context).strip().lower()):
        context = int(match[1].replace(",", "")) * (1024 if match[2] else 1)
    return parse_count(context, "context", most=_LONGEST_CONTEXT)


def _open(source: str | os.PathLike[str]) -> tuple[Folder, list[Component]]:
    place = parse_source(source)
    folder: Folder
    if not isinstance(place, Repository):
        folder, choice = local(place)
    elif found := cached(place):
        return found
    else:
        folder, choice = hub.HubFolder(place), place.choice
    return folder, find_components(folder, choice)
