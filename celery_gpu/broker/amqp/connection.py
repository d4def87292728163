"""A connection of the plugin's own to the app's RabbitMQ."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from amqp.exceptions import AMQPError, MessageNacked

from ...compat.amqp import read_through
from ...errors import BrokerUnavailable
from .channels import Channels

_FAULTS = (AMQPError, MessageNacked, OSError)
_REPLY_TIMEOUT = 10.0  # without heartbeats


class Server:
    """kombu works out the address, TLS and credentials, and which of several URLs comes next."""

    def __init__(self, app: Any, heartbeat: int = 0) -> None:
        self._app, self._heartbeat = app, heartbeat
        self._failures = 0

    def connect(self) -> Connection:
        kombu = self._app.connection_for_read(heartbeat=self._heartbeat, connect_timeout=2.0)
        if kombu.alt:
            kombu.switch(kombu.alt[self._failures % len(kombu.alt)])
        kombu.transport_options = {
            **kombu.transport_options,
            "heartbeat": self._heartbeat,
            "write_timeout": _REPLY_TIMEOUT,
        }
        try:
            return Connection(kombu.transport.establish_connection(), kombu.as_uri())
        except _FAULTS as error:
            self._failures += 1
            raise _unavailable(kombu.as_uri(), error) from error


class Connection(Channels):
    """It never reconnects by itself: all that it holds goes back to the queues when it breaks."""

    def __init__(self, connection: Any, address: str) -> None:
        super().__init__(connection)
        self._address = address
        self._fault: BaseException | None = None
        self.patience = math.inf if connection.heartbeat else _REPLY_TIMEOUT  # for each reply
        self._read_at = time.monotonic()
        self.blocked = False  # by a memory or disk alarm
        read_through(connection, self._read)
        connection.on_blocked = lambda _: setattr(self, "blocked", True)
        connection.on_unblocked = lambda: setattr(self, "blocked", False)

    @contextlib.contextmanager
    def using(self) -> Iterator[Connection]:
        if self._fault:
            raise _unavailable(self._address, self._fault)
        try:
            yield self
        except _FAULTS as error:
            self.abandon(error)
            raise _unavailable(self._address, error) from error

    @property
    def broken(self) -> bool:
        return self._fault is not None

    def _read(self, timeout: float | None = None) -> None:
        """Every wait for a reply comes here, so that heartbeats go on meanwhile."""
        connection, began = self.connection, time.monotonic()
        while True:
            self._read_at = time.monotonic()
            try:
                if connection.blocking_read(0.25 if timeout is None else timeout):
                    return
            except TimeoutError:
                if timeout is not None:
                    raise
                if self.blocked and connection.heartbeat:
                    began = time.monotonic()
                if time.monotonic() - began > self.patience:
                    raise TimeoutError("it has not answered") from None
                self.beat()

    def check_awake(self) -> None:
        """After a freeze the socket may look sound, though the server has given its messages to others."""
        if time.monotonic() - self._read_at > 2 * self.connection.heartbeat > 0:
            raise ConnectionError("this process was frozen for longer than its heartbeats allow")

    def beat(self) -> None:
        self.connection.heartbeat_tick(rate=4)

    def drain(self, timeout: float = 0) -> None:
        """Handle what has arrived, after waiting up to `timeout` for the first of it."""
        with contextlib.suppress(TimeoutError):
            self._read(timeout)
            for _ in range(256):
                self._read(0)

    def abandon(self, fault: BaseException | None = None) -> None:
        self._fault = self._fault or fault or ConnectionError("the connection was closed")
        with contextlib.suppress(*_FAULTS):
            self.connection.collect()

    def close(self) -> None:
        """The server's answer shows that it has seen every ack."""
        with contextlib.suppress(BrokerUnavailable), self.using():
            self.connection.close()
        self.abandon()


def _unavailable(address: str, error: BaseException) -> BrokerUnavailable:
    return BrokerUnavailable(f"RabbitMQ at {address} is unavailable: {str(error).rstrip('.')}.")
