"""Putting a model that was read into RAM on a device."""

import copy
import sys
from collections.abc import Iterator
from typing import Any


def move(value: Any, device: str) -> Any:
    """Calls `.to(device)` on it, or on whatever has that method inside its tuples, lists and dicts."""
    if _is_pipeline(value):
        for network in _networks_of(value):
            network.to(device)
        value.device = value.model.device
    elif callable(getattr(value, "to", None)):
        moved = value.to(device)
        return value if moved is None else moved
    elif isinstance(value, tuple):
        parts = [move(each, device) for each in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    elif isinstance(value, list | dict):
        value = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = move(value[key], device)
    return value


def movable_parts(value: Any) -> Iterator[Any]:
    if _is_pipeline(value):
        yield from _networks_of(value)
    elif callable(getattr(value, "to", None)):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from movable_parts(each)


def _is_pipeline(value: Any) -> bool:
    """Those of transformers have no `to`."""
    module = sys.modules.get("transformers.pipelines.base")
    return module is not None and isinstance(value, module.Pipeline)


def _networks_of(pipeline: Any) -> list[Any]:
    return [each for each in vars(pipeline).values() if isinstance(each, sys.modules["torch"].nn.Module)]
