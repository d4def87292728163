"""py-amqp's connections and channels, where the plugin needs to do its own waiting."""

import functools
from collections.abc import Callable
from typing import Any

from amqp import Message

_Message: Any = Message


def read_through(connection: Any, read: Callable[..., None]) -> None:
    """Every wait for a reply on this connection then calls `read(timeout)`."""
    connection.drain_events = read


@functools.cache
def _survive_bad_properties() -> None:
    """The server passes on headers that py-amqp can't parse. Their message comes without any."""
    stock = _Message._load_properties

    def load_properties(message: Any, *args: Any) -> Any:
        try:
            return stock(message, *args)
        except Exception:
            message.properties = {}

    _Message._load_properties = load_properties


def size_of_properties(properties: dict[str, Any]) -> float:
    """In bytes, or infinite if py-amqp can't write them, as with some that it can read."""
    try:
        return len(_Message(**properties)._serialize_properties())
    except Exception:
        return float("inf")


def raw_channel(connection: Any) -> Any:
    _survive_bad_properties()
    channel = connection.channel()
    channel.auto_decode = False
    vars(channel).pop("basic_publish", None)  # the app's confirm_publish waits for each in turn
    return channel
