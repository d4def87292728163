"""What a worker has done lately and since its start, as plain data. Times are seconds on the wall clock."""

from typing import Literal, TypedDict

from ..units import format_duration

WINDOW = 300.0  # how far back `timeline` and `recent` look

# Each bucket's upper bound, which it includes.
WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
RUN_BUCKETS = (0.001, *WAIT_BUCKETS)
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class Span(TypedDict):
    kind: Literal["load", "run", "evict"]
    model: str
    lane: str  # empty for an eviction, and for a load that no task asked for
    start: float
    end: float  # an eviction's is its start; while under way, the time of the report
    count: int  # tasks in a run, since short ones are merged; otherwise 1
    outcome: str  # RUNNING while under way; then SUCCESS, FAILURE, or another state of a task
    detail: str  # why it was evicted, or how its load failed


class Histogram(TypedDict):
    counts: list[int]  # in each bucket alone, and last those past every bound
    sum: float


class Series(TypedDict):
    """Since the worker's start."""

    lane: str
    model: str
    tasks: dict[str, int]  # attempts, by the state they ended in
    gpu_seconds: float
    wait: Histogram  # for each attempt, from when it was sent or became due until it started
    run: Histogram  # for each attempt, how long its call took
    batch: Histogram  # for each call, how many tasks it held


class Recent(TypedDict):
    """The attempts that ran within the window. Waits are within 2%, and None if no sender stamped one."""

    lane: str
    model: str
    count: int
    wait_median: float | None
    wait_p95: float | None
    run_mean: float


class ModelActivity(TypedDict):
    """Since the worker's start. A model on several devices is counted on the first."""

    model: str
    device: str  # its label
    loads: int
    failed_loads: int
    load_seconds: float  # of those that succeeded
    evictions: int
    out_of_memory: int
    crashes: int  # of its runner


class Crashes(TypedDict):
    """Of one model's runners on one device."""

    model: str
    count: int  # since the worker's start
    last_at: float
    cause: str  # of the last


class Activity(TypedDict):
    at: float
    timeline: dict[str, list[Span]]  # by device label, oldest first
    series: list[Series]
    recent: list[Recent]
    models: list[ModelActivity]


def describe_crashes(crashes: Crashes, now: float) -> str:
    times = "once," if crashes["count"] == 1 else f"{crashes['count']:,} times, most recently"
    age = format_duration(max(0.0, now - crashes["last_at"]))
    return (
        f"The runner of {crashes['model']} has crashed {times} {age} ago: {crashes['cause']}. "
        "See the worker's log."
    )
