"""Storing the failures that the worker decides on. On a thread, since users' handlers may be slow."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import signals
from celery.app import trace
from kombu.exceptions import OperationalError

logger = logging.getLogger(__name__)
_trace: Any = trace


def is_outage(backend: Any, error: Exception) -> bool:
    return isinstance(error, OperationalError) or bool(backend.exception_safe_to_retry(error))


class Failures:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._waiting: queue.SimpleQueue[tuple[Any, Exception, Any, Callable[[], None]]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, context: Any, error: Exception, info: Any, done: Callable[[], None]) -> None:
        self._waiting.put((context, error, info, done))
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="gpu-failures", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        self._app.set_current()
        while True:
            context, error, info, done = self._waiting.get()
            name = context.get("task")
            task = self._app.tasks.get(name) if isinstance(name, str) else None
            try:
                if context.id:
                    self._store(task, context, error, info)
                if task:
                    _tell_handlers(task, context, error, info)
            except BaseException:
                logger.exception("Failing the task %s raised.", context.id)
            done()

    def _store(self, task: Any, context: Any, error: Exception, info: Any) -> None:
        backend = (task or self._app).backend
        stores = (
            not task
            or not _trace.get_actual_ignore_result(task, context)
            or task.store_errors_even_if_ignored
        )
        while True:
            try:
                backend.mark_as_failure(
                    context.id, error, info.traceback, request=context, store_result=stores
                )
            except Exception as trouble:
                if not is_outage(backend, trouble):
                    raise
                time.sleep(1)
            else:
                return


def _tell_handlers(task: Any, context: Any, error: Exception, info: Any) -> None:
    task.request_stack.push(context)
    try:
        signals.task_failure.send(
            sender=task, task_id=context.id, exception=error, args=context.args, kwargs=context.kwargs,
            traceback=error.__traceback__, einfo=info,
        )  # fmt: skip
        task.on_failure(error, context.id, context.args, context.kwargs, info)
        task.after_return("FAILURE", error, context.id, context.args, context.kwargs, None)
    finally:
        task.request_stack.pop()
