"""Where the GPU thread notes what has happened: a tuple for each task, added up later in bulk."""

import itertools
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from ...core import headers
from ...history.location import locate
from ...history.rows import Attempts, Load, brief, without_arguments
from ...history.sink import Plan, Sink
from ...monitoring.activity import Activity, Crashes, ModelActivity, Span
from ...scheduling import QueueKey
from ..job import Job
from ..resident import Resident
from .stats import Stats
from .timeline import Timeline, stretches
lazy from .metrics_server import serve

if TYPE_CHECKING:
    from ..engine import Engine

_FOLD_AT = 1024  # attempts, so that adding them up holds the GPU thread for about a millisecond
_FOLD_AFTER = 0.5
_SHOW_CRASHES_FOR = 3600.0
_ALIKE = operator.itemgetter(0, 1, 2)


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self.counts: Counter[str] = Counter()
        self._engine = engine
        self._attempts: list[tuple[Any, ...]] = []
        self._last_ticket = -1
        self._stats: dict[QueueKey, Stats] = {}
        self._timelines: defaultdict[str, Timeline] = defaultdict(Timeline)
        self._models: dict[tuple[str, str], ModelActivity] = {}
        self._crashes: dict[tuple[str, str], Crashes] = {}
        self._fold_is_due = False
        self._history: Sink | None = None
        self._stop_serving: Callable[[], None] | None = None
        settings = engine.settings
        if settings.history:
            location = locate(settings.database_url, engine.app.main)
            plan = Plan(location, engine.hostname, settings.history_ttl, settings.history_max_rows)
            self._history = Sink(plan)
        if settings.metrics_port:
            self._stop_serving = serve(engine)

    def attempt(self, job: Job, state: str, error: str = "") -> None:
        """A job has ended here, in one of the history's states. `job.flight` is None if it never started."""
        self.counts["preemptions" if state == "PREEMPTED" else "tasks"] += 1
        request, call = job.request_dict, job.call
        queued = request.get(headers.SENT_AT)
        if job.eta or type(queued) is not float or not 0 < queued < 1e11:
            queued = _sane(job.queued_at)
        if call:
            resident, ticket, size = call.resident, call.ticket, call.size
            started, ended = call.started, call.ended or time.monotonic()
            if started is None or started > ended:
                started = ended
        else:
            resident, ticket, size, started, ended = None, -1, 0, None, time.monotonic()
        if error:
            error = without_arguments(error, (job.args, job.kwargs)) if self._history else ""
        project = request.get(headers.PROJECT)
        self._attempts.append(
            (job.key, resident, state, job.id, job.name, project, error, ticket, size, queued, started, ended)
        )
        if len(self._attempts) >= _FOLD_AT:
            self._fold()
        elif not self._fold_is_due:
            self._fold_is_due = True
            self._engine.loop.later(_FOLD_AFTER, self._fold_late)

    def loaded(self, resident: Resident) -> None:
        self.counts["loads"] += 1
        model = self._model(resident)
        model["loads"] += 1
        model["load_seconds"] += resident.load_seconds
        self._mark(resident, "load", resident.load_seconds, "SUCCESS", "")

    def load_failed(self, resident: Resident, error: str) -> None:
        self.counts["failed_loads"] += 1
        self._model(resident)["failed_loads"] += 1
        self._mark(resident, "load", time.monotonic() - resident.since, "FAILURE", error)

    def load_aborted(self, resident: Resident, reason: str) -> None:
        self._mark(resident, "load", time.monotonic() - resident.since, "PREEMPTED", reason)

    def evicted(self, resident: Resident, reason: str) -> None:
        self.counts["evictions"] += 1
        self._model(resident)["evictions"] += 1
        self._mark(resident, "evict", 0.0, "SUCCESS", reason)

    def out_of_memory(self, resident: Resident) -> None:
        self.counts["out_of_memory"] += 1
        self._model(resident)["out_of_memory"] += 1

    def crashed(self, resident: Resident, cause: str) -> None:
        self.counts["crashes"] += 1
        model = self._model(resident)
        model["crashes"] += 1
        self._crashes[resident.card.id, resident.name] = Crashes(
            model=resident.name, count=model["crashes"], last_at=time.time(), cause=cause
        )

    def crashes_on(self, device: str) -> list[Crashes]:
        """Of the models whose runners have crashed there lately."""
        since = time.time() - _SHOW_CRASHES_FOR
        return [each for (on, _), each in self._crashes.items() if on == device and each["last_at"] > since]

    def close(self) -> None:
        """Called last."""
        self._fold()
        if self._history:
            self._history.close()
        if self._stop_serving:
            self._stop_serving()

    def activity(self) -> Activity:
        """Called on the GPU thread. What it returns is the caller's own."""
        self._fold()
        now = time.time()
        timeline = {label: each.spans(now) for label, each in self._timelines.items()}
        for resident in self._engine.residents():
            for span in _under_way(resident, now):
                for card in resident.cards:
                    timeline.setdefault(card.id, []).append(span.copy())
        for spans in timeline.values():
            for span in spans:
                span["start"], span["end"] = round(span["start"], 3), round(span["end"], 3)
            spans.sort(key=operator.itemgetter("start"))
        all_stats = [stats for _, stats in sorted(self._stats.items())]
        return {
            "at": now,
            "timeline": {card.id: [] for card in self._engine.cards.values()} | timeline,
            "series": [stats.series() for stats in all_stats],
            "recent": [recent for stats in all_stats if (recent := stats.recent(time.monotonic()))],
            "models": [model.copy() for _, model in sorted(self._models.items())],
        }

    def _model(self, resident: Resident) -> ModelActivity:
        name, device = resident.name, resident.card.id
        return self._models.setdefault(
            (name, device),
            ModelActivity(
                model=name,
                device=device,
                loads=0,
                failed_loads=0,
                load_seconds=0.0,
                evictions=0,
                out_of_memory=0,
                crashes=0,
            ),
        )

    def _mark(
        self, resident: Resident, kind: Literal["load", "evict"], seconds: float, outcome: str, detail: str
    ) -> None:
        self._fold()  # the runs that came before it
        now, lane = time.time(), _loaded_for(resident) if kind == "load" else ""
        for card in resident.cards:
            self._timelines[card.id].add(
                _span(kind, resident, lane, now - seconds, now, 1, outcome, brief(detail))
            )
        if self._history and kind == "load":
            project = resident.held.request_dict.get(headers.PROJECT) if resident.held else None
            self._history.add(
                Load(
                    lane, resident.name, outcome, resident.where, _gpus(resident), project, resident.size,
                    now - seconds, now, brief(detail),
                )
            )  # fmt: skip

    def _fold_late(self) -> None:
        self._fold_is_due = False
        self._fold()

    def _fold(self) -> None:
        attempts, self._attempts = self._attempts, []
        now = time.monotonic()
        to_wall = time.time() - now
        for (key, resident, state), alike in itertools.groupby(attempts, _ALIKE):
            _, _, _, ids, tasks, projects, errors, tickets, sizes, queued, starts, ends = zip(
                *alike, strict=True
            )
            where, gpus = (resident.where, _gpus(resident)) if resident else (None, 0)
            if self._history:
                columns = (ids, tasks, projects, errors, sizes, queued, starts, ends)
                self._history.add(Attempts(key.lane, key.model, state, where, gpus, to_wall, *columns))
            if key not in self._stats:
                self._stats[key] = Stats(*key)
            self._stats[key].ended(state, len(ends))
            if not resident:
                continue
            calls = dict(zip(tickets, sizes, strict=True))
            calls.pop(self._last_ticket, None)  # its first items were counted before
            self._last_ticket = tickets[-1]
            waits = [start + to_wall - sent for start, sent in zip(starts, queued, strict=True) if sent]
            runs = list(map(operator.sub, ends, starts))
            gpu_seconds = sum(map(operator.truediv, runs, sizes)) * gpus
            self._stats[key].ran(now, waits, runs, list(calls.values()), gpu_seconds)
            for (start, end, count), card in itertools.product(stretches(starts, ends), resident.cards):
                self._timelines[card.id].add(
                    _span("run", resident, key.lane, start + to_wall, end + to_wall, count, state)
                )


