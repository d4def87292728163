"""A broker, workers and cards in miniature. Each worker asks a real `Scheduler` what to do."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..scheduling import Decision, Evict, LaneSpec, Load, ModelSpec, QueueKey, Run, Scheduler
from ..units import MIB
from .clock import Clock, Shared

MAX_PREEMPTIONS = 3


@dataclass(frozen=True)
class Request:
    at: float
    model: str
    lane: str
    run: float
    preemptible: bool = False


@dataclass(frozen=True)
class SimulatedModel:
    spec: ModelSpec
    load: float


@dataclass(frozen=True)
class Fleet:
    cards: Sequence[int]  # the memory of each
    one_worker: bool = False  # one worker drives all the cards, rather than one each
    headroom: int = 512 * MIB
    context: int = 512 * MIB


@dataclass(frozen=True)
class Overheads:
    """In seconds."""

    notice: float = 0.001  # until a worker sees that a queue has changed, on average
    start: float = 0.001  # from a claim to the task's body
    evict: float = 0.01
    runner: float = 0.06  # a process and its context, before each load
    gossip: float = 0.002  # until a peer sees a summary
    registration: float = 0.1  # how long a load keeps other workers from starting the same one


@dataclass
class Outcome:
    """`waits` has one entry per request: from sending to the result, less its own compute."""

    waits: list[float | None]  # None if it never ran
    reasons: dict[QueueKey, str] = field(default_factory=dict)  # for those
    loads: int = 0
    preemptions: int = 0
    makespan: float = 0.0
    busy: float = 0.0  # the share of all cards' time that was spent computing


@dataclass(eq=False)
class Runner:
    model: str
    size: int
    message: int | None = None  # the request it holds or runs
    ready: bool = False
    running: bool = False
    ended: bool = False


@dataclass(eq=False)
class Card:
    name: str
    capacity: int
    compute: Shared
    link: Shared
    runners: dict[str, Runner] = field(default_factory=dict)


class Worker:
    def __init__(self, world: Simulation, name: str, cards: Sequence[Card]) -> None:
        self.world, self.clock, self.name = world, world.clock, name
        self.cards = {card.name: card for card in cards}
        self.scheduler = Scheduler(world.lanes)
        self.changed: dict[QueueKey, None] = {}
        self._published = -1
        self._alarm = math.inf
        for card in cards:
            self.scheduler.add_device(card.name, card.capacity, world.fleet.context)
        for model in world.models.values():
            self.scheduler.declare(model.spec)

    def look(self) -> None:
        for queue in self.changed:
            self.scheduler.set_depth(queue, len(self.world.queues[queue]), self.clock.now)
        self.changed.clear()
        self.act()

    def hear(self, peer: str, summary: dict[str, Any]) -> None:
        self.scheduler.set_peer(peer, summary, self.clock.now)
        self.act()

    def act(self) -> None:
        scheduler, now = self.scheduler, self.clock.now
        while decision := scheduler.decide(now):
            self.world.decided(self.cards[decision.device], decision)
            if isinstance(decision, Run):
                self._run(self.cards[decision.device], decision.queue)
            elif isinstance(decision, Evict):
                self._evict(self.cards[decision.device], decision.model)
            else:
                self._load(self.cards[decision.device], decision)
        if self._published != scheduler.summary_version and len(self.world.workers) > 1:
            self._published, summary = scheduler.summary_version, scheduler.summary(now)
            for peer in self.world.workers:
                if peer is not self:
                    self.clock.after(self.world.overheads.gossip, peer.hear, self.name, summary)
        wake = scheduler.wake_at(now)
        if wake is not None and wake < self._alarm:
            self._alarm = wake
            self.clock.at(wake, self._wake, wake)

    def _wake(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._alarm = math.inf
            self.act()

    def _claim(self, queue: QueueKey) -> int | None:
        messages = self.world.queues[queue]
        message = messages.popleft() if messages else None
        self.scheduler.set_depth(queue, len(messages), self.clock.now)
        if message is not None:
            self.world.announce(queue, but=self)
        return message

    def _run(self, card: Card, queue: QueueKey) -> None:
        runner, now = card.runners[queue.model], self.clock.now
        if runner.message is None:
            runner.message = self._claim(queue)
        if (message := runner.message) is None:
            self.scheduler.run_dropped(card.name, queue, now)
            return
        request = self.world.requests[message]
        runner.running = True
        preemptible = request.preemptible and self.world.preempted[message] < MAX_PREEMPTIONS
        self.scheduler.run_started(card.name, queue, now, preemptible=preemptible)

        def done() -> None:
            runner.message, runner.running = None, False
            self.world.finished(message)
            self.scheduler.run_progress(card.name, queue, 1, self.clock.now - now, self.clock.now)
            self.scheduler.run_finished(card.name, queue.model, self.clock.now)
            self.act()

        self.clock.after(self.world.overheads.start, self._use, card.compute, runner, request.run, done)

    def _load(self, card: Card, load: Load) -> None:
        world, now = self.world, self.clock.now
        by, until = world.registered.get(load.model, (self, 0.0))
        if by is not self and now < until:
            self.scheduler.load_refused(load.model, now)
            return
        runner = Runner(load.model, load.size)
        if load.queue:
            runner.message = self._claim(load.queue)
            if runner.message is None:
                return
        world.registered[load.model] = (self, now + world.overheads.registration)
        for victim in load.evict:
            self._evict(card, victim)
        card.runners[load.model] = runner
        self.scheduler.load_started(card.name, load.model, load.size, load.queue, now)

        def done() -> None:
            runner.ready = True
            world.outcome.loads += 1
            self.scheduler.load_finished(card.name, load.model, self.clock.now)
            self.act()

        delay = world.overheads.runner + (world.overheads.evict if load.evict else 0)
        self.clock.after(delay, self._use, card.link, runner, world.models[load.model].load, done)

    def _use(self, resource: Shared, runner: Runner, seconds: float, done: Callable[[], None]) -> None:
        if not runner.ended:
            resource.start(runner, seconds, done)

    def _evict(self, card: Card, model: str) -> None:
        runner = card.runners[model]
        runner.ended = True
        card.compute.cancel(runner)
        card.link.cancel(runner)
        self.scheduler.evict_started(card.name, model, self.clock.now)
        if runner.message is not None:
            self.world.requeue(runner.message, preempted=runner.running)
        self.clock.after(self.world.overheads.evict, self._gone, card, model)

    def _gone(self, card: Card, model: str) -> None:
        del card.runners[model]
        self.scheduler.gone(card.name, model, self.clock.now)
        self.act()


class Simulation:
    def __init__(
        self,
        requests: Sequence[Request],
        models: Sequence[SimulatedModel],
        lanes: Sequence[LaneSpec],
        fleet: Fleet,
        overheads: Overheads | None = None,
    ) -> None:
        self.requests, self.lanes, self.fleet = requests, lanes, fleet
        self.models = {model.spec.name: model for model in models}
        self.overheads = overheads or Overheads()
        self.clock = Clock()
        self.queues: defaultdict[QueueKey, deque[int]] = defaultdict(deque)
        self.registered: dict[str, tuple[Worker, float]] = {}
        self.preempted: defaultdict[int, int] = defaultdict(int)
        self.outcome = Outcome([None] * len(requests))
        self.cards = [
            Card(f"GPU {index}", memory - fleet.headroom, Shared(self.clock), Shared(self.clock))
            for index, memory in enumerate(fleet.cards)
        ]
        groups = [self.cards] if fleet.one_worker else [[card] for card in self.cards]
        self.workers = [Worker(self, f"worker{index}", cards) for index, cards in enumerate(groups)]
        self._unfinished = len(requests)
        self._jitter = random.Random(0)  # workers race for a message, and not always in one order

    def run(self) -> Outcome:
        clock, outcome = self.clock, self.outcome
        for message, request in enumerate(self.requests):
            clock.at(request.at, self._send, message)
        for worker in self.workers:
            clock.at(0, worker.look)
        while self._unfinished and clock.step():
            pass
        if self._unfinished:
            outcome.reasons = self.workers[0].scheduler.explain(clock.now)
        if outcome.makespan:
            outcome.busy = sum(card.compute.busy for card in self.cards) / len(self.cards) / outcome.makespan
        return outcome

    def decided(self, card: Card, decision: Decision) -> None:
        """Called before each decision is carried out, for a subclass that watches."""

    def announce(self, queue: QueueKey, but: Worker | None = None) -> None:
        for worker in self.workers:
            if worker is not but:
                if not worker.changed:
                    self.clock.after(self.overheads.notice * (0.5 + self._jitter.random()), worker.look)
                worker.changed[queue] = None

    def requeue(self, message: int, preempted: bool) -> None:
        self.preempted[message] += preempted
        self.outcome.preemptions += preempted
        queue = self._queue_of(message)
        self.queues[queue].appendleft(message)
        self.announce(queue)

    def finished(self, message: int) -> None:
        request = self.requests[message]
        self.outcome.waits[message] = self.clock.now - request.at - request.run
        self.outcome.makespan = self.clock.now
        self._unfinished -= 1

    def _send(self, message: int) -> None:
        queue = self._queue_of(message)
        self.queues[queue].append(message)
        self.announce(queue)

    def _queue_of(self, message: int) -> QueueKey:
        return QueueKey(self.requests[message].lane, self.requests[message].model)


def simulate(
    requests: Sequence[Request], models: Sequence[SimulatedModel], lanes: Sequence[LaneSpec], fleet: Fleet
) -> Outcome:
    """Replay `requests` until all have finished, or those left can never run."""
    return Simulation(requests, models, lanes, fleet).run()
