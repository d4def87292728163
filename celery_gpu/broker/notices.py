"""What a worker tells everyone about itself, through the broker."""

from dataclasses import dataclass
from typing import Any

from ..core.selection import Selection

WORKER = "worker"  # a Profile
HOLDINGS = "holdings"  # the scheduler's summary
COPIES = "copies"  # {model: how many it holds}
FOR_WORKERS = (WORKER, HOLDINGS, COPIES)
PACE = "pace"  # {"devices": count, "seconds": {model: per task}}


@dataclass(frozen=True)
class Profile:
    hostname: str
    selection: Selection
    models: frozenset[str]  # that fit its budget, in lower case and without variants
    failing: frozenset[str]  # that have lately failed to load on all of its devices
    has_files: frozenset[str]

    def takes(self, lane: str, model: str) -> bool:
        return model.partition(":")[0].lower() in self.models and self.selection.serves(lane, model)

    def can_run(self, lane: str, model: str) -> bool:
        return model not in self.failing and self.takes(lane, model)

    def as_json(self) -> dict[str, Any]:
        return {
            "hostname": self.hostname,
            "queues": self.selection.as_json(),
            "models": sorted(self.models),
            "failing": sorted(self.failing),
            "has_files": sorted(self.has_files),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Profile:
        selection = Selection.from_json(data["queues"])
        return cls(
            data["hostname"], selection, *(frozenset(data[key]) for key in ("models", "failing", "has_files"))
        )
