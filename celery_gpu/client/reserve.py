"""`celery_gpu.reserve(...)`: GPUs for a block of code, outside any model."""

import asyncio
import functools
import math
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from celery import Celery

from ..core.settings import Settings, read_settings
from ..core.torch_memory import free_cached_memory
from ..devices import discover, env_for, simulated
from ..devices.base import Device
from ..errors import ConfigurationError, DeviceError, suggest
from ..ledger.idle import Idleness, IdleWaiter
from ..ledger.ledger import Ledger, Reservation
from ..ledger.nesting import holding
from ..ledger.wait import Wait
from ..ledger.waiter import Waiter
from ..units import MIB, Duration, parse_count, parse_duration, parse_size
from .plugin import current_app, installed

_OPTIONS = ("gpus", "vram", "exclusive", "timeout", "label", "lane")
_STRAY_MEMORY = 1024 * MIB  # a desktop, or this process's own context, leaves a card whole

runner_devices: list[Device] = []  # in a runner, all that it can see


def settings_of(app: Celery) -> Settings:
    return installed[app].settings if app in installed else read_settings(app)


def rank_of(lane: str | None, settings: Settings) -> int:
    lanes = settings.lanes
    return list(lanes).index(lanes.default if lane is None else lanes.resolve(lane))


def combinable(devices: Sequence[Device]) -> list[Device]:
    """Those that one process can use together; failing that, any one."""
    return [device for device in devices if device.combinable] or list(devices[:1])


@dataclass(frozen=True)
class Request:
    count: int
    size: int | None  # None takes whole cards
    timeout: float
    label: str
    lane: str | None

    @classmethod
    def parse(
        cls,
        gpus: object,
        vram: object,
        exclusive: bool,
        timeout: object,
        label: str,
        lane: str | None,
        prefix: str = "",
    ) -> Request:
        if exclusive and vram is not None:
            raise ConfigurationError(
                f"{prefix}exclusive takes whole GPUs, and {prefix}vram a part of each. Give only one."
            )
        size = None if vram is None else parse_size(vram, f"{prefix}vram")
        if size == 0:
            raise ConfigurationError(f"{prefix}vram is {vram!r}. Give a size above zero.")
        seconds = math.inf if timeout is None else parse_duration(timeout, f"{prefix}timeout")
        label = "".join(each if each.isprintable() else " " for each in str(label)).strip()
        return cls(parse_count(gpus, f"{prefix}gpus"), size, seconds, label, lane)

    def join_line(self, settings: Settings, idleness: Idleness | None = None) -> Wait:
        rank = rank_of(self.lane, settings)
        if not (devices := runner_devices or discover(settings.devices, lanes_named=False)):
            raise DeviceError(
                f"{self.label} asks for a GPU, but this process sees none. Check the driver and "
                "CUDA_VISIBLE_DEVICES, or set CELERY_GPU_DEVICES=cpu to reserve RAM instead."
            )
        if self.count > 1:
            devices = combinable(devices)
        whole = self.size is None
        return Wait(
            [Ledger(settings.ledger_dir, device, settings.vram_budget) for device in devices],
            0 if self.size is None else self.size + max(device.context for device in devices),
            label=self.label,
            count=self.count,
            timeout=self.timeout,
            kind=functools.partial(IdleWaiter, idleness) if whole and idleness else Waiter,
            rank=rank,
            exclusive=whole,
            children=True,
            max_foreign=_STRAY_MEMORY if whole else -1,
        )


class Reserved:
    """The GPUs that a block holds."""

    def __init__(self, reservations: Sequence[Reservation], settings: Settings) -> None:
        self._devices = [each.ledger.device for each in reservations]
        gpus = [device for device in self._devices if device.is_gpu]
        self.indexes: list[int] = [device.index for device in gpus if device.index is not None]
        """As nvidia-smi or amd-smi numbers them."""
        self.uuids: list[str] = [device.uuid for device in gpus]
        self.env: dict[str, str] = env_for(self._devices)
        """The variables to add to a child's environment, which pin it to these GPUs."""
        if gpus and settings.devices.lower() != "auto":
            # A list may name cards that the child can't see.
            self.env.setdefault(simulated.SETTING, "amd" if gpus[0].vendor == "amd" else "auto")

    @property
    def targets(self) -> list[str]:
        """Their names in this process, such as "cuda:1"."""
        return [device.target_in_process() for device in self._devices]

    def __repr__(self) -> str:
        return f"<Reserved {', '.join(device.label for device in self._devices)}>"


class Block:
    """Waits when entered, and releases when left. One block at a time can be inside it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._attempt: _Attempt | None = None

    def __enter__(self) -> Reserved:
        attempt = self._begin()
        try:
            while not attempt.step():
                time.sleep(attempt.wait.pause)
            return attempt.enter()
        except BaseException:
            self.__exit__()
            raise

    async def __aenter__(self) -> Reserved:
        attempt = self._begin()
        try:
            while not await asyncio.to_thread(attempt.step):  # a driver or a locked ledger can be slow
                await asyncio.sleep(attempt.wait.pause)
            return attempt.enter()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.end()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()  # with no await, so that a second cancellation can't skip it

    def _begin(self) -> _Attempt:
        if self._attempt:
            raise ConfigurationError("This reserve() is in use already. Call reserve() for each block.")
        self._attempt = _Attempt(self._request, settings_of(current_app()))
        return self._attempt


class _Attempt:
    """`step` may still be running in a thread when a cancellation ends the attempt."""

    wait: Wait

    def __init__(self, request: Request, settings: Settings) -> None:
        self._request, self._settings = request, settings
        self._made: list[Reservation] = []
        self._cleanup, self._lock, self._ended = ExitStack(), threading.Lock(), False

    def step(self) -> bool:
        with self._lock:
            if self._ended:
                return False
            if not hasattr(self, "wait"):
                self.wait = self._request.join_line(self._settings)
                self._cleanup.callback(self.wait.waiter.cancel)
            self._made = self.wait.poll() or []
            for reservation in self._made:
                self._cleanup.callback(reservation.release)
            if not self._made:
                self.wait.warn()
            return bool(self._made)

    def enter(self) -> Reserved:
        self._cleanup.enter_context(holding(self._made))
        self._cleanup.callback(_empty_torch_cache)
        return Reserved(self._made, self._settings)

    def end(self) -> None:
        with self._lock:
            self._ended = True
            self._cleanup.close()


def _empty_torch_cache() -> None:
    """What it keeps would count as foreign use, and could hold up this process's next reservation."""
    if "torch.cuda" in sys.modules:
        free_cached_memory()


def reserve(
    *,
    gpus: int = 1,
    vram: str | None = None,
    exclusive: bool = False,
    timeout: Duration | None = None,
    label: str | None = None,
    lane: str | None = None,
    **unknown: Any,
) -> Block:
    """Reserve `vram` on each of `gpus` cards for a `with` or `async with` block; without `vram`, whole cards.

    Raises NoRoom if waiting could never help, and ReservationTimeout after `timeout`.
    """
    for option in unknown:
        raise ConfigurationError(f"reserve() has no option {option!r}. {suggest(option, _OPTIONS)}")
    program = Path(sys.argv[0]).name if sys.argv and not sys.argv[0].startswith("-") else ""
    return Block(Request.parse(gpus, vram, exclusive, timeout, label or program or "python", lane))
