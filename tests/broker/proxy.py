"""A loopback proxy in front of a test's own server, for cutting one client off."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._ignored = None
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        """Connections stay open, but nothing passes."""
        self._flowing.clear()

    @property
    def connections(self):
        return len(self._sockets) // 2

    def ignore_latest(self):
        """The newest client still hears the server, but is no longer heard."""
        self._ignored = self._sockets[-2]

    def reset(self):
        """Connections are closed, and so are new ones."""
        self._refusing = True
        while self._sockets:
            _end(self._sockets.pop())

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        _end(self._listener)
        self.reset()
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self._refusing:
                    _end(client)
                    continue
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for pair in ((client, server), (server, client)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._flowing.wait()
                if source is not self._ignored:
                    sink.sendall(data)
        self._flowing.wait()
        _end(sink)


def _end(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()
