"""What Celery's tracer made of a request, in a form that the worker can read."""

from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import Reject, Retry

from .protocol import End, Failure, Outcome


def outcome_of(tracer: Callable[..., Any], *args: Any) -> Outcome:
    try:
        value, info, runtime, text = tracer(*args)
    except Reject as rejection:
        return End.RAISED, Failure.of(rejection), 0.0
    except Exception as error:
        return End.UNRECORDED, Failure.of(error), 0.0
    if not info:
        return End.SUCCEEDED, text, runtime
    raised = value.exception.exc if isinstance(value.exception, ExceptionWithTraceback) else value.exception
    if isinstance(raised, Retry):  # without its signature, and with a cause that any process can read
        raised = Retry(raised.message, raised.exc and _Described(repr(raised.exc)), raised.when)
    return End.RAISED, Failure.of(raised, value.traceback), 0.0


class _Described(Exception):
    def __repr__(self) -> str:
        return str(self)
