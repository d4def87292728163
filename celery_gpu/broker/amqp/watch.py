"""The queues' depths: read when a sender rings, and polled for the changes that nobody announces."""

import math
import time
from collections import deque
from collections.abc import Iterable

from ...core.lanes import Lanes
from . import names
from .connection import Connection

_POLL_EVERY = 0.25
_LEAST_PER_POLL = 6
_UNUSED_WITHIN = 30.0
_BUSY_EVERY = 0.01  # a queue that has work already is not read again for each message


class _Round:
    """Queues that take turns, so that each is polled within `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.members: set[str] = set()
        self._seconds = seconds
        self._waiting: deque[str] = deque()

    def next(self) -> list[str]:
        if not self._waiting:
            self._waiting.extend(self.members)
        count = max(_LEAST_PER_POLL, math.ceil(len(self.members) * _POLL_EVERY / self._seconds))
        return [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]


class Watch:
    """Names here are RabbitMQ's: a lane's queue and its front are two."""

    def __init__(self, lanes: Lanes, lease: float) -> None:
        self._lanes = lanes
        self._depths: dict[str, int] = {}
        self._used, self._all = _Round(lease / 4), _Round(_UNUSED_WITHIN)
        self._stale: set[str] = set()
        self._changed: set[str] = set()
        self._read_at = math.inf
        self._poll_at = self._list_at = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._all.members

    def learn(self, queues: Iterable[str]) -> None:
        for name in queues:
            if name not in self and self._lanes.split(names.lane_queue(name)):
                self._all.members.add(name)
                self._stale.add(name)
                self._read_at = 0.0

    def ring(self, name: str) -> None:
        self._all.members.add(name)
        self._used.members.add(name)
        self._stale.add(name)
        self._read_at = min(self._read_at, time.monotonic() + _BUSY_EVERY if self.part(name) else 0.0)

    def emptied(self, name: str) -> None:
        if self.part(name):
            self._stale.add(name)
            self._read_at = 0.0

    def doubt_all(self) -> None:
        self._stale |= self._all.members
        self._read_at = self._list_at = 0.0

    def part(self, name: str) -> int:
        return self._depths.get(name, 0)

    def depth(self, queue: str) -> int:
        return self.part(queue) + self.part(names.FRONT + queue)

    def note(self, name: str, depth: int) -> None:
        self._depths[name] = depth
        if depth:
            self._used.members.add(name)

    def report(self, queue: str) -> None:
        self._changed.add(queue)

    def due_at(self) -> float:
        return 0.0 if self._changed else min(self._read_at, self._poll_at)

    def changes(self, link: Connection) -> dict[str, int]:
        now = time.monotonic()
        if now >= self._list_at:
            self.learn(link.catalogue())
            self._list_at = now + _UNUSED_WITHIN
        reading: set[str] = set()
        if now >= self._read_at:
            reading, self._stale, self._read_at = self._stale, set(), math.inf
            self._changed.update(map(names.lane_queue, reading))
        if now >= self._poll_at:
            reading.update(self._used.next(), self._all.next())
            self._poll_at = now + _POLL_EVERY
        for name in reading:
            if (depth := link.depth(name)) is None:
                self._all.members.discard(name)  # until a ring, or the catalogue's next reading
                self._used.members.discard(name)
            if depth or self.part(name):
                self.note(name, depth or 0)
                self._changed.add(names.lane_queue(name))
        changed, self._changed = self._changed, set()
        return {queue: self.depth(queue) for queue in changed}
