"""Waiting for whole cards on which nothing at all is running."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..devices.base import Reading
from ..units import MIB, format_size
from .ledger import Ledger
from .usage import Usage
from .waiter import Waiter

# A drained card that stays busy has a foreign user, so workers get it back for a while.
PATIENCE = 5.0
SET_ASIDE = 60.0


@dataclass(frozen=True)
class Idleness:
    readings: int = 3
    interval: float = 1.0
    memory: int = 256 * MIB
    utilization: int = 5
    processes: int = 0

    def objection(self, reading: Reading) -> str:
        reasons = []
        if len(pids := sorted(reading.computing)) > self.processes:
            reasons.append(f"compute processes are running (pid {', '.join(map(str, pids[:8]))})")
        if reading.used > self.memory:
            reasons.append(f"{format_size(reading.used)} is in use, over {format_size(self.memory)}")
        if (utilization := reading.utilization or 0) > self.utilization:
            reasons.append(f"utilization is {utilization}%, over {self.utilization}%")
        return " and ".join(reasons)


@dataclass
class _Watch:
    streak: int = 0
    counted_at: float = 0.0
    busy_since: float | None = None
    aside_until: float = 0.0


class IdleWaiter(Waiter):
    """Takes a card once it has been drained and has then read as idle several times in a row."""

    def __init__(self, idleness: Idleness, ledgers: Sequence[Ledger], size: int, **options: Any) -> None:
        self._idleness, self._watches = idleness, [_Watch() for _ in ledgers]
        options["max_foreign"] = idleness.memory
        super().__init__(ledgers, size, **options)

    @property
    def confirming(self) -> bool:
        found = (each for each in self.candidates if each.place.size <= each.available)
        return sum(self._watches[each.index].streak > 0 for each in found) >= self.count

    def _look(self) -> None:
        super()._look()
        for index in set(range(len(self.ledgers))) - {each.index for each in self.candidates}:
            self._watches[index].streak = 0  # it could not be read

    def _objection(self, index: int, usage: Usage) -> str:
        watch, wanted, now = self._watches[index], self._idleness, time.monotonic()
        if usage.entries:
            watch.streak, watch.busy_since = 0, None
            return ""  # they are reason enough
        if objection := wanted.objection(usage.reading):
            watch.streak, watch.busy_since = 0, watch.busy_since or now
            if now - watch.busy_since >= PATIENCE:
                watch.aside_until = now + SET_ASIDE
            return f"it is not idle: {objection}"
        watch.busy_since, watch.aside_until = None, 0.0
        if not watch.streak or now - watch.counted_at >= wanted.interval:
            watch.streak, watch.counted_at = watch.streak + 1, now
        return "" if watch.streak >= wanted.readings else f"idle reading {watch.streak} of {wanted.readings}"

    def _worth_waiting_for(self, index: int) -> bool:
        return time.monotonic() >= self._watches[index].aside_until
