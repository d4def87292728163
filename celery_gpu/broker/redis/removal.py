"""Taking chosen messages out of their lists, while senders and workers go on using them.

They are held under a lease like a worker's until they have been dealt with, so a crash here loses none.
"""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Generator, Iterator

from ...errors import BrokerUnavailable
from ..base import Claim
from .connection import Connection
from .leases import new_worker_id
from .messages import read_message
from .peek import step_after

_LEASE = 60.0
_PAGE = 1000
_MOST_PASSES = 8  # since a sender may never stop


class Removal:
    """With `keep`, it only reads."""

    def __init__(self, link: Connection, wanted: Callable[[Claim], bool], keep: bool) -> None:
        self._link, self._server, self._wanted, self._keep = link, link.server, wanted, keep
        self._id = new_worker_id(_LEASE)
        self._claims = self._server.key("claims", self._id)

    def pages(self, queues: Collection[str], projects: Collection[str]) -> Generator[list[Claim]]:
        """Workers park messages, and another removal shifts them, so it looks until it finds no more."""
        try:
            for _ in range(1 if self._keep else _MOST_PASSES):
                page = None
                for page in self._pass(queues, projects):
                    yield page
                if not page:
                    return
        finally:
            self._end()

    def _pass(self, queues: Collection[str], projects: Collection[str]) -> Iterator[list[Claim]]:
        yield from self._parked()  # first, since they move on to their queues
        for key, waiting in self._link.waiting(queues).items():
            for label in waiting:
                if not projects or label in ("", *projects):
                    yield from self._queued(key, label)
        if not self._keep:
            yield from self._parked()

    def _renew(self) -> None:
        keys = [self._server.key("leases"), self._server.key("swept", self._id)]
        if not self._link.script("renew", keys, self._id, _LEASE):
            raise BrokerUnavailable(f"Cancelling stood still for over {_LEASE:g} s. Start it again.")

    def _hold(self, claims: list[Claim]) -> Iterator[list[Claim]]:
        if claims:
            yield claims
            self._link.call("DEL", self._claims)

    def _parked(self) -> Iterator[list[Claim]]:
        parked, cursor = self._server.key("parked"), None
        while cursor != b"0":
            cursor, flat = self._link.call("ZSCAN", parked, cursor or 0, "COUNT", 200)
            found = []
            for entry in flat[::2]:
                key, _, raw = entry.partition(b"\n")
                queue = self._server.without_priority(key)
                if self._wanted(claim := Claim(queue, read_message(raw), entry)):
                    found.append(claim)
            if found and not self._keep:
                self._renew()
                entries = (claim.receipt for claim in found)
                found = [
                    found[at] for at in self._link.script("remove_parked", [self._claims, parked], *entries)
                ]
            yield from self._hold(found)

    def _queued(self, key: str, project: str) -> Iterator[list[Claim]]:
        """From the back: new messages then make it read some twice, but claims make it miss none."""
        queue, at, count = self._server.without_priority(key.encode()), 0, 4
        while texts := self._link.call("LRANGE", self._server.list_of(key, project), at, at + count - 1):
            found = [claim for raw in texts if self._wanted(claim := Claim(queue, read_message(raw), raw))]
            if found and not self._keep:
                self._renew()
                chosen = {_digest(claim.receipt): claim for claim in found}
                taken = self._link.script("remove", [self._claims, key], project, at, at + count - 1, *chosen)
                found = [chosen[digest] for digest in taken]
                at -= len(found)
            yield from self._hold(found)
            at, count = max(0, at + len(texts)), min(_PAGE, step_after(len(texts), sum(map(len, texts))))

    def _end(self) -> None:
        """A page that was not dealt with goes back. Failing that, a worker takes it when the lease ends."""
        with contextlib.suppress(BrokerUnavailable), contextlib.closing(Connection(self._server)) as link:
            receipts = sorted(link.call("HKEYS", self._claims), key=lambda each: -int(each.split()[0]))
            link.script("settle", [self._claims], *(word for r in receipts for word in ("release", r, "", 0)))
            link.call("ZREM", self._server.key("leases"), self._id)


def _digest(raw: bytes) -> bytes:
    return hashlib.sha1(raw, usedforsecurity=False).hexdigest().encode()
