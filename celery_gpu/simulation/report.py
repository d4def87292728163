"""An outcome in figures."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .replay import Outcome, Request


@dataclass(frozen=True)
class Waits:
    """Of the tasks that ran."""

    tasks: int
    mean_s: float
    p50_s: float
    p95_s: float
    max_s: float

    @classmethod
    def of(cls, waits: Iterable[float]) -> Waits:
        order = sorted(waits)
        count = len(order)
        return cls(count, statistics.fmean(order), order[count // 2], order[int(count * 0.95)], order[-1])


def waits_by_lane(requests: Sequence[Request], outcome: Outcome, lanes: Iterable[str]) -> dict[str, Waits]:
    """In the order of `lanes`, leaving out those in which nothing ran."""
    waits: dict[str, list[float]] = {lane: [] for lane in lanes}
    for request, wait in zip(requests, outcome.waits, strict=True):
        if wait is not None:
            waits[request.lane].append(wait)
    return {lane: Waits.of(values) for lane, values in waits.items() if values}
