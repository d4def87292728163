"""What the scheduler answers."""

from dataclasses import dataclass

from .specs import QueueKey
from .state import Resident


@dataclass(frozen=True)
class Run:
    """Claim from `queue`, or take the message held for it, and start on this idle resident."""

    resident: Resident
    queue: QueueKey


@dataclass(frozen=True)
class Load:
    """Claim one message from `queue` if there is one, end the victims, then load."""

    device: str
    model: str
    size: int  # with the device's context
    evict: tuple[Resident, ...]
    queue: QueueKey | None
    reason: str


@dataclass(frozen=True)
class Evict:
    resident: Resident
    reason: str


type Decision = Run | Load | Evict
