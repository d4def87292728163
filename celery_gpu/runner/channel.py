"""A runner's end of its socket to the worker."""

import dataclasses
import functools
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .children import exit_if_forked
from .protocol import (
    Frames,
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
        self._sending = threading.Lock()

    def fill(self) -> None:
        data, fds, *_ = socket.recv_fds(self.socket, 1 << 18, 1)
        if not data:
            raise EOFError
        for message in self._frames.feed(data):
            if fds and isinstance(message, LoadModel | Keep):
                os.set_inheritable(fds[0], False)
                message = dataclasses.replace(message, fd=fds[0])
            if self.on_order and not isinstance(message, deque):
                self.on_order(message)
            else:
                self.inbox.append(message)

    def is_wanted(self) -> bool:
        """Whether a message is waiting."""
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        return bool(self.inbox or waiting.poll(0))

    def receive(self) -> Any:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def send(self, message: object) -> None:
        self.exit_if_forked()
        with self._sending:
            self.socket.sendall(frame(message))
