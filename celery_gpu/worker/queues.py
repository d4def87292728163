"""The queues that this worker serves, and what the schedulers are told of their depths."""

import math
import time
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..core.lanes import queue_name
from ..core.selection import Selection
from ..scheduling import QueueKey
from .io.loop import Timer

if TYPE_CHECKING:
    from .engine import Engine


class Pause(NamedTuple):
    reason: str
    until_depth: float
    timer: Timer


class Queues:
    def __init__(self, engine: Engine, selection: Selection) -> None:
        self.selection = selection
        self.drained = False
        # Each of these covers every queue with messages, served here or not.
        self.depths: dict[QueueKey, int] = {}
        self.filled_at: dict[QueueKey, float] = {}
        self.served_at: dict[QueueKey, float] = {}
        self.special: set[QueueKey] = set()  # those whose models lodge or fall back
        self.pauses: dict[QueueKey, Pause] = {}
        self._engine, self._lanes = engine, engine.settings.lanes

    @staticmethod
    def name(key: QueueKey) -> str:
        return queue_name(*key)

    def of(self, names: Collection[str]) -> Iterator[QueueKey]:
        return (QueueKey(lane, model) for lane in self._lanes for model in names)

    def update(self, depths: dict[str, int]) -> None:
        for name, depth in depths.items():
            lane, _, model = name.partition(".")
            if model and (depth or QueueKey(lane, model) in self.depths):
                self.set_depth(QueueKey(lane, model), depth)

    def set_depth(self, key: QueueKey, depth: int) -> None:
        before, now = self.depths.get(key, 0), time.monotonic()
        if not depth:
            for table in (self.depths, self.filled_at, self.served_at):
                table.pop(key, None)
            self.special.discard(key)
        else:
            self.depths[key] = depth
            if not before:
                self.filled_at[key] = self.served_at[key] = now
                self._engine.reservations.due_at = 0.0
                self._engine.catalog.expect_load(key.model)
            elif depth < before:
                self.served_at[key] = now
        if key in self.pauses and depth >= self.pauses[key].until_depth:
            self.pauses.pop(key).timer.cancel()
        self._tell(key)

    def available(self, key: QueueKey) -> int:
        """The depth, as far as this worker may take from it now."""
        may = not self.drained and key not in self.pauses and self.selection.serves(*key)
        return self.depths.get(key, 0) if may else 0

    def pause(self, key: QueueKey, seconds: float, reason: str, until_depth: float = math.inf) -> None:
        if key not in self.pauses:
            self.pauses[key] = Pause(
                reason, until_depth, self._engine.loop.later(seconds, lambda: self._resume(key))
            )
            self._tell(key)

    def _resume(self, key: QueueKey) -> None:
        del self.pauses[key]
        self._tell(key)

    def select(self, queue: str, wanted: bool) -> None:
        (self.selection.add if wanted else self.selection.remove)(queue)
        self.retell()

    def retell(self) -> None:
        for key in self.depths:
            self._tell(key)
        self._engine.peers.profile_changed = True
        self._engine.reservations.due_at = 0.0

    def _tell(self, key: QueueKey) -> None:
        engine = self._engine
        if not (listing := engine.catalog.get(key.model)):
            return
        engine.scheduler.set_depth(key, 0 if listing.lodges else self.available(key), time.monotonic())
        if listing.lodges or listing.model.cpu_fallback is not None:
            engine.lodgings.tell_depth(key)
            if key in self.depths:
                self.special.add(key)
