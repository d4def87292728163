"""kombu's JSON envelopes."""

import base64
import json
import sys
from collections.abc import Mapping
from typing import Any

from kombu import Message
from kombu.utils.json import object_hook

from ...core import headers
from ...core.projects import label_of
from ..shapes import read_json

_TURN = "gpu_turn"
_decode = json.JSONDecoder().decode
_decode_typed = json.JSONDecoder(object_hook=object_hook).decode


def read_message(raw: bytes) -> Any:
    """kombu's Message, or None if not even its headers can be read."""
    try:
        text = raw.decode()
        envelope = _decode_typed(text) if '"__type__"' in text else _decode(text)
        properties, body = envelope["properties"], envelope["body"]
        if not isinstance(properties.get("delivery_info", {}), dict):
            raise TypeError("its delivery_info is not a mapping")
        if properties.get("body_encoding") == "base64":
            body = base64.b64decode(body)
        return Message(
            body,
            content_type=envelope.get("content-type"),
            content_encoding=envelope.get("content-encoding"),
            delivery_info=properties.get("delivery_info"),
            properties=properties,
            headers=envelope.get("headers"),
        )
    except Exception:
        return _remains(raw)


def _remains(raw: bytes) -> Any:
    """While the error is being handled: a message that raises it, if its headers can say whom to tell."""
    if not (envelope := read_json(raw, {"headers": dict})):
        return None
    message: Any = Message(headers=envelope["headers"])
    message.errors = [sys.exc_info()]
    return message


def with_turn(envelope: Mapping[str, Any]) -> dict[str, Any]:
    """With its project's label last, where a script can read it without decoding the rest."""
    fields = {name: value for name, value in envelope.items() if name != _TURN}
    label = label_of(envelope["headers"].get(headers.PROJECT))
    return fields | {_TURN: label} if label else fields
