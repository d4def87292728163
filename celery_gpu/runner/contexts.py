"""The context that an item or a batch runs in, so that what it sets ends with it."""

import sys
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from typing import Any

from ..client.batch_request import SplitBatch, by_value, same

_UNSET: Any = object()
# These only label traces and log lines, and differ for every task.
_TRACING = frozenset(
    {"current_context", "isolation_scope", "current_scope", "datadog_contextvar", "correlation_id"}
    | {"elasticapm_transaction_var", "elasticapm_spans_var", "celery_parent", "celery_current"}
)


def own_context() -> Context:
    context = copy_context()
    # Sentry changes its scopes in place, so a copy of the variables would still share them.
    if hasattr(sentry := sys.modules.get("sentry_sdk"), "isolation_scope"):
        context.run(_fork_scopes, sentry)
    return context


def run_shared[T](each: Sequence[Context], name: str, function: Callable[..., T], *args: Any) -> T:
    """Call `function` for several items, in a new context with their variables.

    Reading a variable can't be noticed, so one that differs splits the batch whether it is read or not.
    """
    first, shared = each[0], own_context()
    for variable in set[ContextVar[Any]]().union(*each):
        values = [context.get(variable, _UNSET) for context in each]
        if all(same(values[0], value) for value in values):
            shared.run(variable.set, values[0])
        elif variable.name not in _TRACING:
            raise SplitBatch(f"the context variable {variable.name!r}", by_value(values))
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
