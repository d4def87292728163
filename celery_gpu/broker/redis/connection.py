"""Connections to the app's Redis, and the names of the plugin's keys in it."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterable
from importlib import resources
from typing import Any

import redis

from ...core.lanes import Lanes
from ...errors import BrokerUnavailable, ConfigurationError

_TIMEOUTS = {"socket_timeout": 5.0, "socket_connect_timeout": 2.0, "socket_keepalive": True}
_MOST_UNREAD = 64
_FAULTS = (redis.RedisError, OSError)
_WITH_PROJECTS = (
    "charge",
    "claim",
    "depths",
    "purge",
    "remove",
    "revive",
    "send",
    "settle",
    "unpark",
    "waiting",
)


class Server:
    """kombu works out the address, TLS, credentials and Sentinel's current master."""

    def __init__(self, app: Any, lanes: Lanes) -> None:
        self._lanes = lanes
        self._kombu = app.connection_for_read(transport_options=_TIMEOUTS)
        self.address: str = self._kombu.as_uri()

    def open(self) -> None:
        self.close()
        try:
            # `connect()` would sleep for two seconds before its second try.
            self._kombu.ensure_connection(max_retries=1, interval_start=0, reraise_as_library_errors=False)
            self.channel = self._kombu.default_channel
        except Exception as error:
            if "cluster mode" in str(error):  # which has no database but 0
                raise self.is_a_cluster() from error
            self._kombu.maybe_switch_next()
            raise self.unavailable(error) from error
        pool = self.channel.pool
        options = {k: v for k, v in pool.connection_kwargs.items() if not k.startswith("maint_notifications")}
        # Usable from any thread, also after `close()`.
        self.new_connection = functools.partial(
            pool.connection_class, **options | {"protocol": 2, "health_check_interval": 0}
        )
        self.prefix: str = self.channel.global_keyprefix
        self.suffixes: list[str] = [
            f"{self.channel.sep}{n}" if n else "" for n in self.channel.priority_steps
        ]

    def close(self) -> None:
        with contextlib.suppress(*_FAULTS):
            self._kombu.release()
        self._kombu = self._kombu.clone()

    def unavailable(self, error: BaseException) -> BrokerUnavailable:
        return BrokerUnavailable(f"Redis at {self.address} is unavailable: {str(error).rstrip('.')}.")

    def is_a_cluster(self) -> ConfigurationError:
        return ConfigurationError(
            f"Redis at {self.address} is in cluster mode, and GPU tasks can't use Redis Cluster: a claim "
            "changes several keys at once. Use a Redis with `cluster-enabled no`, Sentinel, or RabbitMQ."
        )

    def key(self, *parts: str) -> str:
        return self.prefix + ":".join(("celery_gpu", *parts))

    def lists(self, queue: str) -> list[str]:
        """Best priority first."""
        return [self.prefix + queue + suffix for suffix in self.suffixes]

    def list_of(self, key: str, project: str) -> str:
        """Where a project's messages for one of those lists wait."""
        return self.key("project", f"{project}@{key.removeprefix(self.prefix)}") if project else key

    def queue_of(self, key: bytes) -> str | None:
        """The lane's queue that a list belongs to."""
        name = self.without_priority(key)
        return name if name.partition(".")[0] in self._lanes else None

    def without_priority(self, key: bytes) -> str:
        """Only an exact suffix goes: `sep` is often ":", which also comes before a variant."""
        name = key.decode(errors="replace").removeprefix(self.prefix)
        if name.startswith("celery_gpu:project:"):
            name = name.partition("@")[2]
        return next((name.removesuffix(end) for end in self.suffixes if end and name.endswith(end)), name)


class Connection:
    """One connection. It never resends or reconnects by itself: a claim sent twice would be lost."""

    def __init__(self, server: Server) -> None:
        self.server, self._connection, self._broken = server, server.new_connection(), False
        self._unread = 0  # replies to `post`
        try:
            self._connection.connect()  # a first send would connect too, but without asking Sentinel where
        except _FAULTS as error:
            raise self._fail(error) from error

    def call(self, *command: Any) -> Any:
        self.send(*command)
        return self.read()

    def post(self, name: str, keys: list[str], *args: Any) -> None:
        """Run a script without waiting for it. If it fails, the next read says so."""
        if self._unread >= _MOST_UNREAD:
            self.call("PING")
        self.send("EVAL", script_source(name), len(keys), *keys, *args)
        self._unread += 1

    def script(self, name: str, keys: list[str], *args: Any) -> Any:
        source, digest = _script(name, self.server.prefix)
        self.send("EVALSHA", digest, len(keys), *keys, *args)
        try:
            return self.read(passing=redis.exceptions.NoScriptError)
        except redis.exceptions.NoScriptError:
            return self.call("EVAL", source, len(keys), *keys, *args)

    def waiting(self, queues: Iterable[str]) -> dict[str, dict[str, int]]:
        """For each of their lists that has messages: how many each project has, in the order of turns."""
        keys = [key for queue in queues for key in self.server.lists(queue)]
        found = zip(keys, json.loads(self.script("waiting", keys)), strict=True)
        return {key: dict(projects) for key, projects in found if projects}

    def attempt(self, *command: Any) -> Any:
        """None if the server refuses the command, as managed servers do with many."""
        self.send(*command)
        with contextlib.suppress(redis.ResponseError):
            return self.read(passing=redis.ResponseError)

    def send(self, *command: Any) -> None:
        try:
            if self._broken:
                raise redis.ConnectionError("the connection was lost")
            self._connection.send_packed_command([pack(command)], check_health=False)
        except _FAULTS as error:
            raise self._fail(error) from error

    def read(self, passing: type[Exception] | tuple[()] = ()) -> Any:
        while self._unread:
            self._unread -= 1
            self._read(())
        return self._read(passing)

    def _read(self, passing: type[Exception] | tuple[()]) -> Any:
        try:
            return self._connection.read_response()
        except passing:
            raise
        except _FAULTS as error:
            raise self._fail(error) from error

    def has_input(self) -> bool:
        try:
            return bool(self._connection.can_read(0))
        except _FAULTS as error:
            raise self._fail(error) from error

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def close(self) -> None:
        self._broken = True
        self._connection.disconnect()

    def _fail(self, error: Exception) -> BrokerUnavailable:
        self._broken = True
        return self.server.unavailable(error)


def pack(command: tuple[Any, ...]) -> bytes:
    """One write per command; redis-py's own packer takes longer than the server does."""
    words = [word if type(word) is bytes else str(word).encode() for word in command]
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words]))


def script_source(name: str, prefix: str = "") -> bytes:
    return _script(name, prefix)[0]


@functools.cache
def _script(name: str, prefix: str) -> tuple[bytes, str]:
    folder = resources.files(__package__) / "scripts"
    source = (folder / f"{name}.lua").read_bytes()
    if name in _WITH_PROJECTS:
        spelt = b"".join(b"\\%03d" % byte for byte in prefix.encode())
        source = b"local prefix = '%b'\n%b%b" % (spelt, (folder / "projects.lua").read_bytes(), source)
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
