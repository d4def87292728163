"""The message headers that the plugin adds. Queued messages hold them, so their meaning is fixed."""

from collections.abc import Mapping
from typing import Any

# Set by the sender; a task sees them on `self.request`.
LANE = "gpu_lane"
MODEL = "gpu_model"
PROJECT = "gpu_project"
SENT_AT = "gpu_sent_at"
BEGAN_AT = "gpu_began_at"  # for what a task sends: when the first task of that line was sent
ERRBACK = "gpu_errback"  # its first two arguments stand for a request and an exception
INHERITED = "gpu_inherited"  # from its chain, if it is ordinary or its sender lacks it; also a step's option

# An option of a later step: the headers that it should get, for a worker that lacks its task or model.
ROUTE = "gpu_route"

# Set by the worker that runs it.
DEVICE = "gpu_device"

PLACEMENT = (LANE, MODEL, PROJECT, DEVICE)

# Set by a worker that puts a message back. A `retry()` starts without them.
CRASHES = "gpu_crashes"
WORKERS_LOST = "gpu_workers_lost"
PREEMPTIONS = "gpu_preemptions"
ALONE = "gpu_alone"  # why it must not share a batch again
OUT_OF_MEMORY = "gpu_out_of_memory"  # the bytes it is known to need
STARTED = "gpu_started"  # with acks_late=False, so it must never run again

MARKS = frozenset({CRASHES, WORKERS_LOST, PREEMPTIONS, ALONE, OUT_OF_MEMORY, STARTED})


def queued_at(sent_at: object, eta: object) -> float | None:
    """The later of the two, as far as they are times."""
    times = [each for each in (sent_at, eta) if isinstance(each, (float, int)) and 0 < each < 1e12]
    return max(times, default=None)


def began_at(request: Any) -> float | None:
    times = (request.get(BEGAN_AT), request.get(SENT_AT))
    return next((each for each in times if isinstance(each, float)), None)


def count(marks: Mapping[str, object], name: str) -> int:
    """0 unless it is a count, since any sender can set a header."""
    value = marks.get(name)
    return value if isinstance(value, int) and 0 <= value < 1 << 60 else 0
