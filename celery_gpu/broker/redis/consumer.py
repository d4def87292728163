"""Claims under a lease.

A worker's claims are one hash, under a name that only it uses, so no other worker can ack them and
Celery's visibility timeout never sees them. One lease covers them all.
"""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from celery import Celery

from ...core import headers
from ...core.settings import Settings
from ...errors import BrokerUnavailable
from .. import aside
from ..base import Changes, Claim, Consumer, LeaseLost
from ..dead_letter import DeadLetter
from ..turns import Meter, Turn
from .admin import RedisAdmin, encode_letter
from .connection import Connection
from .leases import Leases, new_worker_id
from .messages import read_message, with_turn
from .watch import Watch

logger = logging.getLogger(__name__)

_TOMBSTONE_SECONDS = 30 * 86400
_LOAD_NOTICE_MS = 100  # long enough for a worker's notice to reach the others
_SERIALS_PER_SWEEP = 1_000_000
_WORKERS_PER_SWEEP = 8


class RedisConsumer(Consumer):
    _watch: Watch

    def __init__(self, app: Celery, settings: Settings) -> None:
        self._settings = settings
        self._admin = RedisAdmin(app, settings)
        self._worker, self._leases = new_worker_id(settings.lease), Leases(settings.lease)
        self.meter = Meter(settings.projects)
        self._serial = 0
        self._held: set[bytes] = set()
        self._acks: list[bytes] = []
        self._endings: list[tuple[str, bytes, bytes | str, float]] = []
        self._touched: set[str] = set()
        self._published: dict[str, str] = {}
        self._in_touch_since = self._upkept_at = 0.0
        self._closed = threading.Event()
        self._renewer: threading.Thread | None = None

    def connect(self, queues: Iterable[str]) -> None:
        self._disconnect()
        self._link = self._admin.link
        self._watch = Watch(self._admin, self._settings.lanes, queues)
        self._in_touch_since = self._upkept_at = time.monotonic()
        if not self._renewer:
            if policy := self._admin.can_drop_queues():
                logger.warning(
                    "Redis has maxmemory-policy %s, so when its memory is full it may delete queues, "
                    "and their tasks are lost. Set maxmemory-policy to noeviction.",
                    policy,
                )
            self._renewer = threading.Thread(target=self._keep_renewing, name="gpu-lease", daemon=True)
            self._renewer.start()
        self._check_in()

    def fileno(self) -> int | None:
        return self._watch.fileno()

    def due_at(self) -> float:
        return self._watch.due_at()

    def changes(self) -> Changes:
        return self._watch.changes(self._worker)

    def claim(self, queue: str, limit: int, beside: Claim | None = None) -> tuple[list[Claim], int]:
        if self._endings:
            self.flush()
        if self.meter.owed:
            self._pay()
        server = self._link.server
        lists, estimate = server.lists(queue), self.meter.estimate(queue)
        serial, self._serial = self._serial, self._serial + limit
        keys = [server.key("claims", self._worker), server.key("swept", self._worker), *lists]
        first = beside.turn.project if beside and beside.turn else "@"
        reply = self._link.script("claim", keys, serial, limit, estimate, first, *self._acks)
        if reply is None:
            raise self._start_afresh()
        self._acks.clear()
        depth, runs, *texts = reply
        if texts:
            self._watch.expect_echo(queue, depth)
        claims: list[Claim] = []
        for number, project, count in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
            key = lists[number].encode()
            for at in range(len(claims), len(claims) + count):
                claims.append(self._hold(queue, b"%d %b" % (serial + at, key), texts[at]))
                if project is not None:
                    claims[at].turn = Turn(lists[number], project.decode(), estimate)
        return claims, depth

    def _hold(self, queue: str, receipt: bytes, raw: bytes) -> Claim:
        self._held.add(receipt)
        return Claim(queue, read_message(raw), (receipt, raw))

    def _pay(self) -> None:
        owed = self.meter.collect()
        words = (word for (_, project), cost in owed.items() for word in (project, cost))
        self._link.script("charge", [key for key, _ in owed], *words)

    def holds(self, claim: Claim) -> bool:
        return claim.receipt[0] in self._held

    def mark_started(self, claims: Sequence[Claim]) -> bool:
        for claim in claims:
            claim.started = True
            self._endings.append(("keep", claim.receipt[0], _marked(claim, {headers.STARTED: True}), 0))
        self.flush()
        key = self._admin.key("claims", self._worker)  # a lost lease takes all of its claims at once
        return all(map(self.holds, claims)) and bool(self._link.call("HEXISTS", key, claims[0].receipt[0]))

    def _end(self, claim: Claim) -> bool:
        """False for a claim that was ended already, or lost with the lease."""
        held = claim.receipt[0] in self._held
        self._held.discard(claim.receipt[0])
        return held

    def ack(self, claim: Claim) -> None:
        if self._end(claim):
            self._acks.append(claim.receipt[0])

    def release(self, claims: Sequence[Claim], marks: Mapping[str, Any] | None = None) -> None:
        for claim in reversed(claims):
            if self._end(claim):
                self.charge(claim, 0.0)
                text: str | bytes = claim.receipt[1] if claim.started else ""
                if marks is not None and claim.message:
                    text = _marked(claim, marks, redelivered=True)
                self._endings.append(("release", claim.receipt[0], text, 0))
                self._touched.add(claim.queue)

    def delay(self, claim: Claim, seconds: float) -> None:
        if self._end(claim):
            self.charge(claim, 0.0)
            self._endings.append(("park", claim.receipt[0], "", seconds))

    def move(self, claim: Claim, queue: str, added: Mapping[str, Any]) -> None:
        if self._end(claim):
            self.charge(claim, 0.0)
            receipt, prefix = claim.receipt[0], self._admin.server.prefix
            priority = receipt.partition(b" ")[2].decode().removeprefix(prefix + claim.queue)
            text = f"{prefix}{queue}{priority}\n{_marked(claim, added, routing_key=aside.home(queue))}"
            self._endings.append(("move", receipt, text, int(self._settings.dead_letter_ttl)))
            self._touched.add(queue)

    def dead_letter(self, claim: Claim, letter: DeadLetter) -> None:
        if self._end(claim):
            receipt, raw = claim.receipt
            text = f"{letter.id}\n{encode_letter(letter, raw)}"
            self._endings.append(("bury", receipt, text, self._settings.dead_letter_ttl))

    def flush(self) -> None:
        if self.meter.owed:
            self._pay()
        if not (self._acks or self._endings):
            return
        claims = self._link.server.key("claims", self._worker)
        if self._acks:
            self._link.call("HDEL", claims, *self._acks)
            self._acks.clear()
        if self._endings:
            keys = [claims, self._admin.key("parked"), *self._admin.dead_keys, self._admin.key("moved_to")]
            self._link.script("settle", keys, *(word for ending in self._endings for word in ending))
            # Known now, without waiting for a report or a poll.
            if any(ending[0] == "park" for ending in self._endings):
                self._watch.unpark_at = 0.0
            self._watch.stale_queues |= self._touched
            self._endings, self._touched = [], set()

    def publish(self, topic: str, notice: Any) -> None:
        self._published[topic] = json.dumps(notice)
        self._post(topic)

    def _post(self, topic: str) -> None:
        key = self._admin.key("notice", self._worker, topic)
        self._link.post("post", [key], self._published[topic], int(self._settings.lease * 1000))

    def register_load(self, model: str) -> bool:
        key = self._admin.key("loading", model)
        if self._link.attempt("SET", key, self._worker, "NX", "PX", _LOAD_NOTICE_MS):
            return True
        return self._link.call("GET", key) in (None, self._worker.encode())

    def upkeep(self) -> list[Claim]:
        now, lease = time.monotonic(), self._settings.lease
        if now - self._upkept_at > lease / 2:
            self._in_touch_since = now
        self._watch.check_alive()
        self._check_in()
        self._upkept_at = now
        ends = self._admin.lease_ends()
        ends.pop(self._worker.encode(), None)
        over = self._leases.over(ends, self._admin.now(), now)
        # After an outage every lease looks old. Their owners get time to renew.
        if time.monotonic() - now > lease / 4:
            self._in_touch_since = time.monotonic()
        return self._sweep(over) if now - self._in_touch_since >= lease / 2 else []

    def _check_in(self) -> None:
        if not self._renew(self._link):
            raise self._start_afresh()
        self.flush()
        # Claims whose reply never arrived.
        receipts = self._link.call("HKEYS", self._admin.key("claims", self._worker))
        for receipt in sorted(set(receipts) - self._held, key=lambda r: -int(r.split()[0])):
            self._endings.append(("release", receipt, "", 0))
            self._touched.add(self._queue_of(receipt))
        self.flush()
        for topic in self._published:
            self._post(topic)

    def _sweep(self, over: Sequence[tuple[bytes, bytes]]) -> list[Claim]:
        key = self._admin.key
        serial, self._serial = self._serial, self._serial + _SERIALS_PER_SWEEP
        keys = [key("leases"), key("claims", self._worker), *self._admin.dead_keys]
        leases = [word for lease in over[:_WORKERS_PER_SWEEP] for word in lease]
        taken = self._link.script(
            "sweep", keys, key("claims", ""), key("swept", ""), serial, _TOMBSTONE_SECONDS, *leases
        )
        pairs = zip(taken[::2], taken[1::2], strict=True)
        return [self._hold(self._queue_of(receipt), receipt, raw) for receipt, raw in pairs]

    def _queue_of(self, receipt: bytes) -> str:
        return self._link.server.without_priority(receipt.partition(b" ")[2])

    def _renew(self, link: Connection) -> bool:
        key, worker = link.server.key, self._worker
        return bool(link.script("renew", [key("leases"), key("swept", worker)], worker, self._settings.lease))

    def _keep_renewing(self) -> None:
        """On its own thread, so that a slow signal handler or driver call can't cost the lease."""
        link = None
        while not self._closed.wait(self._settings.lease / 6):
            try:
                link = link or Connection(self._admin.server)
                self._renew(link)
            except BrokerUnavailable:
                if link:
                    link.close()
                link = None
        if link:
            link.close()

    def _start_afresh(self) -> LeaseLost:
        self._worker = new_worker_id(self._settings.lease)
        self._held, self._acks, self._endings = set(), [], []
        return LeaseLost("This worker was out of touch for longer than its lease (gpu_lease).")

    def close(self) -> None:
        self._closed.set()
        try:
            if self._renewer:
                self._renewer.join()
                self._held.clear()
                with contextlib.suppress(LeaseLost):
                    self._check_in()
                key = self._admin.key
                self._link.call(
                    "DEL", *(key("notice", self._worker, topic) for topic in ("", *self._published))
                )
                self._link.call("ZREM", key("leases"), self._worker)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        if hasattr(self, "_watch"):
            self._watch.close()
        self._admin.close()


def _marked(claim: Claim, marks: Mapping[str, Any], **delivery_info: Any) -> str:
    raw = claim.receipt[1]
    try:
        envelope = json.loads(raw)
        envelope["headers"] = {**(envelope.get("headers") or {}), **marks}
        with contextlib.suppress(KeyError, AttributeError):  # in one that will be given up
            envelope["properties"].setdefault("delivery_info", {}).update(delivery_info)
        return json.dumps(with_turn(envelope))
    except RecursionError:  # JSON can be too deep to write, though not to read. This form will be given up.
        texts = {name: value for name, value in claim.message.headers.items() if isinstance(value, str)}
        return json.dumps({"headers": texts, "original": raw.decode(errors="replace")})
