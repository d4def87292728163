"""Cards that exist only as files, so that every process on the host sees the same ones.

<folder>/<index>/total     the card's size in bytes
                 memory/   one empty file per allocation, named <pid>.<token>.<bytes>
                 name, capability, peak, out_of_memory, fault, hide_processes, one_process, utilization
"""

import fcntl
import os
import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from uuid import NAMESPACE_URL, uuid5

import psutil

from ..errors import ConfigurationError, DeviceError
from ..units import format_size
from . import selection
from .base import Device, Reading

SETTING = "CELERY_GPU_DEVICES"
PREFIX = "simulated:"


class OutOfMemoryError(RuntimeError):
    """A simulated card is full. Named and worded like PyTorch's error."""


class Allocation:
    """Simulated memory, held like a tensor's: until it is freed or collected, or its process ends."""

    def __init__(self, entry: Path, size: int) -> None:
        self.size = size
        self._entry, self._owner = entry, os.getpid()

    def free(self) -> None:
        if os.getpid() == self._owner:
            self._entry.unlink(missing_ok=True)

    def __enter__(self) -> Allocation:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.free()

    def __del__(self) -> None:
        self.free()


@dataclass(frozen=True)
class Card:
    """One simulated card. Sizes are in bytes."""

    folder: Path

    @classmethod
    def create(cls, folder: Path, total: int) -> Card:
        (folder / "memory").mkdir(parents=True)
        card = cls(folder)
        card._write("total", total)
        return card

    @property
    def index(self) -> int:
        return int(self.folder.name)

    @property
    def uuid(self) -> str:
        return f"GPU-{uuid5(NAMESPACE_URL, self.folder.as_uri())}"

    @property
    def name(self) -> str:
        return self._read("name") or "Simulated GPU"

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        major, _, minor = self._read("capability").partition(".")
        return (int(major), int(minor)) if major else None

    @property
    def total(self) -> int:
        return int(self._read("total"))

    @property
    def by_pid(self) -> dict[int, int]:
        sizes: Counter[int] = Counter()
        for entry in (self.folder / "memory").iterdir():
            pid, _, size = entry.name.split(".")
            if _is_running(int(pid)):
                sizes[int(pid)] += int(size)
            else:
                entry.unlink(missing_ok=True)
        return dict(sizes)

    @property
    def used(self) -> int:
        return sum(self.by_pid.values())

    @property
    def peak(self) -> int:
        """The most that was ever in use at once."""
        return int(self._read("peak") or 0)

    @property
    def out_of_memory_count(self) -> int:
        return int(self._read("out_of_memory") or 0)

    def allocate(self, size: int) -> Allocation:
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            total, used = self.total, self.used
            if self.one_process and self.by_pid.keys() - {os.getpid()}:
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            if used + size > total:
                self._write("out_of_memory", self.out_of_memory_count + 1)
                raise OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {self.index} has a "
                    f"total capacity of {format_size(total)} of which {format_size(total - used)} is free."
                )
            if used + size > self.peak:
                self._write("peak", used + size)
            entry = self.folder / "memory" / f"{os.getpid()}.{secrets.token_hex(6)}.{size}"
            entry.touch()
            return Allocation(entry, size)

    def describe(self, name: str = "", compute_capability: tuple[int, int] | None = None) -> None:
        """Set what workers that start later take this card for, such as ("NVIDIA A100", (8, 0))."""
        self._write("name", name)
        self._write("capability", ".".join(map(str, compute_capability or ())))

    def hide_processes(self, hidden: bool = True) -> None:
        """Report no per-process figures, as drivers do in containers and on WSL."""
        self._write("hide_processes", "yes" if hidden else "")

    @property
    def one_process(self) -> bool:
        return bool(self._read("one_process"))

    def set_exclusive_process(self) -> None:
        """Let only one process at a time hold memory. Workers see this when they start."""
        self._write("one_process", "yes")

    def set_utilization(self, percent: int) -> None:
        self._write("utilization", percent)

    def fail(self, reason: str = "GPU is lost") -> None:
        """Make every reading fail until `recover()`."""
        self._write("fault", reason)

    def recover(self) -> None:
        self._write("fault", "")

    def read(self) -> Reading:
        """What a driver would report."""
        try:
            total, by_pid = int((self.folder / "total").read_text()), self.by_pid
            fault = self._read("fault")
        except OSError as error:
            fault = str(error)
        if fault:
            raise DeviceError(f"GPU {self.index} can't be read: {fault}.")
        used = sum(by_pid.values())
        shown = {} if self._read("hide_processes") else by_pid
        return Reading(used, total - used, shown, frozenset(shown), int(self._read("utilization") or 0))

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text()
        except FileNotFoundError:
            return ""

    def _write(self, name: str, value: object) -> None:
        draft = self.folder / f"{name}.{secrets.token_hex(6)}"
        draft.write_text(str(value))
        draft.replace(self.folder / name)


@dataclass(kw_only=True)
class SimulatedDevice(Device):
    card: Card

    def read(self) -> Reading:
        return self.card.read()


def folder_in(setting: str) -> Path | None:
    """The folder of a `gpu_devices` value such as "simulated:/tmp/cards"."""
    text = setting.strip()
    if not text.lower().startswith(PREFIX):
        return None
    return Path(text[len(PREFIX) :].strip()).expanduser().resolve()


def visible_cards(folder: Path) -> list[Card]:
    cards = {int(total.parent.name): Card(total.parent) for total in folder.glob("[0-9]*/total")}
    if not cards:
        raise ConfigurationError(
            f"There are no simulated cards in {folder}. Create them with celery_gpu.testing.SimulatedCards."
        )
    uuids = {index: cards[index].uuid for index in sorted(cards)}
    return [cards[index] for index in selection.visible(uuids, lambda: list(uuids))]


def devices(folder: Path) -> list[Device]:
    cards = visible_cards(folder)
    for card in cards:
        card.read()  # a failing card stops a worker's start, as a real one does
    return [
        SimulatedDevice(
            uuid=card.uuid,
            label=f"GPU {card.index}",
            name=card.name,
            total=card.total,
            default_budget=card.total,  # no headroom and no context, so that a test's sums are plain
            context=0,
            target="cpu",
            env={selection.VISIBLE: card.uuid, SETTING: f"{PREFIX}{folder}"},
            vendor="simulated",
            index=card.index,
            compute_capability=card.compute_capability,
            one_process=card.one_process,
            card=card,
        )
        for card in cards
    ]


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
