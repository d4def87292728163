"""Reading a task's message, which any sender may have written."""

from typing import Any

from celery.worker import strategy

from ...client.choices import choose, declared_for, with_inherited
from ...client.plugin import plugin_for
from ...core import headers


def decode(message: Any) -> tuple[dict[str, Any], Any]:
    """A task message's headers and (args, kwargs, embed), in any of Celery's protocols."""
    if message.errors:
        raise message.errors[0][1]
    payload = message.payload
    if not isinstance(payload, dict):
        return message.headers, payload
    convert = strategy.hybrid_to_proto2 if "task" in message.headers else strategy.proto1_to_proto2  # type: ignore[attr-defined]
    body, fields, *_ = convert(message, dict(payload))
    return {**message.headers, **fields}, body


def choices_for(task: Any, message: Any, args: Any, queue: str | None) -> dict[str, Any]:
    """The lane, model and project of a message whose sender left them open, as headers."""
    given = message.headers
    inherited = {
        name: choice
        for name, choice in given.get(headers.INHERITED, {}).items()
        if f"gpu_{name}" not in given
    }
    declared, options = declared_for(task, args), {**message.properties, "queue": queue}
    options = with_inherited(task.app, declared, options | {headers.INHERITED: inherited})
    return choose(plugin_for(task.app).settings.lanes, declared, options, given, queue)
