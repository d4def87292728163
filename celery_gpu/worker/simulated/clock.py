"""Virtual time, and the resources that jobs share in it."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serial = itertools.count()

    def at(self, moment: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (max(moment, self.now), next(self._serial), action, args))

    def after(self, delay: float, action: Callable[..., None], *args: Any) -> None:
        self.at(self.now + delay, action, *args)

    def run_until(self, moment: float) -> None:
        while self._events and self._events[0][0] <= moment:
            self.step()
        self.now = max(self.now, moment)

    def step(self) -> bool:
        """Run the next event, if there is one."""
        if not self._events:
            return False
        self.now, _, action, args = heapq.heappop(self._events)
        action(*args)
        return True


@dataclass
class _Job:
    left: float
    done: Callable[[], None]


class Shared:
    """A card's compute or upload link: simultaneous jobs slow each other down equally."""

    def __init__(self, clock: Clock) -> None:
        self.busy = 0.0
        self._clock = clock
        self._jobs: dict[object, _Job] = {}
        self._updated = 0.0
        self._epoch = 0

    def start(self, owner: object, seconds: float, done: Callable[[], None]) -> None:
        self._advance()
        self._jobs[owner] = _Job(seconds, done)
        self._plan()

    def cancel(self, owner: object) -> None:
        self._advance()
        self._jobs.pop(owner, None)
        self._plan()

    def _advance(self) -> None:
        elapsed, self._updated = self._clock.now - self._updated, self._clock.now
        if self._jobs:
            self.busy += elapsed
            for job in self._jobs.values():
                job.left -= elapsed / len(self._jobs)

    def _plan(self) -> None:
        self._epoch += 1
        if self._jobs:
            owner = min(self._jobs, key=lambda key: self._jobs[key].left)
            self._clock.after(self._jobs[owner].left * len(self._jobs), self._finish, owner, self._epoch)

    def _finish(self, owner: object, epoch: int) -> None:
        if epoch == self._epoch:
            job = self._jobs[owner]
            self.cancel(owner)
            job.done()
