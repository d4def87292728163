"""Lanes, and the names of their queues."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigurationError, UnknownLane, suggest
from ..units import parse_count, parse_duration

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")
_OPTIONS: dict[str, Any] = {
    "starve_after": parse_duration,
    "max_depth": parse_count,
    "max_wait": parse_duration,
}
_STARVE_AFTER = {"realtime": 30.0, "interactive": 120.0, "batch": 600.0}


@dataclass(frozen=True)
class Lane:
    name: str
    starve_after: float
    max_depth: int | None = None
    max_wait: float | None = None


class Lanes(dict[str, Lane]):
    """The lanes by name, best first."""

    @property
    def default(self) -> str:
        return "batch" if "batch" in self else next(reversed(self))

    def resolve(self, name: object) -> str:
        if (lane := str(name).strip().lower()) not in self:
            raise UnknownLane(f"There is no lane {name!r}. {suggest(lane, self)} Lanes are set by gpu_lanes.")
        return lane

    def split(self, queue: str) -> tuple[str, str] | None:
        """A queue's lane and model ("" for a bare lane), or None if it is not named after a lane."""
        lane, _, model = queue.partition(".")
        lane = lane.strip().lower()
        return (lane, model.strip()) if lane in self else None


def queue_name(lane: str, model: str) -> str:
    return f"{lane}.{model}" if model else lane


def parse_lanes(value: object, what: str = "gpu_lanes") -> Lanes:
    """From names, best first, or a mapping of names to options; as text, commas or JSON."""
    if isinstance(value := from_json(value, what), str):
        value = [word for word in value.split(",") if word.strip()]
    if not isinstance(value, Mapping | list | tuple) or not value:
        raise ConfigurationError(f"{what} is {value!r}. List the lanes, best first: ['realtime', 'batch'].")
    given: Iterable[tuple[Any, Any]] = (
        value.items() if isinstance(value, Mapping) else ((n, {}) for n in value)
    )
    lanes = Lanes()
    for position, (raw, options) in enumerate(given):
        name = str(raw).strip().lower()
        if not _NAME.fullmatch(name):
            raise ConfigurationError(
                f"{what}: {raw!r} can't be part of a queue name. Use up to 32 letters, digits, '_' and '-'."
            )
        if name in lanes:
            raise ConfigurationError(f"{what} lists {name!r} twice. Remove one.")
        like = "realtime" if position == 0 else "batch" if position == len(value) - 1 else "interactive"
        defaults: dict[str, Any] = {"starve_after": _STARVE_AFTER.get(name, _STARVE_AFTER[like])}
        lanes[name] = Lane(name, **defaults | parse_options(options or {}, _OPTIONS, f"{what}[{name!r}]"))
    return lanes


def from_json(value: object, what: str) -> object:
    """Anything but text that looks like JSON is left as it is."""
    try:
        return (
            json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
        )
    except ValueError as error:
        raise ConfigurationError(f"{what} looks like JSON, but is not valid: {error}.") from None


def parse_options(options: object, parsers: Mapping[str, Any], what: str) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise ConfigurationError(f"{what} is {options!r}. Give a mapping, such as {{'max_depth': 1000}}.")
    for key in options:
        if key not in parsers:
            raise ConfigurationError(f"{what} has no option {key!r}. {suggest(str(key), parsers)}")
    return {key: parsers[key](v, f"{what}[{key!r}]") for key, v in options.items() if v is not None}
