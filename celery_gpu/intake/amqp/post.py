"""All that a worker publishes, from a thread and a connection of their own.

A server that is short of memory or disk stops reading from every connection that publishes. Only
acks can relieve it, so the connection that claims must never publish.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from amqp.exceptions import AccessRefused, PreconditionFailed

from ...errors import BrokerUnavailable
from . import names
from .link import Link, Server
from .wire import QUORUM_SETTLES, Receipt, Wire

logger = logging.getLogger(__name__)

_RETRY_EVERY = 0.1
_MOST_UNCONFIRMED = 1024
_CONFIRM_WITHIN = 5.0  # doubled each time that a connection is given up
_NEW_FOR = QUORUM_SETTLES + 0.5  # a queue is announced just before it is created
_REFUSALS_FOR = 15.0
_SHUN_FOR = 300.0


class Parcel(NamedTuple):
    message: Any
    queue: str
    then: Callable[[], None]  # once the server has confirmed it


class Post:
    def __init__(self, app: Any, server: Server) -> None:
        self._app, self._server = app, server
        self._parcels: deque[Parcel] = deque()
        self._sent: list[tuple[Parcel, Receipt, float]] = []
        self._shunned: dict[str, float] = {}
        self._refused_at: dict[str, float] = {}
        self._new_until: dict[str, float] = {}
        # A queue with no leader blocks the channel that publishes to it, so each is first tried on its own.
        self._trials: dict[str, Wire] = {}
        self._proven: set[str] = set()
        self._patience = _CONFIRM_WITHIN
        self._complained_at: dict[str, float] = {}
        self._news: deque[tuple[dict[str, Any], str]] = deque(maxlen=1000)
        self._to_meet: deque[str] = deque()
        self._wake = threading.Event()
        self._stop_at = float("inf")
        self._thread = threading.Thread(target=self._run, name="gpu-post", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, message: Any, queue: str, then: Callable[[], None]) -> None:
        self._parcels.append(Parcel(message, queue, then))
        self._wake.set()

    def tell(self, news: dict[str, Any], key: str = names.TO_WORKERS) -> None:
        self._news.append((news, key))
        self._wake.set()

    def meet(self, queues: Iterable[str]) -> None:
        """List these in the catalogue when there is time, for senders that don't have the plugin."""
        self._to_meet.extend(queues)
        self._wake.set()

    def note_new(self, queues: Iterable[str]) -> None:
        """Another worker may be creating these, and they can't be trusted with a task yet."""
        kept = (queue for queue in queues if queue.startswith((names.FRONT, names.DELAY, names.DEAD)))
        self._new_until.update(dict.fromkeys(kept, time.monotonic() + _NEW_FOR))

    def stop(self, timeout: float) -> None:
        self._stop_at = time.monotonic() + timeout
        self._wake.set()
        self._thread.join(timeout + 0.5)

    def _run(self) -> None:
        link: Link | None = None
        while time.monotonic() < self._stop_at:
            stopping = self._stop_at < float("inf")
            try:
                link = link if link and not link.broken else self._server.connect()
                link.patience = self._patience
                with link.using():
                    self._work(link)
            except BrokerUnavailable as error:
                self._parcels.extendleft(reversed([parcel for parcel, _, _ in self._sent]))
                self._sent, self._trials, self._proven = [], {}, set()
                if self._parcels:
                    self._complain(str(error))
                time.sleep(_RETRY_EVERY)
            if stopping and not (self._parcels or self._sent):
                break
            if not (self._parcels or self._sent or self._news or self._to_meet):
                self._wake.wait(0.25)
                self._wake.clear()
        if link:
            link.close()

    def _work(self, link: Link) -> None:
        while self._news:
            link.tell(*self._news.popleft())
        self._publish(link)
        link.drain(0.005 if self._sent or self._parcels else 0)
        link.beat()
        self._follow_up(link)
        if self._to_meet and not self._parcels:
            self._meet_next(link)

    def _publish(self, link: Link) -> None:
        early: list[Parcel] = []
        waiting: set[str] = set()
        try:
            for _ in range(len(self._parcels)):
                if len(self._sent) >= _MOST_UNCONFIRMED:
                    break
                queue, now = self._parcels[0].queue, time.monotonic()
                while now < self._shunned.get(queue, 0):
                    queue = names.stand_in(queue)
                link.declare(queue, names.arguments(self._app, queue))
                new = link.unsafe_for(queue) or now < self._new_until.get(queue, 0)
                if new or queue in waiting or queue in self._trials:
                    waiting.add(queue)
                    early.append(self._parcels.popleft())
                    continue
                wire = link if queue in self._proven else self._trials.setdefault(queue, link.aside())
                receipt = wire.publish(self._parcels[0].message, queue)
                self._sent.append((self._parcels.popleft(), receipt, time.monotonic()))
        finally:
            self._parcels.extendleft(reversed(early))

    def _follow_up(self, link: Link) -> None:
        sent, self._sent, now = self._sent, [], time.monotonic()
        arrived, again = set(), []
        for parcel, receipt, since in sent:
            queue = receipt.queue
            if receipt.fault:
                self._complain(f"RabbitMQ refuses a message: {receipt.fault}.")
                refused_for = now - self._refused_at.setdefault(queue, now)
                if queue.startswith(names.FRONT) and refused_for > _REFUSALS_FOR:
                    self._shunned[queue] = now + _SHUN_FOR
                again.append(parcel)
            elif receipt.answered:
                self._refused_at.pop(queue, None)
                parcel.then()
                arrived.add(queue)
            elif queue in self._trials and now - since > self._patience and self._shun(queue):
                again.append(parcel)
            else:
                self._sent.append((parcel, receipt, now if link.blocked else since))
        self._parcels.extendleft(reversed(again))
        self._proven |= arrived
        for queue in self._trials.keys() & {each.queue for _, each, _ in sent if each.answered or each.fault}:
            self._trials.pop(queue).confirming.close()
        if rung := [
            queue for queue in arrived if not queue.startswith((names.DELAY, names.DEAD, names.ACKED))
        ]:
            link.tell({"ring": rung})
        if any(now - since > self._patience and each.queue in self._proven for _, each, since in self._sent):
            self._patience *= 2
            raise TimeoutError("it has stopped confirming messages")
        if arrived:
            self._patience = _CONFIRM_WITHIN
        if again:
            time.sleep(_RETRY_EVERY)

    def _shun(self, queue: str) -> bool:
        """As when the server crashed while creating a quorum queue. False if no other will do."""
        self._complain(f"The queue {queue} has no leader. Delete it, and it will be made again.")
        if names.stand_in(queue) == queue:
            return False
        self._shunned[queue] = time.monotonic() + _SHUN_FOR
        del self._trials[queue]
        return True

    def _complain(self, text: str) -> None:
        if time.monotonic() - self._complained_at.get(text, -_SHUN_FOR) >= _SHUN_FOR:
            self._complained_at[text] = time.monotonic()
            logger.warning("%s Tasks that this worker puts back may be late.", text)

    def _meet_next(self, link: Link) -> None:
        queue = self._to_meet[0]
        try:
            if link.depth(queue) is not None:
                link.list_queues([queue])
            elif ":" not in queue:  # there may be thousands of variants, so theirs are left to senders
                link.declare(queue, names.arguments(self._app, queue))
                link.tell({"queues": [queue]}, names.NEW_QUEUES)  # the first notice came too soon to poll it
        except (AccessRefused, PreconditionFailed) as error:
            self._complain(f"RabbitMQ refuses to create {queue}: {error}.")
        self._to_meet.popleft()
        if not self._to_meet:
            link.catalogue(compact=True)
