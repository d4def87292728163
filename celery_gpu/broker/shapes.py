"""Checking JSON that another process wrote, which may be of another release or no worker at all."""

import json
from collections.abc import Callable
from types import NoneType
from typing import Any, cast

NUMBER = (int, float)


def checker(shape: Any) -> Callable[[Any], bool]:
    """A shape is a type, `[item]`, `{str: value}`, `{"key": value, "optional?": value}`, a set of the words
    allowed, a test, or a tuple of shapes to choose from. More keys are allowed, for later releases."""
    match shape:
        case tuple() if all(each in (*NUMBER, NoneType) for each in shape):
            return lambda value: type(value) in shape and (value is None or abs(value) < 1e18)  # not NaN
        case tuple():
            choices = list(map(checker, shape))
            return lambda value: any(fits(value) for fits in choices)
        case set():
            return lambda value: isinstance(value, str) and value in shape
        case list():
            item = checker(shape[0])
            return lambda value: isinstance(value, list) and all(map(item, value))
        case dict() if str in shape:
            item = checker(shape[str])
            return lambda value: isinstance(value, dict) and all(map(item, value.values()))
        case dict():
            fields = [(key.rstrip("?"), checker(each), key.endswith("?")) for key, each in shape.items()]
            return lambda value: (
                isinstance(value, dict)
                and all(fits(value[name]) if name in value else optional for name, fits, optional in fields)
            )
        case type() if shape in NUMBER:
            return checker((shape,))
        case type():
            return lambda value: isinstance(value, shape)
    return cast("Callable[[Any], bool]", shape)


def read_json(text: Any, shape: Any = object) -> Any:
    """None unless it is JSON of that shape."""
    try:
        value = json.loads(text)
    except ValueError, TypeError, RecursionError:
        return None
    return value if checker(shape)(value) else None
