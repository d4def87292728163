"""Celery's tracer in two halves, so that one call can run between many requests' starts and ends."""

import os
import threading
import time
from types import SimpleNamespace
from typing import Any

from celery import signals, states
from celery.app import trace
from celery.app.task import Context
from celery.loaders.base import BaseLoader

_trace: Any = trace


class _Finishing(threading.local):
    active = False
    started: float | None = None
    error: Exception | None = None


_finishing = _Finishing()


class _UnlessFinishing:
    """Stands for `track_started=True`, which the whole tracer obeys and the second half must not."""

    def __bool__(self) -> bool:
        return not _finishing.active


class SplitTracer:
    """Make it before any thread runs tasks: Celery's tracer keeps what it finds when it is built."""

    def __init__(self, task: Any, hostname: str) -> None:
        app = task.app
        self._task, self._started = task, {"pid": os.getpid(), "hostname": hostname}
        self._before_start = task.before_start if _trace.task_has_custom(task, "before_start") else None
        self._tracks, task.track_started = bool(task.track_started), task.track_started and _UnlessFinishing()
        self._deduplicates = (
            app.conf.worker_deduplicate_successful_tasks
            and (app.conf.task_acks_late or task.acks_late)
            and app.backend.persistent
        )
        loader = SimpleNamespace(
            on_task_init=lambda *_: None, on_process_cleanup=app.loader.on_process_cleanup
        )
        prerun: Any = signals.task_prerun
        receivers, prerun.receivers, task.before_start = prerun.receivers, [], _raise_start_error
        try:
            self._finish = _trace.build_tracer(task.name, task, loader, hostname, app=app, monotonic=_clock)
        finally:
            prerun.receivers = receivers
            del task.before_start

    @property
    def has_hooks(self) -> bool:
        """Whether the user's code runs at a request's start."""
        return bool(self._before_start) or has_receivers(self._task, signals.task_prerun)

    @property
    def starts_unseen(self) -> bool:
        """Whether `start` would do nothing."""
        stock_loader = type(self._task.app.loader).on_task_init is BaseLoader.on_task_init
        return stock_loader and not (self._before_start or self._tracks or signals.task_prerun.receivers)

    def request(self, fields: dict[str, Any]) -> Any:
        return Context(fields, called_directly=False)

    def has_succeeded(self, request: Any) -> bool:
        """Whether Celery will skip it, as a repeat."""
        repeated = self._deduplicates and (request.delivery_info or {}).get("redelivered")
        return bool(repeated) and self._task.app.AsyncResult(request.id).state == states.SUCCESS

    def start(self, request: Any) -> None:
        """What Celery does before a task's function. `request` must be the task's current one."""
        task = self._task
        if signals.task_prerun.receivers:
            signals.task_prerun.send(
                sender=task, task_id=request.id, task=task, args=request.args, kwargs=request.kwargs
            )
        task.app.loader.on_task_init(request.id, task)
        if self._tracks and not _trace.get_actual_ignore_result(task, request):
            task.backend.store_result(request.id, self._started, states.STARTED, request=request)
        if self._before_start:
            self._before_start(request.id, request.args, request.kwargs)

    def finish(self, request: Any, started: float, start_error: Exception | None) -> Any:
        """The rest, in which the task's `run` has to give the request's outcome."""
        _finishing.active, _finishing.started, _finishing.error = True, started, start_error
        try:
            return self._finish(request.id, request.args, request.kwargs, vars(request))
        finally:
            _finishing.active = False


def has_receivers(task: Any, *sent: Any) -> bool:
    """Apart from Django's, which only close connections."""
    return any(
        getattr(receiver, "__module__", "") != "celery.fixups.django"
        for signal in sent
        if signal.receivers
        for receiver in signal._live_receivers(task)
    )


def _clock() -> float:
    """The tracer's first reading is of the request's start."""
    started, _finishing.started = _finishing.started, None
    return started or time.monotonic()


def _raise_start_error(*_: object) -> None:
    error, _finishing.error = _finishing.error, None
    if error:
        raise error
