"""A say in how an errback is called. Backends are made for each thread, so this patches their class."""

import functools
from collections.abc import Callable
from typing import Any

from celery.app.task import Context
lazy from celery.backends.base import Backend


def offer_first(take: Callable[[Any, Any, Any, Exception, str | None], bool]) -> None:
    """Celery gets the errbacks for which `take(backend, errback, request, error, traceback)` is false."""
    backend_class: Any = Backend
    stock = backend_class._call_task_errbacks

    @functools.wraps(stock)
    def call_errbacks(backend: Any, request: Any, exc: Exception, traceback: str | None) -> None:
        signature = backend.app.signature
        left = [
            each for each in request.errbacks if not take(backend, signature(each), request, exc, traceback)
        ]
        if len(left) < len(request.errbacks):
            request = Context(vars(request), errbacks=left)
        stock(backend, request, exc, traceback)

    backend_class._call_task_errbacks = call_errbacks
