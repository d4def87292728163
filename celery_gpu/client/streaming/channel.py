"""One task's Redis stream.

An entry's id is <attempt>-<position>. So an entry sent twice is kept once, and an attempt that was
given up can't write into the next.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple

import redis
from celery.backends.redis import RedisBackend
from redis.backoff import NoBackoff
from redis.retry import Retry

from ...broker.redis.connection import Server
from ...compat.full_redis import give_headroom
from ...compat.outages import carries_messages
from ...core.settings import Settings, read_settings
from ...errors import ConfigurationError
from ..plugin import installed

START, CHUNK = "start", "chunk"
RETURNED = "returned"  # the result backend has the last word
DONE, FAILED = "done", "failed"  # for a task whose outcome is not stored

_LAST_POSITION = 2**40
_SILENT_KEPT = 50_000  # ids, which take about 6 MB
_APPEND = (resources.files(__package__) / "append.lua").read_text()


class Entry(NamedTuple):
    attempt: int
    position: int
    kind: str
    payload: Any


@dataclass
class _Redis:
    client: Any
    prefix: str
    owner: object = field(repr=False)  # Sentinel's connections need the pool that they were copied from


_connected: dict[object, _Redis] = {}


class Channel:
    """In the result backend if that is Redis, and else in the broker."""

    def __init__(self, app: Any, task_id: str) -> None:
        self._settings = settings_of(app)
        self._app, self._backend, self._task_id = app, app.backend, task_id
        self._in_backend = isinstance(self._backend, RedisBackend)
        if not self._in_backend and app.connection_for_read().transport.driver_type != "redis":
            raise ConfigurationError(
                "Streaming needs Redis, and neither this app's broker nor its result backend is one. "
                'Set result_backend="redis://...", or wait for all the chunks with result.get().'
            )
        self.lifetime = self._settings.stream_ttl
        self._client: Any = None

    def begin(self) -> int:
        """A number for a new attempt, above that of any before it, even in a stream that has expired."""
        together = self._connect().pipeline(transaction=False)
        _, (seconds, microseconds) = together.zrem(self._silent, self._task_id).time().execute()
        return max(int(seconds * 10**6 + microseconds), self._latest_attempt() + 1)

    def append(self, entry: Entry) -> int | None:
        """The position that must come next, or None if this attempt has been ended or replaced."""
        self._connect()
        wanted: int = self._append([self._key], [*entry, int(self.lifetime * 1000)])
        return wanted if 0 <= wanted <= _LAST_POSITION else None

    def fail(self, payload: Any) -> None:
        """End the latest attempt from outside."""
        client = self._connect()
        last = [_entry(*each) for each in client.xrevrange(self._key, count=1)]
        if last and last[0].position == _LAST_POSITION:
            return
        together = client.pipeline()
        together.xadd(self._key, {FAILED: payload}, f"{last[0].attempt if last else 1}-{_LAST_POSITION}")
        together.pexpire(self._key, int(self.lifetime * 1000))
        together.execute(raise_on_error=False)  # another process may have been quicker

    def forget_failure(self) -> None:
        """Before the task is queued again, or an early reader would get the last attempt's end."""
        client = self._connect()
        if any(_entry(*each).kind == FAILED for each in client.xrevrange(self._key, count=1)):
            client.delete(self._key)

    def mark_silent(self, task_ids: Iterable[str]) -> None:
        """These succeeded with no chunk and no stored result. A stream for each would fill Redis."""
        together = self._connect().pipeline(transaction=False)
        together.zadd(self._silent, dict.fromkeys(task_ids, time.time()))
        together.zremrangebyrank(self._silent, 0, -_SILENT_KEPT - 1)
        together.pexpire(self._silent, int(self.lifetime * 1000)).execute()

    def was_silent(self) -> bool:
        return self._connect().zscore(self._silent, self._task_id) is not None

    def read(self, after: Entry | None, wait: float) -> list[Entry]:
        client = self._connect()
        cursor = f"{after.attempt}-{after.position}" if after else "0-0"
        block = max(1, int(wait * 1000)) if wait else None
        found = client.xread({self._key: cursor}, count=256, block=block)
        return [_entry(*each) for each in found[0][1]] if found else []

    def memory_limit(self) -> int:
        """The server's maxmemory. 0 if it has none, or doesn't say."""
        try:
            return int(self._connect().info("memory").get("maxmemory", 0))
        except redis.RedisError:
            return 0

    def _latest_attempt(self) -> int:
        return max((_entry(*each).attempt for each in self._client.xrevrange(self._key, count=1)), default=0)

    def _connect(self) -> Any:
        if self._client is None:
            app = self._app
            address = (app, self._backend.url if self._in_backend else None, str(app.conf.broker_read_url))
            found = _connected.get(address) or _connected.setdefault(address, self._open())
            self._client, self._key = found.client, f"{found.prefix}celery_gpu:stream:{self._task_id}"
            self._silent = f"{found.prefix}celery_gpu:silent"
            self._append = self._client.register_script(_APPEND)
        return self._client

    def _open(self) -> _Redis:
        if self._in_backend:
            pool = self._backend.client.connection_pool
            prefix = self._backend.task_keyprefix.decode().removesuffix("celery-task-meta-")
        else:
            server = Server(self._app, self._settings.lanes)
            server.open()
            pool, prefix = server.channel.pool, server.prefix
            server.close()
        # A pool of its own, since each reader blocks a connection.
        options = {key: v for key, v in pool.connection_kwargs.items() if not key.startswith("maint_notif")}
        options |= {"protocol": 2, "socket_timeout": 10.0, "retry": Retry(NoBackoff(), 0)}
        options |= {"decode_responses": False, "max_connections": 2**20}
        own = redis.ConnectionPool(connection_class=pool.connection_class, **options)
        give_headroom(own)
        carries_messages(own)
        return _Redis(redis.Redis(connection_pool=own), prefix, pool)


def settings_of(app: Any) -> Settings:
    return installed[app].settings if app in installed else read_settings(app)


def _entry(identifier: bytes, fields: dict[bytes, bytes]) -> Entry:
    attempt, position = identifier.split(b"-")
    [(kind, payload)] = fields.items()
    return Entry(int(attempt), int(position), kind.decode(), payload)
