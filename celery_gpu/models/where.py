"""`where=`: which workers and devices may hold a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.settings import tidy_label
from ..devices.base import Device
from ..errors import ConfigurationError

type Where = str | Mapping[str, Any] | Iterable[str]

_ALIASES = {
    alias: key
    for key, aliases in {
        "label": "label labels",
        "name": "name gpu gpu_name",
        "vendor": "vendor",
        "compute_capability": "compute_capability min_compute_capability capability cc",
        "device": "device card uuid index",
    }.items()
    for alias in aliases.split()
}
_TERM = re.compile(r"([^<>=]+?)\s*(>=|<=|==|=|>|<)\s*(.+)")
_CAPABILITY = re.compile(r"(>=|<=|==|>|<|=)?\s*(\d+)(?:\.(\d))?")


@dataclass(frozen=True)
class Condition:
    key: str
    choices: tuple[str, ...]  # any one will do

    def refusal(self, device: Device, labels: frozenset[str]) -> str:
        """Why `device`, on a worker with `labels`, won't do; empty if it will."""
        if any(self._met(choice, device, labels) for choice in self.choices):
            return ""
        wanted = " or ".join(self.choices)
        if self.key == "label":
            return f"the worker has no label {wanted}"
        capability = ".".join(map(str, device.compute_capability or ("unknown",)))
        has = {"name": device.name, "vendor": device.vendor, "device": device.uuid}.get(self.key, capability)
        return f"{device.label}'s {self.key.replace('_', ' ')} is {has}, not {wanted}"

    def _met(self, choice: str, device: Device, labels: frozenset[str]) -> bool:
        if self.key == "label":
            return choice in labels
        if self.key == "name":  # whole words, so that A10 is not A100
            return bool(re.search(rf"(?<![a-z0-9]){_spaced(choice)}(?![a-z0-9])", device.name.lower()))
        if self.key == "vendor":
            return choice == device.vendor
        if self.key == "device":
            if choice.isdecimal():
                return int(choice) == device.index
            return choice == device.label.lower() or device.uuid.lower().startswith(choice)
        match, has = _CAPABILITY.fullmatch(choice), device.compute_capability
        if not match or not has:
            return False
        wanted, sign = (int(match[2]), int(match[3] or 0)), match[1] or ">="
        return (
            ("=" in sign and has == wanted)
            or (">" in sign and has > wanted)
            or ("<" in sign and has < wanted)
        )


def _spaced(name: str) -> str:
    return r"[\s_-]*".join(re.findall(r"[a-z]+|\d+", name))


def parse_where(where: Where | None, what: str) -> tuple[Condition, ...]:
    """From a mapping, or from terms such as "name=A100, cc>=8.0, zone=eu". Any other key is a label's."""
    if where is None:
        return ()
    if isinstance(where, Mapping):
        pairs = list(where.items())
    elif isinstance(where, Iterable):
        terms = where.split(",") if isinstance(where, str) else map(str, where)
        pairs = [_split(term.strip(), what) for term in terms if term.strip()]
    else:
        raise ConfigurationError(f"{what} is {where!r}. Give a mapping, such as {{'name': 'A100'}}.")
    return tuple(condition for key, value in pairs for condition in _conditions(str(key), value, what))


def _split(term: str, what: str) -> tuple[str, Any]:
    if not (match := _TERM.fullmatch(term)):
        return ("device" if term.upper().startswith(("GPU-", "MIG-")) and len(term) >= 12 else "label"), term
    if "=" * len(match[2]) == match[2]:
        return match[1], match[3].split("|")
    if _key(match[1]) != "compute_capability":
        raise ConfigurationError(f"{what}: only a compute capability can be compared with {match[2]}.")
    return match[1], match[2] + match[3]


def _key(given: str) -> str | None:
    return _ALIASES.get(re.sub(r"[\s-]+", "_", given.strip().lower()))


def _conditions(given: str, value: Any, what: str) -> list[Condition]:
    key = _key(given)
    if key == "label" and isinstance(value, Mapping):
        return [Condition(key, (tidy_label(f"{name}={each}"),)) for name, each in value.items()]
    if key == "compute_capability" and isinstance(value, tuple):
        value = ".".join(map(str, value))
    values = [
        str(each).strip().lower() for each in (value if isinstance(value, list | tuple | set) else [value])
    ]
    if value is None or not values or not all(values):
        raise ConfigurationError(f"{what} gives no value for {given!r}.")
    if key == "compute_capability" and not all(map(_CAPABILITY.fullmatch, values)):
        raise ConfigurationError(f"{what}: {value!r} is not a compute capability. Write '8.0' or '>=8.6'.")
    if key == "vendor" and not set(values) <= {"nvidia", "amd", "cpu", "simulated"}:
        raise ConfigurationError(f"{what}: {value!r} is not a vendor. Choose nvidia, amd or cpu.")
    if given.strip().lower() == "labels":  # all of them
        return [Condition("label", (tidy_label(each),)) for each in values]
    if key in (None, "label"):
        return [Condition("label", tuple(tidy_label(each if key else f"{given}={each}") for each in values))]
    return [Condition(key or "", tuple(values))]
