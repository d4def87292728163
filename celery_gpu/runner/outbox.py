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
from celery.app.defaults import DEFAULTS
from celery.app.trace import task_has_custom
from celery.backends.redis import RedisBackend, SentinelBackend
from redis import RedisError
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from ..compat.tracer import has_receivers
from ..hosting import Health
from ..intake.redis.link import pack
from .memory import torch_memory
from .protocol import Call, End, Outcome, Report

logger = logging.getLogger(__name__)

_LONGEST_HOLD = 0.01
_MEASURE_EVERY = 0.5
_LARGE = 1 << 20
_SCRIPT = (resources.files(__package__) / "store_results.lua").read_bytes()


def outlast_outages(app: Any) -> None:
    """A task whose work is done should wait for the broker or the backend, rather than fail or run again."""
    conf = app.conf
    if conf.task_publish_retry_policy == DEFAULTS["task_publish_retry_policy"]:
        conf.task_publish_retry_policy = {
            **conf.task_publish_retry_policy,
            "max_retries": 1800,
            "interval_max": 1,
        }
    patience = {"connect_retries_timeout": 1800, "interval_start": 0.2, "interval_max": 1}
    conf.broker_transport_options = patience | conf.broker_transport_options  # for the first connection
    backend = app.backend
    backend.always_retry = True
    if type(backend) in (RedisBackend, SentinelBackend):
        app._backend_cache = backend  # one for all threads, which a Redis client allows
        backend.client.set_retry(Retry(ConstantBackoff(0.25), -1))


class _Writer:
    """Takes over `mark_as_done` on one Redis backend, for requests whose result may wait."""

    def __init__(self, backend: Any, lock: threading.RLock) -> None:
        self.pending: list[tuple[str, bytes, Any]] = []
        self._backend, self._lock = backend, lock
        self._connection: Any = None
        self._stock, backend.mark_as_done = backend.mark_as_done, self._mark_as_done

    def _mark_as_done(
        self,
        task_id: str,
        result: Any,
        request: Any = None,
        store_result: bool = True,
        state: str = states.SUCCESS,
    ) -> None:
        backend = self._backend
        if not (getattr(request, "_result_may_wait", False) and store_result and state == states.SUCCESS):
            self._stock(task_id, result, request, store_result, state)
            return
        meta = backend._get_result_meta(backend.encode_result(result, state), state, None, request)
        meta["task_id"] = task_id
        entry = (task_id, backend.get_key_for_task(task_id), backend.encode(meta))
        if len(entry[2]) > _LARGE:
            self._write_one(*entry)
        else:
            with self._lock:
                self.pending.append(entry)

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
        self.spoilt = False
        self._send = send
        self._report = Report()
        self._writers: dict[Any, _Writer] = {}  # by backend
        self._writer_for: dict[str, _Writer | None] = {}  # by task
        self._lock = threading.RLock()
        self._holding = threading.Event()
        self._held_since = self._measured_at = 0.0
        self._flusher: threading.Thread | None = None

    def expect(self, task: Any, request: Any) -> None:
        """`request` is about to succeed: its result may wait, if nothing is about to look for it."""
        if task.name not in self._writer_for:
            self._writer_for[task.name] = self._choose_writer(task)
        writer = self._writer_for[task.name]
        followed = request.chain or request.callbacks or request.chord
        if writer and not (followed or has_receivers(task, signals.task_success, signals.task_postrun)):
            request._result_may_wait = True

    def _choose_writer(self, task: Any) -> _Writer | None:
        backend = task.backend
        if type(backend) not in (RedisBackend, SentinelBackend):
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

    def add(self, call: Call, started: float, outcomes: list[Outcome]) -> None:
        now = time.monotonic()
        with self._lock:
            calls = self._report.calls
            calls.append((call.ticket, started, now, outcomes))
            if call.report or self.spoilt or outcomes[0][0] is not End.SUCCEEDED:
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
            if not report.calls:
                return
            for writer in self._writers.values():
                writer.write()
            _, started, ended, _ = report.calls[-1]
            if ended - self._measured_at > _MEASURE_EVERY or ended - started > _LONGEST_HOLD:
                self._measured_at, report.memory = ended, torch_memory()
            report.spoilt = self.spoilt and threading.current_thread() is not self._flusher
            self._report = Report()
            self._holding.clear()
            self._send(report)

    def _flush_when_stuck(self) -> None:
        """A call that was expected to be short may not be, and those before it must not wait for it."""
        while self._holding.wait():
            time.sleep(_LONGEST_HOLD)
            if time.monotonic() - self._held_since >= _LONGEST_HOLD:
                self.flush()
