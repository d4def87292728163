"""What a task's message says, as far as that can be read. Any sender may have written it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from celery.app.task import Context
lazy from celery.worker import strategy

from ..compat.arrays import passing
from ..core import headers
from ..core.projects import label_of
from .base import Claim

_METHODS = frozenset(name for name in dir(Context) if callable(getattr(Context, name)))


def project_of(queue: str, fields: Any) -> str:
    """Its label, if these headers are on their way to their model's queue. Celery reads any other queue."""
    if not isinstance(fields, dict) or (project := fields.get(headers.PROJECT)) is None:
        return ""
    return label_of(project) if queue == f"{fields.get(headers.LANE)}.{fields.get(headers.MODEL)}" else ""


def is_id(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and (value.isascii() or value.encode(errors="replace").decode() == value)
    return isinstance(value, UUID | int)


def unchecked(message: Any) -> tuple[dict[str, Any], Any]:
    """In any of Celery's protocols."""
    if message.errors:
        raise message.errors[0][1]
    passing.on = True
    try:
        payload = message.payload
    finally:
        passing.on = False
    if not isinstance(payload, dict):
        return message.headers, payload
    convert = strategy.hybrid_to_proto2 if "task" in message.headers else strategy.proto1_to_proto2  # type: ignore[attr-defined]
    body, fields, *_ = convert(message, dict(payload))
    return {**message.headers, **fields}, body


def context_of(claim: Claim) -> Any:
    message = claim.message
    if message is None:
        return Context()
    fields = dict(message.headers)
    with contextlib.suppress(Exception):
        given, body = unchecked(message)
        fields |= given
        args, kwargs, embed = body
        fields |= {**(embed or {}), "args": args, "kwargs": kwargs, "called_directly": False}
    fields |= {"delivery_info": message.delivery_info, "reply_to": message.properties.get("reply_to")}
    ids = (message.headers.get("id"), fields.get("id"), message.properties.get("correlation_id"))
    fields["id"] = next(filter(is_id, ids), None)
    # A header must not hide one of the context's methods.
    return Context({k: v for k, v in fields.items() if isinstance(k, str) and k not in _METHODS})


def ids_in(chain: Any) -> Iterator[str]:
    """Of a chain's signatures, at any depth."""
    left, seen = [chain], set()
    while left:
        if id(canvas := left.pop()) in seen:  # a pickle can hold itself
            continue
        seen.add(id(canvas))
        if isinstance(canvas, list | tuple):
            left += reversed(canvas)
        elif isinstance(canvas, dict):
            options, kwargs = canvas.get("options"), canvas.get("kwargs")
            if isinstance(options, dict) and is_id(options.get("task_id")):
                yield str(options["task_id"])
            if canvas.get("subtask_type") and isinstance(kwargs, dict):
                left += reversed(kwargs.values())
