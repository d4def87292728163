"""Running a task that yields."""

import functools
import logging
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from celery import signals
from celery.exceptions import Ignore, Reject, TaskRevokedError
from kombu import serialization
from kombu.exceptions import EncodeError

from ...core.to_builtin import private_copy
from ...errors import ConfigurationError, StreamTooLarge
from ...units import format_size
from ..choices import options_of
lazy from ...compat.outages import is_outage, is_patient, outlast
lazy from ...compat.results import keeps_outcomes
lazy from . import channel
lazy from .channel import CHUNK, DONE, FAILED, RETURNED, START, Channel, Entry

logger = logging.getLogger(__name__)

_EAGER_CALLS_KEPT = 100
_SMALL = 256 * 1024  # bytes; a stream of this size doesn't ask how much memory Redis has
_TOO_LARGE_KEPT = 60.0  # seconds
_PER_CHUNK = 200  # bytes, about what keeping one costs beyond its own


@dataclass
class Recording:
    """What an eager call yielded. It stays in this process, so that tests need no Redis."""

    chunks: list[Any] = field(default_factory=list)
    error: Exception | None = None


recordings: OrderedDict[str, Recording] = OrderedDict()


class _Stopping(threading.local):
    """A runner sets `watch`. It gives a function to call between chunks, which raises to stop the task."""

    def __init__(self) -> None:
        self.watch: Callable[[], AbstractContextManager[Callable[[], None]]] = _unwatched


def _unwatched() -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


stopping = _Stopping()


def drive(task: Any, generator: Generator[Any, None, Any]) -> Any:
    """Send each chunk as it is yielded. The result is the return value, or else the list of chunks."""
    if task.request.is_eager:
        with closing(generator):
            return _record(task, generator, lambda: None)
    with stopping.watch() as check, closing(generator):
        try:
            attempt = _Attempt(task)
        except ConfigurationError as error:
            logger.warning("The chunks of %s are only kept as its result. %s", task.name, error)
            return _record(task, generator, check)
        return attempt.run(generator, check)


