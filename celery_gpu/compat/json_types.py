"""Adding to kombu's JSON types a class whose library may not be imported."""

import sys
from collections.abc import Callable
from typing import Any

from kombu.utils import json

_json: Any = json


class _Named(type):
    path: str

    def __instancecheck__(cls, value: object) -> bool:
        """A type that the app registers itself wins, even if it does so later."""
        module, _, name = cls.path.rpartition(".")
        return isinstance(value, getattr(sys.modules.get(module), name, ())) and not any(
            isinstance(value, kind) for kind in _json._encoders if not isinstance(kind, _Named)
        )


def register(
    path: str, marker: str | None, encode: Callable[[Any], Any], decode: Callable[[Any], Any] | None = None
) -> None:
    _json.register_type(_Named(path, (), {"path": path}), marker, encode, decode)
