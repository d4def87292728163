"""The loopback address that a task talks to.

Its requests pass through here so that, whatever client it uses, they can be cut when it is revoked, sent
to a healthy server, and kept inside the reservation.
"""

import json
import selectors
import socket
import ssl
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import h11

from ..errors import ServerError
from .api import Api
from .backends.base import Request
from .endpoints import Endpoint
from .session import Session

_READ = 1 << 16
_ENDING = 4096
_OWN_HEADERS = {b"host", b"connection", b"content-length", b"transfer-encoding", b"expect", b"keep-alive"}
_NOT_RETRIED = 400  # OpenAI's client tries again after a 5xx or a broken connection


class Proxy:
    """Serves one task at a time. Tasks take turns at it, so a client that is cached by URL stays good."""

    def __init__(self, label: str, api_key: str) -> None:
        self.session: Session | None = None
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.api = Api(f"http://127.0.0.1:{self._listener.getsockname()[1]}", label, api_key, timeout=None)
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept()
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                exchange = _Exchange(self._listener.accept()[0], self.session)
                threading.Thread(target=exchange.run, name="relay", daemon=True).start()


class _Broken(Exception):
    """The server's side failed."""


class _Exchange:
    """One request and its answer."""

    def __init__(self, client: socket.socket, session: Session | None) -> None:
        self._client, self._visit = client, session
        self._down, self._up = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)

    def run(self) -> None:
        with self._client, suppress(OSError, EOFError, h11.ProtocolError):
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            head, body = self._receive()
            session = self._visit
            try:
                if not session or session.over.is_set():
                    raise ServerError("The task that was given this address is over. Use server.url anew.")
                endpoint, server = session.connect()
                try:
                    self._forward(session, endpoint, server, head, body)
                except _Broken as error:
                    raise session.broke(endpoint, f"broke off: {error}") from error
                finally:
                    session.hang_up(server)
            except ServerError as error:
                self._refuse(str(error))

    def _receive(self) -> tuple[h11.Request, bytes]:
        events: list[Any] = []
        while not isinstance(event := self._down.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.ConnectionClosed):
                raise EOFError
            if event is not h11.NEED_DATA:
                events.append(event)
                continue
            if self._down.they_are_waiting_for_100_continue:
                self._reply(h11.InformationalResponse(status_code=100, headers=[]))
            self._down.receive_data(self._client.recv(_READ))
        return events[0], b"".join(each.data for each in events[1:])

    def _forward(
        self, session: Session, endpoint: Endpoint, server: socket.socket, head: h11.Request, body: bytes
    ) -> None:
        request = Request(head.method.decode(), head.target.decode().partition("?")[0], body, session.jobs)
        try:
            session.backend.prepare(endpoint.api, request)
        except (TypeError, ValueError) as error:
            raise ServerError(f"This request has a value of the wrong kind: {error}") from error
        session.sending(server, request)
        url, upgrading = urlsplit(endpoint.api.url), any(name == b"upgrade" for name, _ in head.headers)
        headers: list[Any] = [("Host", url.netloc), ("Connection", "upgrade" if upgrading else "close")]
        headers += [("Content-Length", str(len(request.body))), *_passed_on(head)]
        sent = h11.Request(method=head.method, target=url.path.encode() + head.target, headers=headers)
        try:
            for event in (sent, h11.Data(request.body), h11.EndOfMessage()):
                server.sendall(self._up.send(event) or b"")
        except OSError as error:
            raise _Broken(error) from error
        with selectors.DefaultSelector() as waiting:
            waiting.register(server, selectors.EVENT_READ)
            waiting.register(self._client, selectors.EVENT_READ)
            self._pass_answer(session, endpoint, request, server, waiting)

    def _pass_answer(
        self, session: Session, endpoint: Endpoint, request: Request, server: socket.socket, waiting: Any
    ) -> None:
        status, ending = 0, b""
        while True:
            try:
                event = self._up.next_event()
            except h11.RemoteProtocolError as error:
                raise _Broken(
                    "the connection closed in mid-answer" if status else "no answer came"
                ) from error
            if event is h11.NEED_DATA:
                if _readable(waiting, server) is self._client:
                    raise EOFError  # the task has stopped listening, so the server should stop too
                self._up.receive_data(data := _read(server))
                if not data and session.over.is_set():
                    raise _Broken  # not the end of an answer that has no length
            elif isinstance(event, h11.Response):
                # Always in chunks, so that the task's client can tell an answer that was cut short.
                status, headers = event.status_code, [*_passed_on(event), (b"Connection", b"close")]
                session.answering(endpoint, status)
                self._reply(h11.Response(status_code=status, headers=headers, reason=event.reason))
            elif isinstance(event, h11.Data):
                ending = (ending + event.data)[-_ENDING:]
                session.heard(endpoint, request, ending)  # first: a client may hang up once it has read this
                self._reply(h11.Data(event.data))
            elif isinstance(event, h11.EndOfMessage):
                request.answered = True
                self._reply(h11.EndOfMessage())
                return
            elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                self._reply(event)
                self._tunnel(server, waiting)

    def _tunnel(self, server: socket.socket, waiting: Any) -> None:
        """A WebSocket, as ComfyUI has for progress."""
        self._client.sendall(self._up.trailing_data[0])
        while data := (source := _readable(waiting, server)).recv(_READ):
            (self._client if source is server else server).sendall(data)
        raise EOFError

    def _reply(self, event: h11.Event) -> None:
        self._client.sendall(self._down.send(event) or b"")

    def _refuse(self, text: str) -> None:
        if self._down.our_state is h11.SEND_RESPONSE:
            headers = [("Content-Type", "application/json"), ("Connection", "close")]
            self._reply(h11.Response(status_code=_NOT_RETRIED, headers=headers))
            self._reply(h11.Data(json.dumps({"error": text}).encode()))
            self._reply(h11.EndOfMessage())


def _passed_on(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in _OWN_HEADERS]


def _readable(waiting: Any, server: socket.socket) -> socket.socket:
    if isinstance(server, ssl.SSLSocket) and server.pending():
        return server
    ready: socket.socket = waiting.select()[0][0].fileobj
    return ready


def _read(server: socket.socket) -> bytes:
    try:
        return server.recv(_READ)
    except OSError as error:
        raise _Broken(error) from error
