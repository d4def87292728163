"""Seeing the options that are given to a whole chain, chord or group, and reaching its steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from celery import Task, canvas
from celery.utils import functional

_canvas: Any = canvas
_functional: Any = functional


def watch_options(
    matter: Callable[[Mapping[str, Any]], bool],
    on_set: Callable[[Any], object],
    for_sending: Callable[[Any, dict[str, Any]], Any],
) -> None:
    """Where a canvas's options `matter`, it goes to `on_set`, and `for_sending` says what to send instead."""

    def setting(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Any, *args: Any, **options: Any) -> Any:
            returned = stock(self, *args, **options)
            if matter(self.options):
                on_set(self)
            return returned

        return method

    def sending(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
            if matter(options) or matter(self.options):
                if isinstance(self, _canvas._chord) and kwargs and kwargs.get("body"):  # chord(header)(body)
                    self, kwargs = copy_of(self), dict(kwargs)
                    self.kwargs["body"] = kwargs.pop("body")
                self = for_sending(self, options)
            return stock(self, args, kwargs, *more, **options)

        return method

    for kind in (_canvas._chain, _canvas._chord, _canvas.group):
        for name, wrap in {
            "__init__": setting,
            "set": setting,
            "apply": sending,
            "apply_async": sending,
        }.items():
            setattr(kind, name, wrap(getattr(kind, name)))


def watch_tasks(
    eager_options: Callable[[Any, dict[str, Any]], dict[str, Any]],
    retry_options: Callable[[Any, Any], dict[str, Any]],
    in_place_of: Callable[[Any, Any], Any],
) -> None:
    """For every task class, since an ordinary task may be replaced by GPU tasks."""
    task: Any = Task
    stock_apply, stock_again, stock_replace = task.apply, task.signature_from_request, task.replace

    @functools.wraps(stock_apply)
    def apply(self: Any, /, *args: Any, **options: Any) -> Any:
        return stock_apply(self, *args, **eager_options(self, options))

    @functools.wraps(stock_again)
    def signature_from_request(self: Any, request: Any = None, *args: Any, **options: Any) -> Any:
        kept = retry_options(self, self.request if request is None else request)
        return stock_again(self, request, *args, **options, **kept)

    @functools.wraps(stock_replace)
    def replace(self: Any, sig: Any) -> Any:
        return stock_replace(self, in_place_of(self, sig))

    task.apply, task.signature_from_request, task.replace = apply, signature_from_request, replace


def replace_steps(whole: Any, change: Callable[[Any], None]) -> None:
    """Put a changed copy in the place of each task's signature, at any depth and in order."""
    changed = functools.partial(changed_copy, app=whole._app, change=change)
    if isinstance(whole, _canvas.group) and isinstance(whole.tasks, _functional._regen):
        whole.tasks = functional.regen(map(changed, whole.tasks))  # each is sent as its generator gives it
    else:
        whole.kwargs.update({key: changed(whole.kwargs[key]) for key in _members(whole)})


def changed_copy(node: Any, app: Any, change: Callable[[Any], None]) -> Any:
    """A copy of a signature, a canvas or a list of them, with each task's signature changed."""
    if not isinstance(node, dict):
        return node if node is None else [changed_copy(each, app, change) for each in node]
    step = copy_of(_canvas.maybe_signature(node, app=app))
    if members := _members(step):
        step.kwargs.update({key: changed_copy(step.kwargs[key], app, change) for key in members})
    else:
        change(step)
    return step


def _members(step: Any) -> tuple[str, ...]:
    if isinstance(step, _canvas._chord):
        return "header", "body"
    return ("tasks",) if isinstance(step, _canvas._chain | _canvas.group) else ()


def copy_of(step: Any) -> Any:
    """Unlike `clone()`, this runs no constructor."""
    copy: Any = dict.__new__(type(step))
    dict.update(copy, step, kwargs=dict(step["kwargs"]), options=dict(step["options"]))
    vars(copy).update(vars(step))
    return copy
