"""Which devices an operator means."""

import re
from collections.abc import Sequence

from ..errors import ConfigurationError


def named(names: str, devices: Sequence[tuple[str, str]]) -> list[int]:
    """Positions among (label, UUID) pairs, by indexes, labels or starts of UUIDs, with commas between."""
    return sorted({position for name in names.split(",") for position in _named(name, devices)})


def _named(name: str, devices: Sequence[tuple[str, str]]) -> list[int]:
    """An index stands for every MIG instance of that GPU."""
    word = name.replace(" ", "").lower()
    found = [
        position
        for position, (label, _) in enumerate(devices)
        if word in (label.replace(" ", "").lower(), *re.findall(r"\d+", label)[:1])
    ]
    by_uuid = [position for position, (_, uuid) in enumerate(devices) if uuid.lower().startswith(word)]
    by_uuid *= bool(word) and not word.isdecimal()
    if found or len(by_uuid) == 1:
        return found or by_uuid
    count, labels = "more than one" if by_uuid else "no", ", ".join(label for label, _ in devices)
    raise ConfigurationError(f"There is {count} device {name!r} here. Choose from: {labels}.")
