"""Checking JSON that another process wrote, which may be of another release or no worker at all."""

import json
from typing import Any, cast

NUMBER = (int, float)


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, `[item]`, `{str: value}`, `{"key": value, "optional?": value}`, a set of the words
    allowed, a test, or a tuple of shapes to choose from. More keys are allowed, for later releases."""
    match shape:
        case tuple():
            return any(fits(value, each) for each in shape)
        case set():
            return isinstance(value, str) and value in shape
        case list():
            return isinstance(value, list) and all(fits(each, shape[0]) for each in value)
        case dict() if str in shape:
            return isinstance(value, dict) and all(fits(each, shape[str]) for each in value.values())
        case dict():
            return isinstance(value, dict) and all(
                fits(value[name], each) if (name := key.rstrip("?")) in value else key.endswith("?")
                for key, each in shape.items()
            )
        case type() if shape in NUMBER:
            return type(value) is shape and abs(cast("float", value)) < 1e18  # which NaN is not
        case type():
            return isinstance(value, shape)
    return bool(shape(value))


def read_json(text: Any, shape: Any = object) -> Any:
    """None unless it is JSON of that shape."""
    try:
        value = json.loads(text)
    except ValueError, TypeError, RecursionError:
        return None
    return value if fits(value, shape) else None
