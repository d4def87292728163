"""A claimed message, as far as the core needs to know it."""

from typing import Any

from ...core import headers
from ...scheduling import QueueKey


class Job:
    id: str
    name: str
    task: Any
    key: QueueKey
    marks: dict[str, Any]  # left on it by workers that put it back
    limits: tuple[float | None, ...] = (None, None)  # hard and soft
    admitted = False  # it has passed its rate limit
    yields = False  # so it can be stopped between chunks

    def age(self) -> float | None:
        """Seconds since it was sent, if the sender said."""
        raise NotImplementedError

    def is_revoked(self) -> bool:
        """Also when it has expired."""
        return False

    def is_lost(self) -> bool:
        """Whether its claim has gone with the worker's lease."""
        return False

    def per_second(self) -> float:
        """Its task's rate limit, or 0."""
        return 0.0

    def batch_key(self) -> object:
        """Equal for jobs that may share a call."""
        return self

    def mark(self, name: str) -> int:
        return headers.count(self.marks, name)

    @property
    def runs_alone(self) -> bool:
        return bool(self.marks) and not self.marks.keys() <= {headers.PREEMPTIONS, headers.WORKERS_LOST}

    @property
    def title(self) -> str:
        return f"{self.name}[{self.id}]"
