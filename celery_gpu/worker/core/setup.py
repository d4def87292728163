"""What a core is made from."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.selection import Selection
from ...devices import Device
from ...models.model import GpuModel
from ...scheduling import LaneSpec
from .measurements import Measurements


@dataclass(frozen=True)
class Setup:
    hostname: str
    lanes: Sequence[LaneSpec]
    selection: Selection
    devices: Sequence[tuple[Device, int]]  # with their budgets; a CPU after GPUs is for fallbacks only
    find_model: Callable[[str], GpuModel[Any] | None]
    names: Sequence[str]  # of the models known at the start
    log: logging.Logger
    measurements: Measurements = field(default_factory=Measurements)
    labels: frozenset[str] = frozenset()
    ram: tuple[Device, int] | None = None  # for copies of models, with its budget
    tag: str = ""  # tells it from another worker with the same node name
    tasks: frozenset[str] = frozenset()  # its GPU tasks, as `aside.label` spells them
    unknown_task_wait: float = math.inf
    binpack: bool = False
    alone: bool = False  # no other process uses the devices, so they need no watching
    max_crashes: int = 3
    max_preemptions: int = 3
    max_tasks_per_child: float = math.inf
    max_memory_per_child: float = math.inf  # in KiB
