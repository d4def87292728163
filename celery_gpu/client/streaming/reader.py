"""Reading what a task yields."""

import inspect
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor
lazy from uuid import UUID

from celery import Celery, states
from celery.exceptions import TaskRevokedError, TimeoutError
lazy from celery.result import AsyncResult

from ...errors import BrokerUnavailable, ConfigurationError, StreamLost, StreamRestarted
from ...units import Duration, format_duration, parse_duration
from ..plugin import current_app
from .writer import recordings
lazy from ...compat.outages import is_outage
lazy from ...compat.results import keeps_outcomes
lazy from .channel import CHUNK, DONE, FAILED, RETURNED, START, Channel, Entry

logger = logging.getLogger(__name__)

_CHECK_EVERY = 0.25
_LONGEST_OUTAGE = 30.0
_RESULT_WITHIN = 5.0  # of a task's return; with none by then, it has expired or been forgotten
_RESTART = object()


def stream(
    task: AsyncResult[Any] | str,
    *,
    timeout: Duration | None = None,
    on_restart: Callable[[], object] | None = None,
    cancel_on_close: bool = False,
    app: Celery | None = None,
) -> Stream:
    """The chunks that a task yields, from its first, for `for` or `async for`. Its failure is raised.

    `timeout` is the longest wait for each chunk. If the task starts again after some chunks were given,
    `on_restart()` is called and the chunks start over; without it, StreamRestarted is raised.
    With `cancel_on_close`, a reader that leaves before the end revokes the task.
    """
    task_id = task.id if isinstance(task, AsyncResult) else task
    if not isinstance(task_id, str | UUID) or not str(task_id).strip():
        raise ConfigurationError(
            f"stream() takes one task's result, as from delay(), or its id: not {task!r}."
        )
    patience = math.inf if timeout is None else parse_duration(timeout, "timeout")
    app = app or getattr(task, "app", None) or current_app()
    eager = getattr(task, "_state", None) is not None
    return Stream(app, str(task_id).strip(), patience, on_restart, eager, cancel_on_close)


class Stream:
    """Each loop over it starts from the beginning."""

    def __init__(
        self, app: Any, task_id: str, timeout: float, on_restart: Callable[[], object] | None, eager: bool,
        cancel_on_close: bool,
    ) -> None:  # fmt: skip
        self.task_id, self._timeout, self._on_restart = task_id, timeout, on_restart
        self._recording = recordings.get(task_id)
        self._app, self._cancels = app, cancel_on_close and not self._recording
        if not self._recording:
            if eager:
                raise StreamLost(
                    f"The eager task {task_id} has no chunks: it does not yield, or ran long ago."
                )
            self._channel, self._backend = Channel(app, task_id), app.backend

    def __iter__(self) -> Iterator[Any]:
        with _unless_restarted(self.close):
            for items in self._steps():
                for item in items:
                    if item is _RESTART:
                        self._restart()
                    else:
                        yield item

    async def __aiter__(self) -> AsyncIterator[Any]:
        # Its own thread: a few waiting readers would fill the loop's shared pool.
        thread, steps = ThreadPoolExecutor(1, "stream"), self._steps()
        try:
            with _unless_restarted(self._close_on_a_thread):
                while (items := await asyncio.wrap_future(thread.submit(next, steps, None))) is not None:
                    for item in items:
                        if item is not _RESTART:
                            yield item
                        elif inspect.isawaitable(done := self._restart()):
                            await done
        finally:
            thread.shutdown(wait=False)

    def close(self) -> None:
        """With `cancel_on_close`, revoke the task unless it was seen to end. Leaving a loop does this."""
        if self._cancels:
            self._cancels = False
            try:
                self._app.control.revoke(self.task_id, terminate=True)
            except Exception as error:  # which must not hide why the reader left
                logger.warning("Task %s goes on, since it can't be revoked: %s", self.task_id, error)

    def _close_on_a_thread(self) -> None:
        if self._cancels:
            threading.Thread(target=self.close).start()

    def _restart(self) -> object:
        if self._on_restart is None:
            raise StreamRestarted(
                f"Task {self.task_id} started again, so the chunks read so far no longer count. "
                "Discard them and read the stream again, or give stream() an on_restart= that discards them."
            )
        return self._on_restart()

    def _steps(self) -> Iterator[list[Any]]:
        """Chunks and restarts as they come. No step blocks for long, so that a reader can be cancelled."""
        if self._recording:
            yield self._recording.chunks
            if self._recording.error:
                raise self._recording.error
            return
        reading = _Reading(self._channel, self._backend, self.task_id)
        heard = reached = time.monotonic()
        while not reading.over:
            try:
                items = reading.step(min(_CHECK_EVERY, max(0.0, heard + self._timeout - time.monotonic())))
                reached = time.monotonic()
                self._cancels &= not reading.task_ended
            except Exception as error:
                if not is_outage(error, self._backend):
                    raise
                time.sleep(min(_CHECK_EVERY, self._timeout))
                if time.monotonic() >= min(reached + _LONGEST_OUTAGE, heard + self._timeout):
                    raise BrokerUnavailable(f"The stream of {self.task_id} can't be read: {error}") from error
                continue
            if not items and not reading.over and time.monotonic() - heard >= self._timeout:
                raise TimeoutError(
                    f"Task {self.task_id} sent no chunk for {format_duration(self._timeout)}. "
                    "`celery gpu status` says why a task is waiting."
                )
            yield items
            if items:
                heard = reached = time.monotonic()
        if reading.error:
            raise reading.error


