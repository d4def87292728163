"""One device, as the core knows it."""

import math
from dataclasses import dataclass, field

from ...core.breaker import Breaker
from ...devices import Device, Reading
from ...ledger import Usage
from ...ledger.usage import usage_of
from ...scheduling import Schedule
from ...units import MIB


@dataclass(eq=False)
class DeviceState:
    device: Device
    budget: int
    schedule: Schedule | None  # None for a CPU beside GPUs, where nothing takes turns
    usage: Usage = field(init=False)
    read_at: float = -math.inf
    freeings: int = 0  # how often this worker has freed memory there
    freeings_read: int = 0  # how many of those that reading shows
    unreadable: str = ""
    drained: bool = False  # by an operator
    outside: int = 0  # held by anything that is not in its schedule
    reserved_outside: int = 0  # the part of that which is in the ledger
    runner_memory: int = 256 * MIB  # of the host's RAM; the most that one has taken
    crowded: bool = False  # the host has no RAM for a further runner
    ran_out_at: float = -math.inf  # when a task last found no memory
    breaker: Breaker = field(default_factory=Breaker)

    def __post_init__(self) -> None:
        self.label = self.device.label
        self.usage = usage_of(self.device, self.budget, Reading(0, 0), [], [], lambda _: (), 0.0)

    @property
    def room_for_models(self) -> int:
        return self.budget - self.device.context

    @property
    def foreign(self) -> int:
        """What no reservation accounts for, with whatever of its budget the driver keeps."""
        return max(0, self.outside - self.reserved_outside)

    @property
    def pinned(self) -> int:
        return self.pinned_beside("")

    def pinned_beside(self, model: str) -> int:
        return self.usage.taken_by(lambda entry: entry.pinned and entry.label != model)
