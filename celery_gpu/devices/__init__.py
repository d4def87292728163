"""The devices a worker can use: NVIDIA and AMD cards, the CPU, or simulated cards."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from ..errors import ConfigurationError, DeviceError
from .base import Device, Reading
lazy from . import amd, cpu, nvidia, selection, simulated

__all__ = ["Device", "Reading", "cpu_beside", "discover", "env_for", "host_memory_available"]

logger = logging.getLogger(__name__)


def discover(setting: str, *, lanes_named: bool) -> list[Device]:
    """The devices that `setting`, the text of `gpu_devices`, means on this host.

    With no GPU, the CPU stands in only if `lanes_named`, so that existing CPU workers never take GPU work.
    """
    word = setting.strip().lower()
    if word == "cpu":
        return [cpu.device()]
    without_gpu: list[Device] = [cpu.device()] if lanes_named else []
    if folder := simulated.folder_in(setting):
        return without_gpu if selection.all_hidden() else simulated.devices(folder)

    wanted = None if word in ("auto", "amd") else selection.parse(setting)
    if selection.all_hidden():
        if wanted:
            raise ConfigurationError(
                f"gpu_devices is {setting!r}, but {selection.variable()} hides every GPU. "
                "Unset that variable, or pass --gpu-devices cpu."
            )
        return without_gpu
    if word != "amd" and nvidia.has_driver():
        return nvidia.devices(wanted)
    if amd.has_driver():
        return amd.devices(wanted) or without_gpu
    asker = _variable_asking_for_gpus() if word == "auto" else f"gpu_devices={setting!r}"
    if asker and (word == "amd" or amd.has_card()):
        raise DeviceError(
            f"{asker} asks for GPUs, but no AMD GPU can be read. {amd.INSTALL}, give a container "
            "/dev/kfd and /dev/dri, or pass --gpu-devices cpu."
        )
    if asker:
        raise DeviceError(
            f"{asker} asks for GPUs, but there is no NVIDIA driver (libnvidia-ml.so.1 was not found). "
            "Install the driver, start the container with `--gpus all`, or pass --gpu-devices cpu."
        )
    if lanes_named and amd.has_card():
        logger.warning("This host has an AMD GPU, but models run on the CPU. %s to use it.", amd.INSTALL)
    return without_gpu


def cpu_beside(devices: Sequence[Device]) -> Device:
    """The CPU, as a fallback for `devices`. Where they share the host's RAM, it shares their ledger too."""
    gpu = next((device for device in devices if device.unified), None)
    if gpu is None:
        return cpu.device()
    return replace(cpu.device(), uuid=gpu.uuid, default_budget=gpu.default_budget, unified=True)


def env_for(devices: Sequence[Device]) -> dict[str, str]:
    """The variables that pin a new process to `devices`, which it then numbers from 0 in that order."""
    vendors = sorted({device.vendor for device in devices})
    if len(vendors) != 1:
        raise ConfigurationError(
            f"A process is pinned to devices of one vendor, but was given {' and '.join(vendors) or 'none'}."
        )
    if len(devices) > 1 and (alone := next((each for each in devices if not each.combinable), None)):
        raise ConfigurationError(
            f"One process can't use {alone.label} ({alone.name}) together with other devices. "
            "Ask for one device, or use whole GPUs."
        )
    return devices[0].env_beside(devices[1:])


def host_memory_available() -> int:
    """Bytes of RAM that new processes can take: the lower of the host's figure and the cgroup's."""
    return cpu.available()


def _variable_asking_for_gpus() -> str | None:
    for prefix in ("CUDA", "NVIDIA", "ROCR", "HIP"):
        name = f"{prefix}_VISIBLE_DEVICES"
        if os.environ.get(name, "").strip().lower() not in ("", "none", "void", "-1", "nodevfiles"):
            return f"{name}={os.environ[name]!r}"
    return None
