"""The `gpu_*` settings, read and checked in one place."""

# ruff: noqa: RUF009

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from celery import Celery

from ..errors import ConfigurationError, suggest
from ..units import MIB, Budget, parse_budget, parse_count, parse_duration, parse_size
from .lanes import Lanes, parse_lanes
from .projects import Projects, parse_projects

# Kubernetes and Docker links define these for any service whose name starts with "celery-gpu".
_SERVICE_LINK = re.compile(r"_(PORT(_\d+_\w+)?|SERVICE_(HOST|PORT\w*))$")


def _names(value: Any, what: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(name for item in items if (name := str(item).strip()))


def _devices(value: Any, what: str) -> str:
    return ",".join(_names(value, what))


def _labels(value: Any, what: str) -> tuple[str, ...]:
    given = (
        [f"{key}={each}" for key, each in value.items()] if isinstance(value, dict) else _names(value, what)
    )
    return tuple(tidy_label(label) for each in given for label in _names(each, what))


def _placement(value: Any, what: str) -> str:
    if (word := re.sub(r"[\s_-]", "", str(value).lower())) not in ("spread", "binpack"):
        raise ConfigurationError(f"{what} is {value!r}. Choose spread or binpack.")
    return word


def _path(value: Any, what: str) -> Path:
    return Path(str(value).strip()).expanduser().absolute()


def _text(value: Any, what: str) -> str:
    return str(value).strip()


def _switch(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigurationError(f"{what} is {value!r}. Give true or false.")
    return word in ("true", "yes", "on", "1")


def _at_least_a_second(value: Any, what: str) -> float:
    if not 1 <= (seconds := parse_duration(value, what)) < float("inf"):
        raise ConfigurationError(f"{what} is {value!r}. Give a finite time of at least one second.")
    return seconds


def _setting(default: Any, parse: Callable[[Any, str], Any]) -> Any:
    return field(default_factory=lambda: default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """Each field is the setting `gpu_<field>`, and `CELERY_GPU_<FIELD>` in the environment."""

    devices: str = _setting("auto", _devices)
    vram_budget: Budget | None = _setting(None, parse_budget)
    ram_budget: Budget | None = _setting(None, parse_budget)
    lanes: Lanes = _setting(parse_lanes("realtime,interactive,batch"), parse_lanes)
    projects: Projects = _setting(Projects(), parse_projects)
    preload_imports: tuple[str, ...] = _setting((), _names)
    labels: tuple[str, ...] = _setting((), _labels)
    placement: str = _setting("spread", _placement)
    learn_imports: bool = _setting(True, _switch)
    ledger_dir: Path | None = _setting(None, _path)
    database_url: str = _setting("", _text)
    history: bool = _setting(True, _switch)
    history_ttl: float = _setting(30 * 86400.0, _at_least_a_second)
    history_max_rows: int = _setting(5_000_000, parse_count)
    metrics_port: str = _setting("", _text)
    lease: float = _setting(12.0, _at_least_a_second)
    max_crashes: int = _setting(3, parse_count)
    max_workers_lost: int = _setting(10, parse_count)
    max_preemptions: int = _setting(3, parse_count)
    unknown_task_wait: float = _setting(300.0, _at_least_a_second)
    dead_letter_ttl: float = _setting(14 * 86400.0, _at_least_a_second)
    stream_ttl: float = _setting(3600.0, _at_least_a_second)
    max_stream_size: int = _setting(64 * MIB, parse_size)
    max_message_size: int = _setting(64 * MIB, parse_size)


_PARSERS = {f"gpu_{each.name}": each.metadata["parse"] for each in fields(Settings)}


def parse_setting(name: str, value: object, spelt: str) -> Any:
    """The value of the setting `name`, which its user knows as `spelt`."""
    if name not in _PARSERS:
        prefix = spelt[: len(spelt) - len(name)]
        known = (prefix + (key.upper() if spelt.isupper() else key) for key in _PARSERS)
        raise ConfigurationError(f"There is no setting {spelt}. {suggest(spelt, known)}")
    return _PARSERS[name](value, spelt)


def read_settings(app: Celery) -> Settings:
    """The environment wins over the app's configuration, as it does for Celery's broker URL."""
    values = {}
    for name, spelt, value in (*_configured(app), *_in_environment()):
        if name not in _PARSERS or (value is not None and str(value).strip()):
            values[name.removeprefix("gpu_")] = parse_setting(name, value, spelt)
    return Settings(**values)


def _configured(app: Any) -> Iterator[tuple[str, str, Any]]:
    conf: Any = app.conf
    conf.get("gpu_lanes")  # loads a pending configuration
    prefix = (app.namespace or "celery").lower().rstrip("_") + "_"
    for mapping in reversed(conf.maps):
        for key in list(mapping):
            name = key.lower().removeprefix(prefix) if isinstance(key, str) else ""
            # Django's settings may hold a GPU_COUNT of the project's own.
            if name.startswith("gpu_") and key != name.upper():
                yield name, key, mapping[key]


def _in_environment() -> Iterator[tuple[str, str, Any]]:
    for key, value in os.environ.items():
        is_link = _SERVICE_LINK.search(key) and (key != "CELERY_GPU_METRICS_PORT" or "://" in value)
        if key.startswith("CELERY_GPU_") and not is_link:
            yield key.lower().removeprefix("celery_"), key, value


def tidy_label(text: object) -> str:
    return "=".join(part.strip() for part in str(text).lower().split("=", 1))
