"""What the rest of the plugin knows about a device."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..units import MIB
from .selection import VISIBLE

HEADROOM = 512 * MIB
CONTEXT = 512 * MIB


def no_preallocation() -> dict[str, str]:
    """Without these, JAX and TensorFlow take most of a card at once, whatever the model needs."""
    switches = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return {name: os.environ.get(name, value) for name, value in switches.items()}


@dataclass(frozen=True)
class Reading:
    """A device's memory at one moment, in bytes."""

    used: int  # by all processes, without the driver's own reserve
    free: int
    by_pid: Mapping[int, int] = field(default_factory=dict)  # empty where the driver doesn't say
    # What it is doing, which is no part of its memory's state.
    computing: frozenset[int] = field(default=frozenset(), compare=False)  # pids, with or without a figure
    utilization: int | None = field(default=None, compare=False)  # percent, where the driver says


@dataclass
class Device(ABC):
    uuid: str  # names its memory, alike in every process and safe as a file name; shared if the memory is
    label: str  # for people: "GPU 0", "GPU 0:1", "CPU"; unique on this host
    name: str  # the product's name
    total: int
    default_budget: int
    context: int  # what a runner takes before it loads anything
    target: str  # what a loader is given: "cuda:0" or "cpu"
    env: Mapping[str, str]  # pins a runner to this device, if set before any GPU library starts
    is_gpu: bool = True
    vendor: str = "nvidia"  # or "amd", "cpu", "simulated"
    index: int | None = None  # the number in its label
    compute_capability: tuple[int, int] | None = None
    combinable: bool = True  # whether one process can use it together with other devices
    one_process: bool = False  # whether only one process at a time can use it
    unified: bool = False  # whether it and the other kind of device, CPU or GPU, share the host's RAM

    @abstractmethod
    def read(self) -> Reading:
        """Raises DeviceError when the driver can't answer."""

    def target_in_process(self) -> str:
        """What a loader is given in a process that `env` has not pinned, as for a direct call."""
        return self.target

    def env_beside(self, others: Sequence[Device]) -> dict[str, str]:
        """Like `env`, for this device and then `others` of its vendor."""
        return {**self.env, VISIBLE: ",".join(device.env[VISIBLE] for device in (self, *others))}
