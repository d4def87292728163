"""`await result`, by Celery's own means of waiting, on threads that all waiters share."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from celery import result as results
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend

from .outages import is_outage

logger = logging.getLogger(__name__)

_POLL_EVERY = 0.1
_CHECK_EVERY = 0.5  # Redis announces each result, but not while it reconnects
_IDLE = 2.0  # the threads end after this long with no waiter


async def outcome(result: Any) -> Any:
    """What `result.get()` would return or raise."""

    def tell(news: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrivals.put_nowait, news)

    results.assert_will_not_block()  # type: ignore[attr-defined]
    loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Any]()
    missing = {id(each) for each in _tasks_of(result, None) if not each._cache}
    with contextlib.ExitStack() as waiting:
        for each in _tasks_of(result, set()):  # an earlier step that fails may leave the last one pending
            if each._cache:  # perhaps only now, by the listener's doing
                each.maybe_throw()
                missing.discard(id(each))
            elif missing:
                waiting.enter_context(_watching(_Wait(each, tell)))
        while missing:
            if isinstance(news := await arrivals.get(), Exception):
                raise news
            news.maybe_throw()
            missing.discard(id(news))
    return _value_of(result)


def _tasks_of(result: Any, parents_seen: set[int] | None) -> Iterator[Any]:
    """Those that will store a result. Given a set, also those before them in a chain."""
    while True:
        if isinstance(result, results.ResultSet):
            for member in result:
                yield from _tasks_of(member, parents_seen)
        elif not result.ignored:
            yield result
        if parents_seen is None or (result := result.parent) is None or id(result) in parents_seen:
            return
        parents_seen.add(id(result))


def _value_of(result: Any) -> Any:
    if isinstance(result, results.ResultSet):
        return [_value_of(member) for member in result]
    return None if result.ignored else result.result


@dataclass(eq=False)
class _Wait:
    result: Any
    tell: Callable[[object], None]  # gets the result once it is ready, or why it can't be read


class _Watcher:
    """Whatever may block is done here, so the event loop runs on while a backend is away."""

    def __init__(self, backend: Any) -> None:
        self.waits: set[_Wait] = set()
        self._new: queue.SimpleQueue[_Wait] = queue.SimpleQueue()
        self._backend, self._announces = backend, isinstance(backend, RedisBackend)
        self._ended, self.used_at = threading.Event(), time.monotonic()
        for job in (self._check, self._listen) if self._announces else (self._check,):
            threading.Thread(target=job, name="celery_gpu results", daemon=True).start()

    def add(self, wait: _Wait) -> None:
        """A task that was just sent is subscribed to already, so it needs no I/O and no other thread."""
        consumer = self._backend.result_consumer if self._announces else None
        if consumer and consumer._pubsub_lock.acquire(blocking=False):
            try:
                if self._backend.get_key_for_task(wait.result.id) in consumer.subscribed_to:
                    self._look(wait, first=True)
                    return
            finally:
                consumer._pubsub_lock.release()
        self._new.put(wait)

    def _check(self) -> None:
        every = _CHECK_EVERY if self._announces else _POLL_EVERY
        due = time.monotonic() + every
        while True:
            if (now := time.monotonic()) < due:
                with contextlib.suppress(queue.Empty):
                    self._look(self._new.get(timeout=due - now), first=True)
                continue
            with _lock:
                if not self.waits and now - self.used_at > _IDLE:
                    del _watchers[self._backend]
                    self._ended.set()
                    return
            self._look_at_all()
            due = now + max(every, 5 * (time.monotonic() - now))  # many waiters must not swamp a database

    def _look_at_all(self) -> None:
        waits, backend = [each for each in self.waits.copy() if not each.result._cache], self._backend
        if waits and self._announces:
            try:
                stored = backend.mget([backend.get_key_for_task(each.result.id) for each in waits])
                waits = [each for each, value in zip(waits, stored, strict=True) if value]
            except Exception as error:
                if is_outage(error):
                    return
        for wait in waits:
            self._look(wait)

    def _look(self, wait: _Wait, first: bool = False) -> None:
        result, backend, announced = wait.result, self._backend, False
        try:
            if first:
                result.on_ready.then(wait.tell)
            if first and self._announces and not result._cache:
                announced = backend.get_key_for_task(result.id) in backend.result_consumer.subscribed_to
                backend.add_pending_result(result, weak=True)
            if not announced:
                result.ready()
        except Exception as error:
            if not (
                result._cache or is_outage(error.__cause__ or error, backend) or is_outage(error, backend)
            ):
                wait.tell(error)
        if result._cache:  # a promise may miss a callback that another thread adds as it is fulfilled
            wait.tell(result)

    def _listen(self) -> None:
        while not self._ended.is_set():
            try:
                self._backend.result_consumer.drain_events(timeout=_POLL_EVERY)
            except Exception as error:  # the next check finds the result, or tells its waiter
                logger.debug("Listening for results raised %r.", error)
                self._ended.wait(_POLL_EVERY)


_watchers: dict[Any, _Watcher] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def _watching(wait: _Wait) -> Iterator[None]:
    if isinstance(backend := wait.result.backend, DisabledBackend):
        wait.result.get()  # raises Celery's own explanation
    with _lock:
        watcher = _watchers.get(backend) or _watchers.setdefault(backend, _Watcher(backend))
        watcher.waits.add(wait)
        watcher.used_at = time.monotonic()
    try:
        watcher.add(wait)
        yield
    finally:
        watcher.waits.discard(wait)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _watchers.clear()


os.register_at_fork(after_in_child=_after_fork)
