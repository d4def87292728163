"""`lane=`, `model=` and `project=` on a whole chain, chord or group.

Celery gives such options to the first step alone, or lets them replace each member's own, and drops them
when one canvas is put inside another. So they are written into each step as soon as they are given, under
one option of their own, which the router reads.
"""

import functools
import secrets
from collections.abc import Callable
from typing import Any

from celery import canvas
from celery.utils import functional

from .. import headers
from ..model import GpuModel, resolve_model
from ..plugin import installed
from ..task import EACH, GpuTask

_canvas: Any = canvas
_functional: Any = functional
_CHOICES = frozenset({"lane", "model", "project"})
_OWNER = "gpu_canvas"  # tells what a canvas chose before from what one inside it chose


@functools.cache
def patch() -> None:
    for kind in (_canvas._chain, _canvas._chord, _canvas.group):
        for name in ("__init__", "set"):
            setattr(kind, name, _then_hand_down(getattr(kind, name)))
        for name in ("apply", "apply_async"):
            setattr(kind, name, _first_hand_down(getattr(kind, name)))


def _then_hand_down(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        returned = stock(self, *args, **options)
        if not _CHOICES.isdisjoint(self.options):
            _hand_down(self)
        return returned

    return method


def _first_hand_down(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if _CHOICES.isdisjoint(options) and _CHOICES.isdisjoint(self.options):
            return stock(self, args, kwargs, *more, **options)
        self = _copy(self)
        if isinstance(self, _canvas._chord) and kwargs and kwargs.get("body"):  # chord(header)(body)
            kwargs = dict(kwargs)
            self.kwargs["body"] = kwargs.pop("body")
        given = {name: options.pop(name) for name in options.keys() & _CHOICES}
        self.options.update({name: value for name, value in given.items() if value is not None})
        _check(self.app, self.options, _hand_down(self))
        for name in (*_CHOICES, _OWNER):
            self.options.pop(name, None)
        return stock(self, args, kwargs, *more, **options)

    return method


def _hand_down(whole: Any) -> list[str]:
    """Replace its steps with copies that carry its choices. Returns their tasks' names, in order."""
    owner, names = whole.options.setdefault(_OWNER, secrets.token_hex(4)), []
    chosen = {name: value for name in _CHOICES if (value := whole.options.get(name)) is not None}
    if isinstance(chosen.get("model"), GpuModel):
        chosen["model"] = chosen["model"].name
    if "project" in chosen:
        chosen["project"] = str(chosen["project"])

    def marked(node: Any) -> Any:
        if not isinstance(node, dict):
            return node if node is None else [marked(each) for each in node]
        step = _copy(_canvas.maybe_signature(node, app=whole._app))
        if members := _members(step):
            step.kwargs.update({key: marked(step.kwargs[key]) for key in members})
            return step
        if (name := step.args[0] if step.task == EACH else step.task) not in names:
            names.append(name)
        before = step.options.get(headers.INHERITED, {})
        # Which step is the first on a GPU can only be told where the tasks' code is.
        ours = {key: {"value": value, "by": owner} for key, value in chosen.items()}
        if "model" in ours:
            ours["model"]["tasks"] = list(names)
        step.options[headers.INHERITED] = ours | {
            key: was for key, was in before.items() if was["by"] != owner
        }
        return step

    if isinstance(whole, _canvas.group) and isinstance(whole.tasks, _functional._regen):
        whole.tasks = functional.regen(map(marked, whole.tasks))  # each is sent as its generator gives it
    else:
        whole.kwargs.update({key: marked(whole.kwargs[key]) for key in _members(whole)})
    return names


def _members(step: Any) -> tuple[str, ...]:
    if isinstance(step, _canvas._chord):
        return "header", "body"
    return ("tasks",) if isinstance(step, _canvas._chain | _canvas.group) else ()


def _copy(step: Any) -> Any:
    """Unlike `clone()`, this runs no constructor."""
    copy: Any = dict.__new__(type(step))
    dict.update(copy, step, kwargs=dict(step["kwargs"]), options=dict(step["options"]))
    vars(copy).update(vars(step))
    return copy


def _check(app: Any, options: dict[str, Any], names: list[str]) -> None:
    """A slip should raise here, and not in a worker after some steps have run."""
    if app in installed and any(isinstance(app.tasks.get(name), GpuTask) for name in names):
        if options.get("lane") is not None:
            installed[app].settings.lanes.resolve(options["lane"])
        if options.get("model") is not None:
            resolve_model(options["model"], sending=True)
