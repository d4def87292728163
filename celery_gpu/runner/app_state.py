"""What the app's own code holds in this process: its globals, caches and tasks' attributes.

A task may keep something of its model's there, such as a tokenizer. The next model must not meet it.
"""

import collections
import functools
import itertools
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..client.batched_task import BatchedTask
from ..client.task import GpuTask
from .release import is_installed, module_files

_DEPTH, _MOST_ITEMS = 4, 100
_NOT_THE_APP = {"celery_gpu", "celery", "__main__", "__mp_main__", *sys.stdlib_module_names}
_CELERYS = frozenset(dir(BatchedTask))
_CACHE = type(functools.cache(len))
_PLAIN_HOLDERS = (types.SimpleNamespace, threading.local)

type _Path = tuple[object, ...]


class AppState:
    def __init__(self, app: Any) -> None:
        self._tasks = tuple(task for task in app.tasks.values() if isinstance(task, GpuTask))
        self._before = _Walk(self._tasks).found

    def change(self) -> str:
        """The name of something that is not as it was. Empty if all is."""
        before, missing = self._before, object()
        for path, value in _Walk(self._tasks).found.items():
            was = before.get(path, missing)
            same = was is value or (type(was) is type(value) is int and was == value)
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
            self._add((task.name,), own, _DEPTH)

    def _add(self, holder: _Path, items: Iterable[tuple[object, Any]], depth: int) -> None:
        for key, value in items:
            if not (type(key) is str and key.startswith("__")):
                self.found[path := (*holder, key)] = value
                if depth and id(value) not in self._seen and (inner := self._inside(value)):
                    self._seen.add(id(value))
                    self._add(path, inner, depth - 1)

    def _inside(self, value: Any) -> list[tuple[object, Any]]:
        kind = type(value)
        if kind in (dict, collections.defaultdict, collections.OrderedDict):
            return [("size", len(value)), *enumerate(list(itertools.islice(value.values(), _MOST_ITEMS)))]
        if kind in (list, set, collections.deque):
            return [("size", len(value)), *enumerate(itertools.islice(value, _MOST_ITEMS))]
        if kind is _CACHE:
            return [("misses", value.cache_info().misses)] if value.__module__ in self._modules else []
        if kind is types.FunctionType and value.__module__ in self._modules:
            return [*vars(value).items(), *enumerate(value.__defaults__ or ())]
        if issubclass(kind, GpuTask):
            return []
        if kind in _PLAIN_HOLDERS or (value if issubclass(kind, type) else kind).__module__ in self._modules:
            return list(getattr(value, "__dict__", {}).items())
        return []


@functools.lru_cache(maxsize=1)
def _own_modules(of_tasks: frozenset[str], imported: int) -> frozenset[str]:
    """Those that are not installed, and those in the tasks' packages. `imported` only renews the cache."""
    packages = {name.partition(".")[0] for name in of_tasks}
    return frozenset(
        name
        for name, file in module_files().items()
        if (package := name.partition(".")[0]) not in _NOT_THE_APP
        and (package in packages or (file.startswith("/") and not _is_library(file)))
    )


def _is_library(file: str) -> bool:
    return is_installed(file) or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Such as those that `pip install --target` has filled."""
    return tuple(f"{each}/" for each in sys.path if each and any(Path(each).glob("*.dist-info")))
