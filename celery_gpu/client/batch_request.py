"""`self.request` in a batch of several items: it shows only what holds for all of them."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from uuid import uuid4

from celery import Celery, Task
from celery.app.task import Context

_MISSING: Any = object()
# These take the running task's id as the parent of a new task.
_SENDERS = frozenset(inspect.unwrap(each).__code__ for each in (Celery.send_task, Task.apply, Task.add_trail))
_LOGGING = logging.Logger.handle.__code__


class SplitBatch(Exception):
    """The function needs something that is not the same for all of its items."""

    def __init__(self, cause: str, parts: Sequence[Sequence[int]] = ()) -> None:
        super().__init__(cause)
        self.parts = parts  # the positions of the items that may stay together, if that is known


class BatchRequest:
    """Reading a field in which the items differ splits the batch by that field."""

    __slots__ = ("_each", "_own", "_saved", "_shared", "_split")
    _protected = 1  # so that Celery's `Task.__call__` leaves it as it is

    def __init__(self, each: Sequence[Any]) -> None:
        fields: dict[str, Any] = {"_each": each, "_shared": {}, "_split": None, "_own": None, "_saved": []}
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"<the requests of a batch of {len(self._each)}>"

    @property
    def each(self) -> Sequence[Any]:
        if not self._saved:  # only now, since most functions never look
            _save([vars(request) for request in self._each], self._saved, set())
        each: Sequence[Any] = self._each
        return each

    def restore(self) -> None:
        """Undo what the function has changed in the requests."""
        for container, content in self._saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)

    def __getattr__(self, name: str) -> Any:
        if name == "children" and _reader_is_celery():
            return self._own_request().children
        if name not in self._shared:
            values = [getattr(request, name, _MISSING) for request in self.each]
            if not _all_same(values):
                if _reader_is_celery():
                    return getattr(self._own_request(), name)
                return _differing(values, f"request.{name}", self.split)
            self._shared[name] = values[0]
        if self._shared[name] is _MISSING:
            raise AttributeError(f"'Context' object has no attribute {name!r}")
        return self._shared[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Context, name):  # such as `chain = None`, which is meant for one item
            self.split(f"request.{name}", self._singly())
        for request in self.each:
            setattr(request, name, value)
        self._shared[name] = value

    @property
    def __dict__(self) -> NoReturn:  # type: ignore[override]
        self.split("all of request", self._singly())

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def split(self, cause: str, parts: Sequence[Sequence[int]] = ()) -> NoReturn:
        object.__setattr__(self, "_split", self._split or (cause, parts))
        raise SplitBatch(cause, parts)

    def check(self) -> None:
        """A function that caught SplitBatch went on without what it had asked for."""
        if self._split:
            raise SplitBatch(*self._split)

    def _singly(self) -> list[list[int]]:
        return [[position] for position in range(len(self.each))]

    def _own_request(self) -> Any:
        """The batch's identity, in log lines and as the parent of the tasks that it sends."""
        if not self._own:
            object.__setattr__(self, "_own", Context(id=f"batch-{uuid4()}", delivery_info={}))
        return self._own


type _Split = Callable[[str, Sequence[Sequence[int]]], NoReturn]


class _Mappings(Mapping[Any, Any]):
    """One mapping for each item, such as their headers, of which some keys may still agree."""

    def __init__(self, each: list[Mapping[Any, Any]], name: str, split: _Split) -> None:
        self._each, self._name, self._split = each, name, split

    def __getitem__(self, key: Any) -> Any:
        values = [mapping.get(key, _MISSING) for mapping in self._each]
        if not _all_same(values):
            return _differing(values, f"{self._name}[{key!r}]", self._split)
        return self._each[0][key]

    def __iter__(self) -> Iterator[Any]:
        if len(parts := by_value([mapping.keys() for mapping in self._each])) > 1:
            self._split(self._name, parts)
        return iter(self._each[0])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return all(self._each) or bool(len(self))

    def __repr__(self) -> str:
        self._split(self._name, by_value(self._each))


def _save(values: Iterable[Any], saved: list[tuple[Any, Any]], seen: set[int]) -> None:
    for value in values:
        if type(value) in (dict, list, set) and id(value) not in seen:
            seen.add(id(value))
            saved.append((value, value.copy()))
            _save(value.values() if type(value) is dict else value, saved, seen)


def _differing(values: list[Any], name: str, split: _Split) -> _Mappings:
    if not all(isinstance(value, dict) for value in values):
        split(name, by_value(values))
    return _Mappings(values, name, split)


def by_value(values: Sequence[Any]) -> list[list[int]]:
    parts: list[list[int]] = []
    for position, value in enumerate(values):
        if part := next((part for part in parts if same(values[part[0]], value)), None):
            part.append(position)
        else:
            parts.append([position])
    return parts


def _all_same(values: Sequence[Any]) -> bool:
    return all(same(values[0], value) for value in values)


def same(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except Exception:  # arrays have no single answer
        return False


def _reader_is_celery() -> bool:
    """Whether a log line is being labelled, or a task sent. Neither is a reason to give up a batch."""
    frame: Any = sys._getframe(2)
    if frame.f_code in _SENDERS:
        return True
    while frame and frame.f_code is not _LOGGING:
        frame = frame.f_back
    return bool(frame)
