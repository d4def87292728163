"""The lanes' queues: how deep each is, and whether this worker may take from it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...broker import aside
from ...core.lanes import queue_name
from ...core.timers import Timer
from ...scheduling import QueueKey, Scheduler
from .catalog import Catalog
from .entry import ModelEntry
from .instructions import Claim, Delay, Requeue, Revoke
from .job import Job
from .outbox import Outbox
from .residents import Residents
from .setup import Setup
from .throttle import Throttle

_MOST_DISCARDING = 256  # or a queue full of expired tasks would be claimed faster than it is cleared


class Pause(NamedTuple):
    reason: str
    until_depth: float
    timer: Timer


class Queues:
    def __init__(
        self, out: Outbox, setup: Setup, scheduler: Scheduler, catalog: Catalog, residents: Residents
    ) -> None:
        self.selection = setup.selection
        self.lanes = {lane.name: lane for lane in setup.lanes}
        self.drained = False
        self.version = 0  # grows when the choice of queues changes
        self.fills = 0  # how often an empty queue has got a message
        # Each of these covers every queue with messages, served here or not.
        self.depths: dict[QueueKey, int] = {}
        self.filled_at: dict[QueueKey, float] = {}
        self.served_at: dict[QueueKey, float] = {}
        self.pauses: dict[QueueKey, Pause] = {}
        # Messages that some worker has set aside. If this one has their task and they have a model, they
        # count in their own queue's depth, of which `_parts` has each share. Here are the other such queues.
        self.set_aside: set[QueueKey] = set()
        self._parts: dict[QueueKey, dict[QueueKey, int]] = {}
        self.tasks = setup.tasks
        self.throttle = Throttle()
        self._out, self._scheduler, self._catalog, self._residents = out, scheduler, catalog, residents
        self._discarding: Counter[QueueKey] = Counter()
        self._ranks = {lane: rank for rank, lane in enumerate(self.lanes)}

    def of(self, model: str) -> Iterator[QueueKey]:
        """Best first."""
        names = (entry := self._catalog.entries.get(model)) and entry.names
        return (QueueKey(lane, name) for lane in self.lanes for name in (model, *(names or ())))

    def run_by(self, entry: ModelEntry) -> Iterable[QueueKey]:
        """Best first. A set also runs the tasks of each of its models."""
        if not entry.guests:
            return self.of(entry.name)
        return sorted((key for each in (entry, *entry.guests) for key in self.of(each.name)), key=self.rank)

    def rank(self, key: QueueKey | None) -> int:
        return self._ranks[key.lane] if key else len(self._ranks) - 1

    def urgency(self, key: QueueKey) -> tuple[int, float]:
        return self._ranks[key.lane], self.served_at[key]

    def available(self, key: QueueKey) -> int:
        """The depth, as far as this worker may take from it now."""
        depth = self.depths.get(key, 0)
        return (
            depth
            if depth and not self.drained and key not in self.pauses and self.selection.serves(*key)
            else 0
        )

    def update(self, depths: dict[str, int]) -> None:
        for name, depth in depths.items():
            lane, _, rest = name.partition(".")
            task, model = aside.split(rest)
            key, source = QueueKey(lane, model), QueueKey(lane, rest)
            if task and not (model and task in self.tasks):
                (self.set_aside.add if depth else self.set_aside.discard)(source)
            elif model and (depth or key in self.depths):
                self._set_part(key, source, depth)

    def add_tasks(self, tasks: frozenset[str]) -> None:
        self.tasks |= tasks
        self.version += 1
        waiting, self.set_aside = self.set_aside, set()
        self.update({queue_name(*source): 1 for source in waiting})  # a claim tells the true depth

    def tasks_set_aside(self, key: QueueKey) -> set[str]:
        """Those among the queue's messages that some worker is known to lack."""
        return {aside.split(source.model)[0] for source in self._parts.get(key, ()) if source != key}

    def pause(self, key: QueueKey, seconds: float, reason: str, until_depth: float = math.inf) -> None:
        def resume() -> None:
            del self.pauses[key]
            self._tell(key)

        if key not in self.pauses:
            self.pauses[key] = Pause(reason, until_depth, self._out.later(seconds, resume))
            self._tell(key)

    def select(self, queue: str, wanted: bool) -> None:
        (self.selection.add if wanted else self.selection.remove)(queue)
        self.drain(self.drained)

    def drain(self, drained: bool) -> None:
        self.drained = drained
        self.version += 1
        for key in self.depths:
            self._tell(key)

    def claim(
        self, key: QueueKey, limit: int, then: Callable[[list[Job]], None], beside: Job | None = None
    ) -> None:
        def claimed(answer: tuple[list[Job], int | None]) -> None:
            jobs, depth = answer
            if depth is not None:
                self._set_part(key, source, depth)
            then(jobs)

        source = next(each for each in self._parts[key] if each != key) if key in self._parts else key
        self._out.ask(Claim(source, limit, beside), claimed)

    def admit(self, job: Job) -> bool:
        """For a job that is about to start or to be loaded for. If False, it has been dealt with."""
        if job.is_revoked():
            self._discard(job)
            return False
        if not job.admitted and (per_second := job.per_second()):
            seconds, has_slot = self.throttle.delay(job.name, per_second, job.id, self._out.now)
            if seconds:
                self._out.give(Delay(job, seconds) if has_slot else Requeue([job]))
                if not has_slot:
                    self.pause(job.key, seconds, f"{job.name} is at its rate limit")
                return False
        job.admitted = True
        return True

    def _discard(self, job: Job) -> None:
        self._discarding[job.key] += 1
        self._out.ask(Revoke(job), lambda _: self._discarding.subtract([job.key]))
        if self._discarding[job.key] > _MOST_DISCARDING:
            self.pause(job.key, 0.01, "revoked tasks are being discarded")

    def _set_part(self, key: QueueKey, source: QueueKey, depth: int) -> None:
        if source != key or key in self._parts:
            parts = self._parts.pop(key, {key: self.depths.get(key, 0)}) | {source: depth}
            depth = sum(parts.values())
            if depth > parts[key]:
                self._parts[key] = {each: count for each, count in parts.items() if count or each == key}
        self._set_depth(key, depth)

    def _set_depth(self, key: QueueKey, depth: int) -> None:
        before, now = self.depths.get(key, 0), self._out.now
        if not depth:
            for table in (self.depths, self.filled_at, self.served_at):
                table.pop(key, None)
        else:
            self.depths[key] = depth
            if not before:
                self.filled_at[key] = self.served_at[key] = now
                self.fills += 1
                if (entry := self._catalog.of(key)) and not self._residents.holding(entry):
                    self._catalog.refresh(entry, hold=True)
            elif depth < before:
                self.served_at[key] = now
        if key in self.pauses and depth >= self.pauses[key].until_depth:
            self.pauses.pop(key).timer.cancel()
        self._tell(key)

    def _tell(self, key: QueueKey) -> None:
        if self._catalog.get(key.model):
            self._scheduler.set_depth(key, self.available(key), self._out.now)
