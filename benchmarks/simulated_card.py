"""Adds time to the simulated cards of `celery_gpu.testing`, alike for every contestant.

Simultaneous kernels slow each other down, as do simultaneous uploads, and a process's first use costs a
context. A load slowing compute, fragmentation and a library's warm-up are left out.
"""

import functools
import os
import time
from pathlib import Path
from typing import NamedTuple

from celery_gpu.devices import simulated
from celery_gpu.units import MIB

from .workloads import UPLOAD_SHARE

CONTEXT_MIB = 300
CONTEXT_S = 0.05


class Weights(NamedTuple):
    name: str
    memory: simulated.Allocation


class SimulatedCard:
    @functools.cached_property
    def _card(self) -> simulated.Card:
        folder = simulated.folder_in(os.environ[simulated.SETTING])
        assert folder
        card = simulated.visible_cards(folder)[0]
        self._context = card.allocate(CONTEXT_MIB * MIB)
        for resource in ("link", "compute"):
            (card.folder / resource).mkdir(exist_ok=True)
        time.sleep(CONTEXT_S)
        return card

    def load(self, name: str, mib: int, seconds: float) -> Weights:
        weights = Weights(name, self._card.allocate(mib * MIB))
        _share(self._card.folder / "link", seconds)
        return weights

    def read(self, name: str, mib: int, seconds: float) -> tuple[str, int, float]:
        time.sleep(seconds * (1 - UPLOAD_SHARE))
        return name, mib, seconds * UPLOAD_SHARE

    def upload(self, in_ram: tuple[str, int, float]) -> Weights:
        return self.load(*in_ram)

    def compute(self, weights: Weights, seconds: float) -> None:
        if seconds:
            _share(self._card.folder / "compute", seconds)


def _share(resource: Path, seconds: float) -> None:
    """Take `seconds` of a resource that its current users share equally."""
    entry, tick = resource / str(os.getpid()), min(max(seconds / 20, 0.001), 0.01)
    before = time.monotonic()
    entry.touch()
    try:
        while seconds > 0:
            # A process that was killed leaves its entry behind.
            others = (int(name) for name in os.listdir(resource) if name != entry.name)
            users = 1 + sum(map(simulated._is_running, others))
            time.sleep(min(tick, seconds * users))
            now = time.monotonic()
            seconds, before = seconds - (now - before) / users, now
    finally:
        entry.unlink()
