"""Revokes, kept in the broker. Celery's own live in each worker's memory, and go with it."""

import json
import time
from collections.abc import Mapping
from typing import Any, TypedDict

from celery.utils.functional import maybe_list

from ..core.settings import Settings
from .shapes import NUMBER, read_json
lazy from .amqp.revokes import append as append_to_amqp
lazy from .redis.revokes import append as append_to_redis

COMMANDS = ("revoke", "terminate", "revoke_by_stamped_headers")
RECORDED = "gpu_recorded"  # an argument of those commands: their sender has kept this revoke


class Revoked(TypedDict):
    at: float
    ids: list[str]
    stamps: dict[str, list[str]]


def record(connection: Any, settings: Settings, arguments: Mapping[str, Any]) -> None:
    """Keep what one of COMMANDS revokes. `connection` is kombu's."""
    stamps = arguments.get("headers") or {}
    if isinstance(stamps, list):  # from the command line
        stamps = dict(each.split("=")[:2] for each in stamps)
    revoked: Revoked = {
        "at": time.time(),
        "ids": words(arguments.get("task_id")),
        "stamps": {str(name): words(values) for name, values in stamps.items()},
    }
    driver, text, seconds = connection.transport.driver_name, json.dumps(revoked), settings.dead_letter_ttl
    if driver in ("redis", "py-amqp"):
        append = append_to_redis if driver == "redis" else append_to_amqp
        connection.ensure(connection, lambda: append(connection, text, seconds), max_retries=3)()


def words(values: Any) -> list[str]:
    return [str(each) for each in maybe_list(values) or ()]


def read(text: bytes | str) -> Revoked | None:
    revoked: Revoked | None = read_json(text, {"at": NUMBER, "ids": [str], "stamps": {str: [str]}})
    return revoked
