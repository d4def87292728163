"""The tensors that a safetensors or PyTorch file holds."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .folders import LONGEST_HEADER, Folder

_FIRST_READ = 128 * 1024
_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I8": "int8"}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def main_dtype(tensors: Iterable[Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def read_safetensors(folder: Folder, name: str) -> list[Tensor]:
    """The file is a length in 8 bytes, that much JSON, and the data."""
    data = folder.read(name, 0, _FIRST_READ)
    if len(data) < 9 and name.lower().endswith(".safetensors"):
        folder.require(name, 9)
    start = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or start > LONGEST_HEADER:
        raise folder.foreign(name, "a safetensors file" if ".safetensors" in name else "safetensors or GGUF")
    folder.require(name, start)
    data += folder.read(name, len(data), start - len(data))
    tensors, last = [], 0
    try:
        for key, entry in json.loads(data[8:start]).items():
            if key != "__metadata__":
                (begin, end), shape = map(int, entry["data_offsets"]), tuple(map(int, entry["shape"]))
                if not 0 <= begin <= end or not 0 <= math.prod(shape) <= 8 * (end - begin):
                    raise ValueError(f"the shape of {key!r} doesn't fit its data")
                stored = entry["dtype"]
                dtype = "float8" if stored.startswith("F8") else _NAMES.get(stored, stored.lower())
                tensors.append(Tensor(key, dtype, shape, end - begin))
                last = max(last, end)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise folder.damaged(name, f"has a damaged header ({type(error).__name__}: {error})") from error
    folder.require(name, start + last)
    return tensors


def read_pytorch(folder: Folder, name: str, dtype: str, width: float) -> list[Tensor]:
    """A pickle is not safe to open, so the whole file counts as one tensor of the type it is said to have."""
    start, size = folder.read(name, 0, 2), folder.size(name)
    if start != b"PK" and not start.startswith(b"\x80"):
        raise folder.foreign(name, "a PyTorch checkpoint")
    if start == b"PK" and b"PK\x05\x06" not in folder.read(name, max(0, size - 1024), 1024):
        raise folder.damaged(name, "is truncated: the end of its archive is missing")
    return [Tensor(name, dtype, (int(size / width),), size)]