class _Allowance:
    """Every chunk is kept, for late readers and for the result, so a stream has to end somewhere."""

    def __init__(self, task: Any, memory_limit: Callable[[], int] = int) -> None:
        self._name, self._memory_limit, self._taken = task.name, memory_limit, 0
        self._limit, self._raise = channel.settings_of(task.app).max_stream_size, "gpu_max_stream_size"

    def take(self, size: int) -> None:
        before, self._taken = self._taken, self._taken + size + _PER_CHUNK
        # A stream that filled Redis would wait for ever for the room that it holds itself.
        if before <= _SMALL < self._taken and 0 < (share := self._memory_limit() // 4) < self._limit:
            self._limit, self._raise = share, "Redis's maxmemory, of which it may take a quarter"
        if self._taken > self._limit:
            raise StreamTooLarge(
                f"{self._name} has yielded over {format_size(self._limit)}, which is all that a stream may "
                f"hold. Split its work among several tasks, or raise {self._raise}."
            )


def _exhaust(
    generator: Generator[Any, None, Any], send: Callable[[Any], object], check: Callable[[], None]
) -> Any:
    check()
    while True:
        try:
            chunk = next(generator)
        except StopIteration as stop:
            check()
            return stop.value
        try:
            check()
            send(chunk)
        except StreamTooLarge:  # the function must not catch it and go on
            raise
        except Exception as error:
            # A soft time limit that strikes here is the function's to handle, at its `yield`.
            generator = _after(error, generator)


def _after(error: Exception, generator: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
    try:
        chunk = generator.throw(error)
    except StopIteration as stop:
        return stop.value
    yield chunk
    return (yield from generator)


def _record(task: Any, generator: Generator[Any, None, Any], check: Callable[[], None]) -> Any:
    def keep(chunk: Any) -> None:
        chunk = private_copy(task.portable(chunk))
        try:
            size = len(serialization.dumps(chunk, task.app.conf.result_serializer)[2])
        except EncodeError:  # an eager call may yield anything
            size = sys.getsizeof(chunk)
        allowance.take(size)
        recording.chunks.append(chunk)

    recording, request, allowance = Recording(), task.request, _Allowance(task)
    if request.is_eager:
        recordings[request.id] = recording
        if len(recordings) > _EAGER_CALLS_KEPT:
            recordings.popitem(last=False)
    try:
        value = _exhaust(generator, keep, check)
    except Exception as error:
        recording.error = error
        raise
    return list(recording.chunks) if value is None else value


class _Attempt:
    def __init__(self, task: Any) -> None:
        self._task, self._backend = task, task.app.backend
        self._channel = channel.Channel(task.app, task.request.id)
        self._entries: list[channel.Entry] = []
        self._next: int | None = 0
        self._allowance = _Allowance(task, self._channel.memory_limit)

    def run(self, generator: Generator[Any, None, Any], check: Callable[[], None]) -> Any:
        task, backend = self._task, self._backend
        self._number = outlast(self._channel.begin)
        task.request.gpu_streams = True
        self._send(START)
        try:
            value = _exhaust(generator, self._send_chunk, check)
        except Ignore as error:
            if "Replaced" not in str(error):  # a replacement takes over the task's id, and so its stream
                self._send(DONE)
            raise
        except Reject as error:
            if not error.requeue:  # type: ignore[attr-defined]
                self._send(FAILED, _encode_error(backend, error))
            raise
        self._send(RETURNED if _is_stored(task, task.request) else DONE)
        if value is None:
            return [backend.decode(entry.payload) for entry in self._entries if entry.kind == CHUNK]
        return value

    def _send_chunk(self, chunk: Any) -> None:
        payload = self._backend.encode(self._task.portable(chunk))
        self._allowance.take(len(payload))
        self._send(CHUNK, payload)

    def _send(self, kind: str, payload: Any = b"") -> None:
        """If Redis has lost the earlier entries, they are sent again."""
        self._entries.append(Entry(self._number, len(self._entries), kind, payload))
        while self._next is not None and self._next < len(self._entries):
            self._next = outlast(functools.partial(self._channel.append, self._entries[self._next]))


class SilentTasks:
    """Tells readers of the tasks that succeed with no chunk and no stored result, many at a time."""

    def __init__(self) -> None:
        self._ids: deque[str] = deque()
        self._app: Any = None

    def expect(self, task: Any, request: Any) -> None:
        """`request` is about to succeed."""
        if not _is_stored(task, request) and not getattr(request, "gpu_streams", False):
            self._app = task.app
            self._ids.append(request.id)

    def announce(self) -> None:
        if self._ids:
            ids = [self._ids.popleft() for _ in range(len(self._ids))]
            try:
                if self._channel:
                    self._channel.mark_silent(ids)
            except Exception as fault:  # a task that stores nothing must not wait for the backend
                logger.warning("Readers of task %s can't be told that it ended: %s", ids[0], fault)

    @functools.cached_property
    def _channel(self) -> Channel | None:
        try:
            return Channel(self._app, "")
        except ConfigurationError:
            return None  # with no Redis there are no readers


def _is_stored(task: Any, request: Any) -> bool:
    backend = task.app.backend
    ignored = task.ignore_result or getattr(request, "ignore_result", False)
    if ignored or not keeps_outcomes(backend):
        return False
    return task.backend is backend or bool(task.backend.as_uri() == backend.as_uri())


def _encode_error(backend: Any, error: BaseException) -> Any:
    try:
        return backend.encode(backend.prepare_exception(error))
    except Exception:
        return backend.encode(backend.prepare_exception(RuntimeError(repr(error))))


def _announce(task: Any, request: Any, task_id: str, error: BaseException) -> None:
    """Readers learn of a failure from the stream too, since its chunks may outlive the stored outcome."""
    options = options_of(task)
    if not options:
        return
    # Any task but a batched one may have returned a generator.
    only_stored = options.batch_size or (request.id == task_id and not getattr(request, "gpu_streams", False))
    if request.is_eager or (only_stored and _is_stored(task, request)):
        return
    try:
        stream = Channel(task.app, task_id)
        if isinstance(error, StreamTooLarge):  # a few of these would fill Redis
            stream.lifetime = min(stream.lifetime, _TOO_LARGE_KEPT)
        fail = functools.partial(stream.fail, _encode_error(task.app.backend, error))
        outlast(fail, lambda fault: is_patient() and is_outage(fault))  # Celery's own thread must not wait
    except ConfigurationError:
        pass  # with no Redis there are no readers
    except Exception as fault:
        logger.warning("Readers of task %s can't be told that it failed: %s", task_id, fault)


@signals.task_failure.connect
def _on_failure(sender: Any, task_id: str, exception: BaseException, **_: Any) -> None:
    _announce(sender, getattr(sender, "request", None), task_id, exception)


@signals.task_revoked.connect
def _on_revoked(sender: Any, request: Any, expired: bool = False, **_: Any) -> None:
    _announce(sender, request, request.id, TaskRevokedError("expired" if expired else "revoked"))
