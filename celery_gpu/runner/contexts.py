"""The context that an item or a batch runs in, so that what it sets ends with it."""

import sys
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import Any

from ..client.batch_request import same

_UNSET: Any = object()


def own_context() -> Context:
    context = copy_context()
    # Sentry changes its scopes in place, so a copy of the variables would still share them.
    if hasattr(sentry := sys.modules.get("sentry_sdk"), "isolation_scope"):
        context.run(_fork_scopes, sentry)
    return context


def run_shared[T](each: Sequence[Context], name: str, function: Callable[..., T], *args: Any) -> T:
    """Call `function` for several items, in a new context with the variables on which theirs agree."""
    (first, *others), shared = each, own_context()
    for variable, value in first.items():
        already = shared.get(variable, _UNSET) is value
        if not already and all(same(value, other.get(variable, _UNSET)) for other in others):
            shared.run(variable.set, value)
    trace = sys.modules.get("opentelemetry.trace")
    if trace and first.run(trace.get_current_span).get_span_context().is_valid:
        # A span has only one parent, so the batch gets its own, with a link to each item's.
        links = [trace.Link(context.run(trace.get_current_span).get_span_context()) for context in each]
        function = trace.get_tracer("celery_gpu").start_as_current_span(
            f"batch/{name}", links=links, record_exception=False, set_status_on_exception=False
        )(function)
    return shared.run(function, *args)


def _fork_scopes(sentry: Any) -> None:
    scope = sentry.Scope
    scope.set_isolation_scope(scope.get_isolation_scope().fork())
    scope.set_current_scope(scope.get_current_scope().fork())
