"""A snapshot arranged for the tab: bars, timelines and table rows. No markup, and no I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..monitoring.activity import WINDOW, Span
from ..monitoring.snapshot import DeviceStatus, Snapshot, WorkerStatus
from ..units import format_duration

_COLOURS = 10  # as in the style sheet
_WINDOWS = (60.0, 120.0, WINDOW)
_STEPS = 300  # across a timeline; runs that are closer than one step are drawn as one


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
                self._numbers[name] = min(range(_COLOURS), key=uses.__getitem__)
                uses[self._numbers[name]] += 1
        return {name: f"gpu-c{number}" for name, number in self._numbers.items()}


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
    """Each model's marks on one device, with the model that was active last at the end."""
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
    latest_last = sorted(rows, key=lambda name: max(span["end"] for span in rows[name]))
    return {name: [_mark(span, begins, seconds) for span in rows[name]] for name in latest_last}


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

    model: str
    depth: int = 0
    oldest: float | None = None
    ran: int = 0
    median: float | None = None
    p95: float | None = None
    reasons: list[str] = field(default_factory=list)
    stranded: bool = False


def queue_rows(snapshot: Snapshot) -> dict[str, list[QueueRow]]:
    """By lane, the queues that hold tasks or have lately, with those that hold tasks first."""
    lanes: defaultdict[str, dict[str, QueueRow]] = defaultdict(dict, {lane: {} for lane in snapshot["lanes"]})
    for queue in snapshot["queues"]:
        lanes[queue["lane"]][queue["model"]] = QueueRow(
            queue["model"],
            queue["depth"],
            queue["oldest_wait"],
            reasons=queue["reasons"],
            stranded=not queue["workers"],
        )
    for worker in snapshot["workers"]:
        for recent in worker["activity"]["recent"] if worker["activity"] else ():
            row = lanes[recent["lane"]].setdefault(recent["model"], QueueRow(recent["model"]))
            row.ran += recent["count"]
            row.median, row.p95 = _most(row.median, recent["wait_median"]), _most(row.p95, recent["wait_p95"])
    return {
        lane: sorted(rows.values(), key=lambda row: (not row.depth, row.model))
        for lane, rows in lanes.items()
    }


def sentences(reasons: Iterable[str]) -> list[str]:
    """A worker's reason has a sentence for each of its devices. A short one stays with the next."""
    return [each.strip() for reason in reasons for each in re.findall(r"(?s).{30,}?\.(?= )|.+", reason)]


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
