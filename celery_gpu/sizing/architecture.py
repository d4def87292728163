"""What a model's config.json says of its kind and shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .result import Kind
from .tensors import Tensor

type Config = Mapping[str, Any]

_SPEECH = re.compile(
    r"whisper|wav2vec|hubert|wavlm|speech|audio|ForCTC|moonshine|parakeet|bark|^vits|musicgen|seamless|tts\b",
    re.I,
)
_GENERATES = re.compile(r"CausalLM|LMHead|ConditionalGeneration|ChatModel")
_SEES = re.compile(r"Image|ObjectDetection|Segmentation|DepthEstimation")
_IMAGE_KEYS = ("image_size", "vision_config", "pretrained_cfg", "backbone_config", "num_channels")
_DIFFUSION_TENSOR = re.compile(r"diffusion_model\.|(double|joint|down|single_transformer)_blocks\.")
_NO_CACHE = ("linear_attention", "mamba", "conv")
# These build the whole matrix of attention scores, which fused kernels never do.
_UNFUSED = ("t5", "mt5", "umt5", "mpnet", "deberta", "deberta-v2", "bloom", "gptj")


def number(config: Config, *keys: str) -> int:
    """The first of `keys` that holds a positive whole number, or a list's largest; else 0."""
    for key in keys:
        found = config.get(key)
        values = found if isinstance(found, list) else [found]
        if best := max((each for each in values if isinstance(each, int) and 0 < each < 2**40), default=0):
            return best
    return 0


def section(config: Config, *keys: str) -> Config:
    """The first of the nested configurations that there is, or else the whole."""
    return next((config[key] for key in keys if isinstance(config.get(key), dict)), config)


@dataclass(frozen=True)
class Shape:
    """A transformer's dimensions."""

    hidden: int
    inner: int  # of the feed-forward layer
    copies: int  # of that layer's output that are alive at once
    heads: int
    positions: int  # 0 if it has no limit
    cached: int  # numbers that each token adds to the KV cache
    unfused: bool


def shape_of(config: Config) -> Shape:
    hidden = number(config, "hidden_size", "d_model", "n_embd", "dim")
    heads = number(config, "num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
    layers = number(config, "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if isinstance(types := config.get("layer_types"), list):
        layers = sum(each not in _NO_CACHE for each in types)
    kv_heads = number(config, "num_key_value_heads") or (1 if config.get("multi_query") else heads)
    if config.get("new_decoder_architecture"):
        kv_heads = heads
    both = 2 * (number(config, "head_dim", "d_kv") or hidden // max(heads, 1))
    if number(config, "kv_lora_rank"):  # latent attention, counted as if it were not compressed
        both = sum(number(config, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    activation = config.get("hidden_act") or config.get("activation") or config.get("activation_function")
    return Shape(
        hidden=hidden,
        inner=number(
            config, "intermediate_size", "n_inner", "d_ff", "encoder_ffn_dim", "ffn_dim", "hidden_dim"
        )
        or 4 * hidden,
        copies=2 if activation in ("gelu", "relu") else 3,  # the others are gated, or take several steps
        heads=heads,
        positions=number(config, "max_position_embeddings", "n_positions", "max_target_positions"),
        cached=layers * kv_heads * both,
        unfused=config.get("model_type") in _UNFUSED,
    )


def kind_of(config: Config, tensors: Sequence[Tensor], sentence_model: str) -> Kind:
    """`sentence_model` is the class that sentence-transformers saved it as, if it did."""
    if not config:
        if any(_DIFFUSION_TENSOR.search(each.name) for each in tensors):
            return "image"
        return (
            "LLM"
            if any(each.name.endswith(("lm_head.weight", "embed_tokens.weight")) for each in tensors)
            else "other"
        )
    listed = config.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    labels = config.get("id2label")
    scores = len(labels) == 1 if isinstance(labels, dict) else number(config, "num_labels") == 1
    if sentence_model == "CrossEncoder" or (architecture.endswith("SequenceClassification") and scores):
        return "reranker"
    if sentence_model:
        return "embedding"
    if _SPEECH.search(f"{config.get('model_type')} {architecture}"):
        return "speech"
    if _GENERATES.search(architecture):
        return "LLM"
    if _SEES.search(architecture) or "_diffusers_version" in config:
        return "image"
    if any(key in section(config, "encoder") for key in _IMAGE_KEYS):
        return "image"
    return "embedding" if architecture.endswith("Model") and shape_of(config).heads else "other"
