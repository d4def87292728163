"""The memory that a typical inference takes beside the weights. `width` is the bytes of one number."""

from dataclasses import dataclass

from .architecture import Config, Shape, number, section, shape_of
from .result import DEFAULT_CONTEXT, Kind

BATCH = 32  # texts or images; sentence-transformers' default
BEAMS = 5  # of an encoder-decoder; the speech pipeline's default
ENCODER_CONTEXT = 512
_AUDIO_FRAMES = 1500  # 30 s
_AUDIO_SAMPLES = 30 * 16_000
_SLACK = 1.25  # PyTorch's allocator holds on to blocks that it can't reuse


@dataclass(frozen=True)
class Working:
    activations: int
    cache: int = 0
    context: int | None = None


def unknown(weights: int) -> int:
    return weights // 5


def diffusion(side: int, width: float) -> int:
    """One square image. The peak is in decoding it: about ten full-size tensors of 128 channels."""
    return round(side * side * 128 * 10 * width * _SLACK)


def working_memory(
    kind: Kind, config: Config, width: float, context: int | None, limit: int
) -> Working | None:
    """None if the configuration says too little. `limit` is where the model's inputs are cut, if known."""
    if kind == "image":
        return _image(section(config, "vision_config", "encoder"), width)
    shape = shape_of(section(config, "text_config", "llm_config"))
    if not shape.hidden:
        return None
    if kind == "speech":
        return _speech(config, shape, width)
    if kind != "LLM":
        tokens = context or min(limit or shape.positions or ENCODER_CONTEXT, ENCODER_CONTEXT)
        cache = round(_caches(config) * shape.cached * BATCH * tokens * width)
        return Working(_forward(shape, BATCH, tokens, width), cache, tokens)
    tokens = context or min(shape.positions or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    # Each of an encoder-decoder's beams caches the input as well as the output.
    sequences = 2 * BEAMS if config.get("is_encoder_decoder") else 1
    return Working(
        _forward(shape, 1, tokens, width), round(shape.cached * sequences * tokens * width), tokens
    )


def _caches(config: Config) -> int:
    """A decoder fills its caches even when it only classifies or embeds."""
    if config.get("use_cache") is False or "EncoderModel" in str(config.get("architectures")):
        return 0
    return 2 if config.get("is_encoder_decoder") else int("num_key_value_heads" in config)


def _forward(shape: Shape, batch: int, tokens: int, width: float) -> int:
    """Without gradients, only one layer's tensors are alive at a time."""
    scores = 3 * shape.heads * tokens * 4 if shape.unfused else 0
    return round(batch * tokens * ((6 * shape.hidden + shape.copies * shape.inner) * width + scores) * _SLACK)


def _speech(config: Config, shape: Shape, width: float) -> Working:
    # A model that takes raw audio starts with a convolution, which keeps a fifth of the samples.
    front = round(3 * _AUDIO_SAMPLES // 5 * number(config, "conv_dim") * width * _SLACK)
    activations = front + _forward(shape, 1, _AUDIO_FRAMES, width)
    if not config.get("is_encoder_decoder"):
        return Working(activations)
    tokens = _AUDIO_FRAMES + (shape.positions or ENCODER_CONTEXT)
    return Working(activations, round(shape.cached * BEAMS * tokens * width))


def _image(config: Config, width: float) -> Working:
    side = number(config, "image_size") or number(section(config, "pretrained_cfg"), "input_size") or 224
    shape, patch = shape_of(config), number(config, "patch_size")
    if shape.hidden and patch:
        return Working(_forward(shape, BATCH, (side // patch) ** 2 + 1, width))
    return Working(round(BATCH * side * side * 64 * width * _SLACK))
