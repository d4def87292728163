"""What the scheduler is told, and what it answers. Sizes are bytes and times are seconds."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LaneSpec:
    name: str
    starve_after: float


@dataclass(frozen=True)
class ModelSpec:
    name: str
    size: int  # without the device's context
    keep_alive: float = 600
    pin: bool = False  # once loaded, never evicted
    preload: bool = False  # loaded once at start if there is room; with `pin`, again after a crash
    cache: bool = True  # False: evicted after each run
    exclusive: bool = False  # needs a device to itself
    family: str = ""  # variants of one loader share first guesses of load and run time


class QueueKey(NamedTuple):
    lane: str
    model: str


@dataclass(frozen=True)
class Run:
    """Claim from `queue`, or take the message held for it, and start on its idle resident."""

    device: str
    queue: QueueKey


@dataclass(frozen=True)
class Load:
    """Claim one message from `queue` if there is one, end the victims, then load."""

    device: str
    model: str
    size: int  # with the device's context
    evict: tuple[str, ...]
    queue: QueueKey | None
    reason: str


@dataclass(frozen=True)
class Evict:
    device: str
    model: str
    reason: str


type Decision = Run | Load | Evict
