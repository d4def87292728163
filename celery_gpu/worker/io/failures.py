"""Failing a task that the worker has given up on, from as much of its message as can be read."""

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app import trace
from celery.utils.saferepr import saferepr
from kombu.exceptions import OperationalError

from ...broker import Claim, DeadLetter, aside
from ...broker.contents import context_of, ids_in
from ...compat.outages import is_outage, outlast, patiently
from ...core import headers

_trace: Any = trace


def despite_outage[T](backend: Any, action: Callable[[], T]) -> T:
    """Each write waits by itself. Only a message that can't be sent makes the whole action run again."""
    return patiently(backend, lambda: outlast(action, _is_unsent))


def _is_unsent(error: Exception) -> bool:
    return isinstance(error, OperationalError) and is_outage(error)


def exception_info(error: Exception, traceback: str = "") -> Any:
    try:
        raise error.with_traceback(None)
    except Exception:
        info = ExceptionInfo()
    info.exception, info.traceback = error, traceback or f"{type(error).__name__}: {error}\n"
    return info


def has_ended(app: Any, context: Any) -> bool:
    """Whether its outcome is stored, as far as the backend can say."""
    with contextlib.suppress(Exception):
        backend = (_task_of(app, context) or app).backend
        if not backend.as_uri().startswith("rpc"):  # where reading would take the result from its owner
            return despite_outage(backend, lambda: backend.get_state(context.id)) in states.READY_STATES
    return False


def _task_of(app: Any, context: Any) -> Any:
    name = context.get("task")
    return app.tasks.get(name) if isinstance(name, str) else None


def fail(app: Any, context: Any, error: Exception, info: Any) -> None:
    """Store the failure, which releases the task's callers and its chord, and call its handlers."""
    task = _task_of(app, context)
    backend = (task or app).backend
    stores = (
        not task or not _trace.get_actual_ignore_result(task, context) or task.store_errors_even_if_ignored
    )
    if context.id:
        despite_outage(
            backend,
            lambda: backend.mark_as_failure(
                context.id, error, info.traceback, request=context, store_result=stores
            ),
        )
    if task:
        patiently(backend, lambda: _call_handlers(task, context, error, info))


def _call_handlers(task: Any, context: Any, error: Exception, info: Any) -> None:
    vars(context).setdefault(headers.PROJECT, None)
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


def dead_letter(claim: Claim, worker: str, reason: str, traceback: str = "") -> DeadLetter:
    context = context_of(claim)
    return DeadLetter(
        id=" ".join(str(context.id or "").split()) or str(uuid.uuid4()),
        task=_text(context.get("task")),
        queue=aside.home(claim.queue),
        reason=_text(reason),
        worker=worker,
        died_at=time.time(),
        arguments=" ".join(_text(context.get(name)) for name in ("argsrepr", "kwargsrepr")).strip(),
        traceback=_text(traceback),
        followers=list(ids_in(context.chain)),
    )


def _text(value: object) -> str:
    """Without lone surrogates, which can't be stored or printed."""
    text = value if isinstance(value, str) else saferepr(value) if value else ""
    return text.encode(errors="backslashreplace").decode()
