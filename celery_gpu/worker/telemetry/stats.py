"""The figures of one lane and model. They are added a column at a time, which is what keeps them cheap."""

import bisect
import copy
import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...monitoring.activity import BATCH_BUCKETS, RUN_BUCKETS, WAIT_BUCKETS, WINDOW, Histogram, Recent, Series

_SLOT = WINDOW / 10
_STEP = 1.04  # recent waits are counted in bins that are this much wider each
_LEAST = 1e-4


@dataclass
class _Slot:
    began: float
    count: int = 0
    run_seconds: float = 0.0
    waits: Counter[int] = field(default_factory=Counter)


class Stats:
    def __init__(self, lane: str, model: str) -> None:
        self._series: Series = {
            "lane": lane,
            "model": model,
            "tasks": {},
            "gpu_seconds": 0.0,
            "wait": _empty(WAIT_BUCKETS),
            "run": _empty(RUN_BUCKETS),
            "batch": _empty(BATCH_BUCKETS),
        }
        self._slots: deque[_Slot] = deque(maxlen=round(WINDOW / _SLOT) + 1)

    def ended(self, state: str, count: int) -> None:
        tasks = self._series["tasks"]
        tasks[state] = tasks.get(state, 0) + count

    def ran(
        self, now: float, waits: list[float], runs: list[float], batches: list[int], gpu_seconds: float
    ) -> None:
        series, waits = self._series, sorted(waits)
        early = bisect.bisect(waits, 0.0)  # the sender's clock may be ahead
        waits[:early] = [0.0] * early
        series["gpu_seconds"] += gpu_seconds
        _observe(series["wait"], WAIT_BUCKETS, waits)
        _observe(series["run"], RUN_BUCKETS, sorted(runs))
        _observe(series["batch"], BATCH_BUCKETS, sorted(batches))
        if not self._slots or now >= self._slots[-1].began + _SLOT:
            self._slots.append(_Slot(now))
        slot, done = self._slots[-1], 0
        slot.count += len(runs)
        slot.run_seconds += sum(runs)
        while done < len(waits):
            step = round(math.log(max(waits[done], _LEAST), _STEP))
            upto = bisect.bisect(waits, _STEP ** (step + 0.5), done + 1)
            slot.waits[step] += upto - done
            done = upto

    def series(self) -> Series:
        return copy.deepcopy(self._series)

    def recent(self, now: float) -> Recent | None:
        slots = [slot for slot in self._slots if slot.began > now - WINDOW]
        if not slots:
            return None
        waits: Counter[int] = Counter()
        for slot in slots:
            waits.update(slot.waits)
        count = sum(slot.count for slot in slots)
        return {
            "lane": self._series["lane"],
            "model": self._series["model"],
            "count": count,
            "wait_median": _quantile(waits, 0.5),
            "wait_p95": _quantile(waits, 0.95),
            "run_mean": sum(slot.run_seconds for slot in slots) / count,
        }


def _empty(bounds: Sequence[float]) -> Histogram:
    return {"counts": [0] * (len(bounds) + 1), "sum": 0.0}


def _observe(histogram: Histogram, bounds: Sequence[float], ordered: Sequence[float]) -> None:
    histogram["sum"] += sum(ordered)
    done = 0
    while done < len(ordered):
        bucket = bisect.bisect_left(bounds, ordered[done])
        upto = bisect.bisect(ordered, bounds[bucket], done + 1) if bucket < len(bounds) else len(ordered)
        histogram["counts"][bucket] += upto - done
        done = upto


def _quantile(bins: Counter[int], share: float) -> float | None:
    if not bins:
        return None
    steps = sorted(bins)
    below = list(itertools.accumulate(bins[step] for step in steps))
    return round(_STEP ** steps[bisect.bisect_left(below, share * below[-1])], 6)
