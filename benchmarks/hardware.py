"""What a race runs on: simulated cards, or real ones with the race scaled to suit them."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from celery_gpu.devices import Device, discover, nvidia
from celery_gpu.units import MIB

from .simulated_card import CONTEXT_MIB
from .workloads import GIB, LOAD_MIB_PER_S, Workload

LARGEST_CARD_MIB = 48 * GIB


@dataclass(frozen=True)
class Hardware:
    label: str = "simulated cards"
    devices: list[Device] = field(default_factory=list)  # none when simulated
    torch_card: dict[str, Any] | None = None  # the arguments of TorchCard
    context_mib: int = CONTEXT_MIB  # all that a process holds beside its weights
    # Simulated devices charge no context and keep no headroom, so the plugin is given a real card's.
    scratch_mib: int = nvidia.CONTEXT // MIB  # added to the weights in `vram=`
    headroom_mib: int = nvidia.HEADROOM // MIB  # left out of the plugin's budget
    size: float = 1
    stretch: float = 1

    def suits(self, workload: Workload) -> bool:
        return not self.devices or len(workload.cards_mib) <= len(self.devices)

    def fit(self, workload: Workload) -> Workload:
        if not self.devices:
            return workload
        stretch = 1 if workload.measures_overhead else self.stretch
        return workload.scaled(self.size, stretch, _spare_mib(self.size, self.context_mib))


def in_fresh_process[T](function: Callable[..., T], *args: object) -> T:
    """So that no import, environment variable or CUDA context carries over."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def real(devices: list[Device], folder: Path, size: float | None, stretch: float) -> Hardware:
    """Measure the first device. By default, models are sized so that loads keep their proportion to tasks."""
    device = devices[0]
    arguments: dict[str, Any] = {"device": device.target, "file": str(folder / "weights")}
    arguments["step_s"], mib_per_s, context_mib = in_fresh_process(_measure, device, arguments)
    # The card's memory is given back a moment after the process ends.
    time.sleep(device.is_gpu)
    room_mib = min(min(d.default_budget, d.read().free) for d in devices) // MIB
    largest = min(1, (room_mib - _spare_mib(0, context_mib)) / LARGEST_CARD_MIB)
    if size is None:
        size = min(largest, mib_per_s * stretch / LOAD_MIB_PER_S)
    elif size > largest:
        raise ValueError(
            f"--size {size:g} needs more memory than {device.name} has. The most is {largest:.2f}."
        )
    print(
        f"{device.name}: weights load at {mib_per_s / GIB:.1f} GiB/s, a layer takes "
        f"{arguments['step_s'] * 1000:.2f} ms, and a process holds {context_mib} MiB beside its weights."
    )
    return Hardware(
        label=f"{device.name}, with PyTorch",
        devices=devices,
        torch_card=arguments,
        context_mib=context_mib,
        scratch_mib=max(0, context_mib - device.context // MIB),
        headroom_mib=0,
        size=size,
        stretch=stretch,
    )


def find_devices(cpu: bool) -> list[Device]:
    return discover("cpu" if cpu else "auto", lanes_named=False)


def _spare_mib(size: float, context_mib: int) -> int:
    """Contexts don't shrink with the models, so a shrunken budget is given back the room of three."""
    return round(3 * context_mib * (1 - size))


def _measure(device: Device, arguments: dict[str, Any]) -> tuple[float, float, int]:
    os.environ.update(device.env)
    from .torch_card import TorchCard

    before = device.read().used
    card = TorchCard(**arguments)
    card.write_weights()
    card.load("warm-up", 0)
    mib, started = 64 * card.layer_mib, time.perf_counter()
    weights = card.load("sample", mib)
    mib_per_s = mib / (time.perf_counter() - started)
    card.compute(weights, 0)
    step_s = card.time_step(weights)
    return step_s, mib_per_s, max(0, (device.read().used - before) // MIB - mib)
