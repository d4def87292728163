"""What this worker makes of one model."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...core.breaker import Breaker
from ...errors import LoadTimeout
from ...models.model import GpuModel
from ...scheduling import ModelSpec, QueueKey
from ...units import format_duration
from .device import DeviceState


@dataclass(frozen=True)
class Found:
    """What a lookup says."""

    exact_name: str = ""  # as the loader spells it
    error: Exception | None = None  # why it can't be loaded, such as a variant that is not on the list
    has_files: bool = False
    missing: str = ""  # a required path that this host lacks
    estimate: int | None = None  # None if none was asked for, and 0 if there is nothing to go by


@dataclass(frozen=True)
class MeasuringRun:
    """A model has its devices to itself, to be measured, for a task of `queue`."""

    queue: QueueKey | None
    at_least: int  # what the task is known to need, with the context
    since: float


@dataclass(eq=False)
class ModelEntry:
    """Only the catalog changes it."""

    name: str
    model: GpuModel[Any]
    size: int  # on each device, without the context
    count: int  # of devices
    concurrency: int  # lowered if that many tasks run out of memory together
    pin: bool
    preload: bool
    names: list[str] = field(default_factory=list)  # of the variants that it serves through `switch`
    parts: list[ModelEntry] = field(default_factory=list, repr=False)  # a set's models, or else itself
    hosts: list[ModelEntry] = field(default_factory=list, repr=False)  # the sets that have all of those
    guests: list[ModelEntry] = field(default_factory=list, repr=False)  # the reverse
    wants_pin: bool = False  # `pin` differs while a set holds the pin of one of its models
    stated: int = 0  # declared or estimated, like `size`
    least: int = 0  # that, or what its load alone has taken
    learned: int = 0  # what its tasks have needed. It gets as much of this as its devices can give
    asked_for: bool = False  # to be loaded through the ledger's line, with no task waiting
    estimated: bool = False  # `size` is not measured yet
    unknown: bool = False  # nor even estimated
    measuring: MeasuringRun | None = None
    starts_alone: bool = False  # its start needs quiet, and has failed beside the top lane's tasks
    found: Found = field(default_factory=Found)
    found_at: float = -math.inf
    awaits: str = ""  # what is being looked up or fetched, which no load may begin without
    unread: str = ""  # the same, for its copy in RAM
    reloading: str = ""  # why its memory is kept for its new weights
    refreshing: bool = False
    retried: bool = False  # `found` is an error, and has been checked again since a load last failed by it
    fetched: bool = False
    deferred: str = ""  # why it is left to another worker for a moment
    refusals: dict[DeviceState, str] = field(default_factory=dict)  # devices that can never hold it, and why
    breakers: dict[DeviceState, Breaker] = field(default_factory=dict)  # where it has lately failed to load

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]

    @property
    def is_family(self) -> bool:
        """It only names a set of variants, each of which has its own files and is loaded by itself."""
        return self.model.takes_variant and not self.variant

    @property
    def slow_to_look_up(self) -> bool:
        return any(
            (model.takes_variant and callable(model.variants)) or model.files or model.traits.estimate
            for model in self.model.members
        )

    @property
    def takes_turns(self) -> bool:
        """The others get their memory in the ledger's line, and run beside their devices' other work."""
        return self.count == 1 and not self.model.is_bare and not self.model.traits.remote

    @property
    def always_loaded(self) -> bool:
        return self.pin and self.preload

    @property
    def wants_whole(self) -> bool:
        return self.model.is_bare and not self.model.vram and not self.model.auto

    @property
    def exclusive(self) -> bool:
        return self.unknown or self.measuring is not None or self.wants_whole

    @property
    def spec(self) -> ModelSpec:
        model, turns = self.model, self.takes_turns
        return ModelSpec(
            self.name, self.size, model.keep_alive, self.pin, self.preload and turns, model.cache,
            self.exclusive, model.name, turns,
        )  # fmt: skip

    def too_slow(self) -> LoadTimeout:
        limit = format_duration(self.model.load_timeout)
        return LoadTimeout(f"The model {self.name} did not load within {limit}. Raise its load_timeout.")

    def size_on(self, device: DeviceState) -> int:
        """With the context."""
        if self.model.traits.remote:
            return 0
        share = self.size if device.device.is_gpu else self.size * self.count
        return share + (0 if self.model.traits.attached else device.device.context)
