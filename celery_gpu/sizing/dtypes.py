"""Number types, as people write them."""

import re

from ..errors import SizingError, suggest

BYTES = {
    "float32": 4.0,
    "float16": 2.0,
    "bfloat16": 2.0,
    "float8": 1.0,
    "int8": 1.0,
    "int4": 0.5625,  # with a scale for each block of weights
    "q8_0": 34 / 32,
    "q4_0": 18 / 32,
}
_SPELLINGS = {
    spelling: name
    for name, others in {
        "float32": "fp32 f32 float full",
        "float16": "fp16 f16 half",
        "bfloat16": "bf16",
        "float8": "fp8 f8 float8e4m3fn float8e5m2",
        "int8": "i8 8bit",
        "int4": "i4 4bit nf4 fp4",
        "q8_0": "q80",
        "q4_0": "q40",
    }.items()
    for spelling in (name, *others.split())
}


def known_dtype(value: object) -> str | None:
    return _SPELLINGS.get(re.sub(r"^torch\.|[\s_-]", "", str(value).strip().lower()))


def parse_dtype(value: object) -> str | None:
    """None means as stored."""
    word = str(value).strip().lower()
    if value is None or word == "auto":
        return None
    if name := known_dtype(word):
        return name
    raise SizingError(f"dtype is {value!r}, which is not a known type. {suggest(word, BYTES)}")
