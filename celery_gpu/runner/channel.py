"""A runner's end of its socket to the worker."""

import dataclasses
import functools
import os
import select
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..models.sets import MOST_MODELS
from .children import exit_if_forked
from .protocol import (
    Frames,
    Interrupt,
    Keep,
    LoadModel,
    frame,
)
from .release import ImportLog


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: deque[Any] = deque()
        self.on_order: Callable[[Any], None] | None = None  # for whatever is not a call
        self.exit_if_forked = functools.partial(exit_if_forked, os.getpid())
        self.imports = ImportLog(self.send)
        self._frames = Frames()
        self._interrupt: Interrupt | None = None
        self._sending = threading.Lock()

    def fill(self) -> None:
        data, fds, *_ = socket.recv_fds(self.socket, 1 << 18, MOST_MODELS)
        if not data:
            raise EOFError
        for message in self._frames.feed(data):
            if fds and isinstance(message, LoadModel | Keep):
                for fd in fds:
                    os.set_inheritable(fd, False)
                message = dataclasses.replace(message, fds=tuple(fds))
            if self.on_order and not isinstance(message, deque):
                self.on_order(message)
            elif isinstance(message, Interrupt):
                self._interrupt = message
            else:
                self.inbox.append(message)

    def is_wanted(self) -> bool:
        """Whether a message is waiting."""
        return bool(self.inbox) or self._is_readable()

    def asks_to_stop(self, ticket: int | None) -> bool:
        """For a call on the main thread, during which nothing else reads the socket."""
        if not self.on_order and self._is_readable():
            # A soft time limit waits, or it could strike with half a message in hand.
            heard: list[int] = []
            handler = signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
            try:
                while self._is_readable():
                    self.fill()
            finally:
                signal.signal(signal.SIGUSR1, handler)
            if heard:
                signal.raise_signal(signal.SIGUSR1)
        return self._interrupt is not None and self._interrupt.ticket == ticket

    def _is_readable(self) -> bool:
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        return bool(waiting.poll(0))

    def receive(self) -> Any:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def send(self, message: object) -> None:
        self.exit_if_forked()
        with self._sending:
            self.socket.sendall(frame(message))
