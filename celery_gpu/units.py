"""Sizes, durations and counts, as people write them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from .errors import ConfigurationError

MIB = 2**20
GIB = 2**30

type Duration = float | str | timedelta

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(_NUMBER + r"\s*([a-z]*)")
_DURATION_PART = re.compile(_NUMBER + r"\s*([a-z]*)\s*")
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    spelling: 1024**power
    for power, (decimal, binary) in enumerate(
        [("kilo", "kibi"), ("mega", "mebi"), ("giga", "gibi"), ("tera", "tebi")], start=1
    )
    for spelling in (
        *(decimal[0] + ending for ending in ("", "b", "i", "ib")),
        *(prefix + ending for prefix in (decimal, binary) for ending in ("byte", "bytes")),
    )
}
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}


def parse_size(value: object, what: str = "size") -> int:
    """Bytes. GB and MB mean GiB and MiB, as on a card's box."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match and not match[2]:
        raise ConfigurationError(
            f"{what} is {value!r}, which has no unit. Write it as '{match[1]}GB' or '{match[1]}MB'."
        )
    if not match or match[2] not in _BYTES:
        raise ConfigurationError(
            f"{what} is {value!r}, which is not a size. Write a number and a unit, "
            "such as '500MB' or '7.5 GiB', with a point for decimals and no commas."
        )
    return round(float(match[1]) * _BYTES[match[2]])


@dataclass(frozen=True)
class Budget:
    """A size, or a share of a device's memory."""

    size: int = 0
    share: float = 0.0

    def of(self, total: int) -> int:
        return min(total, self.size or int(total * self.share))


def parse_budget(value: object, what: str = "budget") -> Budget:
    percent = re.fullmatch(_NUMBER + r"\s*%", str(value).strip())
    budget = Budget(share=float(percent[1]) / 100) if percent else Budget(size=parse_size(value, what))
    if not (budget.size or 0 < budget.share <= 1):
        raise ConfigurationError(f"{what} is {value!r}. Give a size above zero, or a share up to '100%'.")
    return budget


def parse_duration(value: object, what: str = "duration") -> float:
    """Seconds, from a number of them, a timedelta, or text such as '30s' and '1h 30m'."""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str):
        text = value.strip().lower()
        parts = _DURATION_PART.findall(text)
        if parts and not _DURATION_PART.sub("", text):
            bare = 1 if len(parts) == 1 else math.nan
            seconds = sum(float(n) * (_SECONDS.get(unit, math.nan) if unit else bare) for n, unit in parts)
    if not seconds >= 0:
        raise ConfigurationError(
            f"{what} is {value!r}, which is not a duration. Write seconds as a number, "
            "or text such as '250ms', '30s', '5m' or '1h 30m'."
        )
    return seconds


def parse_count(value: object, what: str, least: int = 1, most: int | None = None) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ConfigurationError(f"{what} is {value!r}. Give a whole number {bounds}.")
    return int(text)


def format_size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if abs(size) >= unit:
            return f"{round(size / unit, 1 if unit == GIB else 0):g} {name}"
    return f"{size:.0f} B"


def format_some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{round(seconds, 1 if seconds < 10 else 0):g} s"
