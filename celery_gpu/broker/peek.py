"""Looking into the broker without changing what any worker will get from it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from .dead_letter import DeadLetter


@dataclass(frozen=True)
class Waiting:
    """A message, without its arguments. Times are by the wall clock."""

    id: str
    task: str
    queue: str
    project: str | None = None
    queued_at: float | None = None  # when it was sent, or becomes due
    ahead: int | None = None  # messages before it in its queue
    due_at: float | None = None  # if it is parked
    worker: str | None = None  # the id of the one that has claimed it


def is_shortened(task_id: str) -> bool:
    """As commands and the tab print a UUID."""
    return bool(re.fullmatch(r"[0-9a-f]{8}", task_id))


def has_id(whole: str, wanted: str) -> bool:
    return whole == wanted or (whole.startswith(f"{wanted}-") and is_shortened(wanted))


class SearchTimeout(Exception):
    def __init__(self, searched: int) -> None:
        self.searched = searched


class Peek(ABC):
    sees_messages: bool  # False where reading a message would count as delivering it

    @abstractmethod
    def first(self, queues: Sequence[str], limit: int) -> dict[str, list[Waiting]]:
        """Up to `limit` messages of each queue, in the order in which they will be claimed."""

    @abstractmethod
    def oldest(self, queues: Sequence[str]) -> dict[str, float]:
        """When each queue's longest-waiting message was queued, where that is known."""

    @abstractmethod
    def find(self, task_id: str, queues: Sequence[str], timeout: float) -> Waiting | None:
        """A claimed, parked or queued message, by `has_id`. Raises SearchTimeout."""

    @abstractmethod
    def newest_letters(self, limit: int) -> list[DeadLetter]:
        """Newest first, and without their messages."""

    @abstractmethod
    def letter(self, task_id: str) -> DeadLetter | None: ...

    @abstractmethod
    def risks(self) -> list[tuple[str, str]]:
        """How the server's settings could lose tasks, each with its fix."""

    @abstractmethod
    def silences(self) -> dict[str, float]:
        """Seconds since workers, by id, last gave a sign of life, where their notices can outlive them."""

    def silence(self, worker: str) -> float | None:
        """The same of one worker, also after its notices have gone. None if the broker doesn't know."""
        return None

    @abstractmethod
    def left_cleanly(self, worker: str) -> bool:
        """Of a worker, by id, whose notices have gone lately."""
