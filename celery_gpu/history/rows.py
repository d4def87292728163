"""What a worker hands to its writer: plain values in columns, which are cheap to gather and to send."""

import re
from collections.abc import Sequence
from typing import NamedTuple

STATES = ("SUCCESS", "FAILURE", "RETRY", "REVOKED", "IGNORED", "REJECTED", "REQUEUED", "PREEMPTED", "CRASHED")
LONGEST_TEXT = 200

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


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


def storable(value: object) -> str | None:
    """Any value as text of bounded length, without the NULs and lone surrogates that databases refuse."""
    if value is None:
        return None
    try:
        text = value if isinstance(value, str) else str(value)
    except Exception:  # such as a number of 5,000 digits, or a list that is nested too deep
        text = f"<{type(value).__name__}>"
    return _UNSTORABLE.sub("\ufffd", text[:LONGEST_TEXT]) or None
