"""Between a core and whatever carries out its instructions, be that real or simulated."""

from collections import deque
from collections.abc import Callable
from typing import Any

from .core.core import Core
from .core.events import Event
from .core.instructions import Instruction

type Handlers = dict[type[Instruction], Callable[[Any], Any]]

_ROUNDS = 32  # of decisions in one turn, so that a flood of work can't shut out the news


class Driver:
    def __init__(self, core: Core, clock: Callable[[], float]) -> None:
        self.handlers: Handlers = {}
        self._core, self._clock = core, clock
        self._events: deque[Event] = deque()
        self.report = self._events.append

    def settle(self) -> None:
        """Give the core every event so far, and those that its instructions lead to."""
        while self._events:
            self.carry_out(self._core.handle(self._events.popleft(), self._clock()))

    def turn(self) -> float:
        """Also let it decide. Returns when the next turn is due, if nothing happens first."""
        for _ in range(_ROUNDS):
            self.settle()
            if not (instructions := self._core.decide(self._clock())):
                break
            self.carry_out(instructions)
        self.settle()
        return self._core.wake_at

    def carry_out(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            self.handlers[type(instruction)](instruction)
