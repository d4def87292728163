"""A snapshot arranged for the tab: bars, timelines and table rows. No markup, and no I/O."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..monitoring.activity import WINDOW, Span
from ..monitoring.snapshot import DeviceStatus, ModelStatus, Snapshot, TaskStatus, WorkerStatus
from ..units import format_duration

COLOURS = 10  # as in the style sheet
_WINDOWS = (60.0, 120.0, WINDOW)
_END = 16  # characters, which show of even the most shortened name
_STEPS = 300  # across a timeline; runs that are closer than one step are drawn as one


class Listing[T]:
    """The first rows of a list, or all once it is open. About `fits` of them show without scrolling."""

    def __init__(
        self,
        key: str,
        rows: Sequence[T],
        opened: Container[str],
        *,
        fits: int,
        most: int = 20,
        total: int = 0,
    ) -> None:
        self.key, self.is_open, self.total = key, key in opened, total or len(rows)
        self.rows = rows if self.is_open else rows[:most]
        self.overflows, self.style = self.total > fits, " gpu-open" * self.is_open


class Palette:
    """A model keeps its colour while it shows anywhere, and newcomers get the least used."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def colours(self, snapshot: Snapshot) -> dict[str, str]:
        names = dict.fromkeys(_models_shown(snapshot))
        self._numbers = {name: number for name, number in self._numbers.items() if name in names}
        uses = Counter(self._numbers.values())
        for name in names:
            if name not in self._numbers:
                self._numbers[name] = min(range(COLOURS), key=uses.__getitem__)
                uses[self._numbers[name]] += 1
        return {name: f"gpu-c{number}" for name, number in self._numbers.items()}


def cuts(names: Collection[str]) -> dict[str, str]:
    """The style that shortens each. Variants mostly differ at the end, so an end of its own is kept."""
    ends = Counter(name[-_END:] for name in names)
    return {name: "gpu-clip" + " gpu-tail" * (ends[name[-_END:]] == 1) for name in names}


def _models_shown(snapshot: Snapshot) -> Iterator[str]:
    for worker in snapshot["workers"]:
        yield from (model["name"] for device in worker["devices"] for model in device["models"])
    for worker in snapshot["workers"]:
        yield from (span["model"] for spans in _timelines(worker).values() for span in spans)


@dataclass(frozen=True)
class Segment:
    label: str
    size: int
    style: str
    is_model: bool = False


def memory(device: DeviceStatus, colours: Mapping[str, str]) -> list[Segment]:
    """The device's memory from left to right."""
    segments = [
        Segment(model["name"], model["reserved"], f"{colours[model['name']]} {fill(model['state'])}", True)
        for model in device["models"]
    ]
    segments += [
        Segment("Reservations", device["reserved_by_others"], "gpu-reservations"),
        Segment("Foreign use", device["foreign"], "gpu-foreign"),
        Segment("Free", device["free"], "gpu-free"),
    ]
    rest = device["total"] - sum(segment.size for segment in segments)
    segments.append(Segment("Off limits", rest, "gpu-outside"))
    return [segment for segment in segments if segment.size > 0 or segment.style == "gpu-free"]


def taken(device: DeviceStatus) -> int:
    """Of its budget, as `celery gpu status` counts it."""
    return device["reserved"] + device["reserved_by_others"] + device["foreign"]


def drain_state(devices: Iterable[DeviceStatus]) -> str:
    return "draining" if any(device["models"] for device in devices) else "drained"


def device_rows(device: DeviceStatus) -> list[tuple[str, Any]]:
    """Trouble first, then whatever is busy, then what takes the most memory."""

    def order(row: tuple[str, Any]) -> tuple[bool, bool, int]:
        kind, each = row
        if kind == "reservation":
            return True, True, -each["size"]
        unwell = each["health"] in ("stale", "dead") or any(task["slow"] for task in each["tasks"])
        return not unwell, each["state"] in ("idle", "asleep", "spare"), -each["reserved"]

    holders: list[tuple[str, Any]] = [("model", each) for each in device["models"]]
    holders += [("reservation", each) for each in device["reservations"]]
    return [
        *([("problem", device["problem"])] if device["problem"] and not device.get("drained") else ()),
        *(("failing", each) for each in device["failing"]),
        *(("crashes", each) for each in device.get("crashes", ())),
        *sorted(holders, key=order),
        *(("waiter", each) for each in device["waiters"]),
    ]


def tasks_of(model: ModelStatus) -> list[TaskStatus]:
    return sorted(model["tasks"], key=lambda task: (not task["slow"], -task["seconds"]))


def fill(state: str) -> str:
    return "gpu-hatched" if state in ("loading", "evicting") else "gpu-solid"


@dataclass(frozen=True)
class Mark:
    left: float  # percent
    width: float
    style: str
    words: str


def window(snapshot: Snapshot) -> float:
    """The shortest that holds everything, so that a new worker's first minute is readable."""
    oldest = max(
        (
            _clock(worker, snapshot) - spans[0]["start"]
            for worker in snapshot["workers"]
            for spans in _timelines(worker).values()
            if spans
        ),
        default=0.0,
    )
    return next((each for each in _WINDOWS if oldest <= each), WINDOW)


