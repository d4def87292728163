"""All that a worker publishes, from a thread and a connection of their own.

A server that is short of memory or disk stops reading from every connection that publishes. Only
acks can relieve it, so the connection that claims must never publish.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from amqp.exceptions import AccessRefused, PreconditionFailed

from ...errors import BrokerUnavailable
from . import names
from .channels import QUORUM_SETTLES, Channels, Receipt
from .connection import Connection, Server

logger = logging.getLogger(__name__)

_RETRY_EVERY = 0.1
_MOST_UNCONFIRMED = 1024
_CONFIRM_WITHIN = 5.0  # doubled each time that a connection is given up
_NEW_FOR = QUORUM_SETTLES + 0.5  # a queue is announced just before it is created
_REFUSALS_FOR = 15.0
_AVOID_FOR = 300.0
_UNWATCHED = (names.DELAY, names.DEAD, names.ACKED, names.STARTED)


class Outgoing(NamedTuple):
    message: Any
    queue: str
    then: Callable[[], None]  # once the server has confirmed it


@dataclass(slots=True)
class _Queue:
    """What is known of one queue that is published to."""

    new_until: float = 0.0  # another worker may still be creating it
    refused_since: float | None = None
    avoided_until: float = 0.0  # its messages go to a stand-in meanwhile
    # A queue with no leader blocks the channel that publishes to it, so each is first tried on its own.
    trial: Channels | None = None
    proven: bool = False  # it has confirmed a message on this connection


class Publisher:
    def __init__(self, app: Any, server: Server) -> None:
        self._link: Connection | None = None
        self._app, self._server = app, server
        self._outgoing: deque[Outgoing] = deque()
        self._sent: list[tuple[Outgoing, Receipt, float]] = []
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._patience = _CONFIRM_WITHIN
        self._complained_at: dict[str, float] = {}
        self._news: deque[tuple[dict[str, Any], str]] = deque(maxlen=1000)
        self._to_meet: deque[str] = deque()
        self._wake = threading.Event()
        self._stop_at = float("inf")
        self._thread = threading.Thread(target=self._run, name="gpu-post", daemon=True)

    @property
    def blocked(self) -> bool:
        """By a memory or disk alarm."""
        return bool((link := self._link) and link.blocked and not link.broken)

    def start(self) -> None:
        self._thread.start()

    def send(self, message: Any, queue: str, then: Callable[[], None]) -> None:
        self._outgoing.append(Outgoing(message, queue, then))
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
        for queue in queues:
            if queue.startswith((names.FRONT, names.DELAY, names.DEAD)):
                self._queues[queue].new_until = time.monotonic() + _NEW_FOR

    def stop(self, timeout: float) -> None:
        self._stop_at = time.monotonic() + timeout
        self._wake.set()
        self._thread.join(timeout + 0.5)

    def _run(self) -> None:
        link: Connection | None = None
        while time.monotonic() < self._stop_at:
            stopping = self._stop_at < float("inf")
            try:
                self._link = link = link if link and not link.broken else self._server.connect()
                link.patience = self._patience
                with link.using():
                    self._work(link)
            except BrokerUnavailable as error:
                self._outgoing.extendleft(reversed([outgoing for outgoing, _, _ in self._sent]))
                self._sent = []
                for known in list(self._queues.values()):
                    known.trial, known.proven = None, False
                if self._outgoing:
                    self._complain(str(error))
                time.sleep(_RETRY_EVERY)
            if stopping and not (self._outgoing or self._sent):
                break
            if not (self._outgoing or self._sent or self._news or self._to_meet):
                self._wake.wait(0.25)
                self._wake.clear()
        if link:
            link.close()

    def _work(self, link: Connection) -> None:
        while self._news:
            link.tell(*self._news.popleft())
        self._publish(link)
        link.drain(0.005 if self._sent or self._outgoing else 0)
        link.beat()
        self._follow_up(link)
        if self._to_meet and not self._outgoing:
            self._meet_next(link)

    def _publish(self, link: Connection) -> None:
        early: list[Outgoing] = []
        waiting: set[str] = set()
        try:
            for _ in range(len(self._outgoing)):
                if len(self._sent) >= _MOST_UNCONFIRMED:
                    break
                queue, now = self._outgoing[0].queue, time.monotonic()
                while now < (known := self._queues[queue]).avoided_until:
                    queue = names.stand_in(queue)
                link.declare(queue, names.arguments(self._app, queue))
                new = link.unsafe_for(queue) or now < known.new_until
                if new or queue in waiting or known.trial:
                    waiting.add(queue)
                    early.append(self._outgoing.popleft())
                    continue
                known.trial = None if known.proven else link.aside()
                receipt = (known.trial or link).publish(self._outgoing[0].message, queue)
                self._sent.append((self._outgoing.popleft(), receipt, time.monotonic()))
        finally:
            self._outgoing.extendleft(reversed(early))

    def _follow_up(self, link: Connection) -> None:
        sent, self._sent, now = self._sent, [], time.monotonic()
        arrived, again = set(), []
        for outgoing, receipt, since in sent:
            queue, known = receipt.queue, self._queues[receipt.queue]
            if receipt.fault:
                self._complain(f"RabbitMQ refuses a message: {receipt.fault}.")
                known.refused_since = known.refused_since or now
                if queue.startswith(names.FRONT) and now - known.refused_since > _REFUSALS_FOR:
                    known.avoided_until = now + _AVOID_FOR
                again.append(outgoing)
            elif receipt.answered:
                known.refused_since, known.proven = None, True
                outgoing.then()
                arrived.add(queue)
            elif known.trial and now - since > self._patience and self._avoid(queue):
                again.append(outgoing)
            else:
                self._sent.append((outgoing, receipt, now if link.blocked else since))
        self._outgoing.extendleft(reversed(again))
        for known in (self._queues[each.queue] for _, each, _ in sent if each.answered or each.fault):
            if trial := known.trial:
                known.trial = None
                trial.confirm_channel.close()
        if to_wake := [queue for queue in arrived if not queue.startswith(_UNWATCHED)]:
            link.tell({"ring": to_wake})
        if any(
            now - since > self._patience and self._queues[each.queue].proven for _, each, since in self._sent
        ):
            self._patience *= 2
            raise TimeoutError("it has stopped confirming messages")
        if arrived:
            self._patience = _CONFIRM_WITHIN
        if again:
            time.sleep(_RETRY_EVERY)

    def _avoid(self, queue: str) -> bool:
        """As when the server crashed while creating a quorum queue. False if no other will do."""
        self._complain(f"The queue {queue} has no leader. Delete it, and it will be made again.")
        if names.stand_in(queue) == queue:
            return False
        known = self._queues[queue]
        known.avoided_until, known.trial = time.monotonic() + _AVOID_FOR, None
        return True

    def _complain(self, text: str) -> None:
        if time.monotonic() - self._complained_at.get(text, -_AVOID_FOR) >= _AVOID_FOR:
            self._complained_at[text] = time.monotonic()
            logger.warning("%s Tasks that this worker puts back may be late.", text)

    def _meet_next(self, link: Connection) -> None:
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
