"""Smaller batches and fewer tasks at once, for a while, after a model has run out of memory."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...core.timers import Timer
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .outbox import Outbox
from .resident import Resident
from .run_times import Paces

_FIRST_SPELL = 60.0  # each further one for the same model is twice as long
_MOST_DOUBLINGS = 10


class _Limit(NamedTuple):
    device: DeviceState
    since: float
    undo: Callable[[], None]
    timer: Timer


class Limits:
    def __init__(self, out: Outbox, catalog: Catalog, paces: Paces) -> None:
        self._out, self._catalog, self._paces = out, catalog, paces
        self._limits: dict[tuple[ModelEntry, object], _Limit] = {}
        self._spells: Counter[ModelEntry] = Counter()

    def lower_batch_size(self, resident: Resident, task: str, size: int) -> None:
        self._out.log.warning(
            "%s ran out of memory on %s, so its batches now hold %d.", task, resident.name, size
        )
        pace = self._paces.named(task, resident)
        pace.batch_size = size
        self._keep(resident, pace, lambda: setattr(pace, "batch_size", pace.full_batch))

    def lower_concurrency(self, resident: Resident, most: int) -> None:
        if most < (entry := resident.entry).concurrency:
            self._out.log.warning("%s ran out of memory, so it now runs %d tasks at once.", entry.name, most)
            self._catalog.change(entry, concurrency=most)
            self._keep(
                resident, None, lambda: self._catalog.change(entry, concurrency=entry.model.concurrency)
            )

    def acquit_neighbours(self, resident: Resident, since: float) -> None:
        """It has proved to be over its reservation since then, so the others' trouble was not their own."""
        for key, limit in list(self._limits.items()):
            if key[0] is not resident.entry and limit.device in resident.devices and limit.since >= since:
                self._lift(key)

    def _keep(self, resident: Resident, what: object, undo: Callable[[], None]) -> None:
        if earlier := self._limits.get(key := (resident.entry, what)):
            earlier.timer.cancel()
        seconds = _FIRST_SPELL * 2 ** min(self._spells[resident.entry], _MOST_DOUBLINGS)
        self._spells[resident.entry] += not earlier
        timer = self._out.later(seconds, lambda: self._lift(key))
        self._limits[key] = _Limit(resident.device, self._out.now, undo, timer)

    def _lift(self, key: tuple[ModelEntry, object]) -> None:
        limit = self._limits.pop(key)
        limit.timer.cancel()
        limit.undo()
