"""What llama.cpp allocates for a GGUF model."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import SizingError
from .architecture import number
from .dtypes import BYTES
from .folders import Folder
from .gguf import read_gguf
from .layout import Component
from .result import ACTIVATIONS, DEFAULT_CONTEXT, KV_CACHE, LIBRARIES, LIBRARIES_SIZE, WEIGHTS, Estimate, Kind
from .tensors import Tensor, main_dtype
from .workloads import diffusion, unknown

_BATCH = 512  # tokens computed at once
_SLOTS = 4  # the server's sequences, each with a window and a recurrent state of its own
_PADDING = 256  # of the cache, in tokens
_CACHE_TYPES = ("float32", "float16", "bfloat16", "q8_0", "q4_0")
# Every nth layer attends to the whole context; these architectures' files don't say so.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
_BLOCK = re.compile(r"blk\.(\d{1,4})\.(\w+)")
_IMAGE = re.compile(r"clip|flux|sd1|sd3|sdxl|wan|ltxv|hyvid|qwen_image|lumina2|hidream")
_SPEECH = re.compile(r"whisper|wavtokenizer|parakeet|tts")
_RANK_POOLING = 4


def estimate(folder: Folder, component: Component, dtype: str | None, context: int | None) -> Estimate:
    if dtype and dtype not in _CACHE_TYPES:
        raise SizingError(
            f"A GGUF file's weights keep their stored type, so dtype={dtype!r} can't apply. Leave it out, "
            f"or give the KV cache's type: {', '.join(_CACHE_TYPES)}."
        )
    metadata, tensors = _read(folder, component)
    name = str(metadata.get("general.architecture", ""))
    keys = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    kind, weights = _kind(name, keys, tensors), sum(each.size for each in tensors)
    stored, parameters = main_dtype(tensors), sum(each.elements for each in tensors)
    blocks = number(keys, "block_count")
    if not 0 < blocks <= len(tensors):
        working = diffusion(1024, 2) if kind == "image" and name != "clip" else unknown(weights)
        parts = {WEIGHTS: weights, ACTIVATIONS: working, LIBRARIES: LIBRARIES_SIZE}
        return Estimate(kind, parts, stored, parameters, layers=(weights,))

    context = context or min(number(keys, "context_length") or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    layers = [0] * (blocks + 1)
    roles: list[set[str]] = [set() for _ in layers]
    for tensor in tensors:
        match = _BLOCK.match(tensor.name)
        index = min(int(match[1]), blocks) if match else blocks
        layers[index] += tensor.size
        roles[index].add(match[2] if match else "")
    width = BYTES[dtype or "float16"]
    caches = [block_cache(name, keys, index, roles[index], context, width) for index in range(blocks)]
    parts = {
        WEIGHTS: weights,
        KV_CACHE: sum(caches),
        ACTIVATIONS: compute_buffer(keys, context),
        LIBRARIES: LIBRARIES_SIZE,
    }
    sizes = tuple(size + cache for size, cache in zip(layers, [*caches, 0], strict=True))
    return Estimate(kind, {k: v for k, v in parts.items() if v}, stored, parameters, context, sizes)


def _read(folder: Folder, component: Component) -> tuple[dict[str, Any], list[Tensor]]:
    headers = [read_gguf(folder, name) for name in component.files]
    metadata, tensors = headers[0][0], [tensor for _, each in headers for tensor in each]
    first = folder.describe(component.files[0])
    if (count := number(metadata, "split.count")) > len(headers):
        raise SizingError(
            f"{first} is one of {count} parts. Keep them in one folder, with names that end like "
            f"-00001-of-{count:05}.gguf."
        )
    if not tensors:
        raise SizingError(f"{first} holds no weights. Give the model's own file.")
    return metadata, tensors


def _kind(name: str, keys: Mapping[str, Any], tensors: list[Tensor]) -> Kind:
    if _IMAGE.fullmatch(name):
        return "image"
    if _SPEECH.search(name):
        return "speech"
    pooling = number(keys, "pooling_type")
    if pooling == _RANK_POOLING or any(each.name in ("cls.weight", "cls.output.weight") for each in tensors):
        return "reranker"
    if pooling or keys.get("attention.causal") is False:
        return "embedding"
    return "LLM" if "block_count" in keys else "other"


def block_cache(
    name: str, keys: Mapping[str, Any], index: int, roles: set[str], context: int, width: float
) -> int:
    """One block's. Latent attention states its compressed widths, so it needs no case of its own."""
    if keys.get("attention.causal") is False:
        return 0
    state = 0
    if any(role.startswith("ssm_") for role in roles):
        depth = number(keys, "ssm.state_size") + 2 * number(keys, "ssm.conv_kernel")
        state = _SLOTS * 4 * number(keys, "ssm.inner_size") * depth
        if "attn_k" not in roles:
            return state
    heads = number(keys, "attention.head_count")
    listed = keys.get("attention.head_count_kv")
    if isinstance(listed, list) and index < len(listed):
        kv_heads = number({"heads": listed[index]}, "heads")
    else:
        kv_heads = number(keys, "attention.head_count_kv") or heads
    tokens, suffixes = _padded(context), [""]
    if (window := number(keys, "attention.sliding_window")) and _slides(name, keys, index):
        tokens, suffixes = min(tokens, _padded(window * _SLOTS + _BATCH)), ["_swa", ""]
    head = number(keys, "embedding_length") // max(heads, 1)
    both = sum(
        number(keys, *(f"attention.{half}_length{suffix}" for suffix in suffixes)) or head
        for half in ("key", "value")
    )
    return state + round(kv_heads * both * tokens * width)


def _slides(name: str, keys: Mapping[str, Any], index: int) -> bool:
    """False where it isn't known, which counts the whole context."""
    pattern = keys.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return index < len(pattern) and bool(pattern[index])
    every = number(keys, "attention.sliding_window_pattern") or _FULL_EVERY.get(name, 1)
    return (index + 1) % every != 0


def compute_buffer(keys: Mapping[str, Any], context: int) -> int:
    """In float32, with flash attention: one batch's logits, widest layer, and masks in two types."""
    vocabulary = keys.get("tokenizer.ggml.tokens")
    logits = len(vocabulary) if isinstance(vocabulary, range) else number(keys, "vocab_size")
    layer = 4 * number(keys, "embedding_length") + 3 * number(keys, "feed_forward_length")
    if keys.get("attention.causal") is False:  # an encoder takes a whole sequence at once
        return 4 * context * (layer + context)
    return 4 * _BATCH * (logits + layer + 2 * _padded(context))


def _padded(tokens: int) -> int:
    return tokens + -tokens % _PADDING
