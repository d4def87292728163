"""Waiting for a result backend that is full, read-only or away.

The wait is around each single write. Higher up, Celery turns such an error into a failed chord or a rejected
retry, and doing the whole step again would repeat users' handlers.
"""

import contextlib
import functools
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import redis
from celery import Celery
from celery.backends import redis as redis_backend
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from kombu import Producer
from kombu.exceptions import OperationalError
from kombu.transport.redis import Channel
from redis.commands.core import Script

from ..errors import BrokerUnavailable
from .pools import mark_pools

logger = logging.getLogger(__name__)
_redis_backend: Any = redis_backend

_AWAY = (redis.ConnectionError, redis.TimeoutError, BrokerUnavailable)
_REFUSALS = (redis.OutOfMemoryError, redis.ReadOnlyError, redis.exceptions.MasterDownError)
# These have no class of their own, and nor has any refusal that a transaction or a script passes on.
_REFUSED = re.compile(
    r"(^|caused error: |because of: |: -)(OOM|READONLY|MASTERDOWN|MISCONF|NOREPLICAS|BUSY|UNBLOCKED) "
)
_BAD_QUERIES = ("DataError", "IntegrityError", "ProgrammingError")  # which a database backend would retry
_BLOCKING = ("BL", "BR", "BZ", "XREAD", "WAIT")  # commands that are slow by design
_ROLE = "gpu_role"  # on a connection pool: "results" or "messages"
_SCRIPT_TRIES = 10
# A chord's last part claims the sending of its body. If that run dies, or the reply is lost, the part's
# next try must get the claim, since no other part will come.
_CLAIM_CHORD = "if redis.call('SET', ckey,"
_TAKE_OVER_CHORD = """
if done_marker and redis.call('SISMEMBER', dkey, done_marker .. member) == 1 then redis.call('DEL', ckey) end
redis.call('SADD', dkey, claim_token .. member)
"""
_PAUSE, _LONGEST_PAUSE, _WARN_EVERY = 0.2, 2.0, 30.0


class _Patience(threading.local):
    on = False  # a runner sets it for all threads


_patience, _patching = _Patience(), threading.Lock()
storing: dict[int, float] = {}  # by thread, since when it has been in one write
began_storing = threading.Event()


def is_outage(error: BaseException, backend: Any = None) -> bool:
    """Whether the same call may work later. `backend` knows its own errors, if it is not Redis."""
    if isinstance(error, OperationalError):  # kombu wraps whatever the server answered in this
        return not isinstance(error.__cause__, redis.RedisError) or is_outage(error.__cause__)
    if isinstance(error, redis.ResponseError):
        return isinstance(error, _REFUSALS) or bool(_REFUSED.search(str(error)))
    if backend is None or isinstance(backend, RedisBackend):  # which would also retry a KeyError
        return isinstance(error, _AWAY)
    if type(error).__name__ in _BAD_QUERIES:
        return False
    return isinstance(error, ConnectionError) or bool(backend.exception_safe_to_retry(error))


