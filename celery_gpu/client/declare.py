"""`@gpu_task`."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Literal,
    Protocol,
    get_args,
    overload,
)

import celery
from celery import _state
from celery.app.task import Context
from celery.local import Proxy
lazy from celery.app import trace

from ..core import headers
from ..core.signatures import hints_of, signature_of
from ..core.to_builtin import private_copy
from ..errors import ConfigurationError, suggest
from ..models.declare import gpu_model
from ..models.model import GpuModel, no_model
from ..models.sets import count_in, declare_set
from ..units import Duration, parse_count, parse_duration
from .batched_task import BatchedTask
from .choices import EACH, TaskOptions
from .plugin import current_app
from .task import GpuTask, calls, with_limits_in_seconds
lazy from . import direct

LARGEST_BATCH = 2048
_NEEDS = ("vram", "gpus", "max_copies", "where", "files", "cpu_fallback")
_CELERY_OPTIONS = (
    "autoretry_for bind base compression delivery_mode dont_autoretry_for exchange pydantic pydantic_context "
    "pydantic_dump_kwargs pydantic_strict queue retry_backoff retry_backoff_max retry_jitter retry_kwargs "
    "routing_key store_eager_result"
)


class _Plain(Protocol):
    def __call__[**P, R](self, function: Callable[Concatenate[Any, P], R], /) -> GpuTask[P, R]: ...


class _Bound(Protocol):
    def __call__[**P, R](self, function: Callable[Concatenate[Any, Any, P], R], /) -> GpuTask[P, R]: ...


class _Bare(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> GpuTask[P, R]: ...


class _Batched(Protocol):
    def __call__[Item, **P, R](
        self, function: Callable[Concatenate[Any, list[Item], P], Iterable[R | Exception]], /
    ) -> GpuTask[Concatenate[Item, P], R]: ...


class _BoundBatched(Protocol):
    def __call__[Item, **P, R](
        self, function: Callable[Concatenate[Any, Any, list[Item], P], Iterable[R | Exception]], /
    ) -> GpuTask[Concatenate[Item, P], R]: ...


class _Several(Protocol):
    def __call__(self, function: Callable[..., Any], /) -> GpuTask[..., Any]: ...


type Model = GpuModel[Any] | str


@overload
def gpu_task(
    *, model: Model, bind: Literal[False] = False, batch_size: None = None, **options: Any
) -> _Plain: ...
@overload
def gpu_task(*, model: Model, bind: Literal[True], batch_size: None = None, **options: Any) -> _Bound: ...
@overload
def gpu_task(*, model: Model, bind: Literal[False] = False, batch_size: int, **options: Any) -> _Batched: ...
@overload
def gpu_task(*, model: Model, bind: Literal[True], batch_size: int, **options: Any) -> _BoundBatched: ...
@overload
def gpu_task(*, model: list[Any] | tuple[Model, ...], **options: Any) -> _Several: ...
@overload
def gpu_task(*, model: None = None, bind: Literal[False] = False, **options: Any) -> _Bare: ...
@overload
def gpu_task(*, model: None = None, bind: Literal[True], **options: Any) -> _Plain: ...
def gpu_task(
    *misplaced: Any,
    model: Model | list[Any] | tuple[Model, ...] | None = None,
    bind: bool = False,
    lane: str | None = None,
    project: str | None = None,
    batch_size: int | None = None,
    batch_wait: Duration = 0,
    arrays: bool = False,
    preemptible: bool = False,
    expected_time: Duration | None = None,
    **options: Any,
) -> Any:
    """Declare a task whose function gets `model`, loaded, before its own arguments.

    With a list of models, it gets each of them, in that order.
    With `vram` or `gpus` in place of a model, each call runs in a fresh process on memory of its own.
    Takes any option of a Celery task as well. Like `shared_task`, it works before an app exists.
    """
    needs = {name: options.pop(name) for name in _NEEDS if name in options}
    _check_options(with_limits_in_seconds(options))
    if model is not None and needs:
        raise ConfigurationError(f"With a model, {next(iter(needs))}= belongs on its @gpu_model.")
    if isinstance(model, list | tuple) or (isinstance(model, str) and count_in(model) > 1):
        model = declare_set(model)
    if isinstance(model, set | frozenset):
        raise ConfigurationError("model= is a set, which has no order. Give a list, in the arguments' order.")
    if misplaced or not (isinstance(model, str | GpuModel) or needs.keys() & {"vram", "gpus"}):
        raise ConfigurationError(
            "@gpu_task needs model=, given a @gpu_model function or its name; or else vram= or gpus=."
        )
    gpu = TaskOptions(
        model=model.name if isinstance(model, GpuModel) else model or "",
        lane=lane,
        project=project,
        batch_size=None if batch_size is None else parse_count(batch_size, "batch_size", most=LARGEST_BATCH),
        batch_wait=parse_duration(batch_wait, "batch_wait"),
        preemptible=preemptible,
        expected_time=None if expected_time is None else parse_duration(expected_time, "expected_time"),
        bound=bind,
        bare=model is None,
        arrays=arrays,
    )
    if gpu.batch_wait and not gpu.batch_size:
        raise ConfigurationError("batch_wait only applies to batches. Add batch_size, or remove batch_wait.")
    if gpu.bare and gpu.batch_size:
        raise ConfigurationError(
            "A task without a model has a process to itself, so it can't have batch_size."
        )
    if preemptible and options.get("acks_late") is False:
        raise ConfigurationError(
            "A preempted task runs again, so preemptible=True can't have acks_late=False."
        )

    def declare(function: Callable[..., Any]) -> Any:
        if not gpu.bare:
            return _declare(function, gpu, options)
        return _declare(function, replace(gpu, model=_bare_model(function, options, needs)), options)

    return declare


def _bare_model(function: Callable[..., Any], options: dict[str, Any], needs: dict[str, Any]) -> str:
    """Memory alone is scheduled as an uncached model, named after the task. No `vram` means whole devices."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # a worker imports the script under its own name
        script = vars(sys.modules[module])
        module = getattr(script.get("__spec__"), "name", None) or Path(script.get("__file__", "main")).stem
    name = re.sub(r"[^\w./-]", "_", options.get("name") or f"{module}.{function.__name__}")
    return gpu_model(name=name, cache=False, **{"vram": "0B", **needs})(no_model).name


