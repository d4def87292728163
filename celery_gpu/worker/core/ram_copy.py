"""A model's copy in the host's RAM, from the decision to read it until it is dropped."""

from dataclasses import dataclass, field

from ...core.timers import Timer
from .entry import ModelEntry
from .resident import Share


@dataclass(eq=False)
class RamCopy:
    entry: ModelEntry
    since: float  # when its reading began, and then when that ended
    size: int = 0  # once its loader has returned
    share: Share | None = None
    kept: bool = False
    used: bool = False
    failure: str = ""  # of its loader, in a reload
    timer: Timer = field(default_factory=Timer)
