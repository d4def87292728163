"""A simulated broker, and each worker's connection to it."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...broker import Changes
from ...core.lanes import queue_name
from ...scheduling import QueueKey
from ..core import instructions as told
from ..core.events import Answer, Reporter
from ..core.job import Job
from ..driver import Handlers
from .clock import Clock

NOTICE = 0.001  # until a worker hears of a change, on average
REGISTRATION = 0.1  # how long a load keeps other workers from starting the same one


@dataclass(frozen=True)
class Task:
    """What the core reads of a Celery task, and of its `gpu` options."""

    name: str = "task"
    preemptible: bool = False
    batch_size: int | None = None
    batch_wait: float = 0.0
    expected_time: float | None = None
    acks_late: bool = True
    retry_on_worker_lost: bool = False

    @property
    def gpu(self) -> Task:
        return self


@dataclass(eq=False)
class Message(Job):
    key: QueueKey
    seconds: float  # of compute
    task: Task = field(default=Task())
    id: str = ""
    marks: dict[str, Any] = field(default_factory=dict)
    started: float = math.inf
    ended: float = math.inf
    outcome: str = ""

    def __post_init__(self) -> None:
        self.name = self.task.name

    def age(self) -> float | None:
        return None

    def batch_key(self) -> object:
        return self if self.runs_alone else self.task


class Broker:
    def __init__(self, clock: Clock) -> None:
        self.queues: defaultdict[QueueKey, deque[Message]] = defaultdict(deque)
        self.notices: dict[tuple[str, str], Any] = {}
        self.registered: dict[str, tuple[Connection, float]] = {}
        self.connections: list[Connection] = []
        self.unfinished = 0
        self.jitter = random.Random(0)  # workers race for a message, and not always in one order
        self._clock = clock

    def send(self, message: Message) -> None:
        self.unfinished += 1
        self.put(message)

    def put(self, message: Message, *, first: bool = False) -> None:
        queue = self.queues[message.key]
        queue.appendleft(message) if first else queue.append(message)
        self.announce(message.key)

    def announce(self, news: QueueKey | tuple[str, str], but: Connection | None = None) -> None:
        for connection in self.connections:
            if connection is not but:
                connection.hear(news)

    def end(self, message: Message, outcome: str) -> None:
        self.unfinished -= 1
        message.ended, message.outcome = self._clock.now, outcome


class Connection:
    def __init__(self, broker: Broker, clock: Clock, worker: str, report: Reporter) -> None:
        self._broker, self._clock, self._worker, self._report = broker, clock, worker, report
        self._news: dict[Any, None] = {}
        broker.connections.append(self)
        self.handlers: Handlers = {
            told.Claim: self._claim,
            told.RegisterLoad: self._register_load,
            told.Publish: self._publish,
            told.Requeue: self._requeue,
            told.Delay: lambda it: clock.after(it.seconds, broker.put, it.job),
            told.Receive: lambda _: None,
            told.Accept: self._accept,
            told.Succeed: self._ends("SUCCESS"),
            told.Raise: self._ends("FAILURE"),
            told.Revoke: self._ends("REVOKED"),
            told.GiveUp: self._ends("GIVEN UP"),
            told.TimeOut: lambda it: None if it.soft else broker.end(it.job, "TIMED OUT"),
            told.RetryLost: lambda it: broker.put(it.job),
        }

    def hear(self, news: QueueKey | tuple[str, str]) -> None:
        if not self._news:
            self._clock.after(NOTICE * (0.5 + self._broker.jitter.random()), self.look)
        self._news[news] = None

    def look(self) -> None:
        news, self._news, broker, changes = self._news, {}, self._broker, Changes()
        for each in news:
            if isinstance(each, QueueKey):
                changes.depths[queue_name(*each)] = len(broker.queues[each])
            else:
                changes.notices[each] = broker.notices.get(each)
        self._report(changes)

    def _claim(self, question: told.Claim) -> None:
        queue = self._broker.queues[question.queue]
        if messages := [queue.popleft() for _ in range(min(question.limit, len(queue)))]:
            self._broker.announce(question.queue, but=self)
        self._report(Answer(question, (messages, len(queue))))

    def _register_load(self, question: told.RegisterLoad) -> None:
        by, until = self._broker.registered.get(question.model, (self, 0.0))
        if is_first := by is self or self._clock.now >= until:
            self._broker.registered[question.model] = self, self._clock.now + REGISTRATION
        self._report(Answer(question, is_first))

    def _publish(self, instruction: told.Publish) -> None:
        self._broker.notices[self._worker, instruction.topic] = instruction.notice
        self._broker.announce((self._worker, instruction.topic), but=self)

    def _requeue(self, instruction: told.Requeue) -> None:
        message: Any
        for message in reversed(instruction.jobs):
            message.marks, message.admitted = {**message.marks, **(instruction.marks or {})}, False
            self._broker.put(message, first=True)

    def _accept(self, instruction: told.Accept) -> None:
        message: Any
        for message in instruction.jobs:
            message.started = instruction.call.started

    def _ends(self, outcome: str) -> Callable[[Any], None]:
        def end(instruction: Any) -> None:
            self._broker.end(instruction.job, outcome)
            if isinstance(instruction, told.Question):
                self._report(Answer(instruction))

        return end