def _check_options(options: dict[str, Any]) -> None:
    base = options.get("base") or celery.Task
    for option in options:
        if option not in _CELERY_OPTIONS.split() and not hasattr(base, option):
            public = (name for name in dir(base) if not name.startswith("_"))
            own = inspect.signature(gpu_task).parameters.keys() - {"misplaced", "options"}
            raise ConfigurationError(
                f"@gpu_task has no option {option!r}. "
                f"{suggest(option, {*own, *_NEEDS, *_CELERY_OPTIONS.split(), *public})} "
                "An attribute of your own belongs on a task class, given as base=."
            )


def _declare(function: Callable[..., Any], gpu: TaskOptions, options: dict[str, Any]) -> Any:
    signature = _signature_for_callers(function, gpu)

    @functools.wraps(function)
    def run(task: GpuTask[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (calls.invoke or direct.invoke)(task, args, kwargs)

    run.__signature__ = signature  # type: ignore[attr-defined]
    names = list(signature.parameters)[1:]
    attributes = {**options, "gpu": gpu, "body": function if gpu.bound else staticmethod(function)}
    if gpu.batch_size:
        attributes["item_name"] = names[0]

    def register(app: Any) -> None:
        # Celery evaluates whatever annotations it finds, and only pydantic has a use for them.
        hints = run.__annotations__ = (
            hints_of(function, [*names, "return"]) if options.get("pydantic") else {}
        )
        if gpu.batch_size:  # it validates one call, and so one item
            hints |= {name: _element_of(hints[name]) for name in hints.keys() & {names[0], "return"}}
        theirs = options.get("base") or app.Task
        ours = BatchedTask if gpu.batch_size else GpuTask
        base = type("GpuTask", (ours, theirs), {"acks_late": _acks_late(theirs)})
        task = app._task_from_fun(run, **{**attributes, "base": base, "bind": True})
        if base in type(task).__bases__ and gpu.batch_size and trace.task_has_custom(task, "__call__"):
            task.wrap_batches()

    def registered() -> Any:
        app = current_app()
        return app.tasks[options.get("name") or app.gen_task_name(function.__name__, function.__module__)]

    _state.connect_on_app_finalize(register)
    for app in list(_state._get_active_apps()):  # type: ignore[attr-defined]
        if app.finalized:
            with app._finalize_mutex:
                register(app)
    return Proxy(registered)


def _element_of(hint: Any) -> Any:
    """X, from list[X] or list[X | Exception]."""
    element = next(iter(get_args(hint)), Any)
    kinds = [
        each for each in get_args(element) if not (inspect.isclass(each) and issubclass(each, Exception))
    ]
    return kinds[0] if len(kinds) == 1 < len(get_args(element)) else element


def _acks_late(base: type) -> bool:
    """True, unless a task class of the user's own says otherwise."""
    said = (
        vars(each)["acks_late"]
        for each in base.__mro__
        if "acks_late" in vars(each) and not vars(each).get("__bound__")
    )
    return next((value for value in said if value is not None), True)


def _each(self: GpuTask[..., Any], model: Any, name: str, arguments: list[list[Any]]) -> list[Any]:
    """What `map`, `starmap` and `chunks` send. As in Celery, each is a direct call."""
    task: Any = self.app.tasks[name]
    chosen = {key: value for key in headers.PLACEMENT if (value := self.request.get(key)) is not None}
    fields = dict.fromkeys(headers.PLACEMENT) | chosen
    task.request_stack.push(
        Context(fields, parent_id=self.request.id, headers={**(self.request.headers or {}), **chosen})
    )
    try:
        return [
            private_copy(task.portable(result, self.request)) for result in task.call_each(model, arguments)
        ]
    finally:
        task.request_stack.pop()


def _signature_for_callers(function: Callable[..., Any], gpu: TaskOptions) -> inspect.Signature:
    """The function's signature as Celery checks calls against it: bound, and without the model."""
    name = getattr(function, "__name__", repr(function))
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"The GPU task {name} is async, and Celery runs only a plain `def`.")
    signature = signature_of(function)
    parameters = list(signature.parameters.values())
    models = gpu.model.partition(":")[0].split("+") if count_in(gpu.model) > 1 else ["model"] * (not gpu.bare)
    wanted = ["self"] * gpu.bound + models + ["items"] * bool(gpu.batch_size)
    leading = [p for p in parameters[: len(wanted)] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(leading) < len(wanted):
        raise ConfigurationError(f"The GPU task {name} must start with the parameters ({', '.join(wanted)}).")
    rest = parameters[gpu.bound + len(models) :]
    task = inspect.Parameter(
        "_task_", min([inspect.Parameter.POSITIONAL_OR_KEYWORD, *(p.kind for p in rest)])
    )
    return signature.replace(parameters=[task, *rest])


def declare_own_tasks() -> None:
    gpu_task(name=EACH, model="", bind=True, arrays=True)(_each)  # the mapped task decides what they become
