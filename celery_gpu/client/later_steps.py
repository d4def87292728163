"""Noting in a message where its later steps belong.

The worker that sends such a step may run an older release, which lacks the step's task or model.
"""

import contextlib
import functools
from typing import Any

from celery.canvas import Signature

from ..compat.canvas import changed_copy
from ..core import headers
from ..errors import GpuError
from .choices import choose, declared_for, options_of, with_inherited
from .errbacks import takes_failure
from .plugin import plugin_for


def with_routes(app: Any, later: dict[str, Any]) -> dict[str, Any]:
    """A copy of a message's callbacks, errbacks, chain and chord."""
    return {kind: _noted(app, steps, kind == "errbacks") for kind, steps in later.items()}


def _noted(app: Any, steps: Any, are_errbacks: bool) -> Any:
    if isinstance(steps, list | tuple):
        return [_noted(app, each, are_errbacks) for each in steps]
    if not isinstance(steps, Signature):  # a plain dict came in a message, whose sender has done this
        return steps
    return changed_copy(steps, app, functools.partial(_note, app, are_errbacks))


def _note(app: Any, is_errback: bool, step: Any) -> None:
    options = step.options
    for link in options.keys() & {"link", "link_error"}:
        options[link] = _noted(app, options[link], link == "link_error")
    if not options_of(task := app.tasks.get(step.task)):
        return
    declared, lanes = declared_for(task, step.args), plugin_for(app).settings.lanes
    with contextlib.suppress(GpuError):  # an earlier step may yet create its variant
        own = with_inherited(app, declared, options)
        options[headers.ROUTE] = choose(lanes, declared, own, own.get("headers") or {}, own.get("queue"))
        if is_errback and takes_failure(task, step):
            options[headers.ROUTE][headers.ERRBACK] = True
