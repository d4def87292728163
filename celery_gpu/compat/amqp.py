"""py-amqp, where the plugin needs to do its own waiting and checking."""

import functools
import itertools
import math
from collections.abc import Callable, Container
from typing import Any

from amqp import Message
from amqp.serialization import dumps

_Message: Any = Message
_ROOM = 128_000  # of a frame's 131,072 bytes; the other properties may take the rest
_MARKS = 2000


def read_through(connection: Any, read: Callable[..., None]) -> None:
    """Every wait for a reply on this connection then calls `read(timeout)`."""
    connection.drain_events = read


@functools.cache
def survive_bad_properties() -> None:
    """The server passes on headers that py-amqp can't parse. Their message comes without any."""
    stock = _Message._load_properties

    def load_properties(message: Any, *args: Any) -> Any:
        try:
            return stock(message, *args)
        except Exception:
            message.properties = {}

    _Message._load_properties = load_properties


def sendable(headers: dict[str, Any], keep: Container[str] = ()) -> dict[str, Any]:
    """Without those that py-amqp can read but not write, and without the largest if they overfill a frame.

    Publishing them would fail each time, and hold up every message behind theirs.
    """
    if _size(headers) <= _ROOM:
        return headers
    sizes = {name: _size({name: value}) for name, value in headers.items()}
    names = sorted(sizes, key=lambda name: (name not in keep, sizes[name]))
    totals = itertools.accumulate(sizes[name] for name in names)
    return {name: headers[name] for name, total in zip(names, totals, strict=True) if total <= _ROOM}


def fit_with_marks(headers: dict[str, Any]) -> bool:
    """Whether a frame has room for them and a worker's marks. py-amqp itself names what it can't write."""
    return not _ROOM - _MARKS < _size(headers) < math.inf


def _size(headers: dict[str, Any]) -> float:
    try:
        return len(dumps("F", (headers,)))
    except Exception:
        return math.inf


def raw_channel(connection: Any) -> Any:
    survive_bad_properties()
    channel = connection.channel()
    channel.auto_decode = False
    vars(channel).pop("basic_publish", None)  # the app's confirm_publish waits for each in turn
    return channel
