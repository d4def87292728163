"""What PyTorch allocates for a transformers, sentence-transformers or diffusers model."""

import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..errors import SizingError
from .architecture import Config, kind_of, number
from .dtypes import BYTES, known_dtype
from .folders import Folder
from .layout import PIPELINE, Component
from .result import ACTIVATIONS, DEFAULT_CONTEXT, KV_CACHE, LIBRARIES, LIBRARIES_SIZE, WEIGHTS, Estimate, Kind
from .tensors import Tensor, main_dtype, read_pytorch, read_safetensors
from .workloads import Working, diffusion, unknown, working_memory

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_NEVER_QUANTISED = re.compile(r"embed|lm_head|wte|wpe|shared")
_CACHED = re.compile(r"\.(k_proj|v_proj|qkv_proj)\.weight$")
_READERS = 8  # on the Hub, each shard's header costs a round trip


@dataclass(frozen=True)
class _Network:
    place: str
    config: Config
    tensors: list[Tensor]
    dtype: str | None  # what its floating-point tensors become; None if they stay as stored

    @property
    def weights(self) -> int:
        return sum(map(self._loaded_size, self.tensors))

    @property
    def width(self) -> float:
        """Of the numbers that it computes with."""
        return max(2, BYTES.get(self.dtype or main_dtype(self.tensors), 2))

    def _loaded_size(self, tensor: Tensor) -> int:
        if not self.dtype or tensor.dtype not in _FLOATS:
            return tensor.size
        quantised = len(tensor.shape) > 1 and not _NEVER_QUANTISED.search(tensor.name)
        return round(tensor.elements * (BYTES[self.dtype] if quantised else self.width))


def estimate(
    folder: Folder, components: Sequence[Component], dtype: str | None, context: int | None
) -> Estimate:
    networks = [_read(folder, component, dtype) for component in components]
    tensors = [tensor for network in networks for tensor in network.tensors]
    weights = sum(network.weights for network in networks)
    if PIPELINE in folder.names and len(networks) > 1:
        parts = {f"{WEIGHTS} of {network.place}": network.weights for network in networks}
        kind, working = _pipeline(folder, networks)
    else:
        parts = {WEIGHTS: weights}
        kind, working = _model(folder, networks[0], context)
    parts |= {KV_CACHE: working.cache, ACTIVATIONS: working.activations, LIBRARIES: LIBRARIES_SIZE}
    largest = max(networks, key=lambda network: network.weights)
    stored = main_dtype(largest.tensors)
    return Estimate(
        kind,
        {name: size for name, size in parts.items() if size},
        (largest.dtype if stored in _FLOATS else None) or stored,
        sum(tensor.elements for tensor in tensors),
        working.context,
    )


def _read(folder: Folder, component: Component, dtype: str | None) -> _Network:
    def beside(name: str) -> Config:
        return folder.json(posixpath.join(component.folder, name))

    def read(name: str) -> list[Tensor]:
        if component.format == "safetensors":
            return read_safetensors(folder, name)
        stored = "float16" if ".fp16" in name else stated or "float32"
        return read_pytorch(folder, name, stored, BYTES[stored])

    first = component.files[0]
    if posixpath.basename(first).startswith("adapter_model."):
        base = beside("adapter_config.json").get("base_model_name_or_path") or "its base model"
        raise SizingError(f"{folder.describe(first)} is only an adapter. Estimate {base} instead.")
    config = beside("config.json") if component.configured else {}
    stated = known_dtype(config.get("dtype") or config.get("torch_dtype"))
    with ThreadPoolExecutor(_READERS) as pool:
        tensors = [tensor for each in pool.map(read, component.files) for tensor in each]
    if not any(tensor.size for tensor in tensors):
        raise SizingError(f"{folder.describe(first)} holds no weights. Give the model's own file.")
    # transformers loads the type that the configuration states, even one wider than the stored one.
    if not dtype and stated == "float32" and main_dtype(tensors) in ("float16", "bfloat16"):
        dtype = None if ".fp16" in first else stated
    return _Network(component.folder, config, tensors, dtype)


def _pipeline(folder: Folder, networks: Sequence[_Network]) -> tuple[Kind, Working]:
    name, by_place = str(folder.json(PIPELINE).get("_class_name")), {each.place: each for each in networks}
    denoiser = by_place.get("unet") or by_place.get("transformer") or networks[0]
    decoder = by_place.get("vae", denoiser)
    scale = 8 if "vae" in by_place else 1
    side = min(scale * number(denoiser.config, "sample_size"), 2048) or 1024
    # SDXL's decoder overflows in float16, so its pipeline runs it in float32.
    width = 4 if "XL" in name and decoder.config.get("force_upcast", True) else decoder.width
    return "speech" if re.search("Audio|Music", name) else "image", Working(diffusion(side, width))


def _model(folder: Folder, network: _Network, context: int | None) -> tuple[Kind, Working]:
    config, sentence_model, limit = network.config, "", 0
    if config and "modules.json" in folder.names:
        sentence_model = str(folder.json("config_sentence_transformers.json").get("model_type", "embedding"))
        limit = number(folder.json("sentence_bert_config.json"), "max_seq_length")
    kind = kind_of(config, network.tensors, sentence_model)
    if kind == "image" and (not config or "_diffusers_version" in config):
        return kind, Working(diffusion(1024, network.width))
    if config and (working := working_memory(kind, config, network.width, context, limit)):
        return kind, working
    if kind != "LLM":
        return kind, Working(unknown(network.weights))
    tokens = context or DEFAULT_CONTEXT
    cached = sum(each.shape[0] for each in network.tensors if each.shape and _CACHED.search(each.name))
    return kind, Working(unknown(network.weights), round(cached * tokens * network.width), tokens)
