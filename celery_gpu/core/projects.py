"""Projects: their weights and limits, and what they are called in the broker."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from ..errors import ConfigurationError
from ..units import parse_count
from .lanes import from_json, parse_options

OTHERS = "*"  # in gpu_projects: each project that is not named there
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class Project:
    weight: float = 1.0
    max_depth: int | None = None


_PLAIN = Project()


class Projects(dict[str, Project]):
    """Those that gpu_projects names, by label."""

    others = _PLAIN

    def of(self, label: str) -> Project:
        return self.get(label, self.others if label else _PLAIN)


def label_of(project: object) -> str:
    """The same in any case, and safe in a key or a queue's name. Empty for tasks without a project."""
    return "" if project is None else _label(str(project))


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> str:
    label = quote(name.strip().lower(), safe="", errors="backslashreplace")
    if len(label) <= _LONGEST_LABEL:
        return label
    return hashlib.blake2b(label.encode(), digest_size=16).hexdigest()


def _weight(value: Any, what: str) -> float:
    try:
        weight = float(str(value))
    except ValueError:
        weight = 0.0
    if not 1e-6 <= weight <= 1e6:
        raise ConfigurationError(
            f"{what} is {value!r}. Give a number above zero, such as 2 or 0.5, from 0.000001 to 1000000."
        )
    return weight


OPTIONS = {"weight": _weight, "max_depth": parse_count}


def parse_projects(value: object, what: str = "gpu_projects") -> Projects:
    """From a mapping of names to options; as text, JSON."""
    if not isinstance(value := from_json(value, what), Mapping):
        raise ConfigurationError(f"{what} is {value!r}. Give a mapping, such as {{'acme': {{'weight': 2}}}}.")
    projects = Projects()
    for name, options in value.items():
        project = Project(**parse_options({} if options is None else options, OPTIONS, f"{what}[{name!r}]"))
        if str(name).strip() == OTHERS:
            projects.others = project
        elif label_of(name) in projects:
            raise ConfigurationError(f"{what} lists {name!r} twice, since case and spaces don't count.")
        else:
            projects[label_of(name)] = project
    return projects
