"""Who used the devices: GPU time from the history, arranged as charts."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ..client.plugin import Plugin
from ..errors import GpuError
from ..history.location import locate
from ..units import format_duration
from .layout import COLOURS
lazy from ..history.database import Database
lazy from ..history.queries import gpu_time

PERIODS = {"hour": (30, 120), "day": (24, 3600), "week": (28, 21600)}  # columns, and the seconds in each
_FRESH = 5.0
_REST = 20  # times as long as a reading took, so that a large history is read seldom
_PATIENCE = 1.0


@dataclass(frozen=True)
class Share:
    name: str
    seconds: float
    style: str


@dataclass(frozen=True)
class Chart:
    shares: list[Share]  # largest first
    columns: list[list[tuple[Share, float]]]  # oldest first, and each from the bottom up
    total: float
    peak: float  # of a column


@dataclass(frozen=True)
class Usage:
    charts: dict[str, Chart] = field(default_factory=dict)  # by project and by model; none without GPU time
    step: str = ""
    problem: str = ""


class History:
    """For use on the event loop. All viewers share one reading of each period."""

    def __init__(self, plugin: Plugin) -> None:
        self.source = ""  # in words
        self._plugin, self._thread = plugin, ThreadPoolExecutor(1, "gpu-history")
        self._latest: dict[str, Usage] = {}
        self._readings: dict[str, asyncio.Future[None]] = {}
        self._due = dict.fromkeys(PERIODS, -math.inf)

    async def usage(self, period: str) -> Usage | None:
        """None while the first reading is under way."""
        reading = self._readings.get(period)
        if not reading or (reading.done() and time.monotonic() >= self._due[period]):
            reading = self._readings[period] = asyncio.wrap_future(self._thread.submit(self._renew, period))
        await asyncio.wait([reading], timeout=_PATIENCE)
        return self._latest.get(period)

    def _renew(self, period: str) -> None:
        began = time.monotonic()
        try:
            self._latest[period] = self._read(*PERIODS[period])
        except GpuError as error:
            self._latest[period] = Usage(problem=str(error))
        self._due[period] = time.monotonic() + max(_FRESH, _REST * (time.monotonic() - began))

    def _read(self, columns: int, step: int) -> Usage:
        settings, now = self._plugin.settings, time.time()
        location = locate(settings.database_url, self._plugin.app.main)
        self.source = f"A task counts once it has ended. The history is at {location.name}" + (
            ", and covers only the workers that write to that file." if location.file else "."
        )
        with contextlib.closing(Database(location)) as database:
            if not database.exists():
                why = "no worker has written to it yet" if settings.history else "gpu_history is off"
                return Usage(problem=f"There is no history, since {why}.")
            steps = gpu_time(database, [now - step * left for left in range(columns, -1, -1)])
        by_project, by_model = ([defaultdict[str, float](float) for _ in steps] for _ in range(2))
        for rows, projects, models in zip(steps, by_project, by_model, strict=True):
            for project, model, seconds in (row for row in rows if row[2] > 0):
                projects[(project or "").strip().lower() or "(no project)"] += seconds
                models[model or "(no model)"] += seconds
        charts = {"project": chart(by_project), "model": chart(by_model)} if any(by_model) else {}
        return Usage(charts, "1 h" if step == 3600 else format_duration(step))


def chart(steps: Sequence[Mapping[str, float]]) -> Chart:
    """The largest users get a colour each, and the rest are drawn as one."""
    totals = defaultdict[str, float](float)
    for step in steps:
        for name, seconds in step.items():
            totals[name] += seconds
    names = sorted(totals, key=lambda name: (-totals[name], name))
    styles = {name: f"gpu-c{number}" for number, name in enumerate(names[:COLOURS])}
    shares = [Share(name, totals[name], styles.get(name, "gpu-rest")) for name in names]
    rest, columns = Share("Others", 0.0, "gpu-rest"), []
    for step in steps:
        column = [(share, step[share.name]) for share in shares[:COLOURS] if share.name in step]
        others = sum(seconds for name, seconds in step.items() if name not in styles)
        columns.append(column + [(rest, others)] * (others > 0))
    return Chart(shares, columns, sum(totals.values()), max(sum(step.values()) for step in steps))
