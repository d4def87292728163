"""The event loop of the worker's GPU thread.

It is not Celery's hub, which stops for every reconnect, every solo task and a warm shutdown.
"""

import contextlib
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ...core.timers import Timer, Timers


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], Any]] = {}
        self._timers, self._thread = Timers(), 0
        self._posted: deque[Callable[[], Any]] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self.watch(self._bell.fileno(), self._run_posted)

    def watch(self, fd: int, action: Callable[[int], Any], *, writing: bool = False) -> None:
        """Call `action(events)` whenever `fd` is readable, or with `writing`, writable."""
        self._watchers[fd] = action
        self._poll.register(fd, select.POLLIN | select.POLLOUT * writing)

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._poll.unregister(fd)

    def later(self, seconds: float, action: Callable[[], Any]) -> Timer:
        return self._timers.at(time.monotonic() + seconds, action)

    def post(self, action: Callable[[], Any]) -> None:
        """For other threads and for signal handlers."""
        self._posted.append(action)
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def call(self, action: Callable[..., Any], *args: Any) -> None:
        """At once on the loop's own thread, and posted from any other."""
        if threading.get_ident() == self._thread:
            action(*args)
        else:
            self.post(lambda: action(*args))

    def run_once(self, until: float) -> None:
        self._thread = threading.get_ident()
        until, watchers = min(until, self._timers.next_at()), self._watchers
        ready = self._poll.poll(min(max(0.0, until - time.monotonic()), 60) * 1000)
        for fd, events, action in [(fd, events, watchers[fd]) for fd, events in ready]:
            if watchers.get(fd) is action:  # an earlier action may have closed it
                action(events)
        self._timers.run_due(time.monotonic())

    def _run_posted(self, _: int) -> None:
        self._bell.recv(4096)
        while self._posted:
            self._posted.popleft()()

    def close(self) -> None:
        self._bell.close()
        self._ringer.close()
