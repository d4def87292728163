"""Where the GPU thread notes what has happened: a tuple for each task, added up later in bulk."""

import itertools
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from ...core import headers
from ...core.settings import Settings
from ...history.errors import kept_of
from ...history.location import locate
from ...history.rows import Attempts, Load
from ...history.sink import Plan, Sink
from ...monitoring.activity import Activity, Crashes, ModelActivity, Span
from ...scheduling import QueueKey
from ..core.instructions import Record, RecordRead
from ..core.resident import Resident
from ..io.loop import Loop
from ..io.request import GpuRequest
from .stats import Stats
from .timeline import Timeline, stretches

_FOLD_AT = 1024  # attempts, so that adding them up holds the GPU thread for about a millisecond
_FOLD_AFTER = 0.5
_SHOW_CRASHES_FOR = 3600.0
_LONGEST_DETAIL = 200
MOST_KEPT = 10_000  # queues, or models on a device: variants may come and go without end
_ALIKE = operator.itemgetter(0, 1, 2)
# What each record counts as, and its outcome on the timeline.
_RECORDS: dict[
    str, tuple[Literal["loads", "failed_loads", "evictions", "out_of_memory", "crashes"] | None, str]
] = {
    "loaded": ("loads", "SUCCESS"),
    "load failed": ("failed_loads", "FAILURE"),
    "load aborted": (None, "PREEMPTED"),
    "evicted": ("evictions", "SUCCESS"),
    "out of memory": ("out_of_memory", ""),
    "crashed": ("crashes", ""),
}


class Recorder:
    def __init__(self, settings: Settings, app: str | None, hostname: str, loop: Loop) -> None:
        self.counts: Counter[str] = Counter()
        self._loop = loop
        self._attempts: list[tuple[Any, ...]] = []
        self._last_ticket = -1
        self._stats: dict[QueueKey, Stats] = {}
        self._timelines: defaultdict[str, Timeline] = defaultdict(Timeline)
        self._models: dict[tuple[str, str], ModelActivity] = {}
        self._crashes: dict[tuple[str, str], Crashes] = {}
        self._fold_is_due = False
        self._history: Sink | None = None
        if settings.history:
            location = locate(settings.database_url, app)
            plan = Plan(location, hostname, settings.history_ttl, settings.history_max_rows)
            self._history = Sink(plan)

    def attempt(self, job: GpuRequest, state: str, error: str = "") -> None:
        """A job has ended here, in one of the history's states. `job.call` is None if it never started."""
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
            error = kept_of(error)
        project = request.get(headers.PROJECT)
        self._attempts.append(
            (job.key, resident, state, job.id, job.name, project, error, ticket, size, queued, started, ended)
        )
        if len(self._attempts) >= _FOLD_AT:
            self._fold()
        elif not self._fold_is_due:
            self._fold_is_due = True
            self._loop.later(_FOLD_AFTER, self._fold_late)

    def record(self, it: Record) -> None:
        model = self._model(it.resident)
        counted, outcome = _RECORDS[it.what]
        if counted:
            self.counts[counted] += 1
            model[counted] += 1
        if it.what == "loaded":
            model["load_seconds"] += it.seconds
        elif it.what == "crashed":
            crashes = Crashes(
                model=model["model"], count=model["crashes"], last_at=time.time(), cause=it.detail
            )
            _keep(self._crashes, (model["device"], model["model"]), crashes)
        if outcome:
            self._mark(it, "evict" if it.what == "evicted" else "load", outcome)

    def record_read(self, it: RecordRead) -> None:
        self.counts["reads"] += 1
        if self._history:
            now = time.time()
            self._history.add(
                Load("", it.entry.name, "SUCCESS", "RAM", 0, None, it.size, now - it.seconds, now, "")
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

    def activity(self, residents: Iterable[Resident], devices: Iterable[str]) -> Activity:
        """Called on the GPU thread. What it returns is the caller's own."""
        self._fold()
        now = time.time()
        timeline = {label: each.spans(now) for label, each in self._timelines.items()}
        for resident in residents:
            for span in _under_way(resident, now):
                for device in resident.devices:
                    timeline.setdefault(device.label, []).append(span.copy())
        for spans in timeline.values():
            for span in spans:
                span["start"], span["end"] = round(span["start"], 3), round(span["end"], 3)
            spans.sort(key=operator.itemgetter("start"))
        all_stats = [stats for _, stats in sorted(self._stats.items())]
        return {
            "at": now,
            "timeline": {label: [] for label in devices} | timeline,
            "series": [stats.series() for stats in all_stats],
            "recent": [recent for stats in all_stats if (recent := stats.recent(time.monotonic()))],
            "models": [model.copy() for _, model in sorted(self._models.items())],
        }

    def _model(self, resident: Resident) -> ModelActivity:
        name, device = resident.entry.name, resident.device.label
        model = self._models.get((name, device)) or ModelActivity(
            model=name, device=device, loads=0, failed_loads=0, load_seconds=0.0, evictions=0,
            out_of_memory=0, crashes=0,
        )  # fmt: skip
        return _keep(self._models, (name, device), model)

    def _mark(self, it: Record, kind: Literal["load", "evict"], outcome: str) -> None:
        self._fold()  # the runs that came before it
        resident, now, lane = it.resident, time.time(), it.job.key.lane if it.job else ""
        detail = " ".join(it.detail[:_LONGEST_DETAIL].split())
        for device in resident.devices:
            self._timelines[device.label].add(
                _span(kind, resident, lane, now - it.seconds, now, 1, outcome, detail)
            )
        if self._history and kind == "load":
            project = it.job.request_dict.get(headers.PROJECT) if isinstance(it.job, GpuRequest) else None
            self._history.add(
                Load(
                    lane, resident.entry.name, outcome, resident.where, _gpus(resident), project,
                    resident.reserved,
                    now - it.seconds, now, kept_of(it.detail) if outcome == "FAILURE" else detail,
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
            stats = _keep(self._stats, key, self._stats.get(key) or Stats(*key))
            stats.ended(state, len(ends))
            if not resident:
                continue
            calls = dict(zip(tickets, sizes, strict=True))
            calls.pop(self._last_ticket, None)  # its first items were counted before
            self._last_ticket = tickets[-1]
            waits = [start + to_wall - sent for start, sent in zip(starts, queued, strict=True) if sent]
            runs = list(map(operator.sub, ends, starts))
            gpu_seconds = sum(map(operator.truediv, runs, sizes)) * gpus
            stats.ran(now, waits, runs, list(calls.values()), gpu_seconds)
            for (start, end, count), device in itertools.product(stretches(starts, ends), resident.devices):
                self._timelines[device.label].add(
                    _span("run", resident, key.lane, start + to_wall, end + to_wall, count, state)
                )


def _keep[K, V](table: dict[K, V], key: K, value: V) -> V:
    """A full table forgets the entry that has gone unused longest."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MOST_KEPT:
        del table[next(iter(table))]
    return value


def _sane(moment: float | None) -> float | None:
    """Any sender can set the header."""
    return moment if moment and 0 < moment < 1e11 else None


def _gpus(resident: Resident) -> int:
    return sum(device.device.is_gpu for device in resident.devices)


def _under_way(resident: Resident, now: float) -> Iterator[Span]:
    to_wall = now - time.monotonic()
    if resident.phase == "loading":
        lane = resident.claimed.key.lane if resident.claimed else ""
        yield _span("load", resident, lane, resident.since + to_wall, now, 1, "RUNNING")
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
        model=resident.entry.name,
        lane=lane,
        start=start,
        end=end,
        count=count,
        outcome=outcome,
        detail=detail,
    )
