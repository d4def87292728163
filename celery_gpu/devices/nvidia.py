"""NVIDIA cards, read through NVML, which never creates a CUDA context."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

lazy import pynvml

from ..errors import ConfigurationError, DeviceError
from . import cpu, mig, selection
from .base import CONTEXT, HEADROOM, Device, Reading, no_preallocation

__all__ = ["CONTEXT", "HEADROOM", "devices", "has_driver"]

_LARGE_CONTEXT = CONTEXT * 3 // 2  # on an H200, with cuBLAS and cuDNN, a context takes 726 MiB

UNIFIED_SHARE = 0.9  # of RAM, for all programs together; when RAM runs out, the whole host stalls

_CONTROL_DEVICE = Path("/dev/nvidiactl")

_FIXES = {  # by NVML's error code
    4: "Give this user access to /dev/nvidia*.",
    9: "Load the kernel module (`modprobe nvidia`), or reboot.",
    15: "Reboot the host, or leave this GPU out with --gpu-devices.",
    16: "Reset the GPU, or leave it out with --gpu-devices.",
    18: "The driver was upgraded while in use: reboot the host.",
}
_OTHER_FIX = "Check `nvidia-smi`; a container that has lost its GPU needs a restart."


class NvidiaDevice(Device):
    def read(self) -> Reading:
        with _asking(f"{self.label} can't be read"):
            handle = _handle(self.env[selection.VISIBLE])
            memory = cpu.as_a_card(self.total) if self.unified else _memory(handle)
            if memory is None:
                raise DeviceError(f"{self.label} has stopped reporting its memory. {_OTHER_FIX}")
            return Reading(memory.used, memory.free, *_processes(handle), _utilization(handle))

    def target_in_process(self) -> str:
        cards, address = _cards(), self.env[selection.VISIBLE]
        allowed = _allowed(cards)
        if instances := [each for each in allowed if isinstance(each, mig.Instance)]:
            if instances[0].uuid != address:
                raise ConfigurationError(
                    f"This process can't use {self.label}: with MIG, CUDA may show it only the first "
                    f"instance. Start it with {selection.VISIBLE}={address}."
                )
            return "cuda:0"
        seen = allowed if selection.VISIBLE in os.environ else _cuda_order(cards)
        return f"cuda:{seen.index(self.index or 0)}"


def has_driver() -> bool:
    """False only when there is no driver at all. One that is present but failing raises DeviceError."""
    with _asking("The NVIDIA driver is installed but does not start"):
        try:
            _nvml()
        except pynvml.NVMLError_LibraryNotFound as error:
            if not _CONTROL_DEVICE.exists():
                return False
            raise DeviceError(
                "This host has an NVIDIA device, but not the driver's libnvidia-ml.so.1. Install it (in a "
                "container, add `utility` to NVIDIA_DRIVER_CAPABILITIES), or pass --gpu-devices cpu."
            ) from error
    return True


def devices(wanted: Sequence[str] | None) -> list[Device]:
    """The cards that CUDA would see, narrowed to `wanted`. Only a fault in one of those is an error."""
    cards = _cards()
    if not cards:
        raise DeviceError(
            "The NVIDIA driver is installed but lists no GPU that this process may use. "
            "Check `nvidia-smi`, or pass --gpu-devices cpu."
        )
    allowed = _allowed(cards)
    found = _chosen(wanted, cards, allowed) if wanted else allowed
    if not found:
        raise DeviceError(
            "This process's GPUs are in MIG mode, but have no instance that it may use. Create one with "
            "`nvidia-smi mig -cgi PROFILE -C`, or leave MIG mode with `nvidia-smi -mig 0`."
        )
    return [_device(each) for each in found]


def _allowed(cards: selection.Cards) -> list[int | mig.Instance]:
    """The whole cards and the instances that CUDA_VISIBLE_DEVICES leaves."""
    if mig.in_variable():
        return list(mig.visible([each for index in cards for each in _instances(index) or ()]))
    allowed: list[int | mig.Instance] = []
    for index in selection.visible(cards, lambda: _cuda_order(cards)):
        instances = _instances(index)
        allowed += [index] if instances is None else instances
    return allowed


def _chosen(
    wanted: Sequence[str], cards: selection.Cards, allowed: Sequence[int | mig.Instance]
) -> list[int | mig.Instance]:
    instances = [each for each in allowed if isinstance(each, mig.Instance)]
    indexes = [each if isinstance(each, int) else each.card for each in allowed]
    indexes += [index for index in cards if _instances(index) == []]  # empty, which is not hidden
    chosen: list[int | mig.Instance] = []
    for entry in wanted:
        if mig.is_instance(entry):
            chosen.append(mig.named(entry, instances, "gpu_devices"))
        else:
            [index] = selection.choose([entry], cards, indexes, selection.variable())
            chosen += [index] if index in allowed else [each for each in instances if each.card == index]
    return list(dict.fromkeys(chosen))


def _instances(index: int) -> list[mig.Instance] | None:
    try:
        return mig.instances_of(_nvml(), index)
    except _nvml().NVMLError:
        return None  # a failing card is reported only if it is chosen


@functools.cache
def _nvml() -> Any:
    pynvml.nvmlInit()
    return pynvml


@functools.cache
def _handle(uuid: str) -> Any:
    return _nvml().nvmlDeviceGetHandleByUUID(uuid)


@contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        fix = _FIXES.get(error.value, _OTHER_FIX)
        raise DeviceError(f"{failure}: {error} (NVML error {error.value}). {fix}") from error


def _cards() -> dict[int, str]:
    nvml, cards = _nvml(), {}
    with _asking("The NVIDIA driver can't list its GPUs"):
        count = nvml.nvmlDeviceGetCount()
    for index in range(count):
        try:
            cards[index] = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError_NoPermission:
            continue  # another job's card, which CUDA leaves out too
        except nvml.NVMLError:
            cards[index] = ""
    return cards


def _device(which: int | mig.Instance) -> Device:
    nvml, index = _nvml(), which if isinstance(which, int) else which.card
    label = f"GPU {which if isinstance(which, int) else which.number}"
    with _asking(f"{label} can't be read"):
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        handle = card if isinstance(which, int) else _handle(which.uuid)
        uuid, memory = nvml.nvmlDeviceGetUUID(handle), _memory(handle)
        name = nvml.nvmlDeviceGetName(handle)
    total = memory.total if memory else cpu.total_memory()
    capability = _compute_capability(card)
    device = NvidiaDevice(
        uuid=uuid,
        label=label,
        name=name,
        total=total,
        default_budget=max(0, total - HEADROOM) if memory else int(total * UNIFIED_SHARE),
        context=_LARGE_CONTEXT if capability and capability >= (9, 0) else CONTEXT,
        target="cuda:0",
        env={selection.VISIBLE: uuid, **no_preallocation()},
        index=index,
        compute_capability=capability,
        one_process=_takes_one_process(card),
        unified=not memory,
    )
    return device if isinstance(which, int) else replace(device, uuid=which.memory, combinable=False)


def _compute_capability(handle: Any) -> tuple[int, int] | None:
    nvml = _nvml()
    try:
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    except nvml.NVMLError:
        return None
    return major, minor


def _takes_one_process(handle: Any) -> bool:
    """Under MPS, that one process is its server, which takes any number of clients."""
    nvml, mps = _nvml(), Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control")
    try:
        exclusive: bool = nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    except nvml.NVMLError:
        return False
    return exclusive and not mps.exists()


def _memory(handle: Any) -> Any:
    """None for a GPU that has no memory of its own, such as a GB10 or a Jetson."""
    nvml = _nvml()
    try:
        return nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except (
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_ArgumentVersionMismatch,
        nvml.NVMLError_NotSupported,
    ):
        # Older drivers count their own reserve as used, which errs on the safe side.
        with suppress(nvml.NVMLError_NotSupported):
            return nvml.nvmlDeviceGetMemoryInfo(handle)
        return None


def _processes(handle: Any) -> tuple[dict[int, int], frozenset[int]]:
    nvml, drawing, computing = _nvml(), [], []
    with suppress(nvml.NVMLError):
        drawing = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    with suppress(nvml.NVMLError):
        computing = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    # A process in both lists has the same figure in each. WSL gives None, and containers zeros.
    sizes = {p.pid: p.usedGpuMemory for p in (*drawing, *computing) if p.pid and p.usedGpuMemory}
    return sizes, frozenset(p.pid for p in computing)


def _utilization(handle: Any) -> int | None:
    try:
        return int(_nvml().nvmlDeviceGetUtilizationRates(handle).gpu)
    except _nvml().NVMLError:
        return None  # as for a MIG instance


def _cuda_order(cards: selection.Cards) -> list[int]:
    """NVML's indexes, which follow the PCI bus, in the order that CUDA numbers the cards."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return list(cards)
    nvml = _nvml()
    with _asking("The NVIDIA driver can't name its GPUs"):
        names = {nvml.nvmlDeviceGetName(_handle(uuid)) for uuid in cards.values() if uuid}
    if len(names) <= 1:
        return list(cards)
    # Only CUDA knows which card it thinks fastest. Ask in a child, since starting CUDA spoils later forks.
    try:
        uuids = subprocess.check_output(
            [sys.executable, "-I", str(Path(__file__).with_name("cuda_order.py"))],
            env={key: value for key, value in os.environ.items() if key != selection.VISIBLE},
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=60,
        )
    except subprocess.SubprocessError as error:
        raise ConfigurationError(
            "This host's GPUs differ, and CUDA did not say how it numbers them. Set CUDA_DEVICE_ORDER="
            "PCI_BUS_ID, or set CUDA_VISIBLE_DEVICES to UUIDs from `nvidia-smi -L`."
        ) from error
    return [index for uuid in uuids.split() for index in cards if cards[index] == uuid]
