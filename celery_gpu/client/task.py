"""The class of the tasks that `@gpu_task` makes."""

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import GeneratorType
from typing import (
    TYPE_CHECKING,
    Any,
)

import celery
from celery.utils import functional

from ..core import headers
from ..core.to_builtin import own_arrays, plain
from ..hosting import Hosted
from ..models.registry import resolve_model
from ..models.sets import Several, for_task
from ..units import parse_duration
from .choices import EACH, TaskOptions, choose, declared_for, with_inherited
from .plugin import installed, plugin_for
from .streaming.writer import drive

if TYPE_CHECKING:
    from celery.canvas import Signature
    from celery.result import AsyncResult


type Invoke = Callable[[GpuTask[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Calls(threading.local):
    invoke: Invoke | None = None  # what a task's `run` calls; without it, the model is loaded in this process


calls = _Calls()


if TYPE_CHECKING:

    class _Result[R](AsyncResult[R]):
        def __await__(self) -> Generator[Any, None, R]: ...

    class _Base[**P, R](celery.Task[P, R]):
        # Spelt out so that editors check calls with or without stubs for Celery.
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def delay(self, *args: P.args, **kwargs: P.kwargs) -> _Result[R]: ...
        def si(self, *args: P.args, **kwargs: P.kwargs) -> Signature[R]: ...

else:

    class _Base[**P, R]:
        pass


class GpuTask[**P, R](_Base[P, R]):
    """Mixed in ahead of the app's own task class."""

    gpu: TaskOptions
    body: Callable[..., Any]  # the user's function, bound if it asked to be
    # A GPU task that reaches Celery's own consumer is in the wrong queue.
    Strategy = "celery_gpu.worker.forward:strategy"

    def apply_async(self, *args: Any, **options: Any) -> _Result[R]:
        """As Celery's, with `lane`, `model` and `project` as further options."""
        plugin_for(self.app)
        return super().apply_async(*args, **with_limits_in_seconds(options))  # type: ignore[return-value]

    def apply(self, args: Any = None, *more: Any, **options: Any) -> Any:
        given, declared = options.get("headers") or {}, declared_for(self, args)
        options = with_inherited(self.app, declared, options)
        if self.app in installed:
            lanes = plugin_for(self.app).settings.lanes
            chosen = choose(lanes, declared, options, given, options.get("queue"))
        else:
            chosen = {
                headers.MODEL: resolve_model(for_task(declared.model, options.get("model") or declared.model))
            }
        return super().apply(args, *more, **{**options, "headers": {**given, **chosen}})

    def signature_from_request(self, request: Any = None, *args: Any, **options: Any) -> Any:
        """Celery's retries lose every other header beside one named "headers", which Sentry adds."""
        request = self.request if request is None else request
        again = super().signature_from_request(request, *args, **options)
        kept = {name: value for name in (headers.PROJECT, headers.ERRBACK) if (value := request.get(name))}
        return again.set(headers=kept | (again.options.get("headers") or {}))

    def update_state(self, task_id: Any = None, state: Any = None, meta: Any = None, **kwargs: Any) -> None:
        super().update_state(task_id, state, self.portable(meta), **kwargs)

    # Celery's own would call the function from an ordinary task, outside the model's runner.

    def starmap(self, it: Iterable[Iterable[Any]]) -> Any:
        if self.gpu.bare:
            return celery.group([self.signature(tuple(args), immutable=True) for args in it], app=self.app)
        return self.app.tasks[EACH].si(self.name, [list(args) for args in it])

    def map(self, it: Iterable[Any]) -> Any:
        return self.starmap([item] for item in it)

    def chunks(self, it: Iterable[Iterable[Any]], n: int) -> Any:
        parts: Any = celery.group(
            [self.starmap(part) for part in functional.chunks(iter(it), n)], app=self.app
        )
        parts.group = lambda: parts
        return parts

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result for one caller."""
        return self.function(model, *args, **kwargs)

    def call_each(self, model: Any, arguments: list[list[Any]]) -> Iterator[Any]:
        """The results for `map` and its kin."""
        return (self(*args) for args in arguments)  # type: ignore[call-arg]

    def function(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One call of the user's function, to the end of what it yields."""
        if type(model) is Several and self.name != EACH:
            return self._streamed(self.body(*model, *args, **kwargs))
        if not isinstance(model, Hosted):
            return self._streamed(
                self.body(*args, **kwargs) if self.gpu.bare else self.body(model, *args, **kwargs)
            )
        with ExitStack() as using:
            session = using.enter_context(model.for_task(self._first_id() or ""))
            result = self._streamed(self.body(session, *args, **kwargs))
            return _closing(result, using.pop_all()) if type(result) is GeneratorType else result

    def _first_id(self) -> str | None:
        return self.request.id

    def _streamed(self, result: Any) -> Any:
        if type(result) is not GeneratorType or self.request.called_directly:
            return result
        return drive(self, result)

    def portable(self, value: Any, request: Any = None) -> Any:
        """`value` as the serializers can carry it: to the backend, and on to the next task of `request`."""
        results, messages = self._pickles
        passed_on = request is None or request.chain or request.callbacks or request.chord
        if self.gpu.arrays:
            return own_arrays(value)
        return value if results and (messages or not passed_on) else plain(value)

    @functools.cached_property
    def _pickles(self) -> tuple[bool, bool]:
        return self.app.conf.result_serializer == "pickle", self.serializer == "pickle"


def with_limits_in_seconds(options: dict[str, Any]) -> dict[str, Any]:
    for name in ("time_limit", "soft_time_limit"):
        if not isinstance(options.get(name) or 0, int):
            options[name] = parse_duration(options[name], name)
    return options


def _closing(chunks: Generator[Any, Any, Any], using: ExitStack) -> Generator[Any, Any, Any]:
    with using:
        return (yield from chunks)
