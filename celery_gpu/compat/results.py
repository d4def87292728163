"""Storing results through an outage, and several of them at once."""

import functools
from collections.abc import Callable
from typing import Any

from celery import states
from celery.app.defaults import DEFAULTS
from celery.backends.redis import RedisBackend, SentinelBackend
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from .outages import always_be_patient

_MAY_WAIT = "_result_may_wait"


def is_plain_redis(backend: Any) -> bool:
    """A subclass may store results in its own way."""
    return type(backend) in (RedisBackend, SentinelBackend)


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
    if is_plain_redis(backend):
        app._backend_cache = backend  # one for all threads, which a Redis client allows
        backend.client.set_retry(Retry(ConstantBackoff(0.25), -1))  # also while it waits for a result


def let_wait(request: Any) -> None:
    setattr(request, _MAY_WAIT, True)


def collect_results(backend: Any, collect: Callable[[str, bytes, Any], None]) -> None:
    """The results that may wait go to `collect(task_id, key, value)`, encoded as the backend would."""
    stock = backend.mark_as_done

    def mark_as_done(
        task_id: str, result: Any, request: Any = None, store_result: bool = True, state: str = states.SUCCESS
    ) -> None:
        if not (getattr(request, _MAY_WAIT, False) and store_result and state == states.SUCCESS):
            stock(task_id, result, request, store_result, state)
            return
        meta = backend._get_result_meta(backend.encode_result(result, state), state, None, request)
        meta["task_id"] = task_id
        collect(task_id, backend.get_key_for_task(task_id), backend.encode(meta))

    backend.mark_as_done = mark_as_done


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
