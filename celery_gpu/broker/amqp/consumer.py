"""Claims on RabbitMQ: unacked messages, for as long as the connection's heartbeats last."""

import contextlib
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from celery import Celery

from ...core import headers
from ...core.projects import label_of
from ...core.settings import Settings
from ...errors import BrokerUnavailable
from ..base import Changes, Claim, Consumer, LeaseLost
from ..dead_letter import DeadLetter
from ..turns import Meter, Turn, Turns
from . import messages, names, revokes
from .claims import Claims
from .connection import Connection, Server
from .peek import say_farewell
from .peers import Peers
from .publisher import Publisher
from .unacked import Held
from .watch import Watch

_LOAD_NOTICE = 0.1  # long enough for a worker's notice to reach the others
_TEND_EVERY = 0.25
_DUE_AT_ONCE = 64
_CONFIRM_WITHIN = 2.0
_ANSWERS_WITHIN = 0.25  # how long a claim waits to hear about messages in doubt


class AmqpConsumer(Consumer):
    """A thread of its own listens, answers and sends heartbeats, so a slow handler can't cost the claims."""

    def __init__(self, app: Celery, settings: Settings) -> None:
        self._settings = settings
        # RabbitMQ gives a connection up after two to three of these.
        self._server = Server(app, heartbeat=max(1, int(settings.lease / 3)))
        self._publisher = Publisher(app, self._server)
        self._peers = Peers(self._publisher, settings.lease)
        self._watch = Watch(settings.lanes, settings.lease)
        self._claims = Claims(settings, self._publisher, self._peers, self._watch, self._from_post)
        self.meter = Meter(settings.projects)
        # Below this class, a project's queue is a queue like any other. These are by the lane's queue.
        self._parts: dict[str, dict[str, str]] = {}  # its projects' queues that may hold messages, by label
        self._turns: dict[str, Turns] = {}
        self._lock = threading.RLock()
        self._tended = threading.Condition(self._lock)
        self._wait_from = 0.0
        self._revokes: list[bytes] = []
        self._link: Connection | None = None
        self._started = self._attached = self._rung = False
        self._promised = math.inf  # when the worker will next call by itself
        self._loading: dict[str, tuple[float, Callable[[], None]]] = {}  # until when, and the unlocking
        self._bell, self._ringer = socket.socketpair()

    @contextlib.contextmanager
    def _using(self) -> Iterator[Connection]:
        assert self._link, "connect() comes first"
        with self._lock:
            try:
                with self._link.using() as link:
                    link.check_awake()
                    yield link
            except BrokerUnavailable:
                self._disconnect()
                raise

    def connect(self, queues: Iterable[str]) -> None:
        with self._lock:
            # After LeaseLost the connection is sound, and holds messages that others would take for lost.
            sound = self._link is not None and not self._link.broken
            if not sound:
                self._disconnect()
                self._link, self._attached = self._server.connect(), True
            with self._using() as link:
                if not sound:
                    self._join(link)
                self._watch.doubt_all()
                queues = list(queues)
                for queue in queues:
                    self._watch.report(queue)
                if not self._started:
                    self._started = True
                    self._publisher.start()
                    listed, delays = link.catalogue(), (f"{names.DELAY}{each}" for each in names.DELAYS)
                    wanted = (*queues, *self._settings.lanes, names.DUE, names.DEAD, *delays)
                    self._watch.learn(listed)
                    self._publisher.meet(queue for queue in wanted if queue not in listed)
                self._peers.greet()
                self._claims.flush()

    def _join(self, link: Connection) -> None:
        link.open_inbox(self._peers.new_inbox(), [names.TO_WORKERS, names.NEW_QUEUES], self._hear)
        kept = revokes.read_all(link)  # once the inbox is open, so that none falls between the two
        self._revokes += kept
        link.create(names.DUE, names.KEPT)
        self._claims.attach(link)
        self._claims.channel.basic_qos(0, _DUE_AT_ONCE, False)
        self._claims.channel.basic_consume(names.DUE, callback=self._claims.on_due)
        threading.Thread(target=self._listen, args=[link], name="gpu-lease", daemon=True).start()

    def _disconnect(self) -> None:
        if self._link and self._attached:
            self._attached = False
            self._link.abandon()
            self._claims.detach()
            self._loading.clear()

    # The listening thread. What arrives during a call is handled by the calling thread.

    def _listen(self, link: Connection) -> None:
        poll = select.poll()
        with self._lock:
            if link.broken:
                return
            poll.register(link.connection.sock, select.POLLIN)
        while True:
            poll.poll(_TEND_EVERY * 1000)
            with self._lock:
                if link.broken:
                    return
                with contextlib.suppress(BrokerUnavailable), self._using():
                    link.drain()
                    link.beat()
                    self._tend()
                self._tended.notify()
                self._ring()

    def _hear(self, news: dict[str, Any]) -> None:
        if news.get("from") == self._peers.name:
            return
        self._peers.hear(news)
        self._watch.learn(news.get("queues", ()))
        self._publisher.note_new(news.get("queues", ()))
        for name in news.get("ring", ()):
            if not self._settings.lanes.split(names.lane_queue(name)):  # such as a later release's lane
                continue
            if name not in self._watch:
                self._publisher.meet([name])
            self._watch.ring(name)
        if "revoked" in news:
            self._revokes.append(news["revoked"].encode(errors="replace"))
        if "emptied" in news:
            self._watch.emptied(news["emptied"])
        if news.keys() >= {"ask", "from", "reply"}:
            self._peers.tell(
                {"answer": self._claims.redelivery.on_ask(news["from"], news["ask"])}, news["reply"]
            )
        if "done" in news:
            self._claims.redelivery.on_done(news["done"])
        if news.keys() >= {"answer", "from"}:
            self._claims.redelivery.on_answer(news["from"], news["answer"])

    def _tend(self) -> None:
        if self._peers.tend():
            self._watch.doubt_all()
        self._claims.tend()
        self._claims.flush()

    def _from_post(self, action: Callable[[Held], None], held: Held) -> None:
        with self._lock, contextlib.suppress(BrokerUnavailable):
            action(held)
            self._tended.notify()
            with self._using():
                self._claims.flush()

    def _ring(self) -> None:
        """Wake the worker if it would otherwise sleep past something."""
        if not self._rung and self._due_at() < self._promised:
            self._rung = True
            self._ringer.send(b"!")

    def _due_at(self) -> float:
        if self._peers.news or self._revokes or self._claims.redelivery.lease_lost or not self._attached:
            return 0.0
        return min([self._watch.due_at(), *(until for until, _ in self._loading.values())])

    # The worker's thread

    def fileno(self) -> int:
        return self._bell.fileno()

    def due_at(self) -> float:
        with self._lock:
            self._promised = self._due_at()
            return self._promised

    def changes(self) -> Changes:
        with self._lock:
            if self._rung:
                self._bell.recv(16)
                self._rung = False
            with self._using() as link:
                self._check_lease()
                for model, (until, unlock) in list(self._loading.items()):
                    if time.monotonic() >= until:
                        unlock()
                        del self._loading[model]
                changed = set(map(self._note_part, self._watch.changes(link)))
                depths = {queue: self._depth(queue) for queue in changed}
                news, self._peers.news = self._peers.news, {}
                revoked, self._revokes = self._revokes, []
                self._promised = math.inf
                return Changes(depths, news, revoked)

    def _note_part(self, name: str) -> str:
        queue, label = names.split_project(name)
        if label:
            self._parts.setdefault(queue, {})[label] = name
        return queue

    def _depth(self, queue: str) -> int:
        return sum(map(self._claims.depth, (queue, *self._parts.get(queue, {}).values())))

    def _check_lease(self) -> None:
        claims = self._claims
        if claims.redelivery.lease_lost:
            claims.redelivery.lease_lost = False
            lost = claims.unacked.detached.values()  # what it has claimed since it came back is its own
            claims.put_back([h for h in lost if not h.ending and h not in claims.condemned])
            claims.flush()
            raise LeaseLost("This worker was out of touch for longer than its lease (gpu_lease).")

    def claim(self, queue: str, limit: int, beside: Claim | None = None) -> tuple[list[Claim], int]:
        with self._using():
            self._check_lease()
            deadline = time.monotonic() + _ANSWERS_WITHIN
            self._claims.flush()
            if queue not in self._parts:
                return self._claim_from(queue, limit, deadline), self._depth(queue)
            first = beside.turn.project if beside and beside.turn else None
            return self._claim_in_turn(queue, limit, deadline, first), self._depth(queue)

    def _claim_from(self, queue: str, limit: int, deadline: float) -> list[Claim]:
        claims, taken = self._claims, self._take(queue, limit, deadline)
        while not taken and claims.has_more(queue) and self._wait_from < time.monotonic() < deadline:
            taken = self._take(queue, limit, deadline)
        claims.put_back(taken[limit:])
        return list(map(_claim, taken[:limit]))

    def _claim_in_turn(self, queue: str, limit: int, deadline: float, first: str | None) -> list[Claim]:
        """The project that has used least gives all that it can, since its tasks may share a batch."""
        for (account, label), cost in self.meter.collect().items():
            if account in self._turns:
                self._turns[account].charge(label, cost)
        turns, estimate = self._turns.setdefault(queue, Turns()), self.meter.estimate(queue)
        parts = self._parts[queue]
        waiting = {label: name for label, name in {"": queue, **parts}.items() if self._claims.has_more(name)}
        self._parts[queue] = {label: name for label, name in waiting.items() if label}
        found: list[Claim] = []
        try:
            while waiting and len(found) < limit:
                label = first if first is not None and first in waiting else turns.next(waiting)
                for claim in self._claim_from(waiting.pop(label), limit - len(found), deadline):
                    claim.turn = Turn(queue, label, estimate)
                    turns.charge(label, estimate)
                    found.append(claim)
        except BaseException:
            self._claims.put_back([claim.receipt for claim in found])
            raise
        if not self._depth(queue):
            del self._turns[queue]
        return found

    def _take(self, queue: str, limit: int, deadline: float) -> list[Held]:
        """It waits for what is in doubt, since a claim that finds nothing can cost a model its turn."""
        claims = self._claims
        taken = claims.awaited[queue] = claims.take(queue, limit)
        try:
            self._tend()
            if time.monotonic() >= self._wait_from and not self._tended.wait_for(
                lambda: not claims.unsettled(queue) or not self._attached, deadline - time.monotonic()
            ):
                self._wait_from = time.monotonic() + 4 * _ANSWERS_WITHIN  # other queues need their turns
            with self._using():
                return sorted(taken, key=lambda held: held.source == queue)  # the front's first
        except BaseException:
            claims.put_back(taken)
            raise
        finally:
            del claims.awaited[queue]

    def _live(self, claims: Iterable[Claim]) -> list[Held]:
        """Not those that were ended already, or lost with the lease."""
        held = self._claims.unacked.held
        return [claim.receipt for claim in claims if claim.receipt in held and not claim.receipt.ending]

    def holds(self, claim: Claim) -> bool:
        with self._lock:
            return bool(self._live([claim]))

    def may_be_elsewhere(self, claims: Iterable[Claim]) -> bool:
        return any(claim.receipt.tag is None for claim in claims)

    def mark_started(self, claims: Sequence[Claim]) -> bool:
        """It does without the confirm during an alarm, since only acks can relieve the server then."""

        def confirm() -> None:
            with self._lock:
                confirmed.append(True)
                self._tended.notify()

        def may_start() -> bool:
            return bool(confirmed) or self._publisher.blocked

        confirmed: list[bool] = []
        with self._using():
            self._check_lease()
            for held in (helds := self._live(claims)):
                self._claims.mark_started(held)
            self._claims.redelivery.record_starts(confirm)
            self._tended.wait_for(lambda: may_start() or not self._attached, _CONFIRM_WITHIN)
            if not may_start():  # a copy could then run beside the original, so that is what goes back
                for held in helds:
                    held.started = False
                return False
        with self._using():
            return sum(held.tag is not None for held in self._live(claims)) == len(claims)

    def ack(self, claim: Claim) -> None:
        with self._lock:
            for held in self._live([claim]):
                self._claims.ack(held)

    def release(self, claims: Sequence[Claim], marks: Mapping[str, Any] | None = None) -> None:
        with self._lock:
            for claim in claims:
                self.charge(claim, 0.0)
            helds = self._live(claims)
            for held in helds:  # one that is on record as started gets a copy, with a key of its own
                held.started &= held.tag is not None
                messages.headers_of(held.raw).pop(headers.STARTED, None)
            if marks is None:
                self._claims.put_back(helds)
                return
            for held in helds:
                self._claims.to_front(held, {**marks, names.REDELIVERED: True})

    def delay(self, claim: Claim, seconds: float) -> None:
        with self._lock:
            self.charge(claim, 0.0)
            for held in self._live([claim]):
                self._claims.delay(held, time.time() + seconds, messages.next_key(held.raw))

    def move(self, claim: Claim, queue: str, added: Mapping[str, Any]) -> None:
        with self._lock:
            self.charge(claim, 0.0)
            for held in self._live([claim]):
                message = messages.copy(held.raw, added)
                project = label_of(messages.headers_of(message).get(headers.PROJECT))
                self._claims.replace(
                    held, message, names.project_queue(queue, project, self._settings.projects)
                )

    def dead_letter(self, claim: Claim, letter: DeadLetter) -> None:
        with self._lock:
            for held in self._live([claim]):
                message = messages.as_dead_letter(held.raw, letter, self._settings.dead_letter_ttl)
                self._claims.replace(held, message, names.DEAD)

    def flush(self) -> None:
        with self._using():
            self._claims.flush()

    def publish(self, topic: str, notice: Any) -> None:
        with self._lock:
            self._peers.publish(topic, notice)

    def register_load(self, model: str) -> bool:
        with self._using() as link:
            if self._peers.heard_at and model not in self._loading:
                if not (unlock := link.lock(names.LOADING + model)):
                    return False
                self._loading[model] = (time.monotonic() + _LOAD_NOTICE, unlock)
            return True

    def upkeep(self) -> list[Claim]:
        """Only messages that must not run again: the rest have been put back already."""
        with self._using():
            self._check_lease()
            condemned, self._claims.condemned = self._claims.condemned, []
            return list(map(_claim, condemned))

    def close(self) -> None:
        try:
            if self._started:
                self._hand_back()
        finally:
            with self._lock:
                if self._link:
                    self._link.close()
                self._bell.close()
                self._ringer.close()

    def _hand_back(self) -> None:
        with self._lock:
            with contextlib.suppress(BrokerUnavailable), self._using():
                self._claims.leave()
            self._peers.leave()
            say_farewell(self._link, self._peers.name)
            patience = self._settings.lease / 3 if self._attached else 0
        self._publisher.stop(patience)
        self.flush()


def _claim(held: Held) -> Claim:
    queue, held.claimed = names.shared_queue(held.queue), True
    return Claim(queue, messages.for_celery(held.raw, queue), held)
