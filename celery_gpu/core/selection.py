"""Which of the lanes' queues a worker takes from."""

from dataclasses import dataclass, field

from .lanes import queue_name


@dataclass
class Selection:
    """Holds lanes, `lane.model` and `lane.model:variant`, in lower case; each covers the next."""

    include: set[str] = field(default_factory=set)
    exclude: set[str] = field(default_factory=set)

    def serves(self, lane: str, model: str) -> bool:
        queue = queue_name(lane, model).lower()
        names = (lane, queue.partition(":")[0], queue)
        return not self.include.isdisjoint(names) and self.exclude.isdisjoint(names)

    def add(self, queue: str) -> None:
        self.include.add(queue.lower())
        self.exclude.discard(queue.lower())

    def remove(self, queue: str) -> None:
        self.include.discard(queue.lower())
        self.exclude.add(queue.lower())

    def as_json(self) -> dict[str, list[str]]:
        return {"include": sorted(self.include), "exclude": sorted(self.exclude)}

    @classmethod
    def from_json(cls, data: dict[str, list[str]]) -> Selection:
        return cls(set(data["include"]), set(data["exclude"]))
