"""How long each kind of call takes, and so how many to claim at once."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from .entry import ModelEntry
from .measurements import Measurements
from .resident import PendingCall, Resident

CHUNK = 0.005  # seconds of short calls sent together; a runner has two chunks at most
_SHORT = 0.015
_MOST_MESSAGES = 256


@dataclass(eq=False, slots=True)
class RunTimes:
    """Of one task on one model."""

    full_batch: int
    batch_size: int
    expected: float | None
    calls: int = 0
    remembered: int = 0  # calls, when it was last saved
    usual: float = 0.0
    per_task: float = 0.0
    # These two jump to a slower call at once, and come down gradually.
    per_call: float = 0.0
    per_item: float = 0.0

    def add(self, seconds: float, items: int) -> None:
        self.calls += 1
        self.usual += (seconds - self.usual) / min(self.calls, 50)
        self.per_task += (seconds / items - self.per_task) / min(self.calls, 50)
        self.per_call = max(seconds, 0.7 * self.per_call + 0.3 * seconds)
        self.per_item = max(seconds / items, 0.7 * self.per_item + 0.3 * seconds / items)

    @property
    def short(self) -> bool:
        return 0 < self.per_call <= _SHORT

    @property
    def chunk(self) -> int:
        """Messages to claim: one call's worth, or a chunk of short calls."""
        messages = min(int(CHUNK / self.per_item), _MOST_MESSAGES) if self.short else 0
        return max(1, messages // self.batch_size) * self.batch_size

    @property
    def typical(self) -> float | None:
        return self.usual if self.calls >= 3 or (self.calls and self.expected is None) else self.expected

    def is_slow(self, seconds: float) -> bool:
        return self.typical is not None and seconds > max(5 * self.typical, 3.0)


class Paces:
    """The run times of every task on every model and type of device."""

    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements
        self._paces: dict[tuple[str, ModelEntry, str], RunTimes] = {}

    def of(self, task: Any, resident: Resident) -> RunTimes:
        key = (task.name, resident.entry, resident.devices[0].device.name)
        if key not in self._paces:
            expected = self._measurements.get(*key[1:]).runs.get(task.name, task.gpu.expected_time)
            self._paces[key] = RunTimes(size := task.gpu.batch_size or 1, size, expected)
        return self._paces[key]

    def named(self, task: str, resident: Resident) -> RunTimes:
        """Of a task that it has run."""
        return self._paces[task, resident.entry, resident.devices[0].device.name]

    def time_left(self, call: PendingCall, now: float) -> float:
        """Infinite where that is not known."""
        typical, spent = self.of(call.jobs[0].task, call.resident).typical, now - (call.started or now)
        return (
            max(0.0, typical - spent) if typical is not None and spent <= 1.5 * typical + 0.05 else math.inf
        )

    def per_task(self, kinds: set[str]) -> dict[ModelEntry, float]:
        """The mean time for a task on these types of device, or anywhere for a remote model."""
        found = defaultdict(list)
        for (_, entry, kind), pace in self._paces.items():
            if pace.calls and (kind in kinds or entry.model.traits.remote):
                found[entry].append(pace)
        return {
            entry: sum(each.per_task * each.calls for each in paces) / sum(each.calls for each in paces)
            for entry, paces in found.items()
        }

    def remember(self) -> None:
        for (task, entry, kind), pace in self._paces.items():
            if pace.calls > pace.remembered:
                pace.remembered = pace.calls
                self._measurements.change(entry, kind).runs[task] = pace.usual
