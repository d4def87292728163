"""Stopping a task that yields between two chunks, where that costs its model nothing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..client.streaming.writer import stopping
from .calls import Executor
from .channel import Channel
from .protocol import Yields


def stoppable(channel: Channel, *args: Any, **kwargs: Any) -> Executor:
    """An executor for this thread, whose worker may ask it to stop at the next chunk."""

    def check() -> None:
        if channel.asks_to_stop(executor.ticket) and (stop := executor.interrupt(soft=False)):
            raise stop

    @contextmanager
    def watch() -> Iterator[Any]:
        before = set(threading.enumerate())
        channel.send(Yields(executor.ticket or 0))
        try:
            yield check
        finally:
            # A thread that feeds the generator would go on using the model under the next task.
            if executor.stopped and not channel.on_order:
                for thread in set(threading.enumerate()) - before:
                    if not thread.daemon:
                        thread.join()

    executor = Executor(*args, **kwargs)
    stopping.watch = watch
    return executor
