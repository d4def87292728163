"""py-amqp's connections and channels, where the plugin needs to do its own waiting."""

from collections.abc import Callable
from typing import Any


def read_through(connection: Any, read: Callable[..., None]) -> None:
    """Every wait for a reply on this connection then calls `read(timeout)`."""
    connection.drain_events = read


def raw_channel(connection: Any) -> Any:
    channel = connection.channel()
    channel.auto_decode = False
    vars(channel).pop("basic_publish", None)  # the app's confirm_publish waits for each in turn
    return channel
