"""Taking chosen messages out of their queues.

RabbitMQ shows a message only by delivering it, and one that is given back looks like a lost worker's. So
each of the others is copied to where it keeps its place, and acked once the copy is confirmed.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any

from ...errors import BrokerUnavailable
from ..base import Claim
from ..shapes import read_json
from . import messages, names
from .connection import Connection

_PAGE = 500
_PAGE_BYTES = 4_000_000


class Removal:
    def __init__(self, app: Any, link: Connection, wanted: Callable[[Claim], bool]) -> None:
        self._app, self._link, self._wanted = app, link, wanted
        self._unacked = False  # since this part of a queue was begun, a message has been left to go back

    def pages(self, parts: Collection[str]) -> Generator[list[Claim]]:
        """`parts` are RabbitMQ's queues that can hold what is wanted, fronts aside."""
        link = self._link
        try:
            with link.using():
                self._channel = link.channel()
            yield from self._delayed()
            for part in parts:
                self._unacked, front = False, names.FRONT + part
                yield from self._sift(front, front)
                yield from self._sift(part, front if "." in part else part)  # Celery reads no front
            yield from self._delayed()  # for those that workers have parked meanwhile
        finally:
            with contextlib.suppress(BrokerUnavailable), link.using():
                self._channel.close()

    def _delayed(self) -> Iterator[list[Claim]]:
        """Shortest first: workers pass a message from one delay to a shorter one."""
        for source in (names.DUE, *(f"{names.DELAY}{each}" for each in names.DELAYS)):
            yield from self._sift(source, names.DUE)

    def _sift(self, source: str, target: str) -> Iterator[list[Claim]]:
        link, count = self._link, 4
        with link.using():
            left = link.depth(source) or 0
        while left > 0:
            with link.using():
                taken, _ = link.take(self._channel, source, min(left, count))
                found, others = [], []
                for raw in taken:
                    queue = names.shared_queue(_home(raw, source))
                    claim = Claim(queue, messages.for_celery(raw, queue), raw)
                    if self._wanted(claim):
                        found.append(claim)
                    elif raw.delivery_info["redelivered"] and target != names.DUE:
                        self._unacked = True  # it may be running, and workers must see that it may
                    else:
                        others.append(raw)
                self._copy(others, source if self._unacked else target)
            if found:
                yield found
            with link.using():
                for claim in found:
                    self._channel.basic_ack(claim.receipt.delivery_tag)
            size = sum(len(raw.body or "") for raw in taken)
            left = left - len(taken) if taken else 0
            count = max(1, min(4 * count, _PAGE, _PAGE_BYTES * len(taken) // (size + 1)))

    def _copy(self, raws: list[Any], queue: str) -> None:
        if not raws:
            return
        link, receipts = self._link, []
        link.declare(queue, names.arguments(self._app, queue))
        time.sleep(link.unsafe_for(queue))
        for raw in raws:
            kept = {names.COPY: messages.key_of(raw)}
            if parked := messages.headers_of(raw).get(names.PARKED):
                kept[names.PARKED] = parked
            receipts.append(link.publish(messages.copy(raw, kept), queue))
        for receipt, raw in zip(receipts, raws, strict=True):
            link.confirm(receipt)
            self._channel.basic_ack(raw.delivery_tag)
        link.tell({"ring": [queue]})


def _home(raw: Any, source: str) -> str:
    parked = read_json(messages.headers_of(raw).get(names.PARKED), [(str, float)])
    return str(parked[0]) if parked else source
