"""Adding to the classes that an app already uses, and resetting its connections."""

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import _state
from celery.result import ResultBase
from celery.utils import imports
lazy from kombu import pools


def extend(app: Any, *, amqp: type, control: type) -> None:
    """Setting `task_routes` would shadow the user's own, so the classes themselves are extended."""
    app.amqp_cls = _with(imports.symbol_by_name(app.amqp_cls), amqp)
    app.control_cls = _with(imports.symbol_by_name(app.control_cls), control)
    if made := vars(app).get("control"):
        made.__class__ = app.control_cls
    if made := vars(app).get("amqp"):
        made.__class__ = app.amqp_cls
        for cached in ("queues", "router", "send_task_message"):
            vars(made).pop(cached, None)


def mix_in(instance: object, ours: type) -> None:
    instance.__class__ = _with(type(instance), ours)


def _with(current: type, ours: type) -> type:
    """Our behaviour on top of whatever subclass the app already uses."""
    if issubclass(current, ours):
        return current
    return ours if issubclass(ours, current) else type(ours.__name__, (ours, current), {})


def let_results_be_awaited(method: Callable[[Any], Any]) -> None:
    """All of them, since a chain may end in an ordinary task, and an eager result belongs to no app."""
    if not hasattr(ResultBase, "__await__"):
        ResultBase.__await__ = method  # type: ignore[attr-defined]


def disconnect_apps() -> None:
    """Make every app connect anew on next use. Celery has no public way to change an app's broker."""
    state: Any = _state
    for app in list(state._get_active_apps()):
        if consumer := getattr(app._backend, "result_consumer", None):
            with suppress(AttributeError):  # an rpc:// one that was never started
                consumer.stop()
            consumer._pubsub = None  # or results that are collected later would redial a dead server
        app._pool, app._backend_cache, app._local = None, None, threading.local()
        if "amqp" in vars(app):
            app.amqp._producer_pool = None
        if "control" in vars(app):
            vars(app.control.mailbox).pop("producer_pool", None)
    pools.reset()


def abandon_results(url: str) -> None:
    """Of a Redis that is going for good, also in other threads and in closed apps.

    Otherwise a pending result that is collected later would hold up its thread, redialling that server.
    """
    kind = getattr(sys.modules.get("celery.backends.redis"), "ResultConsumer", None)
    for each in gc.get_referrers(kind) if kind else ():
        if type(each) is kind and each.backend.url == url:
            each._pubsub = None


def name_main_after(path: str) -> None:
    """So that a script's tasks keep their names when another process runs it again."""
    imports.MP_MAIN_FILE = path  # type: ignore[attr-defined]
