"""A race's figures, the leads that follow from them, and their form on disk."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

type Figures = dict[str, float]

LABELS = {
    "wait_mean_s": "mean wait",
    "wait_max_s": "longest wait",
    "realtime_wait_mean_s": "realtime mean wait",
    "realtime_wait_p50_s": "realtime median wait",
    "realtime_wait_p95_s": "realtime p95 wait",
    "makespan_s": "time to finish",
    "tasks_per_s": "tasks/s",
    "percent_of_bare": "% of bare loop",
    "loads": "loads",
    "load_mean_s": "mean load",
    "peak_mib": "peak MiB",
    "faults": "faults",
}
NOT_RIVALS = ("plugin", "bare")


class Lead(NamedTuple):
    metric: str
    rival: str
    theirs: float
    ours: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclass
class Result:
    race: str
    about: str
    hardware: str
    method: str  # what else it takes to repeat the race
    metrics: list[str]
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # by contestant, one per seed
    failures: dict[str, str] = field(default_factory=dict)  # why a contestant has no figures

    def figures(self) -> dict[str, Figures]:
        """Means over the seeds, except that faults add up and a peak is the highest."""

        def combine(key: str, values: list[float]) -> float:
            return (
                sum(values)
                if key == "faults"
                else max(values)
                if key == "peak_mib"
                else statistics.mean(values)
            )

        return {
            name: {key: combine(key, [r[key] for r in runs]) for key in LABELS if all(key in r for r in runs)}
            for name, runs in self.runs.items()
            if runs and name not in self.failures
        }

    def leads(self) -> list[Lead]:
        """Each metric is compared with whichever rival is best at it."""
        figures = self.figures()
        rivals = {name: row for name, row in figures.items() if name not in NOT_RIVALS}
        leads = []
        for metric in self.metrics:
            if rivals and metric in figures.get("plugin", {}):
                theirs, rival = min((row[metric], name) for name, row in rivals.items())
                leads.append(Lead(metric, rival, theirs, figures["plugin"][metric]))
        return leads

    @property
    def clean(self) -> bool:
        return not self.failures and not self.figures().get("plugin", {}).get("faults")


def save(results: Iterable[Result], path: Path) -> None:
    path.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")


def read(path: Path) -> list[Result]:
    try:
        return [Result(**fields) for fields in json.loads(path.read_text())]
    except TypeError, ValueError:
        raise ValueError(f"{path} holds no results. Give a file that --json wrote.") from None


def format_figure(key: str, value: float) -> str:
    if key not in LABELS or key == "tasks_per_s" or not key.endswith("_s"):
        return f"{value:,.0f}"
    return f"{value * 1000:.3g} ms" if abs(value) < 0.9995 else f"{value:.3g} s"


def show(result: Result, console: Console) -> None:
    figures = result.figures()
    details = [key for key in LABELS if not key.startswith("realtime") and key not in result.metrics]
    keys = [key for key in (*result.metrics, *details) if any(key in row for row in figures.values())]
    table = Table(box=None, header_style="dim")
    table.add_column("")
    for key in keys:
        table.add_column(LABELS[key], justify="right")
    for name, row in figures.items():
        cells = (format_figure(key, row[key]) if key in row else "" for key in keys)
        table.add_row(name, *cells, style="bold" if name == "plugin" else None)

    console.print(Text.assemble("\n", (result.race, "bold"), f": {result.about}"))
    console.print(Text(f"{result.hardware}; {result.method}", "dim"), table)
    for name, reason in result.failures.items():
        console.print(Text(f" {name} did not finish: {reason}", "red"))
    if "plugin" in figures:
        leads = [f"{LABELS[x.metric]} {x.ratio:.2f}x ({x.rival})" for x in result.leads()]
        summary = ", ".join([*leads, f"faults {figures['plugin']['faults']:g}"])
        console.print(Text(f" {'lead over the best rival' if leads else 'plugin'}: {summary}", "bold"))
