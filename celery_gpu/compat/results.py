"""Storing results through an outage, and several of them at once."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from importlib import resources
from typing import Any

from celery import states
from celery.app.defaults import DEFAULTS
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend, SentinelBackend
from celery.backends.rpc import RPCBackend
from redis.backoff import ConstantBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from .full_redis import HEADROOM
from .outages import always_be_patient

STORE_RESULTS = HEADROOM.encode() + (resources.files(__package__) / "store_results.lua").read_bytes()
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)  # what Celery raises at a bad canvas
_TEXT = {str, type(None)}
_MAY_WAIT = "_result_may_wait"
# ARGV: the value that was read, the new one, and the seconds it lasts (0 for ever).
_SET_IF_UNCHANGED = """if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
if ARGV[3] ~= '0' then redis.call('EXPIRE', KEYS[1], ARGV[3]) end
redis.call('PUBLISH', KEYS[1], ARGV[2])
return 1
"""


def is_plain_redis(backend: Any) -> bool:
    """A subclass may store results in its own way."""
    return type(backend) in (RedisBackend, SentinelBackend)


def keeps_outcomes(backend: Any) -> bool:
    """Whether any process can look a task's state up."""
    return not isinstance(backend, DisabledBackend | RPCBackend)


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
    always_be_patient(app)
    backend = app.backend
    if keeps_outcomes(backend):
        _guard_outcomes(type(backend))
    if is_plain_redis(backend):
        app._backend_cache = backend  # one for all threads, which a Redis client allows
        backend.client.set_retry(Retry(ConstantBackoff(0.25), -1))  # also while it waits for a result


def _guard_outcomes(kind: Any) -> None:
    """A retry is sent before its state is stored. After a wait, that must not replace the retry's outcome."""
    stock = kind._store_result

    def store_result(
        backend: Any, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None,
        **options: Any,
    ) -> Any:  # fmt: skip
        if is_plain_redis(backend) and state not in states.READY_STATES:
            meta = backend._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
            with contextlib.suppress(NoPermissionError):  # to run scripts
                _store_unless_ended(backend, backend.get_key_for_task(task_id), backend.encode(meta), state)
                return result
        if state == states.RETRY and backend._get_task_meta_for(task_id)["status"] in states.READY_STATES:
            return result
        return stock(backend, task_id, result, state, traceback, request=request, **options)

    kind._store_result = store_result


def _store_unless_ended(backend: Any, key: bytes, value: Any, state: str) -> None:
    ends = states.READY_STATES if state == states.RETRY else {states.SUCCESS}
    store = backend.client.register_script(_SET_IF_UNCHANGED)
    while not ((seen := backend.get(key)) and backend.decode(seen)["status"] in ends):
        if store([key], [seen or "", value, int(backend.expires or 0)]):
            return


def let_wait(request: Any) -> None:
    setattr(request, _MAY_WAIT, True)


def _encoder(backend: Any) -> Callable[[str, Any, str, Any, Any], Any]:
    """What `store_result` would write for a task that has ended."""
    timezone, extended = backend.app.timezone, backend.app.conf.result_extended

    @functools.lru_cache(16)
    def usual_meta(state: str, group: str | None, parent_id: str | None) -> dict[str, Any]:
        """Building it takes a fifth of a short task's time."""
        return dict(backend._get_result_meta(None, state, None, Context(group=group, parent_id=parent_id)))

    def encode(task_id: str, result: Any, state: str, traceback: Any, request: Any) -> Any:
        result, family = backend.encode_result(result, state), (request.group, request.parent_id)
        if extended or traceback or request.children or not _TEXT.issuperset(map(type, family)):
            meta = backend._get_result_meta(result, state, traceback, request)
        else:
            done = datetime.now(timezone).isoformat()
            meta = usual_meta(state, *family) | {"result": result, "date_done": done}
        meta["task_id"] = task_id
        return backend.encode(meta)

    return encode


def collect_results(backend: Any, collect: Callable[[str, bytes, Any], None]) -> None:
    """The results that may wait go to `collect(task_id, key, value)`, encoded as the backend would."""
    stock, encode = backend.mark_as_done, _encoder(backend)

    def mark_as_done(
        task_id: str, result: Any, request: Any = None, store_result: bool = True, state: str = states.SUCCESS
    ) -> None:
        if not (getattr(request, _MAY_WAIT, False) and store_result and state == states.SUCCESS):
            stock(task_id, result, request, store_result, state)
            return
        collect(task_id, backend.get_key_for_task(task_id), encode(task_id, result, state, None, request))

    backend.mark_as_done = mark_as_done


def mark_revoked(backend: Any, requests: Sequence[tuple[Any, bool]], error: Exception) -> None:
    """Each request comes with whether its result is stored. Celery's own would leave its chain pending."""
    with _stored_together(backend) if is_plain_redis(backend) else contextlib.nullcontext(backend) as used:
        for request, stores in requests:
            if stores:
                used.store_result(request.id, error, states.REVOKED, traceback=None, request=request)
            with contextlib.suppress(*_MALFORMED):
                if request.chord:
                    used.on_chord_part_return(request, states.REVOKED, error)
                if request.chain:
                    used._fail_chain(request.chain, error, store_result=True, state=states.REVOKED)


@contextlib.contextmanager
def _stored_together(backend: Any) -> Iterator[Any]:
    """A stand-in whose writes are made at the end. Chords hear after that, since they may read them."""
    stored: list[tuple[Any, ...]] = []
    chord_parts: list[tuple[Any, ...]] = []
    yield _stand_in(
        backend,
        store_result=lambda *given, traceback, request: stored.append((*given, traceback, request)),
        on_chord_part_return=lambda *given: chord_parts.append(given),
    )
    keys = [backend.get_key_for_task(task_id) for task_id, *_ in stored]
    values = itertools.starmap(_encoder(backend), stored)
    try:
        existing = backend.client.eval(STORE_RESULTS, len(keys), *keys, *values, int(backend.expires or 0))
    except NoPermissionError:  # to run scripts
        existing = range(len(stored))
    for position in existing:
        backend.store_result(*stored[position])
    _return_together(backend, chord_parts)


def _return_together(backend: Any, parts: Sequence[tuple[Any, ...]]) -> None:
    """All are counted in one round trip. Then one part of each chord returns again, which may end it."""

    def count(keys: list[bytes], args: list[Any], client: Any) -> tuple[int, ...]:
        keys[2] += b".none"  # in place of the chord's size, so that the script can't find it complete
        backend._chord_part_return_script(keys, args, pipeline)
        return -1, 0, 0, 0  # as for a chord that has ended

    counting, one_of_each = _stand_in(backend, _chord_part_return_script=count), {}
    with backend.client.pipeline(transaction=False) as pipeline:
        for part in parts:
            with contextlib.suppress(*_MALFORMED):
                counting.on_chord_part_return(*part)
                one_of_each[part[0].group] = part
        pipeline.execute()
    for part in one_of_each.values():
        with contextlib.suppress(*_MALFORMED):
            backend.on_chord_part_return(*part)


def _stand_in(backend: Any, **replaced: Any) -> Any:
    copy = object.__new__(type(backend))
    vars(copy).update(vars(backend), **replaced)
    return copy


def watch_reads(backend: Any, callback: Callable[[], None]) -> None:
    """Call back whenever code in this process looks for, or waits for, some task's result."""

    def watched(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            callback()
            return stock(*args, **kwargs)

        return method

    kind = type(backend)  # each thread may have a backend of its own
    for name in ("get_task_meta", "wait_for_pending", "iter_native"):
        setattr(kind, name, watched(getattr(kind, name)))
