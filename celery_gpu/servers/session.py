"""One task's use of a server."""

import logging
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from ..errors import ServerError
from .api import tls
from .backends.base import Backend, Request
from .endpoints import DEAD_AFTER, Endpoint, Endpoints

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0


class Session:
    """It stays with the first server that it reaches, which may hold its jobs and files."""

    def __init__(self, backend: Backend, endpoints: Endpoints) -> None:
        self.backend, self._endpoints = backend, endpoints
        self.endpoint: Endpoint | None = None
        self.jobs: list[str] = []
        self.fault = ""  # how the server failed its latest request
        self.crashed = False  # and said so only inside an answer, which the task may take for whole
        self.over = threading.Event()
        self._sockets: dict[socket.socket, Request | None] = {}
        self._lock, self._choosing = threading.Lock(), threading.Lock()

    def connect(self) -> tuple[Endpoint, socket.socket]:
        with self._choosing:
            if not self.endpoint:
                return self._choose()
        return self.endpoint, self._dial(self.endpoint)

    def _choose(self) -> tuple[Endpoint, socket.socket]:
        """Nothing has been sent yet, so a remote server that can't be reached costs the task nothing."""
        deadline, tried = time.monotonic() + DEAD_AFTER, set[Endpoint]()
        while not self.over.is_set():
            if endpoint := self._endpoints.take(tried):
                with self._lock:
                    self.endpoint = endpoint
                try:
                    return endpoint, self._dial(endpoint)
                except ServerError:
                    if self.backend.spec.mode != "remote":
                        raise
                    tried.add(endpoint)
                    self._leave()
                finally:
                    if self.over.is_set():
                        self._leave()
            elif time.monotonic() > deadline:
                self.fault = (
                    f"No server of {self.backend.spec.name} is healthy. {self._endpoints.health().detail}"
                )
                raise ServerError(self.fault)
            else:
                tried.clear()
                self.over.wait(0.25)
        raise ServerError("This task is over.")

    def _dial(self, endpoint: Endpoint) -> socket.socket:
        url = urlsplit(endpoint.api.url)
        secure = url.scheme == "https"
        try:
            connection = socket.create_connection(
                (url.hostname, url.port or (443 if secure else 80)), _CONNECT_SECONDS
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if secure:
                connection = tls().wrap_socket(connection, server_hostname=url.hostname)
        except OSError as error:
            raise self.broke(endpoint, f"can't be reached: {error}") from error
        connection.settimeout(None)
        with self._lock:
            if self.over.is_set():
                connection.close()
                raise ServerError("This task is over.")
            self._sockets[connection] = None
        return connection

    def sending(self, connection: socket.socket, request: Request) -> None:
        with self._lock:
            self._sockets[connection] = request

    def hang_up(self, connection: socket.socket) -> None:
        with self._lock:
            self._abandon(self._sockets.pop(connection, None))
            connection.close()

    def _abandon(self, request: Request | None) -> None:
        if request and not request.answered and self.endpoint:
            self.backend.abandoned(self.endpoint.api, request)

    def broke(self, endpoint: Endpoint, how: str) -> ServerError:
        if self.over.is_set():
            return ServerError("This task was stopped.")
        self.fault = f"{endpoint.api.label} {how}"
        self._endpoints.record(endpoint, self.fault)
        return ServerError(self.fault)

    def answering(self, endpoint: Endpoint, status: int) -> None:
        self.fault, self.crashed = "", False
        self._endpoints.record(endpoint, f"status {status}" if status >= 500 else "")

    def heard(self, endpoint: Endpoint, request: Request, ending: bytes) -> None:
        if not self.crashed and (crash := self.backend.heard(request, ending)):
            self.crashed = True
            self.broke(endpoint, f"crashed: {crash}")

    def cut(self) -> None:
        """A server stops generating when the request's connection closes."""
        with self._lock:
            self.over.set()
            for connection, request in self._sockets.items():
                self._abandon(request)
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS

    def drop_if_on(self, endpoint: Endpoint, cause: str) -> None:
        """A server that hangs closes nothing by itself."""
        with self._lock:
            if self.endpoint is endpoint and self._sockets:
                self.fault = cause
            else:
                return
        self.cut()

    def cancel_jobs(self) -> None:
        if self.jobs and (endpoint := self.endpoint):
            try:
                self.backend.cancel(endpoint.api, list(dict.fromkeys(self.jobs)))
            except ServerError as error:
                logger.warning("The jobs of a task that ended may still be running: %s", error)

    def end(self) -> None:
        self.cut()
        self._leave()

    def _leave(self) -> None:
        with self._lock:
            endpoint, self.endpoint = self.endpoint, None
        if endpoint:
            self._endpoints.give_back(endpoint)
