"""A message that a worker gave up on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from .shapes import NUMBER, read_json

DEAD_LETTER_FORMAT = 1


@dataclass(frozen=True)
class DeadLetter:
    id: str  # the task's, or a new one for a message without
    task: str
    queue: str
    reason: str
    worker: str
    died_at: float
    message: str = ""  # the whole message, as the broker's store encodes it
    arguments: str = ""
    traceback: str = ""
    followers: Sequence[str] = ()  # ids of the later steps of its chain, which failed with it


_REQUIRED = dict.fromkeys(("id", "task", "queue", "reason", "worker"), str) | {"died_at": NUMBER}
_SHAPE = _REQUIRED | dict.fromkeys(("message?", "arguments?", "traceback?"), str) | {"followers?": [str]}


def read_letter(text: bytes | str) -> DeadLetter | None:
    """None for what no worker wrote. Fields that a later release has added are left out."""
    if not (record := read_json(text, {"letter": _SHAPE})):
        return None
    known = {each.name for each in fields(DeadLetter)}
    return DeadLetter(**{name: value for name, value in record["letter"].items() if name in known})
