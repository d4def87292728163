"""Finding out whether a message is running or done elsewhere. The caller holds the consumer's lock."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..shapes import read_json
from . import names
from .channels import as_json
from .connection import Connection
from .peers import Peers
from .publisher import Publisher
from .unacked import DONE, DOUBTING, RELEASED, RUNNING, Doubt, Held, Unacked

logger = logging.getLogger(__name__)

_ASK_EVERY = _RECORD_EVERY = 0.25


class Redelivery:
    def __init__(self, unacked: Unacked, peers: Peers, publisher: Publisher, lease: float) -> None:
        self.open: dict[Held, Doubt] = {}
        self.lease_lost = False
        self._unacked, self._peers, self._publisher, self._lease = unacked, peers, publisher, lease
        self.started: set[str] = set()  # keys, as last read
        self._unrecorded: list[str] = []
        self._own_started: list[Held] = []
        self._read_after = -1  # how many workers had been lost when the record was last read
        self._attached_at = self._ask_at = self._record_at = self._repeat_at = 0.0

    def attach(self) -> None:
        self._attached_at, self._read_after = time.monotonic(), -1

    def undecided(self, queue: str) -> int:
        return sum(held.queue == queue and not doubt.vouched_for for held, doubt in self.open.items())

    # The record of acks. A classic queue keeps them in memory, so a crash of the server brings their
    # messages back, perhaps when no worker that remembers them is left.

    def note_ack(self, held: Held) -> None:
        if held.source != names.DUE:
            self._unrecorded.append(held.key)

    def note_start(self, held: Held) -> None:
        """An unacked message can't be changed, so there is a record of these too."""
        self._own_started.append(held)
        self._repeat_at = 0.0

    def record_starts(self, then: Callable[[], None] = lambda: None) -> None:
        self._repeat_at = time.monotonic() + self._lease / 6
        self._own_started = [held for held in self._own_started if held in self._unacked.held]
        self._publisher.send(as_json([held.key for held in self._own_started]), names.STARTED, then)

    def record(self, *, now: bool = False) -> None:
        if self._own_started and time.monotonic() >= self._repeat_at:  # again, since it keeps only the latest
            self.record_starts()
        if self._unrecorded and (now or time.monotonic() >= self._record_at):
            self._publisher.send(as_json(self._unrecorded), names.ACKED, lambda: None)
            self._unrecorded, self._record_at = [], time.monotonic() + _RECORD_EVERY

    def _read_record(self, link: Connection) -> bool:
        """False while another worker is reading it, unless that one seems to be stuck."""
        losses = self._peers.losses
        if (
            self._read_after < losses
            and (done := _read_keys(link, names.ACKED)) is not None
            and (started := _read_keys(link, names.STARTED)) is not None
        ):
            self._read_after, self.started = losses, set(started)
            self.on_done(done)
        waited = time.monotonic() - min(doubt.since for doubt in self.open.values())
        return self._read_after == losses or waited > self._lease

    # What the others say

    def on_done(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._unacked.remember(key, DONE)

    def on_ask(self, worker: str, keys: Sequence[str]) -> dict[str, str | None]:
        verdicts = self._unacked.verdicts(keys)
        for doubt in self._about(verdicts):
            if self._peers.name > worker:
                doubt.answered.discard(worker)  # it had no twin when it answered
            elif verdicts[doubt.held.key] not in (RUNNING, DONE):
                verdicts[doubt.held.key] = DOUBTING
        return verdicts

    def on_answer(self, worker: str, verdicts: Mapping[str, str | None]) -> None:
        self.on_done([key for key, verdict in verdicts.items() if verdict == DONE])
        for doubt in self._about(verdicts):
            if (verdict := verdicts[doubt.held.key]) in (RUNNING, DOUBTING):
                doubt.since, doubt.vouched_for = time.monotonic(), True
                doubt.answered.discard(worker)
            else:
                doubt.answered.add(worker)
                doubt.released |= verdict == RELEASED
        for key, held in self._unacked.detached.items():
            self.lease_lost |= verdicts.get(key) in (RUNNING, DONE) and not held.ending

    def _about(self, keys: Mapping[str, object]) -> list[Doubt]:
        return [doubt for held, doubt in self.open.items() if held.key in keys]

    def settled(self, link: Connection) -> Iterator[Doubt]:
        """Those that are done, or that no live worker has. The caller acks or holds each before the next."""
        if not self.open:
            return
        informed = self._read_record(link)
        now, peers, running = time.monotonic(), self._peers, self._unacked.keys()
        early = now - self._attached_at < self._lease / 12  # others are reconnecting too
        for held, doubt in list(self.open.items()):
            if held.key in running:
                doubt.since, doubt.vouched_for = now, True
                continue
            if not self._unacked.is_done(held.key):
                silent = peers.heard_at.keys() - doubt.answered
                awaited = silent and now - doubt.since < self._lease / 3
                if not informed or awaited or (early and held.raw.delivery_info["redelivered"]):
                    continue
                for worker in silent:
                    logger.warning("A worker was lost. Its GPU tasks go back to their queues.")
                    peers.lose(worker)
                if silent:
                    return  # until the record has shown what they had finished
            running.add(held.key)
            yield self.open.pop(held)

    def ask(self) -> None:
        """Also about this worker's own tasks, for a lease after it has reconnected."""
        now = time.monotonic()
        query_channel = [doubt for doubt in self.open.values() if now - doubt.asked_at > _ASK_EVERY]
        for doubt in query_channel:
            doubt.asked_at = now
        keys = [doubt.held.key for doubt in query_channel]
        if self._ask_at < now < self._attached_at + self._lease:
            keys += self._unacked.detached
            self._ask_at = now + _ASK_EVERY
        if keys:
            self._peers.tell({"ask": keys})


def _read_keys(link: Connection, queue: str) -> list[str] | None:
    bodies = link.read_all(queue)
    return None if bodies is None else [key for body in bodies for key in read_json(body, [str]) or ()]
