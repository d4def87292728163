"""A message that a worker gave up on."""

from collections.abc import Sequence
from dataclasses import dataclass

DEAD_LETTER_FORMAT = 1


@dataclass(frozen=True)
class DeadLetter:
    id: str  # the task's, or a new one for a message without
    task: str
    queue: str
    reason: str
    worker: str
    died_at: float
    message: str = ""  # the whole message, as the broker's store encodes it
    arguments: str = ""
    traceback: str = ""
    followers: Sequence[str] = ()  # ids of the later steps of its chain, which failed with it
