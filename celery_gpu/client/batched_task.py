"""The class of tasks with `batch_size`: callers give one item each, and the function gets a list."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import contextmanager
from types import GeneratorType
from typing import Any

import celery
from celery import _state, states
from celery.app.task import Context
from celery.utils import functional
from kombu.utils.json import dumps

from ..core.to_builtin import private_copy
from ..errors import BatchError
from .batch_request import BatchRequest, SplitBatch
from .task import GpuTask, calls

_OUTCOMES = states.READY_STATES | {states.RETRY, states.REJECTED, states.IGNORED}


class _Wrapping(threading.local):
    """While a task class's `__call__` runs around a batch: the task, and what its `run` stands for."""

    task: Any = None
    run: Any = None


_wrapping = _Wrapping()


class BatchedTask[**P, R](GpuTask[P, R]):
    item_name: str  # the parameter that a batch collects
    _wrapper: Callable[..., Any] | None = None

    @property
    def batch_requests(self) -> Sequence[Any]:
        """Inside the function: each item's request, in the order of the items."""
        if self.request_stack.top is None:
            # Not a RuntimeError, which would break tools that list a task's attributes, such as autospec.
            raise AttributeError(
                f"{self.name} is not running on this thread, so it has no batch_requests here. "
                "Read self.batch_requests in the task's function, and pass it to the threads that need it."
            )
        return self._requests()

    def retry(self, *args: Any, **options: Any) -> Any:
        self._need_one_item("retry()")
        return super().retry(*args, **options)

    def replace(self, sig: Any) -> Any:
        self._need_one_item("replace()")
        return super().replace(sig)

    def update_state(self, task_id: Any = None, state: Any = None, meta: Any = None, **kwargs: Any) -> None:
        if task_id is None and state in _OUTCOMES:  # unlike progress, an outcome is one item's
            self._need_one_item(f"update_state(state={state!r})")
        requests = self._requests()
        for request in [each for each in requests if task_id in (None, each.id)] or requests[:1]:
            with self.as_current(request):
                super().update_state(task_id, state, meta, **kwargs)

    def push_request(self, *args: Any, **kwargs: Any) -> None:
        if _wrapping.task is self:  # the list of items is not any request's arguments
            self.request_stack.push(self.request)
        else:
            super().push_request(*args, **kwargs)

    def wrap_batches(self) -> None:
        """Move the task class's `__call__` from around each item to around the function."""
        kind: Any = type(self)
        kind._wrapper, kind.__call__ = kind.__call__, _call_for_item
        for_item = self.run

        @functools.wraps(for_item)
        def run(*args: Any, **kwargs: Any) -> Any:
            return (_wrapping.run if _wrapping.task is self else for_item)(*args, **kwargs)

        self.run = run  # type: ignore[method-assign]

    @contextmanager
    def as_current(self, request: Any) -> Iterator[None]:
        _state._task_stack.push(self)  # type: ignore[attr-defined]
        self.request_stack.push(request)
        try:
            yield
        finally:
            self.request_stack.pop()
            _state._task_stack.pop()  # type: ignore[attr-defined]

    def split_item(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """A call's own item, and the arguments that it must share with its batch."""
        if args:
            return args[0], args[1:], kwargs
        if self.item_name not in kwargs:
            raise TypeError(f"{self.name}() is missing its item, {self.item_name!r}")
        return kwargs[self.item_name], (), {key: v for key, v in kwargs.items() if key != self.item_name}

    def validated(self, args: Sequence[Any], kwargs: dict[str, Any], request: Any) -> Any:
        """One call's arguments, as `pydantic=True` converts them."""
        if not self._dump_pydantic_arguments:  # type: ignore[attr-defined]
            return args, kwargs
        with self.as_current(request):
            return self._through_pydantic(args, kwargs, lambda _, *converted: converted)

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        item, rest, shared = self.split_item(args, kwargs)
        return _unless_error(*self.call_batch(model, [self.request], [item], rest, shared))

    def call_each(self, model: Any, arguments: list[list[Any]]) -> Iterator[Any]:
        fields, positions = vars(self.request), itertools.count()
        whole = fields.get("parent_id")  # the map's own id
        for _, alike in itertools.groupby(arguments, key=lambda args: _comparable(args[1:])):
            for part in functional.chunks(alike, self.gpu.batch_size or 1):
                requests = [Context(fields, id=whole and f"{whole}.{next(positions)}") for _ in part]
                yield from self._call_part(model, requests, part)

    def _call_part(self, model: Any, requests: list[Any], part: list[list[Any]]) -> Iterator[Any]:
        # Copies, since the function may change them before it asks for a split.
        parts = [self.split_item(*self.validated(args, {}, self.request)) for args in private_copy(part)]
        try:
            results = self.call_batch(model, requests, [item for item, *_ in parts], *parts[0][1:])
        except SplitBatch:
            if len(part) == 1:  # it is meant for a batch that this map was called from
                raise
            for request, args in zip(requests, part, strict=True):
                yield from self._call_part(model, [request], [args])
        else:
            for args, result in zip(part, map(_unless_error, results), strict=True):
                yield self._through_pydantic(args, {}, lambda *_, result=result: result)

    def call_batch(
        self,
        model: Any,
        requests: Sequence[Any],
        items: list[Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> list[Any]:
        """One call of the function. A result that is an exception is that item's failure."""
        count = len(requests)
        request = BatchRequest(requests) if count > 1 else requests[0]
        check = request.check if count > 1 else lambda: None
        raised: list[Exception] = []

        def run(*args: Any, **kwargs: Any) -> list[Any]:
            """What can go wrong does so in here, where a transaction around it sees that."""
            try:
                with _wrapping_of(None, None):
                    returned = self.function(model, *args, **kwargs)
                return self._for_callers(self._one_each(returned, count), requests)
            except Exception as error:
                raised.append(error)
                raise
            finally:
                check()

        try:
            with self.as_current(request):
                if not self._wrapper:
                    return run(items, *args, **kwargs)
                with _wrapping_of(self, run):
                    returned = self._wrapper(items, *args, **kwargs)
            check()
            if raised and _length(returned) != count:  # it handled the error, but has no result for each item
                raise raised[-1]
            return self._one_each(returned, count)
        except Exception:
            if count > 1:  # its items run again, as if this call had never been made
                request.restore()
            raise
        finally:
            raised.clear()  # a traceback keeps tensors allocated

    def _one_each(self, returned: Any, count: int) -> list[Any]:
        if not _is_listlike(returned):
            got = f"a {type(returned).__name__}"
        elif type(returned) is tuple and count > 1 and all(_length(each) == count for each in returned):
            got = "a tuple of sequences, which could be rows or columns"
        elif len(results := list(returned)) != count:
            got = f"{len(results)} results"
        else:
            return results
        raise BatchError(
            f"{self.name} was given {count} items and returned {got}. With batch_size, return a list "
            "with one result per item, in order; put an exception in the place of an item that failed."
        )

    def _for_callers(self, results: list[Any], requests: Sequence[Any]) -> list[Any]:
        if requests[0].called_directly:
            return results
        if self._pickles[0]:
            results = [copy_of_result(result) for result in results]
        return list(map(self.portable, results, requests))

    def _through_pydantic(self, args: Sequence[Any], kwargs: dict[str, Any], inside: Any) -> Any:
        if not self._dump_pydantic_arguments:  # type: ignore[attr-defined]
            return inside(self, args, kwargs)
        before, calls.invoke = calls.invoke, inside
        try:
            return vars(type(self))["run"](self, *args, **kwargs)  # as it is without autoretry_for
        finally:
            calls.invoke = before

    def _requests(self) -> Sequence[Any]:
        request: Any = self.request
        return request.each if isinstance(request, BatchRequest) else [request]

    def _first_id(self) -> str | None:
        first: str | None = self.batch_requests[0].id
        return first

    def _streamed(self, result: Any) -> Any:
        """A generator may fill one buffer again for each item."""
        return list(map(copy_of_result, result)) if type(result) is GeneratorType else result

    def _need_one_item(self, cause: str) -> None:
        request: Any = self.request
        if isinstance(request, BatchRequest) and not request.called_directly:
            request.split(cause)


def copy_of_result(result: Any) -> Any:
    return result if isinstance(result, Exception) else private_copy(result)


def _comparable(values: list[Any]) -> object:
    """Not their repr, which leaves out most of a large array."""
    try:
        return dumps(values)
    except TypeError, ValueError:  # with pickle as the serializer
        return [id(value) for value in values]


def _call_for_item(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    return celery.Task.__call__(task, *args, **kwargs)


@contextmanager
def _wrapping_of(task: Any, run: Any) -> Iterator[None]:
    before = _wrapping.task, _wrapping.run
    _wrapping.task, _wrapping.run = task, run
    try:
        yield
    finally:
        _wrapping.task, _wrapping.run = before


def _unless_error(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def _length(value: Any) -> int:
    return len(value) if _is_listlike(value) and isinstance(value, Sized) else -1


def _is_listlike(value: object) -> bool:
    """Iterating over a mapping or a table would give its keys as results."""
    if isinstance(value, str | bytes | Mapping | Set) or hasattr(value, "columns"):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