def timed[T](action: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call it, with this thread listed in `storing`: a server that hangs raises nothing for minutes."""
    thread = threading.get_ident()
    if thread in storing:
        return action(*args, **kwargs)
    try:
        storing[thread] = time.monotonic()
        if not began_storing.is_set():
            began_storing.set()
        return action(*args, **kwargs)
    finally:
        storing.pop(thread, None)


def outlast[T](action: Callable[[], T], may_pass: Callable[[Exception], bool] = is_outage) -> T:
    """Call it until it raises no error that may pass."""
    return timed(lambda: _until_done(action, may_pass))


def _until_done[T](action: Callable[[], T], may_pass: Callable[[Exception], bool]) -> T:
    warn_at = None
    while True:
        began = time.monotonic()
        try:
            return action()
        except Exception as error:
            if not may_pass(error):
                raise
            said = str(error)
        now = time.monotonic()
        if warn_at is None:  # the first may only be a connection that the server closed for idling
            warn_at = now
            continue
        if now >= warn_at:
            warn_at = now + _WARN_EVERY
            logger.warning("Results can't be stored yet: %s", said)
        time.sleep(min(max(_PAUSE, now - began), _LONGEST_PAUSE))  # a large value is costly to offer


def is_patient() -> bool:
    return _patience.on


def always_be_patient(app: Any) -> None:
    """For a runner: each use of a result backend waits for it, on any thread."""
    _Patience.on = True
    _prepare(app.backend)


def patiently[T](backend: Any, action: Callable[[], T]) -> T:
    """The same for one action, in a worker, whose other threads and ordinary tasks stay as they were."""
    _prepare(backend)
    before, _patience.on = _patience.on, True
    try:
        return action()
    finally:
        _patience.on = before


def carries_messages(pool: Any) -> None:
    """Within `timed`, a command that this pool's server refuses is offered again."""
    setattr(pool, _ROLE, "messages")


def _prepare(backend: Any) -> None:
    with _patching:
        _patch()
    if isinstance(backend, RedisBackend):
        setattr(backend.client.connection_pool, _ROLE, "results")


@functools.cache
def _patch() -> None:
    _wrap(Backend, "_ensure_retryable", _use_backend)
    _wrap(Celery, "send_task", _only_timed)
    _wrap(Producer, "_publish", _publish)
    _wrap(_redis_backend.ResultConsumer, "consume_from", _only_timed)
    _wrap(redis.Redis, "execute_command", _command)
    _wrap(Script, "__call__", _script)
    _wrap(redis.client.Pipeline, "execute", _transaction)
    _wrap(redis.client.Pipeline, "annotate_exception", _annotate)
    mark_pools(RedisBackend, _ROLE, "results")
    mark_pools(Channel, _ROLE, "messages")
    _redis_backend.CHORD_PART_RETURN_LUA = _redis_backend.CHORD_PART_RETURN_LUA.replace(
        _CLAIM_CHORD, _TAKE_OVER_CHORD + _CLAIM_CHORD
    )


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """On a patient thread, `around` gets the call to make, and then its arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        if not _patience.on:
            return stock(*args, **kwargs)
        return around(functools.partial(stock, *args, **kwargs), *args, **kwargs)

    setattr(owner, name, method)


def _only_timed(call: Callable[[], Any], /, *_: Any, **__: Any) -> Any:
    return timed(call)


def _publish(call: Any, /, *args: Any) -> Any:
    """Without its own retries, after which it would send on the closed channel. Its caller retries too."""
    return call.func(*args[:-2])


def _annotate(call: Callable[[], None], _: Any, error: Exception, /, *__: Any) -> None:
    """Quoting a command that holds a large result keeps the interpreter's lock from every other thread."""
    if not is_outage(error):
        call()


def _use_backend(call: Any, backend: Any, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Beneath Celery's own retries, which are off by default and pause for up to ten seconds."""

    def may_pass(error: Exception) -> bool:
        if outage := is_outage(error, backend):
            backend.on_backend_retryable_error(error)
        return outage

    def patient(*args: Any, **kwargs: Any) -> Any:
        return outlast(functools.partial(action, *args, **kwargs), may_pass)

    return call.func(backend, patient, *args, **kwargs)


def _command(send: Callable[[], Any], client: Any, name: Any, /, *_: Any, **__: Any) -> Any:
    return send() if str(name).startswith(_BLOCKING) else _offer(send, client.connection_pool)


def _script(run: Callable[[], Any], /, *_: Any, **__: Any) -> Any:
    """redis-py loads a missing script once. A server that restarts after that has lost it again."""
    for _try in range(_SCRIPT_TRIES - 1):
        with contextlib.suppress(redis.exceptions.NoScriptError):
            return run()
    return run()


def _transaction(send: Callable[[], Any], pipeline: Any, /, *_: Any, **__: Any) -> Any:
    def again() -> Any:
        pipeline.command_stack, pipeline.scripts = list(commands), set(scripts)
        return send()

    if pipeline.watching or not pipeline.transaction:  # part of it may have been done
        return send()
    commands, scripts = pipeline.command_stack, pipeline.scripts
    return _offer(again, pipeline.connection_pool)


def _offer(send: Callable[[], Any], pool: Any) -> Any:
    def may_pass(error: Exception) -> bool:
        if isinstance(error, redis.ReadOnlyError):  # the server's name may lead to a new primary by now
            pool.disconnect(inuse_connections=False)
        # For messages, kombu reconnects, perhaps to another server.
        return is_outage(error) and (role == "results" or isinstance(error, redis.ResponseError))

    role = getattr(pool, _ROLE, None)
    waits = role == "results" or (role and threading.get_ident() in storing)
    return outlast(send, may_pass) if waits else send()
