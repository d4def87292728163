"""What a worker tells everyone about itself, through the broker."""

import re
from dataclasses import dataclass
from types import NoneType
from typing import Any

from ..core.selection import Selection
from .shapes import NUMBER, checker

WORKER = "worker"  # a Profile
HOLDINGS = "holdings"  # the scheduler's summary
COPIES = "copies"  # {model: how many it holds}
FOR_WORKERS = (WORKER, HOLDINGS, COPIES)
PACE = "pace"  # {"devices": count, "seconds": {model: per task}}

_RESIDENT = {
    "model": str, "size": int, "phase": {"loading", "idle", "running", "evicting", "asleep"}, "for": NUMBER,
    "expected": (*NUMBER, NoneType), "lane": (str, NoneType), "load_time": NUMBER, "run_time": NUMBER,
}  # fmt: skip
_DEVICE = {
    "name": str, "capacity": int, "context": int, "closed": str, "barred": [str], "busy": NUMBER,
    "residents": [_RESIDENT],
}  # fmt: skip
_SHAPES = {
    WORKER: {
        "hostname": str, "queues": {"include": [str], "exclude": [str]}, "models": [str], "failing": [str],
        "has_files": [str], "tasks?": [str], "tag?": str, "drained?": [str],
    },
    HOLDINGS: {"devices": [_DEVICE]},
    COPIES: {str: int},
    PACE: {"devices": int, "seconds": {str: NUMBER}},
}  # fmt: skip
_CHECKS = {topic: checker(shape) for topic, shape in _SHAPES.items()}


def is_sound(topic: str, notice: Any) -> bool:
    """One that is not counts as missing."""
    return _CHECKS[topic](notice)


def sound(topic: str, by_worker: dict[str, Any]) -> dict[str, Any]:
    return {worker: notice for worker, notice in by_worker.items() if is_sound(topic, notice)}


@dataclass(frozen=True)
class Profile:
    hostname: str
    selection: Selection
    models: frozenset[str]  # that fit its budget, in lower case and without variants
    failing: frozenset[str]  # that have lately failed to load on all of its devices
    has_files: frozenset[str]
    # An earlier release's has none of these.
    tasks: frozenset[str] = frozenset()  # its GPU tasks, as `aside.label` spells them
    tag: str = ""  # new at each start; it also answers to `tagged(hostname, tag)`
    drained: frozenset[str] = frozenset()  # the models that are not in `models` until an operator resumes it

    def takes(self, lane: str, model: str) -> bool:
        return model.partition(":")[0].lower() in self.models and self.selection.serves(lane, model)

    def would_take(self, lane: str, model: str) -> bool:
        return model.partition(":")[0].lower() in self.drained and self.selection.serves(lane, model)

    def can_run(self, lane: str, model: str) -> bool:
        return model not in self.failing and self.takes(lane, model)

    def as_json(self) -> dict[str, Any]:
        return {
            "hostname": self.hostname,
            "queues": self.selection.as_json(),
            "models": sorted(self.models),
            "failing": sorted(self.failing),
            "has_files": sorted(self.has_files),
            "tasks": sorted(self.tasks),
            "tag": self.tag,
            "drained": sorted(self.drained),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Profile:
        selection = Selection.from_json(data["queues"])
        names = (
            frozenset(data.get(key, ())) for key in ("models", "failing", "has_files", "tasks", "drained")
        )
        models, failing, has_files, tasks, drained = names
        return cls(
            data["hostname"], selection, models, failing, has_files, tasks, data.get("tag", ""), drained
        )


def tagged(hostname: str, tag: str) -> str:
    """What a worker is called while another has the same node name."""
    return f"{hostname}#{tag}"


def node_name(name: str) -> str:
    return re.sub(r"#[0-9a-f]{6}$", "", name)
