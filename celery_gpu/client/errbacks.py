"""Errbacks that take (request, exc, traceback).

Celery calls these in the failed task's own process. A GPU task needs its model, which may have no room
there, so it is sent as a message like any other.
"""

import logging
from collections.abc import Sequence
from typing import Any

from celery.app.task import Context
from kombu.exceptions import EncodeError
from kombu.serialization import dumps

from ..core import headers
from ..core.signatures import signature_of
from .choices import options_of

logger = logging.getLogger(__name__)


def divert(backend: Any, errback: Any, request: Any, error: Exception, traceback: str | None) -> bool:
    """False leaves the errback to Celery."""
    task, noted = backend.app.tasks.get(errback.task), errback.options.get(headers.ROUTE, {})
    if not (takes_failure(task, errback) if task else noted.get(headers.ERRBACK)):
        return False
    try:
        _send(backend, errback, request, error, traceback)
    except Exception:  # as in Celery, one errback's trouble doesn't stop the next
        logger.exception("The errback %s could not be sent.", errback.task)
    return True


def takes_failure(task: Any, errback: Any) -> bool:
    """Celery gives a bound task the failed task's id, which stays so wherever it fits the function."""
    if not options_of(task) or errback.immutable:
        return False

    def fits(count: int) -> bool:
        try:
            signature_of(type(task).run).bind(task, *[None] * count, *errback.args, **errback.kwargs)
        except TypeError:
            return False
        return True

    return fits(3) and not (task.gpu.bound and fits(1))


def _send(backend: Any, errback: Any, request: Any, error: Exception, traceback: str | None) -> None:
    options = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if backend.app.conf.task_always_eager or (request.delivery_info or {}).get("is_eager"):
        errback.apply((request, error, traceback), **options)
        return
    task = backend.app.tasks.get(errback.task)
    serializer = errback.options.get("serializer") or (
        task.serializer if task else backend.app.conf.task_serializer
    )

    def sendable(value: Any) -> Any:
        try:
            dumps(value, serializer)
        except EncodeError:
            return repr(value)
        return value

    fields = {name: sendable(value) for name, value in vars(request).items() if not name.startswith("_")}
    described = backend.prepare_exception(error, serializer)
    if isinstance(described, dict):
        described["exc_message"] = list(map(sendable, described["exc_message"]))
    marked = {**(errback.options.get("headers") or {}), headers.ERRBACK: True}
    errback.apply_async((fields, described, traceback), headers=marked, **options)


def read_arguments(task: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """The reverse of what `_send` did."""
    fields, described, *rest = args
    error = described if isinstance(described, BaseException) else task.backend.exception_to_python(described)
    return Context(fields), error, *rest
