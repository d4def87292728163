"""A caller's wait in line: it is refused if it could never end, says why it lasts, and can time out."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import NoRoom, ReservationTimeout
from ..units import format_duration, format_size
from .choice import waits_for_itself
from .ledger import Ledger, Reservation
from .nesting import callers_entries
from .waiter import Waiter

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 0.1
_FIRST_WARNING = 5.0
_WARN_EVERY = 300.0


class Wait:
    """Call `poll()` every `pause` seconds, and `waiter.cancel()` in the end. `options` are a Waiter's."""

    def __init__(
        self,
        ledgers: Sequence[Ledger],
        size: int,
        *,
        label: str,
        count: int = 1,
        timeout: float = math.inf,
        kind: Callable[..., Waiter] = Waiter,
        **options: Any,
    ) -> None:
        _refuse_impossible(ledgers, size, count, label)
        self._started, self._timeout, self._warn_at = time.monotonic(), timeout, _FIRST_WARNING
        self.waiter = kind(
            ledgers, size, count=count, label=label, inside=callers_entries(ledgers), **options
        )

    @property
    def waited(self) -> float:
        return time.monotonic() - self._started

    @property
    def pause(self) -> float:
        return min(0.002 + self.waited / 4, _LONGEST_PAUSE)

    def poll(self) -> list[Reservation] | None:
        waiter = self.waiter
        if made := waiter.try_reserve():
            return made
        all_read = len(waiter.candidates) == len(waiter.ledgers)
        if waiter.place.inside and all_read and waits_for_itself(waiter.candidates, waiter.count):
            raise NoRoom(
                f"{waiter.explain()} It would wait for ever, since it is nested in a reservation that must "
                "end first: its own caller's, runner's or parent process's. Ask for all of the memory in "
                "one reservation, or end the outer one first."
            )
        if self.waited >= self._timeout and not waiter.confirming:
            raise ReservationTimeout(f"Gave up after {format_duration(self._timeout)}. {waiter.explain()}")
        return None

    def warn(self) -> None:
        """Now and then, so that a long wait doesn't look like a hang."""
        if self.waited >= self._warn_at:
            self._warn_at += _WARN_EVERY
            logger.warning("Waiting for %s so far. %s", format_duration(self.waited), self.waiter.explain())


def _refuse_impossible(ledgers: Sequence[Ledger], size: int, count: int, label: str) -> None:
    budgets = ", ".join(f"{each.device.label} ({format_size(each.budget)})" for each in ledgers)
    if count > len(ledgers):
        raise NoRoom(
            f"{label} needs {count} devices, but this process can use only {budgets} at once. "
            "Ask for fewer, or check gpu_devices and CUDA_VISIBLE_DEVICES."
        )
    if sum(size <= each.budget for each in ledgers) < count:
        each = f" on each of {count} devices" if count > 1 else ""
        context = ", with the CUDA context" if any(each.device.context for each in ledgers) else ""
        raise NoRoom(
            f"{label} needs {format_size(size)}{each}{context}, which can never fit: the budgets are "
            f"{budgets}. Ask for less, or raise gpu_vram_budget."
        )
