"""Taking messages and putting them back. The caller holds the consumer's lock."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core import headers
from ...core.settings import Settings
from ..shapes import read_json
from . import messages, names
from .connection import Connection
from .peers import Peers
from .publisher import Publisher
from .redelivery import Redelivery
from .unacked import RELEASED, Doubt, Held, Unacked
from .watch import Watch

logger = logging.getLogger(__name__)

_MOST_IN_DOUBT = 64  # of one queue
# A crash makes a classic queue mark its whole backlog redelivered. A lost worker's tasks are at the head,
# so only this many are charged, at a worker's start and after each worker that it sees lost.
_MOST_CHARGED = 64
_MOST_RETURNS = 8  # then a fresh copy is made, since a quorum queue drops a message at 20


class Claims:
    link: Connection
    channel: Any

    def __init__(
        self,
        settings: Settings,
        publisher: Publisher,
        peers: Peers,
        watch: Watch,
        locked: Callable[..., None],
    ) -> None:
        self.unacked = Unacked()
        self.redelivery = Redelivery(self.unacked, peers, publisher, settings.lease)
        self.condemned: list[Held] = []  # their worker has been lost too often, or once after their start
        self.awaited: dict[str, list[Held]] = {}  # out of doubt, for the queue that is being claimed from
        self._settings, self._publisher, self._peers, self._watch = settings, publisher, peers, watch
        self._locked = locked
        self._acks: list[int] = []
        self._unacked = False  # a task has ended while its message was back in the broker
        self._returns: list[Held] = []
        self._clogged: set[str] = set()
        self._refilled: set[str] = set()  # fronts that have more than the watch knows
        self._copying: Counter[str] = Counter()  # out of doubt, and on their way to each queue's front
        self._charged: Counter[str] = Counter()
        self._losses = 0

    def attach(self, link: Connection) -> None:
        """Take back, from the heads of the queues, what the last connection held."""
        self.link, self.channel = link, link.channel()
        self.put_back(self._look_for_own())
        self.redelivery.attach()

    def leave(self) -> None:
        """Nobody will be here to say that a message is done, or was given back on purpose."""
        if self._unacked:
            self._look_for_own()
        unharmed = [held for held in self.redelivery.open if not held.raw.delivery_info["redelivered"]]
        self.redelivery.open.clear()
        for held in [*unharmed, *(held for held in self.unacked.held if not held.ending)]:
            self.to_front(held, {})
        self.redelivery.record(now=True)
        if done := self.unacked.latest_done():
            self._peers.tell({"done": done})

    def _look_for_own(self) -> list[Held]:
        """Returns the other messages that came with them."""
        link, others, self._unacked = self.link, [], False
        for source, keys in self.unacked.to_look_for().items():
            if source == names.DUE or not link.depth(source):
                continue
            fresh: list[Held] = []
            while keys and not fresh and not self._is_clogged(names.lane_queue(source)):
                if not (taken := link.take(self.channel, source, min(len(keys), 32))[0]):
                    break
                keys -= set(map(messages.key_of, taken))
                fresh = self._sort(source, taken)
            others += fresh
        for held in [held for held in self.redelivery.open if messages.may_be_unseen(held.raw)]:
            del self.redelivery.open[held]  # it can wait for its turn
            self._returns.append(held)
        return others

    def detach(self) -> None:
        self._acks, self._returns = [], []
        self.redelivery.open.clear()
        self.unacked.detach()
        # Those of a call that the break has cut short would be found again, and then held for ever.
        owned = set(self.condemned)
        self.put_back([h for h in self.unacked.held if not (h.claimed or h.ending or h in owned)])

    # In

    def take(self, queue: str, limit: int) -> list[Held]:
        found: list[Held] = []
        doubted = len(self.redelivery.open)
        for source in (names.FRONT + queue, queue):
            left = limit - len(found) - (len(self.redelivery.open) - doubted)
            if source == queue and self._is_clogged(queue):
                self._clogged.add(queue)
            elif left > 0 and (
                self._watch.part(source) or (source in (queue, *self._refilled) and self.link.depth(source))
            ):
                taken, depth = self.link.take(self.channel, source, left)
                self._watch.note(source, depth)
                found += self._sort(source, taken)
                if taken and not depth and self._peers.heard_at:
                    self._peers.tell({"emptied": source})  # or they might load its model for nothing
            if left > 0:
                self._refilled.discard(source)
        return found

    def depth(self, queue: str) -> int:
        return self._watch.part(names.FRONT + queue) if queue in self._clogged else self._watch.depth(queue)

    def unsettled(self, queue: str) -> int:
        return self.redelivery.undecided(queue) + self._copying[queue]

    def has_more(self, queue: str) -> bool:
        return bool(self.depth(queue)) or names.FRONT + queue in self._refilled

    def _is_clogged(self, queue: str) -> bool:
        return self.unsettled(queue) >= _MOST_IN_DOUBT

    def _sort(self, source: str, taken: Sequence[Any]) -> list[Held]:
        """The messages that are this worker's to run."""
        fresh, unacked = [], self.unacked
        for raw in taken:
            held = Held(messages.key_of(raw), names.lane_queue(source), source, raw, raw.delivery_tag)
            again = raw.delivery_info["redelivered"]
            twin = source != names.DUE and messages.may_have_twin(held.key)
            if again and held.key in unacked.detached:
                unacked.detached.pop(held.key).tag = held.tag
            elif (again or twin) and unacked.is_done(held.key):
                self.ack(held)
            elif source == names.DUE or (unacked.was_released(held.key) if again else not twin):
                unacked.held[held] = None
                fresh.append(held)
            else:
                self.redelivery.open[held] = Doubt(held)
        return fresh

    def on_due(self, raw: Any) -> None:
        """A parked message has been through one delay, and may need more."""
        for held in self._sort(names.DUE, [raw]):
            match read_json(messages.headers_of(raw).get(names.PARKED), [(str, float)]):
                case [str(held_in), float(due), str(key)]:
                    held.queue = held_in
                    self.delay(held, due, key)
                case _:
                    logger.warning(
                        "A message in %s was not put there by a worker, and is dropped.", names.DUE
                    )
                    self.ack(held)

    def tend(self) -> None:
        for doubt in self.redelivery.settled(self.link):
            self._decide(doubt)
        self.redelivery.ask()
        for queue in [queue for queue in self._clogged if not self._is_clogged(queue)]:
            self._clogged.remove(queue)
            self._watch.report(queue)

    def _decide(self, doubt: Doubt) -> None:
        held, queue = doubt.held, doubt.held.queue
        if self.unacked.is_done(held.key):
            self.ack(held)
            return
        self.unacked.held[held] = None
        front = names.FRONT + queue
        overtakes = self._copying[queue] or front in self._refilled or self._watch.part(front)
        if held.key in self.redelivery.started and not doubt.released:
            self.mark_started(held)
            self.condemned.append(held)
        elif self._lost_its_worker(doubt):
            lost = 1 + headers.count(messages.headers_of(held.raw), headers.WORKERS_LOST)
            # The first redelivery may come of nothing but the server's restart.
            if lost >= max(2, self._settings.max_workers_lost):
                self.condemned.append(held)
            else:
                self._copy_in_turn(held, {headers.WORKERS_LOST: lost, names.REDELIVERED: True})
        elif held.source == queue and overtakes and held.raw.delivery_info["redelivered"]:
            self._copy_in_turn(held, {})
        elif queue in self.awaited:
            self.awaited[queue].append(held)
        else:
            self.put_back([held])

    def _lost_its_worker(self, doubt: Doubt) -> bool:
        raw, queue = doubt.held.raw, doubt.held.queue
        if not raw.delivery_info["redelivered"] or (doubt.released and not doubt.vouched_for):
            return False
        if doubt.vouched_for or not messages.may_be_unseen(raw):
            return True
        if self._losses != self._peers.losses:
            self._losses, self._charged = self._peers.losses, Counter()
        self._charged[queue] += 1
        return self._charged[queue] <= _MOST_CHARGED

    def _copy_in_turn(self, held: Held, marks: Mapping[str, Any]) -> None:
        def arrived(_: Held) -> None:
            self._copying[held.queue] -= 1
            self._refilled.add(names.FRONT + held.queue)
            self.ack(held)

        self._copying[held.queue] += 1
        self.replace(held, messages.copy(held.raw, marks), names.FRONT + held.queue, arrived)

    # Out

    def mark_started(self, held: Held) -> None:
        held.started = True
        held.raw.properties["application_headers"] = messages.headers_of(held.raw) | {headers.STARTED: True}
        self.redelivery.note_start(held)

    def ack(self, held: Held) -> None:
        self.unacked.finish(held)
        self.redelivery.note_ack(held)
        if held.tag is not None:
            self._acks.append(held.tag)
        else:
            self._unacked = True

    def put_back(self, helds: Sequence[Held]) -> None:
        worn = any(messages.deliveries(held.raw) >= _MOST_RETURNS for held in helds)
        for held in helds:
            if (worn or held.started) and held.tag is not None:
                self.to_front(held, {})
                continue
            self.unacked.drop(held)
            if not held.started:
                self.unacked.remember(held.key, RELEASED)
            if held.tag is not None:
                self._returns.append(held)

    def to_front(self, held: Held, marks: Mapping[str, Any]) -> None:
        self.replace(held, messages.copy(held.raw, marks), names.FRONT + held.queue)

    def delay(self, held: Held, due: float, key: str) -> None:
        """`key` is for the copy that reaches the front, so that twins from any stage are known there."""
        if (left := (due - time.time()) * 1000) <= 0:
            self.to_front(held, {names.COPY: key})
            return
        delay = max((each for each in names.DELAYS if each <= left), default=names.DELAYS[0])
        marks = {
            names.PARKED: json.dumps([held.queue, due, key]),
            names.COPY: messages.next_key(held.raw, "wait"),
        }
        self.replace(held, messages.copy(held.raw, marks), f"{names.DELAY}{delay}")

    def replace(
        self, held: Held, message: Any, queue: str, then: Callable[[Held], None] | None = None
    ) -> None:
        """The old message is acked only once the server has confirmed the new."""
        held.ending = True
        self._publisher.send(message, queue, lambda: self._locked(then or self.ack, held))

    def flush(self) -> None:
        acks, returns, self._acks, self._returns = self._acks, self._returns, [], []
        self.redelivery.record()
        for tag in acks:
            self.channel.basic_ack(tag)
        for held in returns:
            self.channel.basic_reject(held.tag, requeue=True)
            # The server would not count it yet.
            self._watch.note(held.source, self._watch.part(held.source) + 1)
            self._watch.report(held.queue)
        if returns:
            self._peers.tell({"ring": list({held.source for held in returns})})
