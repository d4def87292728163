"""The messages that one worker holds, and what it remembers of those that it held.

RabbitMQ takes back every unacked message when a connection ends, though its task may be running or
done. So a message that comes a second time is in doubt until the other workers have said what they
know of it, and a worker that reconnects goes on with its tasks unless another has taken them.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

RUNNING = "running"  # a worker has it
DONE = "done"  # finished or replaced by a copy, though its ack may not have reached the server's disk
RELEASED = "released"  # given back on purpose
DOUBTING = "doubting"  # a worker has its twin in doubt, and goes first

_REMEMBERED = 20_000
_LATEST = 2000


@dataclass(slots=True, eq=False)
class Held:
    key: str
    queue: str
    source: str  # the queue, or its front
    raw: Any
    tag: int | None  # None once its connection has ended
    claimed: bool = False  # the worker has been given it, and so will end it
    ending: bool = False
    started: bool = False  # with acks_late=False


@dataclass(slots=True, eq=False)
class Doubt:
    held: Held
    asked_at: float = 0.0
    since: float = field(default_factory=time.monotonic)
    answered: set[str] = field(default_factory=set)
    released: bool = False
    vouched_for: bool = False


class Unacked:
    def __init__(self) -> None:
        self.held: dict[Held, None] = {}  # in the order of their claims
        self.detached: dict[str, Held] = {}
        self._past: OrderedDict[str, str] = OrderedDict()
        self._acked: deque[tuple[str, str]] = deque(maxlen=_LATEST)

    def remember(self, key: str, verdict: str) -> None:
        self._past[key] = verdict
        self._past.move_to_end(key)
        if len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)

    def is_done(self, key: str) -> bool:
        return self._past.get(key) == DONE

    def was_released(self, key: str) -> bool:
        """A release explains only the one delivery that follows it."""
        return self._past.get(key) == RELEASED and bool(self._past.pop(key))

    def keys(self) -> set[str]:
        return {held.key for held in self.held}

    def verdicts(self, keys: Iterable[str]) -> dict[str, str | None]:
        running = self.keys()
        return {
            key: RUNNING if key in running else RELEASED if self.was_released(key) else self._past.get(key)
            for key in keys
        }

    def drop(self, held: Held) -> None:
        self.held.pop(held, None)
        if self.detached.get(held.key) is held:
            del self.detached[held.key]

    def finish(self, held: Held) -> None:
        self.drop(held)
        self.remember(held.key, DONE)
        self._acked.append((held.key, held.source))

    def latest_done(self) -> list[str]:
        return [key for key, _ in self._acked]

    def detach(self) -> None:
        """The connection has ended."""
        for held in self.held:
            held.tag, self.detached[held.key] = None, held

    def to_look_for(self) -> dict[str, set[str]]:
        """The keys that may have gone back to each queue."""
        wanted: dict[str, set[str]] = {}
        for key, source in (*self._acked, *((held.key, held.source) for held in self.detached.values())):
            wanted.setdefault(source, set()).add(key)
        return wanted
