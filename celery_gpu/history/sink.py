"""The worker's side: a bounded buffer, and a thread that feeds it to the writer process.

Rows stay here until the writer has committed them, so it can be replaced at any moment.
"""

import contextlib
import json
import logging
import marshal
import os
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

from .location import Location
from .rows import Attempts, Load, storable

logger = logging.getLogger(__name__)

MOST_BYTES = 32 * 2**20
_BATCH_BYTES = 2**20
_QUIET, _LATEST = 0.75, 4.0  # rows wait for a lull, but only so long
_LONGEST_PAUSE = 5.0  # between tries
_ANSWER_SECONDS = 120.0
_CLOSE_SECONDS = 10.0
_NICENESS = 10  # at 19, a busy host would starve the writer while it holds the database's lock
_TEXT = {str, type(None)}

# A terminal or a service manager signals every process; the worker decides when this one ends.
_START = """\
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
fd, worker, niceness = map(int, sys.argv[1:4])
os.nice(niceness)
sys.path[:] = sys.argv[4:]
from celery_gpu.history.writer import serve
serve(fd, worker)
"""


@dataclass(frozen=True)
class Plan:
    location: Location
    worker: str
    ttl: float
    most_rows: int


class Sink:
    """No call but `close` ever waits for the database."""

    def __init__(self, plan: Plan, most_bytes: int = MOST_BYTES) -> None:
        self._plan, self._most_bytes = plan, most_bytes
        self._id = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._chunks: deque[tuple[int, bytes]] = deque()  # how many rows, and the rows
        self._bytes = self._unwritten = self._dropped = 0
        self._first_at = self._last_at = 0.0
        self._closing = self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="gpu-history", daemon=True)
        self._writer: _Writer | None = None

    def add(self, rows: Attempts | Load) -> None:
        count, chunk = len(rows.ends) if isinstance(rows, Attempts) else 1, _packed(rows)
        with self._changed:
            self._last_at = time.monotonic()
            if not self._chunks:
                self._first_at = self._last_at
                self._changed.notify()
            self._chunks.append((count, chunk))
            self._bytes += len(chunk)
            self._unwritten += count
            while self._bytes > self._most_bytes:
                lost, _ = self._pop()
                self._dropped, self._unwritten = self._dropped + lost, self._unwritten - lost
        if not self._thread.ident:
            self._thread.start()

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Write what is left, if the database takes it in time."""
        if not self._thread.ident:
            return
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout / 10)
        with self._changed:
            if self._writer and self._writer.starved:
                self._writer.kill()  # a priority can't be raised, but its successor has the normal one
        self._thread.join(timeout * 9 / 10)
        with self._changed:
            self._abandoned = True
            if self._writer:
                self._writer.kill()
        if lost := self._unwritten + self._dropped:
            logger.warning("%d rows of history were not written to %s.", lost, self._plan.location.name)

    def _pop(self) -> tuple[int, bytes]:
        count, chunk = self._chunks.popleft()
        self._bytes -= len(chunk)
        return count, chunk

    # The thread

    def _run(self) -> None:
        sequence = 0
        while batch := self._next_batch():
            sequence += 1
            if not self._deliver(marshal.dumps((self._id, sequence, [chunk for _, chunk in batch]))):
                break
            with self._changed:
                self._unwritten -= sum(count for count, _ in batch)
                dropped, self._dropped = self._dropped, 0
            if dropped:
                logger.warning("The history lacks %d rows, for which its buffer had no room.", dropped)
        self._end_writer()

    def _next_batch(self) -> list[tuple[int, bytes]]:
        with self._changed:
            while not self._closing:
                due_in = min(self._last_at + _QUIET, self._first_at + _LATEST) - time.monotonic()
                if self._chunks and due_in <= 0:
                    break
                self._changed.wait(due_in if self._chunks else None)
            batch, until = [], self._bytes - _BATCH_BYTES
            while self._chunks and self._bytes > until:
                batch.append(self._pop())
            return batch

    def _deliver(self, batch: bytes) -> bool:
        """False if the worker is stopping, and the database is still away."""
        name, failures = self._plan.location.name, 0
        while True:
            last_try = self._closing and failures > 0
            answer = self._ask(batch)
            if answer["done"]:
                break
            failures += 1
            if failures == 2:  # one failure may be a passing lock, or a connection that had closed
                logger.warning("%s Tasks go on, and their history is kept in memory.", answer["problem"])
            if last_try or self._abandoned:
                return False
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closing, min(0.125 * 2 ** min(failures, 8), _LONGEST_PAUSE)
                )
        if answer["problem"]:
            logger.warning("%s", answer["problem"])
        elif failures >= 2:
            logger.warning("The history at %s is being written again.", name)
        return True

    def _ask(self, batch: bytes) -> dict[str, Any]:
        try:
            writer = self._writer or _Writer(self._plan, 0 if self._closing else _NICENESS)
            with self._changed:
                self._writer = writer
                if self._abandoned:
                    writer.kill()
            return writer.ask(batch)
        except (OSError, EOFError) as error:
            self._end_writer()
            return {"done": False, "problem": f"The process that writes the history has failed: {error!r}."}

    def _end_writer(self) -> None:
        with self._changed:
            writer, self._writer = self._writer, None
        if writer:
            writer.kill()
            writer.channel.close()


class _Writer:
    def __init__(self, plan: Plan, niceness: int) -> None:
        self._plan: Plan | None = plan
        self.starved = niceness > 0  # perhaps, until its first answer
        self.channel, theirs = Pipe()
        with theirs:
            numbers = (theirs.fileno(), os.getpid(), niceness)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (*numbers, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, batch: bytes) -> dict[str, Any]:
        if self._plan:
            self.channel.send(self._plan)  # not as an argument, where others could read its password
            self._plan = None
        self.channel.send_bytes(batch)
        if not self.channel.poll(_ANSWER_SECONDS):
            raise TimeoutError("the database gave no answer")
        answer: dict[str, Any] = json.loads(self.channel.recv_bytes())
        self.starved = False
        return answer

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck on a disk that has gone
            self._process.wait(1)


def _packed(rows: Attempts | Load) -> bytes:
    """Any sender sets a task's id and project, so they may be of any type or size. Few are."""
    is_load = isinstance(rows, Load)
    chosen = [rows.project] if isinstance(rows, Load) else (*rows.task_ids, *rows.projects)
    if _TEXT.issuperset(map(type, chosen)):
        with contextlib.suppress(ValueError):  # a subclass of str or float, such as an enum
            if len(chunk := marshal.dumps((is_load, *rows))) <= _BATCH_BYTES:
                return chunk
    if isinstance(rows, Load):
        rows = rows._replace(project=storable(rows.project))
    else:
        ids, projects = (
            [storable(each) or "" for each in column] for column in (rows.task_ids, rows.projects)
        )
        rows = rows._replace(task_ids=ids, projects=projects)
    return marshal.dumps((is_load, *map(_plain, rows)))


def _plain(value: object) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return float(value) if isinstance(value, float) else value if type(value) is int else storable(value)