def _sane(moment: float | None) -> float | None:
    """Any sender can set the header."""
    return moment if moment and 0 < moment < 1e11 else None


def _gpus(resident: Resident) -> int:
    return sum(card.device.is_gpu for card in resident.cards)


def _loaded_for(resident: Resident) -> str:
    return resident.held.key.lane if resident.held else ""


def _under_way(resident: Resident, now: float) -> Iterator[Span]:
    to_wall = now - time.monotonic()
    if resident.phase in ("waiting", "loading"):
        yield _span("load", resident, _loaded_for(resident), resident.since + to_wall, now, 1, "RUNNING")
    lanes: defaultdict[str, list[float]] = defaultdict(list)
    for call in resident.calls.values():
        for job in call.jobs:
            if call.started is not None:
                lanes[job.key.lane].append(call.started)
    for lane, starts in lanes.items():
        yield _span("run", resident, lane, min(starts) + to_wall, now, len(starts), "RUNNING")


def _span(
    kind: Literal["load", "run", "evict"], resident: Resident, lane: str, start: float, end: float,
    count: int, outcome: str, detail: str = "",
) -> Span:  # fmt: skip
    return Span(
        kind=kind,
        model=resident.name,
        lane=lane,
        start=start,
        end=end,
        count=count,
        outcome=outcome,
        detail=detail,
    )
