"""A say in how kombu adds a message to a Redis queue."""

from collections.abc import Callable
from typing import Any

from kombu.transport.redis import Channel


def script_puts(script_for: Callable[[str, str, Any], tuple[bytes, str] | None]) -> None:
    """`script_for(key prefix, queue, envelope)` may give a script and its argument, to replace LPUSH."""
    kind: Any = Channel
    stock = kind._put

    def put(channel: Any, queue: str, message: Any, **options: Any) -> Any:
        if not (found := script_for(channel.global_keyprefix, queue, message)):
            return stock(channel, queue, message, **options)
        key = channel._q_for_pri(queue, channel._get_message_priority(message, reverse=False))
        words = (found[0], 1, channel.global_keyprefix + key, found[1])  # kombu adds no prefix to EVAL
        if (batch := options.get("_publish_batch")) is not None:
            return batch.add("eval", *words)
        with channel.conn_or_acquire() as client:
            return client.eval(*words)

    kind._put = put
