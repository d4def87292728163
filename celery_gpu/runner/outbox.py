"""Results and reports on their way out of a runner.

Results that nothing in this process could look for are written to Redis together. The report, which
lets the worker ack, always follows the write.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from celery import signals, states
from celery.app.trace import task_has_custom
from redis import RedisError

from ..broker.redis.connection import pack
from ..client import direct
from ..client.streaming.writer import SilentTasks
from ..compat.outages import began_storing, outlast, storing, timed
from ..compat.results import STORE_RESULTS, collect_results, is_plain_redis, let_wait
from ..compat.tracer import has_receivers
from ..core.torch_memory import torch_memory
from ..hosting import Health
from .protocol import STORING_EVERY, Call, End, Failure, Outcome, Report, Storing

_LONGEST_HOLD = 0.01
_MEASURE_EVERY = 0.5
_LARGE = 1 << 20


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
            timed(self._hold, task_id, key, value)

    def _hold(self, task_id: str, key: bytes, value: Any) -> None:
        with self._lock:
            self.pending.append((task_id, key, value))

    def write(self) -> dict[str, Failure]:
        """By task id, the results that Redis will never take."""
        pending, refused = self.pending, {}
        if not pending:
            return {}
        _, keys, values = zip(*pending, strict=True)
        try:
            left = [pending[position] for position in outlast(functools.partial(self._store, keys, values))]
        except RedisError:  # such as a user who may not run scripts
            left = pending
        for task_id, key, value in left:
            try:
                self._write_one(task_id, key, value)
            except Exception as error:
                refused[task_id] = Failure.of(error)
        self.pending = []
        return refused

    def _store(self, keys: Sequence[bytes], values: Sequence[Any]) -> Any:
        """On a connection of its own, since the client's layers take longer than the round trip."""
        command = ("EVAL", STORE_RESULTS, len(keys), *keys, *values, int(self._backend.expires or 0))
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


class _Waits:
    """Tells the worker of calls that are held up in a write."""

    def __init__(self, send: Callable[[Storing], None]) -> None:
        self.tickets: dict[int, int] = {}  # by thread, of its latest call
        self._send = send
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while began_storing.wait():
            began_storing.clear()
            told = 0.0
            while True:
                time.sleep(STORING_EVERY)
                now, writes = time.monotonic(), storing.copy()
                seconds = {
                    self.tickets[thread]: now - (since if since > told - STORING_EVERY else told)
                    for thread, since in writes.items()
                    if thread in self.tickets and since <= now - STORING_EVERY
                }
                told = now
                if seconds:
                    with contextlib.suppress(OSError):
                        self._send(Storing(seconds))
                if not writes:
                    break


class Outbox:
    """Its lock is held during a write, so waiting for the lock is `timed` too."""

    def __init__(self, send: Callable[[Report | Storing], None]) -> None:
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
        self._waits = _Waits(send)
        self._calls: list[Call] = []  # those in the report
        self._refused: dict[str, Failure] = {}
        self._silent = SilentTasks()

    def begin(self, call: Call) -> None:
        """On the thread that runs it."""
        self._waits.tickets[threading.get_ident()] = call.ticket

    def expect(self, task: Any, request: Any) -> None:
        """`request` is about to succeed: its result may wait, if nothing is about to look for it."""
        self._silent.expect(task, request)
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
        timed(self._note, batch_limits={task: size})

    def tell_health(self, health: Health | None) -> None:
        timed(self._note, health=health)

    def _note(self, batch_limits: dict[str, int] | None = None, health: Health | None = None) -> None:
        with self._lock:
            self._report.batch_limits |= batch_limits or {}
            self._report.health = health or self._report.health

    def tell_waiting(self) -> None:
        """Once for each call, however often it asks for a result."""
        if not self.told_waiting:
            self.told_waiting = True
            timed(self._flush, waits=True)

    def add(self, call: Call, started: float, outcomes: list[Outcome]) -> None:
        timed(self._add, call, started, outcomes)

    def _add(self, call: Call, started: float, outcomes: list[Outcome]) -> None:
        now = time.monotonic()
        with self._lock:
            calls, self._room = self._report.calls, call.room
            calls.append((call.ticket, started, now, outcomes))
            self._calls.append(call)
            if call.report or self.context_corrupt or outcomes[0][0] is not End.SUCCEEDED:
                self.flush()
            elif len(calls) == 1:
                self._held_since = now
                self._holding.set()
                if not self._flusher:
                    self._flusher = threading.Thread(target=self._flush_when_stuck, daemon=True)
                    self._flusher.start()

    def flush(self) -> None:
        timed(self._flush)

    def _flush(self, waits: bool = False) -> None:
        with self._lock:
            report = self._report
            report.waits = waits
            if not (report.calls or report.waits):
                return
            for writer in self._writers.values():
                self._refused |= writer.write()
            self._silent.announce()
            if self._refused:
                self._fail_refused()
            for _, started, ended, _ in report.calls[-1:]:
                if ended - self._measured_at > _MEASURE_EVERY or ended - started > _LONGEST_HOLD:
                    self._measured_at, report.memory = ended, torch_memory(self._room)
            report.context_corrupt = self.context_corrupt and threading.current_thread() is not self._flusher
            report.spoilt, report.beside = direct.is_spoilt(), direct.beside()
            self._report, self._calls = Report(), []
            self._holding.clear()
            self._send(report)

    def _fail_refused(self) -> None:
        for call, (*_, outcomes) in zip(self._calls, self._report.calls, strict=True):
            for position, fields in enumerate(call.requests):
                if failure := self._refused.pop(fields["id"], None):
                    outcomes[position] = (End.UNRECORDED, failure, 0.0)

    def _flush_when_stuck(self) -> None:
        """A call that was expected to be short may not be, and those before it must not wait for it."""
        while self._holding.wait():
            time.sleep(_LONGEST_HOLD)
            if time.monotonic() - self._held_since >= _LONGEST_HOLD:
                self.flush()
