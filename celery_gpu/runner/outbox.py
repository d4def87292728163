"""Results and reports on their way out of a runner.

Results that nothing in this process could look for are written to Redis together. The report, which
lets the worker ack, always follows the write.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from celery import signals, states
from celery.app.trace import task_has_custom
from redis import RedisError

from ..broker.redis.connection import pack
from ..compat.full_redis import HEADROOM
from ..compat.results import collect_results, is_plain_redis, let_wait
from ..compat.tracer import has_receivers
from ..core.torch_memory import torch_memory
from ..hosting import Health
from .protocol import Call, End, Outcome, Report

logger = logging.getLogger(__name__)

_LONGEST_HOLD = 0.01
_MEASURE_EVERY = 0.5
_LARGE = 1 << 20
_SCRIPT = HEADROOM.encode() + (resources.files(__package__) / "store_results.lua").read_bytes()


class _Writer:
    """Holds one Redis backend's results, of the requests whose result may wait."""

    def __init__(self, backend: Any, lock: threading.RLock) -> None:
        self.pending: list[tuple[str, bytes, Any]] = []
        self._backend, self._lock = backend, lock
        self._connection: Any = None
        collect_results(backend, self._collect)

    def _collect(self, task_id: str, key: bytes, value: Any) -> None:
        if len(value) > _LARGE:
            self._write_one(task_id, key, value)
        else:
            with self._lock:
                self.pending.append((task_id, key, value))

    def write(self) -> None:
        failed_before = False
        while self.pending:
            _, keys, values = zip(*self.pending, strict=True)
            try:
                for position in self._store(keys, values):
                    self._write_one(*self.pending[position])
                self.pending = []
            except RedisError as error:
                if failed_before:  # the first may only be a connection that the server closed for idling
                    logger.warning("Results can't be stored yet: %s", error)
                    time.sleep(1)
                failed_before = True

    def _store(self, keys: Sequence[bytes], values: Sequence[Any]) -> Any:
        """On a connection of its own, since the client's layers take longer than the round trip."""
        command = ("EVAL", _SCRIPT, len(keys), *keys, *values, int(self._backend.expires or 0))
        self._connection = self._connection or self._backend.client.connection_pool.get_connection()
        try:
            self._connection.send_packed_command([pack(command)], check_health=False)
            return self._connection.read_response()
        except RedisError:
            self._connection.disconnect()
            raise

    def _write_one(self, task_id: str, key: bytes, value: Any) -> None:
        if self._backend._get_task_meta_for(task_id)["status"] != states.SUCCESS:
            self._backend.set(key, value)


class Outbox:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self.context_corrupt = False
        self.told_waiting = True  # until a call begins
        self._send = send
        self._report = Report()
        self._writers: dict[Any, _Writer] = {}  # by backend
        self._writer_for: dict[str, _Writer | None] = {}  # by task
        self._lock = threading.RLock()
        self._holding = threading.Event()
        self._held_since = self._measured_at = self._room = 0.0
        self._flusher: threading.Thread | None = None

    def expect(self, task: Any, request: Any) -> None:
        """`request` is about to succeed: its result may wait, if nothing is about to look for it."""
        if task.name not in self._writer_for:
            self._writer_for[task.name] = self._choose_writer(task)
        writer = self._writer_for[task.name]
        followed = request.chain or request.callbacks or request.chord
        if writer and not (followed or has_receivers(task, signals.task_success, signals.task_postrun)):
            let_wait(request)

    def _choose_writer(self, task: Any) -> _Writer | None:
        backend = task.backend
        if not is_plain_redis(backend):
            return None
        if task_has_custom(task, "on_success") or task_has_custom(task, "after_return"):
            return None
        with self._lock:
            if backend not in self._writers:
                self._writers[backend] = _Writer(backend, self._lock)
        return self._writers[backend]

    def limit_batches(self, task: str, size: int) -> None:
        with self._lock:
            self._report.batch_limits[task] = size

    def tell_health(self, health: Health | None) -> None:
        with self._lock:
            self._report.health = health

    def tell_waiting(self) -> None:
        """Once for each call, however often it asks for a result."""
        with self._lock:
            if not self.told_waiting:
                self.told_waiting = self._report.waits = True
                self.flush()

    def add(self, call: Call, started: float, outcomes: list[Outcome]) -> None:
        now = time.monotonic()
        with self._lock:
            calls, self._room = self._report.calls, call.room
            calls.append((call.ticket, started, now, outcomes))
            if call.report or self.context_corrupt or outcomes[0][0] is not End.SUCCEEDED:
                self.flush()
            elif len(calls) == 1:
                self._held_since = now
                self._holding.set()
                if not self._flusher:
                    self._flusher = threading.Thread(target=self._flush_when_stuck, daemon=True)
                    self._flusher.start()

    def flush(self) -> None:
        with self._lock:
            report = self._report
            if not (report.calls or report.waits):
                return
            for writer in self._writers.values():
                writer.write()
            for _, started, ended, _ in report.calls[-1:]:
                if ended - self._measured_at > _MEASURE_EVERY or ended - started > _LONGEST_HOLD:
                    self._measured_at, report.memory = ended, torch_memory(self._room)
            report.context_corrupt = self.context_corrupt and threading.current_thread() is not self._flusher
            self._report = Report()
            self._holding.clear()
            self._send(report)

    def _flush_when_stuck(self) -> None:
        """A call that was expected to be short may not be, and those before it must not wait for it."""
        while self._holding.wait():
            time.sleep(_LONGEST_HOLD)
            if time.monotonic() - self._held_since >= _LONGEST_HOLD:
                self.flush()
