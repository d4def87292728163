"""Sending a project's task to its own list, in one step with entering the project for a turn."""

import functools
from typing import Any

from kombu.utils.json import dumps

from ...compat.full_redis import headroom
from ...compat.redis_puts import script_puts
from ..contents import project_of
from .connection import script_source
from .messages import with_turn


@functools.cache
def send_by_project() -> None:
    script_puts(_script_for)


def _script_for(prefix: str, queue: str, envelope: Any) -> tuple[bytes, str] | None:
    if not project_of(queue, envelope.get("headers")):
        return None
    return headroom().encode() + script_source("send", prefix), dumps(with_turn(envelope))
