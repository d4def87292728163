"""AMD cards, read through amdsmi from ROCm 6.4 or later."""

import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigurationError, DeviceError
from . import selection
from .base import CONTEXT, HEADROOM, Device, Reading, no_preallocation

# ROCr applies its variable first. HIP then picks from what is left, by its own variable or else by CUDA's.
ROCR, HIP = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"

INSTALL = "Install ROCm 6.4 or later and the amdsmi of that version (`pip install amdsmi`)"

_CONTROL_DEVICE = Path("/dev/kfd")


@dataclass(frozen=True)
class _Card:
    handle: Any
    uuid: str
    ordinal: int  # ROCr's number for it, which is often not amd-smi's
    address: str  # what ROCR_VISIBLE_DEVICES calls it


class AmdDevice(Device):
    def read(self) -> Reading:
        with _asking(f"{self.label} can't be read") as smi:
            handle = next(card.handle for card in _cards().values() if card.uuid == self.uuid)
            used = smi.amdsmi_get_gpu_memory_usage(handle, smi.AmdSmiMemoryType.VRAM)
            by_pid, activity = {}, None
            with suppress(smi.AmdSmiException):  # may need root, or fail as a process ends
                listed = smi.amdsmi_get_gpu_process_list(handle)
                by_pid = {each["pid"]: size for each in listed if (size := each["memory_usage"]["vram_mem"])}
            with suppress(smi.AmdSmiException):
                activity = smi.amdsmi_get_gpu_activity(handle)["gfx_activity"]
            utilization = activity if isinstance(activity, int) else None  # or "N/A"
            return Reading(used, max(0, self.total - used), by_pid, frozenset(by_pid), utilization)

    def target_in_process(self) -> str:
        return f"cuda:{[_cards()[index].uuid for index in _visible()].index(self.uuid)}"

    def env_beside(self, others: Sequence[Device]) -> dict[str, str]:
        return {**self.env, **_pinning([device.env[ROCR] for device in (self, *others)])}


def has_card() -> bool:
    """Also true of a laptop's built-in graphics, so this alone is no reason to stop a worker."""
    return _CONTROL_DEVICE.exists()


def has_driver() -> bool:
    return has_card() and _library() is not None


def hiding() -> dict[str, str]:
    """The variables that hide every AMD card from a new process."""
    return {ROCR: "", HIP: ""} if has_card() else {}


def devices(wanted: Sequence[str] | None) -> list[Device]:
    """The cards that HIP would see, narrowed to `wanted`. None if a variable hides them all on purpose."""
    cards = _cards()
    if not cards:
        raise DeviceError(
            "ROCm is installed but lists no GPU that this process may use. Check `amd-smi list`, "
            "or pass --gpu-devices cpu."
        )
    indexes = _visible()
    if wanted:
        uuids = {index: card.uuid for index, card in cards.items()}
        hider = " with ".join(map(selection.variable, _variables_set()))
        indexes = selection.choose(wanted, uuids, indexes, hider)
    return [_device(index, cards[index]) for index in indexes]


@functools.cache
def _library() -> Any:
    try:
        with redirect_stdout(io.StringIO()):  # it prints its complaints
            import amdsmi
    except ImportError, KeyError, OSError, AttributeError:  # no package, no ROCm, or unlike versions
        return None
    return amdsmi if hasattr(amdsmi, "amdsmi_get_gpu_enumeration_info") else None


@contextmanager
def _asking(failure: str) -> Iterator[Any]:
    smi = _library()
    try:
        yield smi
    except smi.AmdSmiException as error:
        raise DeviceError(
            f"{failure}: {' '.join(str(error).split())}. Check `amd-smi list`, and that this user may open "
            "/dev/kfd and /dev/dri (the `render` group)."
        ) from error


@functools.cache
def _cards() -> dict[int, _Card]:
    """By amd-smi's number."""
    with _asking("The AMD driver can't list its GPUs") as smi:
        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
        infos = [smi.amdsmi_get_gpu_enumeration_info(handle) for handle in handles]
        slots = [smi.amdsmi_get_gpu_device_bdf(handle) for handle in handles]
    # A card that ROCr can't use has "N/A" for its node.
    nodes = sorted(info["hsa_id"] for info in infos if isinstance(info["hsa_id"], int))
    uuids = [info["hip_uuid"] for info in infos]
    cards = {}
    for index, (handle, info, uuid, slot) in enumerate(zip(handles, infos, uuids, slots, strict=True)):
        if info["hsa_id"] not in nodes:
            continue
        ordinal = nodes.index(info["hsa_id"])
        if re.fullmatch(r"(?i)GPU-(?!0+$)[\da-f]{16}", uuid) and uuids.count(uuid) == 1:
            cards[index] = _Card(handle, uuid, ordinal, uuid)
        else:  # some cards have no UUID, and the partitions of one card may share theirs
            cards[index] = _Card(handle, "AMD-" + slot.replace(":", "-"), ordinal, str(ordinal))
    return cards


def _variables_set() -> list[str]:
    return [name for name in (ROCR, HIP if HIP in os.environ else selection.VISIBLE) if name in os.environ]


def _visible() -> list[int]:
    cards = _cards()
    seen = sorted(cards, key=lambda index: cards[index].ordinal)
    for name in _variables_set():
        if selection.all_hidden(name):
            return []
        found: list[int] = []
        for entry in map(str.strip, os.environ[name].split(",")):
            if entry.isdecimal():
                matches = seen[int(entry) :][:1]
            else:
                matches = selection.with_prefix(entry, {index: cards[index].uuid for index in seen})
            if len(matches) != 1 or matches[0] in found:
                break  # the cards before the first invalid entry are kept
            found += matches
        if not found:
            raise ConfigurationError(
                f"{selection.variable(name)} does not start with the index or UUID of one of the "
                f"{len(seen)} GPU(s) that it can choose from. Correct it, or pass --gpu-devices cpu."
            )
        seen = found
    return seen


def _pinning(addresses: Sequence[str]) -> dict[str, str]:
    # Inherited values of the later variables would pick again from the cards that are left.
    each = ",".join(map(str, range(len(addresses))))
    return {ROCR: ",".join(addresses), HIP: each, selection.VISIBLE: each}


def _device(index: int, card: _Card) -> Device:
    with _asking(f"GPU {index} can't be read") as smi:
        total = smi.amdsmi_get_gpu_memory_total(card.handle, smi.AmdSmiMemoryType.VRAM)
        name = smi.amdsmi_get_gpu_asic_info(card.handle)["market_name"]
    return AmdDevice(
        uuid=card.uuid,
        label=f"GPU {index}",
        name=name,
        total=total,
        default_budget=max(0, total - HEADROOM),
        context=CONTEXT,
        target="cuda:0",  # PyTorch's name for it under ROCm too
        env={**_pinning([card.address]), **no_preallocation()},
        vendor="amd",
        index=index,
    )
