"""The instances of NVIDIA cards that are split with MIG, and which of them a list names."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigurationError
from . import selection


@dataclass(frozen=True)
class Instance:
    card: int
    slot: int  # its "Device" number in `nvidia-smi -L`
    uuid: str
    memory: str  # the same for instances that share their memory

    @property
    def number(self) -> str:
        return f"{self.card}:{self.slot}"


def instances_of(nvml: Any, card: int) -> list[Instance] | None:
    """Those that this process may use, or None for a whole card."""
    parent = nvml.nvmlDeviceGetHandleByIndex(card)
    try:
        if nvml.nvmlDeviceGetMigMode(parent)[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound:
        return None
    found = []
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
        except nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission:
            continue
        memory = uuid = nvml.nvmlDeviceGetUUID(handle)
        # A profile such as 1c.3g.20gb is one of several compute instances on the same 20 GB.
        if re.search(r"\dc\.\d+g", nvml.nvmlDeviceGetName(handle)):
            memory = f"{nvml.nvmlDeviceGetUUID(parent)}-gi{nvml.nvmlDeviceGetGpuInstanceId(handle)}"
        found.append(Instance(card, slot, uuid, memory))
    return found


def is_instance(entry: str) -> bool:
    """Whether an entry of `selection.parse` names an instance, not a card."""
    return entry.startswith("mig-") or ":" in entry


def in_variable() -> bool:
    return os.environ.get(selection.VISIBLE, "").strip().startswith("MIG-")


def visible(instances: Sequence[Instance]) -> list[Instance]:
    """Every instance in CUDA_VISIBLE_DEVICES. CUDA may see only the first, but each runner gets its own."""
    entries = filter(None, map(str.strip, os.environ[selection.VISIBLE].split(",")))
    return list(dict.fromkeys(named(entry, instances, selection.variable()) for entry in entries))


def named(entry: str, instances: Sequence[Instance], asker: str) -> Instance:
    matches = [
        each for each in instances if each.number == entry or each.uuid.lower().startswith(entry.lower())
    ]
    if len(matches) != 1:
        choices = ", ".join(f"{each.number} ({each.uuid})" for each in instances) or "none"
        found = "several MIG instances" if matches else "no MIG instance"
        raise ConfigurationError(
            f"{asker} names {entry!r}, which matches {found}. This process may use: {choices}."
        )
    return matches[0]
