"""Learning what has changed in Redis: by client tracking, or by polling where that is refused."""

import logging
import math
import time
from collections.abc import Iterable

from ...core.lanes import Lanes
from ...errors import BrokerUnavailable
from .. import notices
from ..base import Changes
from . import revokes
from .admin import RedisAdmin
from .connection import Connection

logger = logging.getLogger(__name__)

_TOPICS = notices.FOR_WORKERS
_POLL_EVERY = 0.05
_ECHO_PAUSE = 0.002
_GUESS_FOR = 1.0
_SCAN_EVERY = 5.0


class Watch:
    """Lives as long as one connection. Only what has changed is read, however many queues there are."""

    def __init__(self, admin: RedisAdmin, lanes: Lanes, queues: Iterable[str]) -> None:
        self._admin, self._server = admin, admin.link.server
        self._queues = set(queues)
        self._notices: set[tuple[str, str]] = set()
        self.stale_queues: set[str] = set()
        self._stale_notices: set[tuple[str, str]] = set()
        self._echoes: set[str] = set()
        self._put_off: set[str] = set()
        self._put_off_until = math.inf
        self._emptied: tuple[str, float] = "", 0.0  # by this worker's latest claim, and when
        self.unpark_at = 0.0
        self._poll_at = self._scan_at = 0.0
        self._cursor = b"0"
        self._unanswered = 0
        self._parked_key = self._server.key("parked").encode()
        self._revoked_key = self._server.key("revoked").encode()
        self._revokes_read, self._revokes_stale = b"0", True
        self._notice_prefix = self._server.key("notice", "").encode()
        self._listener = self._listen(lanes)

    def _listen(self, lanes: Lanes) -> Connection | None:
        listener = Connection(self._server)
        prefixes = [
            *(f"{self._server.prefix}{lane}." for lane in lanes),
            self._server.key("project", ""),
            self._parked_key,
            self._revoked_key,
            self._notice_prefix,
        ]
        options = [word for prefix in prefixes for word in ("PREFIX", prefix)]
        try:
            if (
                (client := listener.attempt("CLIENT", "ID"))
                and listener.attempt("SUBSCRIBE", "__redis__:invalidate")
                and self._admin.link.attempt(
                    "CLIENT", "TRACKING", "ON", "REDIRECT", client, "BCAST", *options
                )
            ):
                return listener
        except BrokerUnavailable:
            listener.close()
            raise
        listener.close()
        logger.info("Redis refuses client tracking, so queues are polled every %d ms.", _POLL_EVERY * 1000)
        return None

    def fileno(self) -> int | None:
        return self._listener.fileno() if self._listener else None

    def due_at(self) -> float:
        return (
            0.0
            if self.stale_queues
            else min(self.unpark_at, self._poll_at, self._scan_at, self._put_off_until)
        )

    def check_alive(self) -> None:
        """A connection that only listens would never notice that it was cut."""
        if self._listener:
            self._unanswered += 1
            if self._unanswered > 3:
                raise self._server.unavailable(TimeoutError("no answer to a ping"))
            self._listener.send("PING")

    def changes(self, own: str) -> Changes:
        """Without the notices of the worker `own`."""
        now, was_stale = time.monotonic(), set(self.stale_queues)
        while self._listener and self._listener.has_input():
            self._unanswered = 0
            kind, *_, keys = self._listener.read()
            if kind == b"message":
                self._note(keys)
        guessed = self._guess(self.stale_queues - was_stale, now)
        if now >= self._poll_at:
            self._notices |= {(worker, topic) for worker in self._admin.workers() for topic in _TOPICS}
            self._stale_notices |= self._notices
            self.stale_queues |= self._queues
            self.unpark_at, self._revokes_stale = 0.0, True
        if now >= self._put_off_until:
            self.stale_queues |= self._put_off
            self._put_off, self._put_off_until = set(), math.inf
        if now >= self._scan_at:
            self._cursor, found = self._admin.scan(self._cursor)
            self.stale_queues |= found
            if self._cursor == b"0":
                self._scan_at = math.inf if self._listener else now + _SCAN_EVERY
        if now >= self.unpark_at:
            seconds, *keys = self._admin.link.script("unpark", [self._server.key("parked")])
            self._note(keys)
            self.unpark_at = math.inf if float(seconds) < 0 else now + float(seconds)
        changes = Changes(
            guessed | (self._admin.depths(self.stale_queues) if self.stale_queues else {}),
            self._admin.read_notices([name for name in self._stale_notices if name[0] != own]),
        )
        if changes.depths.get(self._emptied[0]):
            self._emptied = "", 0.0
        if self._revokes_stale:
            self._revokes_read, changes.revokes = revokes.read_after(self._admin.link, self._revokes_read)
            self._revokes_stale = False
        self._queues |= self.stale_queues
        self._notices -= {name for name, notice in changes.notices.items() if notice is None}
        self.stale_queues, self._stale_notices = set(), set()
        if now >= self._poll_at:
            # With many queues a poll is slow: never spend more than a twentieth of the time on it.
            pause = max(_POLL_EVERY, 20 * min(time.monotonic() - now, 0.05))
            self._poll_at = math.inf if self._listener else now + pause
        return changes

    def _guess(self, changed: set[str], now: float) -> dict[str, int]:
        """A change to a queue just emptied is a new task. Its claim will give the depth, so that can wait."""
        queue, emptied_at = self._emptied
        if queue not in changed or now > emptied_at + _GUESS_FOR:
            return {}
        self.stale_queues.remove(queue)
        self._read_later(queue)
        return {queue: 1}

    def _read_later(self, queue: str) -> None:
        self._put_off.add(queue)
        self._put_off_until = min(self._put_off_until, time.monotonic() + _ECHO_PAUSE)

    def _note(self, keys: list[bytes] | None) -> None:
        if keys is None:  # the database was flushed
            self._poll_at = 0.0
        for key in keys or ():
            if key == self._parked_key:
                self.unpark_at = 0.0
            elif key == self._revoked_key:
                self._revokes_stale = True
            elif key.startswith(self._notice_prefix):
                worker, _, topic = key[len(self._notice_prefix) :].decode(errors="replace").partition(":")
                if topic in _TOPICS:
                    self._notices.add((worker, topic))
                    self._stale_notices.add((worker, topic))
            elif queue := self._server.queue_of(key):
                if queue in self._echoes:
                    self._echoes.remove(queue)
                    self._read_later(queue)
                else:
                    self.stale_queues.add(queue)

    def expect_echo(self, queue: str, left: int) -> None:
        """A claim is reported back as a change. Reading the depth then would only slow the task's start."""
        if self._listener:
            self._echoes.add(queue)
            self._emptied = "" if left else queue, time.monotonic()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
