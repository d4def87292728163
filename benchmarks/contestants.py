"""Who races: the plugin, and each good way to do the job with Celery alone."""

import importlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .workloads import LANES, Request, Workload

PLUGIN_APP = "benchmarks.apps.plugin"
STOCK_APP = "benchmarks.apps.stock"


class WorkerPlan(NamedTuple):
    app: str
    card: int | None  # None for all
    options: list[str]
    env: dict[str, str]


class Contestant:
    def __init__(self, workload: Workload, context_mib: int) -> None:
        self.workload = workload
        self.context_mib = context_mib

    def applies(self) -> bool:
        return True

    def send(self, index: int, request: Request) -> Any:
        raise NotImplementedError

    def workers(self) -> list[WorkerPlan]:
        raise NotImplementedError


class Plugin(Contestant):
    """Default settings. A worker per card, which cooperate through the broker; with models in RAM, one."""

    def send(self, index: int, request: Request) -> Any:
        infer = importlib.import_module(PLUGIN_APP).infer
        return infer.apply_async([(index, request.run_s)], lane=request.lane, model=request.model)

    def workers(self) -> list[WorkerPlan]:
        cards = [None] if self.workload.in_ram else range(len(self.workload.cards_mib))
        return [WorkerPlan(PLUGIN_APP, card, ["-Q", ",".join(LANES)], {}) for card in cards]


class Fifo(Contestant):
    """One queue, one solo worker per card."""

    task = "infer"
    prefetch = 1
    pool = ("-P", "solo", "-c", "1")

    def queue(self, lane: str, model: str) -> str:
        return "work"

    def models_on(self, card: int) -> list[str]:
        return list(self.workload.models)

    def send(self, index: int, request: Request) -> Any:
        task = getattr(importlib.import_module(STOCK_APP), self.task)
        queue = self.queue(request.lane, request.model)
        return task.apply_async([request.model, (index, request.run_s)], queue=queue)

    def workers(self) -> list[WorkerPlan]:
        return [self.worker(card, mib, LANES) for card, mib in enumerate(self.workload.cards_mib)]

    def worker(self, card: int, mib: int, lanes: Sequence[str]) -> WorkerPlan:
        """A worker in which each process may use `mib` of the card."""
        queues = dict.fromkeys(self.queue(lane, model) for lane in lanes for model in self.models_on(card))
        options = [*self.pool, f"--prefetch-multiplier={self.prefetch}", "-Q", ",".join(queues)]
        return WorkerPlan(STOCK_APP, card, options, {"BENCH_CACHE_MIB": str(mib - self.context_mib)})


class Lanes(Fifo):
    """A queue per lane, in strict order."""

    def applies(self) -> bool:
        return len({request.lane for request in self.workload.requests}) > 1

    def queue(self, lane: str, model: str) -> str:
        return lane


class Grouped(Fifo):
    """A queue per lane and model, in strict order: few loads, but the last queues starve."""

    def applies(self) -> bool:
        return len(self.workload.models) > 1

    def queue(self, lane: str, model: str) -> str:
        return f"{lane}.{model}"


class Sharded(Grouped):
    """Models packed onto cards by hand, with foreknowledge of the traffic; hot ones copied."""

    def applies(self) -> bool:
        return len(self.workload.cards_mib) > 1

    def models_on(self, card: int) -> list[str]:
        models, room = self.workload.models, self.workload.cards_mib[0] - self.context_mib
        demand: Counter[str] = Counter()
        for request in self.workload.requests:
            demand[request.model] += round(request.run_s * 1000)
        shards: list[list[str]] = [[] for _ in self.workload.cards_mib]

        def with_room_for(model: str) -> list[list[str]]:
            others = (shard for shard in shards if model not in shard)
            return [shard for shard in others if sum(models[m].mib for m in [*shard, model]) <= room]

        for model in sorted(demand, key=lambda m: (-models[m].mib, -demand[m])):
            min(with_room_for(model) or shards, key=lambda s: sum(demand[m] for m in s)).append(model)
        for model, _ in demand.most_common():
            for shard in with_room_for(model):
                shard.append(model)
        return shards[card]


class Split(Grouped):
    """The card divided by hand: one worker that holds the realtime models, one for the rest."""

    def realtime_mib(self) -> int:
        names = {r.model for r in self.workload.requests if r.lane == "realtime"}
        return sum(self.workload.models[name].mib for name in names)

    def applies(self) -> bool:
        card_mib, *other_cards = self.workload.cards_mib
        rest = card_mib - self.realtime_mib() - 2 * self.context_mib
        largest = max(model.mib for model in self.workload.models.values())
        return super().applies() and not other_cards and self.realtime_mib() > 0 and largest <= rest

    def workers(self) -> list[WorkerPlan]:
        share = self.realtime_mib() + self.context_mib
        return [
            self.worker(0, share, LANES[:1]),
            self.worker(0, self.workload.cards_mib[0] - share, LANES[1:]),
        ]


class Prefork(Fifo):
    """Two processes with a copy of the model each, and deep prefetch."""

    prefetch = 64
    pool = ("-P", "prefork", "-c", "2")

    def applies(self) -> bool:
        return len(self.workload.models) == 1 and self.workload.batch_size == 1

    def workers(self) -> list[WorkerPlan]:
        return [self.worker(0, self.workload.cards_mib[0] // 2, LANES)]


class Batches(Fifo):
    """celery-batches, which gives up chains, retries, time limits and task events."""

    task = "infer_many"
    prefetch = 128

    def applies(self) -> bool:
        return self.workload.batch_size > 1


CONTESTANTS: dict[str, type[Contestant]] = {
    kind.__name__.lower(): kind for kind in (Fifo, Lanes, Grouped, Sharded, Split, Prefork, Batches, Plugin)
}
