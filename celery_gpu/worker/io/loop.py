"""The event loop of the worker's GPU thread.

Not asyncio, because users' signal handlers run here and Django refuses queries under a running
asyncio loop. Not Celery's hub, which stops for every reconnect, every solo task and a warm shutdown.
"""

import contextlib
import heapq
import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], Any] | None = None) -> None:
        self.action = action

    def cancel(self) -> None:
        self.action = None


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], Any]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._tidy_at = 256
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
        timer = Timer(action)
        if len(self._timers) > self._tidy_at:  # cancelled time limits would pile up for hours
            self._timers = [entry for entry in self._timers if entry[2].action]
            heapq.heapify(self._timers)
            self._tidy_at = 2 * len(self._timers) + 256
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def post(self, action: Callable[[], Any]) -> None:
        """The one call that other threads, and signal handlers, may make."""
        self._posted.append(action)
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def run_once(self, until: float) -> None:
        while self._timers and not self._timers[0][2].action:
            heapq.heappop(self._timers)
        if self._timers:
            until = min(until, self._timers[0][0])
        watchers = self._watchers
        ready = self._poll.poll(min(max(0.0, until - time.monotonic()), 60) * 1000)
        for fd, events, action in [(fd, events, watchers[fd]) for fd, events in ready]:
            if watchers.get(fd) is action:  # an earlier action may have closed it
                action(events)
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if due := heapq.heappop(self._timers)[2].action:
                due()

    def _run_posted(self, _: int) -> None:
        self._bell.recv(4096)
        while self._posted:
            self._posted.popleft()()

    def close(self) -> None:
        self._bell.close()
        self._ringer.close()
