"""What the app's own code holds in this process: its globals, caches and tasks' attributes.

A task may keep something of its model's there, such as a tokenizer. The next model must not meet it.
"""

import collections
import functools
import gc
import operator
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..client.batched_task import BatchedTask
from ..client.task import GpuTask
from .release import is_installed, module_files

_DEPTH, _MOST_ITEMS, _MOST_VALUES = 8, 100, 20_000
_NOT_THE_APP = {"celery_gpu", "celery", "__main__", "__mp_main__", *sys.stdlib_module_names}
_CELERYS = frozenset(dir(BatchedTask))
_CACHE = type(functools.cache(len))
_CONTAINERS = (dict, collections.defaultdict, collections.OrderedDict, list, tuple, set, collections.deque)
_PLAIN_HOLDERS = (types.SimpleNamespace, threading.local)

type _Path = tuple[object, ...]


class _Items:
    """A container's members at one moment. Only the first few are looked into, but all are compared."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)

    def __eq__(self, other: Any) -> bool:
        return len(self.members) == len(other.members) and all(map(operator.is_, self.members, other.members))


class AppState:
    def __init__(self, app: Any) -> None:
        self._tasks = tuple(task for task in app.tasks.values() if isinstance(task, GpuTask))
        self._before = _Walk(self._tasks).found

    def change(self) -> str:
        """The name of something that is not as it was. Empty if all is."""
        before, missing = self._before, object()
        for path, value in _Walk(self._tasks).found.items():
            was = before.get(path, missing)
            same = was is value or (type(was) is type(value) in (int, _Items) and was == value)
            imported = type(was).__name__ == "lazy_import" or type(value) is types.ModuleType
            if not (same or imported):
                return ".".join(map(str, path[:2]))
        return ""


class _Walk:
    """Goes by `type()` alone, since anything more would wake proxies and lazy objects."""

    def __init__(self, tasks: tuple[Any, ...]) -> None:
        self.found: dict[_Path, object] = {}
        self._seen: set[int] = set()
        self._modules = _own_modules(frozenset(task.__module__ for task in tasks), len(sys.modules))
        for name in self._modules & sys.modules.keys():
            self._add((name,), vars(sys.modules[name]).copy().items(), _DEPTH)
        for task in tasks:
            own = [(name, value) for name, value in vars(task).items() if name not in _CELERYS]
            self._add((task.name,), [*own, ("function", type(task).body)], _DEPTH)

    def _add(self, holder: _Path, items: Iterable[tuple[object, Any]], depth: int) -> None:
        for key, value in items:
            if not (type(key) is str and key.startswith("__")):
                self.found[path := (*holder, key)] = value
                deeper = depth and (depth == _DEPTH or len(self.found) < _MOST_VALUES)
                if deeper and id(value) not in self._seen and (inner := self._inside(value)):
                    self._seen.add(id(value))
                    self._add(path, inner, depth - 1)

    def _inside(self, value: Any) -> list[tuple[object, Any]]:
        kind = type(value)
        if kind in _CONTAINERS:
            items = _Items(value.values() if issubclass(kind, dict) else value)
            return [("items", items), *enumerate(items.members[:_MOST_ITEMS])]
        if kind is _CACHE:
            return [("misses", value.cache_info().misses)] if value.__module__ in self._modules else []
        if kind is types.FunctionType and value.__module__ in self._modules:
            enclosed = gc.get_referents(*value.__closure__ or ())
            return [*vars(value).items(), *enumerate((*enclosed, value.__defaults__, value.__kwdefaults__))]
        if issubclass(kind, GpuTask):
            return []
        if kind in _PLAIN_HOLDERS or (value if issubclass(kind, type) else kind).__module__ in self._modules:
            slots = gc.get_referents(value) if hasattr(kind, "__slots__") else ()
            return [*getattr(value, "__dict__", {}).items(), *enumerate(slots)]
        return []


@functools.lru_cache(maxsize=1)
def _own_modules(of_tasks: frozenset[str], imported: int) -> frozenset[str]:
    """Those that are not installed, and those in the tasks' packages. `imported` only renews the cache."""
    packages = {name.partition(".")[0] for name in of_tasks}
    return frozenset(
        name
        for name, file in module_files(list(sys.modules)).items()
        if (package := name.partition(".")[0]) not in _NOT_THE_APP
        and (package in packages or (file.startswith("/") and not _is_library(file)))
    )


def _is_library(file: str) -> bool:
    return is_installed(file) or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Such as those that `pip install --target` has filled."""
    return tuple(f"{each}/" for each in sys.path if each and any(Path(each).glob("*.dist-info")))
