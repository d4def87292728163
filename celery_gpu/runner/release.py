"""What a runner tells its worker about the code that it runs."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..client.choices import options_of
from ..models.registry import models


class Imported(NamedTuple):
    files: dict[str, str]  # by module
    loading_since: float  # by the wall clock; the runner may have written a newer file itself


class Redeclared(NamedTuple):
    """The code that it has imported declares this otherwise than the worker's."""

    what: str


def module_files() -> dict[str, str]:
    files = {}
    for name, module in sys.modules.copy().items():
        try:
            file = object.__getattribute__(module, "__dict__").get("__file__")  # which wakes no lazy module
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
        self._told: dict[str, str] = {}

    def tell(self) -> None:
        """What has been imported since the last call."""
        if self._count != (count := len(sys.modules)):
            self._count, before = count, self._told
            self._told = files = module_files()
            if new := {name: file for name, file in files.items() if name not in before}:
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
