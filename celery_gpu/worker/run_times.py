"""How long each kind of call takes, and so how many to claim at once."""

from dataclasses import dataclass

CHUNK = 0.005  # seconds of short calls sent together; a runner has two chunks at most
_SHORT = 0.015
_MOST_MESSAGES = 256


@dataclass(slots=True)
class RunTimes:
    """Of one task on one model."""

    batch_size: int
    expected: float | None
    calls: int = 0
    remembered: int = 0  # calls, when it was last saved
    usual: float = 0.0
    per_task: float = 0.0
    # These two jump to a slower call at once, and come down gradually.
    per_call: float = 0.0
    per_item: float = 0.0

    def add(self, seconds: float, items: int) -> None:
        self.calls += 1
        self.usual += (seconds - self.usual) / min(self.calls, 50)
        self.per_task += (seconds / items - self.per_task) / min(self.calls, 50)
        self.per_call = max(seconds, 0.7 * self.per_call + 0.3 * seconds)
        self.per_item = max(seconds / items, 0.7 * self.per_item + 0.3 * seconds / items)

    @property
    def short(self) -> bool:
        return 0 < self.per_call <= _SHORT

    @property
    def chunk(self) -> int:
        """Messages to claim: one call's worth, or a chunk of short calls."""
        messages = min(int(CHUNK / self.per_item), _MOST_MESSAGES) if self.short else 0
        return max(1, messages // self.batch_size) * self.batch_size

    @property
    def typical(self) -> float | None:
        return self.usual if self.calls >= 3 or (self.calls and self.expected is None) else self.expected

    def is_slow(self, seconds: float) -> bool:
        return self.typical is not None and seconds > max(5 * self.typical, 3.0)