def timeline(worker: WorkerStatus, label: str, snapshot: Snapshot, seconds: float) -> dict[str, list[Mark]]:
    """Each model's marks on one device, with the model that was active last at the top."""
    begins = _clock(worker, snapshot) - seconds
    rows: dict[str, list[Span]] = {}
    for span in _timelines(worker).get(label, ()):
        if span["end"] >= begins:
            row = rows.setdefault(span["model"], [])
            if row and _continues(row[-1], span, seconds / _STEPS):
                row[-1]["end"] = max(row[-1]["end"], span["end"])
                row[-1]["count"] += span["count"]
            else:
                row.append(span.copy())
    latest_first = sorted(rows, key=lambda name: -max(span["end"] for span in rows[name]))
    return {name: [_mark(span, begins, seconds) for span in rows[name]] for name in latest_first}


def _timelines(worker: WorkerStatus) -> Mapping[str, Sequence[Span]]:
    return worker["activity"]["timeline"] if worker["activity"] else {}


def _clock(worker: WorkerStatus, snapshot: Snapshot) -> float:
    """The snapshot's moment by the worker's own clock, which may differ from this host's."""
    silence = 0.0 if worker["answering"] else snapshot["at"] - worker["last_heard"]
    return worker["activity"]["at"] + silence if worker["activity"] else snapshot["at"]


def _continues(last: Span, span: Span, gap: float) -> bool:
    alike = last["lane"] == span["lane"] and last["outcome"] == span["outcome"]
    return alike and last["kind"] == span["kind"] == "run" and span["start"] - last["end"] < gap


def _mark(span: Span, begins: float, seconds: float) -> Mark:
    took, outcome = format_duration(span["end"] - span["start"]), span["outcome"]
    if span["kind"] == "evict":
        style, words = "gpu-evict", "Evicted"
    elif span["kind"] == "load":
        style, words = "gpu-hatched", f"Load, {took}"
    else:
        style, words = "gpu-solid", f"{count(span['count'], 'task')} from {span['lane']}, {took}"
    words += "" if outcome == "SUCCESS" else f" ({outcome.lower()})"
    words += f": {span['detail']}" if span["detail"] else ""
    left, right = (min(100.0, max(0.0, 100 * (at - begins) / seconds)) for at in (span["start"], span["end"]))
    return Mark(
        round(left, 2), round(right - left, 2), "gpu-failed" if outcome == "FAILURE" else style, words
    )


@dataclass
class QueueRow:
    """With several workers, the median and the 95th percentile are the slowest worker's."""

    lane: str
    model: str
    depth: int = 0
    oldest: float | None = None
    ran: int = 0
    median: float | None = None
    p95: float | None = None
    reasons: list[str] = field(default_factory=list)
    stranded: bool = False
    has_variants: bool = False  # that wait in the same lane


def queue_rows(snapshot: Snapshot) -> list[QueueRow]:
    """The queues that hold tasks or have lately. The deepest come first, then those that have waited most."""
    rows: dict[tuple[str, str], QueueRow] = {}

    def row_for(lane: str, model: str) -> QueueRow:
        return rows.setdefault((lane, model), QueueRow(lane, model))

    for queue in snapshot["queues"]:  # messages that a worker has set aside are a queue of their own
        row = row_for(queue["lane"], queue["model"])
        row.depth, row.oldest = row.depth + queue["depth"], _most(row.oldest, queue["oldest_wait"])
        row.reasons += [each for each in queue["reasons"] if each not in row.reasons]
        row.stranded |= not queue["workers"]
    for lane, model in rows:
        if ":" in model and (family := rows.get((lane, model.partition(":")[0]))):
            family.has_variants = True
    for worker in snapshot["workers"]:
        for recent in worker["activity"]["recent"] if worker["activity"] else ():
            row = row_for(recent["lane"], recent["model"])
            row.ran += recent["count"]
            row.median, row.p95 = _most(row.median, recent["wait_median"]), _most(row.p95, recent["wait_p95"])
    return sorted(rows.values(), key=lambda row: (-row.depth, -(row.oldest or 0), row.model, row.lane))


def is_one_project(name: str) -> bool:
    """Not those without a project, nor one of RabbitMQ's shared queues, nor the hash of a long name."""
    return not re.fullmatch(r"|#\d+|[0-9a-f]{32}", name)


@dataclass(frozen=True)
class RamRow:
    worker: str
    model: str
    size: int = 0
    kept: bool = False
    trouble: str = ""


def ram_rows(workers: Iterable[WorkerStatus]) -> list[RamRow]:
    """Models that could not be kept come first, then those being read, then the largest."""
    rows: list[RamRow] = []
    for worker in workers:
        if ram := worker.get("ram"):
            name = worker["hostname"]
            rows += [
                RamRow(name, each["model"], each["size"], each["state"] == "kept") for each in ram["copies"]
            ]
            rows += [RamRow(name, model, trouble=why) for model, why in ram["not_kept"].items()]
    return sorted(rows, key=lambda row: (not row.trouble, row.kept, -row.size, row.model))


def _most(*values: float | None) -> float | None:
    return max((value for value in values if value is not None), default=None)


def running(workers: Iterable[WorkerStatus]) -> int:
    """A task on several devices counts once."""
    devices = (device for worker in workers if worker["answering"] for device in worker["devices"])
    return len({task["id"] for device in devices for model in device["models"] for task in model["tasks"]})


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float | None) -> str:
    return "—" if seconds is None else format_duration(max(0.0, seconds))


def gpu_time(seconds: float) -> str:
    """In hours at most, since that is how GPU time is counted."""
    if seconds < 120:
        return format_duration(seconds)
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
