"""What a worker hands to its writer: plain values in columns, which are cheap to gather and to send."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

STATES = ("SUCCESS", "FAILURE", "RETRY", "REVOKED", "IGNORED", "REJECTED", "REQUEUED", "PREEMPTED", "CRASHED")
LONGEST_TEXT = 200

_HIDDEN = "<argument>"
_SHORTEST_HIDDEN = 6  # shorter ones would match parts of ordinary words
_READ = 4 * LONGEST_TEXT
_MOST_VALUES = 256


class Attempts(NamedTuple):
    """Attempts that ended alike. From `task_ids` on, each field has a value for each attempt."""

    lane: str
    model: str
    state: str
    device: str | None  # None if they never started
    gpus: int
    to_wall: float  # what turns `starts` and `ends` into times on the wall clock
    task_ids: Sequence[str]
    tasks: Sequence[str]
    projects: Sequence[str | None]
    errors: Sequence[str]
    batch_sizes: Sequence[int]
    queued: Sequence[float | None]
    starts: Sequence[float | None]
    ends: Sequence[float]


class Load(NamedTuple):
    lane: str
    model: str
    state: str  # SUCCESS, FAILURE or PREEMPTED
    device: str
    gpus: int
    project: str | None
    reserved: int
    started_at: float
    ended_at: float
    error: str


def without_arguments(error: str, arguments: Any) -> str:
    """The start of "ValueError: text", less the task's own text wherever that is quoted."""
    kind, colon, text = error[:_READ].partition(": ")
    values = list(itertools.islice(_walk(arguments), _MOST_VALUES))
    forms = {each[:_READ] for each in values if isinstance(each, str)}
    # A server quotes a request as JSON.
    forms |= {json.dumps(form, ensure_ascii=only)[1:-1] for form in forms for only in (True, False)}
    forms |= {repr(each[:_READ])[2:-1] for each in values if isinstance(each, bytes)}
    for _ in range(2):  # a message may hold a repr, and be shown inside another
        escaped = {repr(form + '"')[1:-2] for form in forms}
        forms |= escaped | {form.replace("\\'", "'") for form in escaped}
    for form in sorted(forms, key=len, reverse=True):
        # By its start, since a message may quote only a part.
        at = text.find(form[:24]) if len(form) >= _SHORTEST_HIDDEN else -1
        while at >= 0:
            text = text[:at] + _HIDDEN + text[at + len(form) :]
            at = text.find(form[:24], at + len(_HIDDEN))
    return brief(kind + colon + text)


def brief(error: str) -> str:
    line = " ".join(error[:_READ].split())
    return line if len(line) <= LONGEST_TEXT else line[: LONGEST_TEXT - 3] + "..."


def _walk(arguments: Any) -> Iterator[Any]:
    """Outer values first, so that one long list doesn't hide its neighbours."""
    queue = [arguments]
    for value in queue:
        yield value
        inner = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        queue += itertools.islice(inner, _MOST_VALUES // 4)
