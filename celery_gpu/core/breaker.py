"""A circuit breaker."""

from dataclasses import dataclass
from typing import Literal

FAILURES_TO_OPEN = 3
LONGEST_PAUSE = 60.0


@dataclass
class Breaker:
    """Opens after three failures in a row, for 1, 2, 4 ... 60 s. One probe may follow."""

    failures: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    cause: str = ""

    def fail(self, cause: str, now: float) -> None:
        if not self.failures:
            self.first_at = now
        self.failures, self.last_at, self.cause = self.failures + 1, now, cause

    def succeed(self) -> None:
        self.failures = 0

    @property
    def pause(self) -> float:
        beyond = self.failures - FAILURES_TO_OPEN
        return 0.0 if beyond < 0 else min(2.0 ** min(beyond, 10), LONGEST_PAUSE)

    def state(self, now: float) -> Literal["closed", "open", "half-open"]:
        if not self.pause:
            return "closed"
        return "open" if now < self.last_at + self.pause else "half-open"

    def describe(self) -> str:
        return f"{self.failures} failures in a row, the last: {self.cause}"
