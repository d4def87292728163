"""What the scheduler is told. Sizes are bytes and times are seconds."""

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
    takes_turns: bool = True  # False: it gets its memory in the ledger's line, and runs beside other work


class QueueKey(NamedTuple):
    lane: str
    model: str
