"""Real PyTorch models of any size: stacks of linear layers, with random weights read from a file."""

import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

MIB = 2**20
FILE_LAYERS = 16  # a model reads the file round and round, so one small file serves any size


class Weights(NamedTuple):
    name: str
    layers: list[torch.Tensor]


@dataclass
class TorchCard:
    """Touches the device only when first used, so that it is safe to create before a fork."""

    device: str
    file: str
    step_s: float = 1.0  # the time of one layer's pass, as measured by `time_step`

    def __post_init__(self) -> None:
        self.width, self.dtype = (512, torch.float32) if self.device == "cpu" else (4096, torch.bfloat16)
        self.layer_mib = self.width**2 * self.dtype.itemsize // MIB
        if self.device == "cpu":
            torch.set_num_threads(1)

    def write_weights(self) -> None:
        with Path(self.file).open("wb") as file:
            for _ in range(FILE_LAYERS):
                # At this gain, activations neither die out nor blow up.
                layer = torch.randn(self.width, self.width) * (1.5 / self.width**0.5)
                file.write(layer.to(self.dtype).view(torch.uint8).numpy().data)

    def read(self, name: str, mib: int, seconds: float = 0) -> Weights:
        return self.load(name, mib, device="cpu")

    def upload(self, in_ram: Weights) -> Weights:
        return Weights(in_ram.name, [each.to(self.device, copy=True) for each in in_ram.layers])

    def load(self, name: str, mib: int, seconds: float = 0, device: str = "") -> Weights:
        """Read and upload every byte. That takes as long as it takes, whatever `seconds` is."""
        buffer = torch.empty(self.width, self.width, dtype=self.dtype)
        first, layers = zlib.crc32(name.encode()), []
        with Path(self.file).open("rb") as file:
            for index in range(max(1, mib // self.layer_mib)):
                file.seek((first + index) % FILE_LAYERS * self.layer_mib * MIB)
                file.readinto(buffer.view(torch.uint8).numpy().data)
                layers.append(buffer.to(device or self.device, copy=True))
        return Weights(name, layers)

    def compute(self, weights: Weights, seconds: float) -> None:
        """A fixed amount of work: what takes `seconds` on an idle card, or else one row through one layer."""
        steps = round(seconds / self.step_s)
        self._forward(weights, rows=self.width if steps else 1, steps=steps or 1)

    def time_step(self, weights: Weights) -> float:
        """Over a whole second, because a card slows down once it draws full power."""
        self._forward(weights, self.width, 1)
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 1:
            self._forward(weights, self.width, 100)
            steps += 100
        return elapsed / steps

    def _forward(self, weights: Weights, rows: int, steps: int) -> None:
        with torch.inference_mode():
            x = torch.randn(rows, self.width, dtype=self.dtype, device=self.device)
            for step in range(steps):
                x = torch.nn.functional.linear(x, weights.layers[step % len(weights.layers)]).tanh_()
            x[0, 0].item()  # waits for the card
