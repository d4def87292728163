"""Point this process, and the apps that it has imported already, at a test's own broker and cards."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from celery import _state
lazy from kombu import pools

from ..devices import selection, simulated
from ..plugin import Plugin, installed
from .cards import SimulatedCards

type Env = Mapping[str, str | None]  # None unsets a variable


def using(cards: SimulatedCards) -> Env:
    return {simulated.SETTING: cards.setting, selection.VISIBLE: None}


def private_state(folder: Path) -> Env:
    """Keeps a test's reservations and records away from those of the host's real workers."""
    return {
        "CELERY_GPU_LEDGER_DIR": str(folder / "ledger"),
        "CELERY_GPU_DATABASE_URL": f"sqlite:///{folder}/history.db",
    }


@contextmanager
def redirected(changes: Env) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    _switch_to(changes)
    try:
        yield
    finally:
        _switch_to(before)


def _switch_to(values: Env) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if inprocess := sys.modules.get("celery_gpu.inprocess"):
        inprocess._unload_all()
    installed.update({app: Plugin(app) for app in installed})  # settings are read once per plugin
    _disconnect_apps()


def _disconnect_apps() -> None:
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
