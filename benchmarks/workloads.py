"""The eight races. Times are 20 to 50 times shorter than life, loads and tasks alike."""

import csv
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

LANES = ("realtime", "interactive", "batch")
GIB = 1024  # sizes here are in MiB
LOAD_MIB_PER_S = 30 * GIB
TRACE_WINDOW = 200
UPLOAD_SHARE = 0.1  # of a load, which is left for a model in RAM
RAM_RACES = ("studio", "fleet", "diffusion")


class Model(NamedTuple):
    mib: int
    load_s: float


class Request(NamedTuple):
    at_s: float
    model: str
    lane: str
    run_s: float


@dataclass(frozen=True)
class Workload:
    cards_mib: list[int]
    models: dict[str, Model]
    requests: list[Request]  # in order; those at 0 s are queued before the workers start
    metrics: tuple[str, ...]  # what decides this race; lower is better
    batch_size: int = 1
    in_ram: bool = False  # every contestant may keep every model in the host's RAM

    @property
    def measures_overhead(self) -> bool:
        """With one model there is nothing to schedule: the race is decided by CPU time."""
        return len(self.models) == 1

    def shortened(self, share: float) -> Workload:
        return replace(self, requests=self.requests[: max(2, round(len(self.requests) * share))])

    def scaled(self, size: float, stretch: float, spare_mib: int) -> Workload:
        """The same race with other sizes and at a slower pace."""
        return replace(
            self,
            cards_mib=[round(mib * size) + spare_mib for mib in self.cards_mib],
            models={name: Model(round(m.mib * size), m.load_s * stretch) for name, m in self.models.items()},
            requests=[r._replace(at_s=r.at_s * stretch, run_s=r.run_s * stretch) for r in self.requests],
        )


def _nine_models(rng: random.Random, cards: int, count: int, rate: float | None) -> Workload:
    sizes = [8, 4, 12, 16, 8, 40, 8, 16, 6]
    models = {f"m{i}": Model(gib * GIB, gib * GIB / LOAD_MIB_PER_S) for i, gib in enumerate(sizes)}
    popularity = [1 / rank for rank in range(1, len(sizes) + 1)]
    at, requests = 0.0, []
    for _ in range(count):
        at += rng.expovariate(rate) if rate else 0
        [model] = rng.choices(list(models), popularity)
        [lane] = rng.choices(LANES, (1, 2, 7)) if rate else ["batch"]
        requests.append(Request(at, model, lane, rng.uniform(0.025, 0.075)))
    metrics = ("wait_mean_s", "realtime_wait_mean_s") if rate else ("makespan_s",)
    return Workload([48 * GIB] * cards, models, requests, metrics)


def studio(rng: random.Random) -> Workload:
    """Nine models, 2.5 times the size of their one card"""
    return _nine_models(rng, cards=1, count=360, rate=8)


def fleet(rng: random.Random) -> Workload:
    """The nine models on four cards, a worker each"""
    return _nine_models(rng, cards=4, count=1600, rate=48)


def backlog(rng: random.Random) -> Workload:
    """The nine models, everything queued up front"""
    return _nine_models(rng, cards=1, count=120, rate=None)


def rush(rng: random.Random) -> Workload:
    """Realtime calls while batch work churns six models"""
    models = {"small": Model(GIB, 0.1)} | {f"m{i}": Model(10 * GIB, 0.5) for i in range(6)}
    requests = [Request(0, "small", "realtime", 0.005)]
    at = 0.0
    while (at := at + rng.expovariate(8)) < 25:
        requests.append(Request(at, f"m{rng.randrange(6)}", "batch", 0.05))
    requests += [Request(rng.uniform(2, 25), "small", "realtime", 0.005) for _ in range(150)]
    return Workload([24 * GIB], models, sorted(requests), ("realtime_wait_p95_s", "wait_mean_s"))


def read_trace(path: Path) -> list[Request]:
    """A CSV file with the columns at_s, model, lane and run_s, in life-size seconds."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        try:
            trace = sorted(
                Request(
                    float(row["at_s"]), row["model"].strip(), row["lane"].strip().lower(), float(row["run_s"])
                )
                for row in csv.DictReader(file, restval="")
            )
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"{path} needs the columns at_s, model, lane and run_s, with times as numbers ({error!r})."
            ) from None
    if unknown := {request.lane for request in trace} - set(LANES):
        raise ValueError(f"{path} has the lane {min(unknown)!r}. Use {', '.join(LANES)}.")
    if len(trace) <= TRACE_WINDOW:
        raise ValueError(f"{path} has {len(trace)} requests. A race needs more than {TRACE_WINDOW}.")
    return trace


def synthetic_trace(rng: random.Random) -> list[Request]:
    """Image requests: a few popular checkpoints and a long tail, repeats, and busy spells."""
    names = [f"checkpoint{rank}" for rank in range(30)]
    popularity = [1 / (rank + 3) ** 2 for rank in range(len(names))]
    at, pace, model, trace = 0.0, 1.0, names[0], []
    for _ in range(10 * TRACE_WINDOW):
        if rng.random() < 0.02:
            pace = rng.lognormvariate(0, 0.6)
        if rng.random() > 0.1:
            [model] = rng.choices(names, popularity)
        at += rng.expovariate(pace / 15)
        [lane] = rng.choices(LANES, (7, 53, 40))
        trace.append(
            Request(at, model, lane, rng.lognormvariate(math.log(27 if lane == "batch" else 20), 0.47))
        )
    return trace


def diffusion(rng: random.Random, trace: list[Request] | None = None) -> Workload:
    """Image traffic on four cards"""
    trace = trace or synthetic_trace(rng)
    first = rng.randrange(len(trace) - TRACE_WINDOW)
    window = trace[first : first + TRACE_WINDOW]
    start, span = window[0].at_s, window[-1].at_s - window[0].at_s
    # Arrivals are paced so that compute alone keeps the four cards 40% busy.
    pace = sum(r.run_s / 50 for r in window) / (4 * 0.4) / (span or 1)
    requests = [r._replace(at_s=0.01 + (r.at_s - start) * pace, run_s=r.run_s / 50) for r in window]
    models = {name: Model(7000, 22.7 / 50) for name in sorted({r.model for r in requests})}
    return Workload([24 * GIB] * 4, models, requests, ("wait_mean_s", "realtime_wait_mean_s"))


def swarm(rng: random.Random) -> Workload:
    """Tiny tasks that can be batched 64 at a time"""
    requests = [Request(0, "small", "batch", 0.004)] * 6000
    return Workload([24 * GIB], {"small": Model(GIB, 0)}, requests, ("makespan_s",), batch_size=64)


def drain(rng: random.Random) -> Workload:
    """Empty tasks, one per call: nothing but overhead"""
    requests = [Request(0, "small", "batch", 0)] * 6000
    return Workload([24 * GIB], {"small": Model(GIB, 0)}, requests, ("makespan_s",))


def echo(rng: random.Random) -> Workload:
    """Empty tasks sent to an idle worker"""
    requests = [Request(i * 0.02 + bool(i), "small", "realtime", 0) for i in range(300)]
    return Workload([24 * GIB], {"small": Model(GIB, 0)}, requests, ("realtime_wait_p50_s",))


WORKLOADS: dict[str, Callable[[random.Random], Workload]] = {
    make.__name__: make for make in (studio, fleet, diffusion, rush, backlog, swarm, drain, echo)
}
