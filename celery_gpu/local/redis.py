"""A Redis or Valkey server on loopback."""

from pathlib import Path
from typing import Any

lazy import redis

from .programs import find_program
from .server import LocalServer


def find_server() -> Path:
    return find_program("redis-server", "valkey-server", package="redis-server>=7")


def server_command(program: Path, port: int, folder: Path, *, persist: bool) -> list[str]:
    return [
        str(program),
        *("--bind", "127.0.0.1"),
        *("--port", str(port)),
        *("--dir", str(folder)),
        *("--save", ""),
        *("--appendonly", "yes" if persist else "no"),
    ]


class LocalRedis(LocalServer):
    """A server for a `with` block. After `kill()` or `stop()`, `start()` uses the same port and folder.

    `options` are more of the server's flags, such as "--maxmemory", "10mb". With `persist`, data
    survives a restart. Without a `folder`, a temporary one is used and removed at the end.
    """

    def __init__(
        self,
        *options: str,
        persist: bool = False,
        port: int | None = None,
        folder: Path | None = None,
        program: Path | None = None,
    ) -> None:
        program = program or find_server()
        self._take_place("redis", port, folder)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = [*server_command(program, self.port, self.folder, persist=persist), *options]
        super().__init__(f"Redis on port {self.port}", command, self.folder / "redis.log")

    def start(self) -> None:
        super().start()
        # The log, unlike a ping, needs no password and can't come from another server on this port.
        self.wait_for_log("Ready to accept connections")

    def client(self, **options: Any) -> redis.Redis:
        return redis.Redis(host="127.0.0.1", port=self.port, **options)
