"""What an estimate says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ..units import MIB

type Kind = Literal["LLM", "embedding", "reranker", "image", "speech", "other"]

WEIGHTS = "weights"
KV_CACHE = "KV cache"
ACTIVATIONS = "activations"
LIBRARIES = "libraries"

# Kernels and workspaces that cuBLAS and cuDNN add to a bare context on first use.
LIBRARIES_SIZE = 256 * MIB
DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes."""

    kind: Kind
    parts: Mapping[str, int]
    dtype: str  # of most of the weights
    parameters: int
    context: int | None = None  # the tokens per sequence that it allows for
    # GGUF only: each block's weights and cache, in order, and last the embeddings and the output layer.
    layers: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        """The peak use of a device, without the CUDA context."""
        return sum(self.parts.values())

    @property
    def weights(self) -> int:
        """A pipeline has a part for each of its models' weights."""
        return sum(size for name, size in self.parts.items() if name.startswith(WEIGHTS))

    def per_device(self, devices: int) -> int:
        """The peak on each of several devices, which share the weights and the cache but nothing else."""
        shared = self.weights + self.parts.get(KV_CACHE, 0)
        return self.total - shared + -(-shared // devices)

    def with_layers(self, count: int) -> int:
        """The peak when llama.cpp is given `--n-gpu-layers count`."""
        if count >= len(self.layers):
            return self.total
        fixed = self.total - sum(self.layers)
        if count <= 0:
            return fixed
        # It takes the last blocks. Newer builds count the output layer first, and older ones last.
        return fixed + max(sum(self.layers[-count:]), sum(self.layers[-count - 1 : -1]))

    def layers_that_fit(self, size: int) -> int:
        """The largest `--n-gpu-layers` that stays within `size`: `len(self.layers)` if all of it fits."""
        return next((n for n in range(len(self.layers), 0, -1) if self.with_layers(n) <= size), 0)
