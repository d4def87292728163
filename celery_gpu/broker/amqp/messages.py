"""Reading and copying messages, and the form of a dead letter."""

import base64
import hashlib
import json
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

import amqp
import kombu

from ...compat.amqp import sendable
from .. import aside
from ..contents import is_id
from ..dead_letter import DEAD_LETTER_FORMAT, DeadLetter, read_letter
from ..shapes import NUMBER, read_json
from . import names

_OURS = {names.COPY, names.REDELIVERED, names.PARKED, names.LETTER}
_THE_SERVERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")
_NOT_COPIED = {"application_headers", "expiration", "user_id"}
_COPIED = "+"
_LONGEST_TEXT = 6000  # all of a message's headers must fit one frame
_MOST_FOLLOWERS = 1000


def headers_of(raw: Any) -> dict[str, Any]:
    return raw.properties.get("application_headers") or {}


def _senders_headers(raw: Any) -> dict[str, Any]:
    return {k: v for k, v in headers_of(raw).items() if k not in _OURS and not k.startswith(_THE_SERVERS)}


def key_of(raw: Any) -> str:
    """What workers call a message when they ask each other about it."""
    found = headers_of(raw)
    if names.COPY in found:
        return str(found[names.COPY])
    return f"{found['id']} {found.get('retries')}" if is_id(found.get("id")) else new_key()


def new_key() -> str:
    return secrets.token_hex(12)


def next_key(raw: Any, step: str = "") -> str:
    """Of its copy. Two workers may both copy it, and their copies must then be known for twins."""
    if names.COPY not in headers_of(raw):
        return new_key()  # its sender may use the task's id again
    text = f"{key_of(raw)}{step}".encode(errors="replace")
    return _COPIED + hashlib.blake2b(text, digest_size=12).hexdigest()


def may_have_twin(key: str) -> bool:
    """A crash between a copy and its original's ack doubles a message."""
    return key.startswith(_COPIED)


def may_be_unseen(raw: Any) -> bool:
    """It is redelivered by a classic queue, which after a crash says that of every message."""
    return bool(raw.delivery_info["redelivered"]) and not deliveries(raw)


def deliveries(raw: Any) -> int:
    """How often a quorum queue has had it back."""
    count = headers_of(raw).get("x-delivery-count")
    return count if isinstance(count, int) else 0


def for_celery(raw: Any, queue: str) -> Any:
    properties = raw.properties
    return kombu.Message(
        raw.body,
        content_type=properties.get("content_type"),
        content_encoding=properties.get("content_encoding"),
        delivery_info={
            "exchange": "",
            "routing_key": aside.home(queue),
            "redelivered": names.REDELIVERED in headers_of(raw),
        },
        properties=properties,
        headers=_senders_headers(raw),
    )


def copy(raw: Any, added: Mapping[str, Any], without: Collection[str] = ()) -> Any:
    kept = {k: v for k, v in _senders_headers(raw).items() if k not in without}
    if names.REDELIVERED in headers_of(raw):
        kept[names.REDELIVERED] = True
    properties = {k: v for k, v in raw.properties.items() if k not in _NOT_COPIED}
    kept[names.COPY] = next_key(raw)
    return amqp.Message(raw.body, application_headers=sendable({**kept, **added}, _OURS), **properties)


def as_dead_letter(raw: Any, letter: DeadLetter, seconds: float) -> Any:
    fields = {k: _shortened(v) if isinstance(v, str) else v for k, v in asdict(letter).items()}
    followers = fields["followers"] = list(letter.followers)[:_MOST_FOLLOWERS]
    while len(json.dumps(followers)) > 40 * _MOST_FOLLOWERS:  # enough for UUIDs
        followers.pop()
    record = {"format": DEAD_LETTER_FORMAT, "letter": fields, "until": time.time() + seconds}
    message = copy(raw, {names.LETTER: json.dumps(record)})
    message.properties |= {"delivery_mode": 2, "expiration": names.expiration(seconds)}
    return message


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    while len(json.dumps(text)) > 2 * _LONGEST_TEXT:
        text, half = f"{text[:half]} ... {text[-half:]}", half // 2
    return text


def read_dead_letter(raw: Any) -> DeadLetter | None:
    """None if its time is up. Its message is in kombu's JSON envelope, as on Redis."""
    text = headers_of(raw).get(names.LETTER, "")
    record, letter = read_json(text, {"until": NUMBER}), read_letter(text)
    if not (record and letter) or record["until"] < time.time():
        return None
    properties = {k: v for k, v in raw.properties.items() if k not in _NOT_COPIED}
    envelope = {
        "body": base64.b64encode(raw.body or b"").decode(),
        "content-type": properties.pop("content_type", None),
        "content-encoding": properties.pop("content_encoding", None),
        "headers": _senders_headers(raw),
        "properties": properties | {"body_encoding": "base64"},
    }
    message = base64.b64encode(json.dumps(envelope, default=str).encode()).decode()
    return replace(letter, message=message)
