"""The record of revokes: a queue that workers read when they connect, and news of each later one."""

import time
from typing import Any

import amqp

from . import names
from .channels import Channels, channels_of

_CONFIRM_WITHIN = 10.0
_READER_WITHIN = 10.0  # how long to wait for another worker that is reading them


def append(connection: Any, text: str, seconds: float) -> None:
    channels = channels_of(connection.connection)
    channels.create(names.REVOKED, names.arguments(None, names.REVOKED))
    message = amqp.Message(text, delivery_mode=2, expiration=names.expiration(seconds))
    channels.confirm(channels.publish(message, names.REVOKED), _CONFIRM_WITHIN)
    channels.tell({"revoked": text})


def read_all(link: Channels) -> list[bytes]:
    deadline = time.monotonic() + _READER_WITHIN
    while (texts := link.read_all(names.REVOKED)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"another worker is still reading {names.REVOKED}")
        time.sleep(0.02)
    return texts
