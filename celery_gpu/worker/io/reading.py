"""Reading a task's message, which any sender may have written."""

from typing import Any

from celery.exceptions import InvalidTaskError

from ...broker.contents import is_id, unchecked
from ...client.choices import choose, declared_for, with_inherited
from ...client.plugin import plugin_for
from ...core import headers

_EMBEDDED = frozenset({"callbacks", "errbacks", "chain", "chord"})
_SEQUENCE = (list, tuple)


def decode(message: Any) -> tuple[dict[str, Any], Any]:
    """A task message's headers and (args, kwargs, embed). Raises if their types are wrong."""
    fields, body = unchecked(message)
    args, kwargs, embed = body
    if not is_id(fields.get("id")):
        raise _invalid("id", fields.get("id"), "text in UTF-8")
    if not isinstance(fields.get("task"), str):
        raise _invalid("task", fields.get("task"), "a name")
    if not (isinstance(args, _SEQUENCE) and isinstance(kwargs, dict)):
        raise InvalidTaskError("Its arguments must be a list and a mapping.")
    if embed and not (isinstance(embed, dict) and (embed.keys() <= _EMBEDDED or _only_adds(embed, fields))):
        raise InvalidTaskError("The third part of its body must be a mapping of its canvas.")
    if (shadow := fields.get("shadow")) and not isinstance(shadow, str):
        raise _invalid("shadow", shadow, "a name")
    if stamped := fields.get("stamped_headers"):
        if not (isinstance(stamped, _SEQUENCE) and all(isinstance(name, str) for name in stamped)):
            raise _invalid("stamped_headers", stamped, "a list of names")
        if not isinstance(fields.get("stamps") or {}, dict):
            raise _invalid("stamps", fields["stamps"], "a mapping")
    return fields, body


def _only_adds(embed: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Its keys join the request's, and must not replace those that have been checked."""
    checked = {*fields, "args", "kwargs", "shadow", "stamps", "stamped_headers"}
    return checked.isdisjoint(embed.keys() - _EMBEDDED)


def _invalid(header: str, value: object, wanted: str) -> InvalidTaskError:
    return InvalidTaskError(f"Its header {header!r} is {value!r:.80}, and must be {wanted}.")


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
