"""Actions that fall due on a clock which the caller reads."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], Any] | None = None) -> None:
        self.action = action  # None once it has run or been cancelled

    def cancel(self) -> None:
        self.action = None


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._tidy_at = 256

    def at(self, moment: float, action: Callable[[], Any]) -> Timer:
        if len(self._heap) > self._tidy_at:  # cancelled time limits would pile up for hours
            self._heap = [entry for entry in self._heap if entry[2].action]
            heapq.heapify(self._heap)
            self._tidy_at = 2 * len(self._heap) + 256
        timer = Timer(action)
        heapq.heappush(self._heap, (moment, next(self._order), timer))
        return timer

    def next_at(self) -> float:
        while self._heap and not self._heap[0][2].action:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def run_due(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            timer = heapq.heappop(self._heap)[2]
            if action := timer.action:
                timer.action = None
                action()
