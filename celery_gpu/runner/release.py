"""What a runner tells its worker about the code that it runs."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..client.choices import options_of
from ..models.registry import models


class Imported(NamedTuple):
    files: dict[str, str]  # by module
    loading_since: float  # by the wall clock; the runner may have written a newer file itself


class Redeclared(NamedTuple):
    """The code that it has imported declares this otherwise than the worker's."""

    what: str


def module_files(names: Iterable[str]) -> dict[str, str]:
    files = {}
    for name in names:
        try:  # in this way, which wakes no lazy module
            file = object.__getattribute__(sys.modules.get(name), "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(file, str):
            files[name] = file
    return files


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


class ImportLog:
    def __init__(self, send: Callable[[object], None]) -> None:
        self.loading_since = math.inf
        self._send, self._count = send, 0
        self._told: set[str] = set()

    def skip(self) -> None:
        """What has been imported so far is known to the worker."""
        self._told = set(sys.modules)

    def tell(self) -> None:
        """What has been imported since the last call."""
        if self._count != (count := len(sys.modules)):
            self._count, before, self._told = count, self._told, set(sys.modules)
            if new := module_files(self._told - before):
                self._send(Imported(new, self.loading_since))


def declarations(app: Any) -> dict[str, object]:
    """What a worker keeps of each model and task from its start, and must share with its runners."""
    declared: dict[str, object] = {
        f"the model {model.name}": [
            getattr(model, each.name) for each in dataclasses.fields(model) if each.repr
        ]
        for model in models.values()
    }
    return declared | {f"the task {name}": it for name, task in app.tasks.items() if (it := options_of(task))}


def redeclared(app: Any, expected: Mapping[str, object]) -> Redeclared | None:
    found = declarations(app) if expected else {}
    return next((Redeclared(what) for what in expected if found.get(what) != expected[what]), None)