@contextmanager
def _unless_restarted(leave: Callable[[], object]) -> Iterator[None]:
    """A reader that is told of a restart is expected back."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, StreamRestarted):
            leave()
        raise


class _Reading:
    """One pass over a stream. A task that dies says nothing there, so its state is watched as well."""

    def __init__(self, channel: Any, backend: Any, task_id: str) -> None:
        self.over = False
        self.error: BaseException | None = None
        self._channel, self._backend, self._task_id = channel, backend, task_id
        self._last: Entry | None = None
        self._given = False
        self._returned_at = self._checked_at = -math.inf
        self._outcome: dict[str, Any] | None = None

    @property
    def task_ended(self) -> bool:
        return self.over or bool(self._outcome) or self._returned_at > -math.inf

    def step(self, wait: float) -> list[Any]:
        now = time.monotonic()
        returning = now - self._returned_at < _CHECK_EVERY  # its result is on the way
        due = returning or now - self._checked_at >= _CHECK_EVERY
        if due and not self._outcome:
            self._outcome, self._checked_at = self._look_up(), now
        entries = self._channel.read(self._last, 0 if self._outcome or returning else wait)
        if entries:
            return self._take(entries)
        if self._outcome:
            self._conclude(self._outcome)
        elif returning:
            time.sleep(0.003)  # Redis times a blocking read out only ten times a second
        elif self._last and self._last.kind == RETURNED:
            self.over = now - self._returned_at >= _RESULT_WITHIN
        return []

    def _look_up(self) -> dict[str, Any] | None:
        if keeps_outcomes(self._backend):
            meta: dict[str, Any] = self._backend.get_task_meta(self._task_id, cache=False)
            if meta["status"] in states.READY_STATES:
                return meta
        return {"status": states.SUCCESS} if self._channel.was_silent() else None

    def _take(self, entries: list[Entry]) -> list[Any]:
        items, backend = [], self._backend
        for self._last in entries:
            kind, payload = self._last.kind, self._last.payload
            if kind == CHUNK:
                items.append(backend.decode(payload))
                self._given = True
            elif kind == START and self._given:
                items.append(_RESTART)
                self._given = False
            elif kind == RETURNED:
                self._returned_at = time.monotonic()
            elif kind == FAILED:
                self.error = backend.exception_to_python(backend.decode(payload))
            self.over = kind in (DONE, FAILED)
        return items

    def _conclude(self, meta: dict[str, Any]) -> None:
        self.over = True
        if meta["status"] != states.SUCCESS:
            result = meta["result"]
            self.error = result if isinstance(result, BaseException) else TaskRevokedError(result)
        elif not self._last or self._last.kind != RETURNED:
            self.error = StreamLost(
                f"Task {self._task_id} succeeded, but its chunks are not in Redis: it does not yield, or it "
                f"ended over {format_duration(self._channel.lifetime)} ago."
            )
