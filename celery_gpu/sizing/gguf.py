"""GGUF headers. The `gguf` library needs the whole file at hand, and seconds for a large vocabulary."""

import math
import struct
from typing import Any

from .folders import LONGEST_HEADER, Folder
from .tensors import Tensor

# By type number: the name, and a block's elements and bytes.
TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
}  # fmt: skip

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 4096  # items; longer arrays are the vocabulary's
_FIRST_READ = 2**20


def read_gguf(folder: Folder, name: str) -> tuple[dict[str, Any], list[Tensor]]:
    """The metadata and the tensors. An array of strings, or a long one, is given as a range of its length."""
    header = _Header(folder, name)
    if not b"GGUF".startswith(header.data[:4]):
        raise folder.foreign(name, "a GGUF file")
    _, version, tensor_count, key_count = header.unpack("IIQQ")
    if version not in (2, 3):
        raise folder.foreign(name, "a little-endian GGUF file of version 2 or 3")
    header.expect(24 * tensor_count + 13 * key_count)
    metadata = {header.string(): header.value(*header.unpack("I")) for _ in range(key_count)}
    entries = sorted(header.entry() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise folder.damaged(name, "has a damaged header (its alignment)")
    start = header.at + -header.at % alignment
    tensors = []
    for index, (offset, key, shape, code) in enumerate(entries, start=1):
        if code in TYPES:
            dtype, block, block_size = TYPES[code]
            size = math.prod(shape) // block * block_size
        else:  # a newer type: it reaches to the next tensor
            end = entries[index][0] if index < len(entries) else folder.size(name) - start
            dtype, size = f"type {code}", max(end - offset, 1)
        tensors.append(Tensor(key, dtype, shape, size))
    ends = (start + entry[0] + tensor.size for entry, tensor in zip(entries, tensors, strict=True))
    folder.require(name, max(ends, default=0))
    return metadata, tensors


class _Header:
    """A position in the start of a file, of which more is read as it is needed."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self.data, self.at = folder.read(name, 0, _FIRST_READ), 0

    def expect(self, length: int) -> None:
        end, have = self.at + length, len(self.data)
        if end <= have:
            return
        if end > LONGEST_HEADER:
            raise self._folder.damaged(self._name, "has a damaged header (it claims to be over 128 MiB)")
        self._folder.require(self._name, end)
        self.data += self._folder.read(self._name, have, max(end, 2 * have) - have)

    def skip(self, length: int) -> int:
        self.expect(length)
        self.at += length
        return self.at - length

    def unpack(self, codes: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize("<" + codes))
        return struct.unpack_from("<" + codes, self.data, start)

    def string(self) -> str:
        start = self.skip(*self.unpack("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, code: int) -> Any:
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            return self.unpack(self._scalar(code))[0]
        code, count = self.unpack("IQ")
        self.expect(count)
        if code == _STRING:
            self._skip_strings(count)
        elif count > _LONGEST_KEPT:
            self.skip(count * struct.calcsize("<" + self._scalar(code)))
        else:
            return list(self.unpack(f"{count}{self._scalar(code)}"))
        return range(count)

    def entry(self) -> tuple[int, str, tuple[int, ...], int]:
        key, (rank,) = self.string(), self.unpack("I")
        if rank > 8:
            raise self._folder.damaged(self._name, f"has a damaged header (a tensor of {rank} dimensions)")
        *shape, code, offset = self.unpack(f"{rank}QIQ")
        return offset, key, tuple(shape), code

    def _skip_strings(self, count: int) -> None:
        # Kept tight: a vocabulary and its merges come to half a million strings.
        length_at, data, at = struct.Struct("<Q").unpack_from, self.data, self.at
        for _ in range(count):
            if at + 8 > len(data):
                self.expect(at + 8 - self.at)
                data = self.data
            at += 8 + length_at(data, at)[0]
        self.skip(at - self.at)

    def _scalar(self, code: int) -> str:
        if code not in _SCALARS:
            raise self._folder.damaged(self._name, f"has a damaged header (a value of type {code})")
        return _SCALARS[code]
