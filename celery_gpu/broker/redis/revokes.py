"""The record of revokes: a stream, which each worker follows."""

from typing import Any

from .connection import Connection, script_source

_PAGE = 1000


def append(connection: Any, text: str, seconds: float) -> None:
    channel = connection.default_channel
    with channel.conn_or_acquire() as client:
        # kombu's client adds the key prefix to EVALSHA, but not to EVAL.
        client.eval(
            script_source("revoke"), 1, f"{channel.global_keyprefix}celery_gpu:revoked", text, int(seconds)
        )


def read_after(link: Connection, position: bytes) -> tuple[bytes, list[bytes]]:
    """The new position, and the records up to it."""
    texts: list[bytes] = []
    while reply := link.call("XREAD", "COUNT", _PAGE, "STREAMS", link.server.key("revoked"), position):
        entries = reply[0][1]
        position = entries[-1][0]
        texts += [fields[-1] for _, fields in entries]
    return position, texts
