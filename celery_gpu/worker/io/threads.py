"""Threads for whatever may be slow, such as users' code, so that the GPU thread never waits for it."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from .loop import Loop

_IDLE_SECONDS = 30.0

type _Work = tuple[Callable[[], Any], Callable[[Any], Any]]


class Threads:
    """One for each model that has work. So its work keeps its order, and holds up no other model's."""

    def __init__(self, app: Any, loop: Loop) -> None:
        self.pending = 0
        self._app, self._loop, self._lock = app, loop, threading.Lock()
        self._queues: dict[str, queue.SimpleQueue[_Work]] = {}

    def submit[T](self, model: str, work: Callable[[], T], done: Callable[[T], Any]) -> None:
        """`done` is called on the loop's thread. `work` must not raise."""
        family = model.partition(":")[0]
        self.pending += 1
        with self._lock:
            if family not in self._queues:
                self._queues[family] = queue.SimpleQueue()
                threading.Thread(target=self._run, args=[family], name=f"gpu-{family}", daemon=True).start()
            self._queues[family].put((work, done))

    def _run(self, family: str) -> None:
        self._app.set_current()
        while True:
            try:
                work, done = self._queues[family].get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._queues[family].empty():
                        del self._queues[family]
                        return
            else:
                self._loop.post(functools.partial(self._finish, done, work()))

    def _finish(self, done: Callable[[Any], Any], result: Any) -> None:
        self.pending -= 1
        done(result)
