"""Letting workers write to a Redis that is full, since only they can empty it.

A message leaves Redis once its result is stored, and Celery's consumer can't start without writing. So a
refused write is sent again inside a script that Redis lets through. Senders are still refused.
"""

import functools
import json
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import redis
from celery.backends.redis import RedisBackend
from kombu.transport.redis import Channel
from redis.exceptions import OutOfMemoryError

from .pools import mark_pools

HEADROOM = (resources.files(__package__) / "headroom.lua").read_text()
_NO_CEILING = "redis.pcall('DEL', (KEYS[1] or '') .. ':celery_gpu:nothing')\n"
_COMMANDS = """local replies, at = {}, 2
for i, length in ipairs(cjson.decode(ARGV[1])) do
  replies[i] = redis.call(unpack(ARGV, at, at + length - 1))
  at = at + length
end
return replies
"""
_PRELUDE = "gpu_prelude"  # on a connection pool: what goes before its scripts

type _Command = tuple[Sequence[Any], dict[str, Any]]

_is_worker = False


def let_bookkeeping_through() -> None:
    """kombu's bindings and unacked messages. They don't pile up, and a refusal loses the message in hand."""
    _patch_clients()
    mark_pools(Channel, _PRELUDE, _NO_CEILING)


def let_work_through(app: Any) -> None:
    """For a worker or a runner: also its results, and the messages that it sends, up to a ceiling."""
    global _is_worker
    if app.connection_for_write().transport.driver_type != "redis":
        return
    _is_worker = True
    let_bookkeeping_through()
    mark_pools(RedisBackend, _PRELUDE, HEADROOM)
    if isinstance(app.backend, RedisBackend):
        give_headroom(app.backend.client.connection_pool)


def headroom() -> str:
    """What goes before a script that sends a task."""
    return HEADROOM * _is_worker


def give_headroom(pool: Any) -> None:
    """In a worker or a runner, for a pool that holds results."""
    if _is_worker:
        setattr(pool, _PRELUDE, HEADROOM)


@functools.cache
def _patch_clients() -> None:
    """Beneath kombu's key prefixes. Clients of any other pool behave as before."""
    client: Any = redis.Redis
    pipeline: Any = redis.client.Pipeline
    one, several, register = client._execute_command, pipeline._execute_transaction, client.register_script

    def execute_command(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return one(self, *args, **options)
        except OutOfMemoryError:
            if not (prelude := _prelude(self, [(args, options)])):
                raise
        return _as_script(self, prelude, [(args, options)], functools.partial(one, self))[0]

    def execute_transaction(self: Any, connection: Any, commands: list[_Command], *args: Any) -> Any:
        def send(*words: Any) -> Any:
            connection.send_command(*words)
            return connection.read_response()

        watching = self.watching  # a script could not honour WATCH
        try:
            return several(self, connection, commands, *args)
        except OutOfMemoryError:
            if watching or not (prelude := _prelude(self, commands)):
                raise
        return _as_script(self, prelude, commands, send)

    def register_script(self: Any, script: str | bytes) -> Any:
        prelude, text = _prelude(self, []), script.decode() if isinstance(script, bytes) else script
        return register(self, prelude + text if prelude and not text.startswith("#!") else script)

    client._execute_command, client.register_script = execute_command, register_script
    pipeline._execute_transaction = execute_transaction


def _prelude(client: Any, commands: Sequence[_Command]) -> str:
    """Empty if the refusal stands."""
    names = {args[0] for args, _ in commands}
    prelude: str = getattr(client.connection_pool, _PRELUDE, "")
    if not prelude or names & {"EVAL", "EVALSHA"}:
        return ""
    return headroom() if names & {"LPUSH", "RPUSH"} else prelude


def _as_script(client: Any, prelude: str, commands: Sequence[_Command], send: Callable[..., Any]) -> Any:
    lengths = json.dumps([len(args) for args, _ in commands])
    words = [word for args, _ in commands for word in args]
    replies = send("EVAL", prelude + _COMMANDS, 1, words[1], lengths, *words)
    return [
        parse(reply, **options) if (parse := client.response_callbacks.get(args[0])) else reply
        for reply, (args, options) in zip(replies, commands, strict=True)
    ]
