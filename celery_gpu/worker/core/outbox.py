"""The core's only ways out: instructions, timers and the log."""

import logging
from collections.abc import Callable
from typing import Any

from ...core.timers import Timer, Timers
from .instructions import Instruction, Question


class Outbox:
    def __init__(self, log: logging.Logger, now: float) -> None:
        self.log, self.now = log, now
        self.timers = Timers()
        self.instructions: list[Instruction] = []
        self.give = self.instructions.append
        self._asked: dict[Question[Any], Callable[[Any], Any]] = {}

    def ask[T](self, question: Question[T], then: Callable[[T], Any]) -> None:
        self._asked[question] = then
        self.give(question)

    def answer(self, question: Question[Any], value: Any) -> None:
        if then := self._asked.pop(question, None):
            then(value)

    def later(self, seconds: float, action: Callable[[], Any]) -> Timer:
        return self.timers.at(self.now + seconds, action)

    def take(self) -> list[Instruction]:
        taken = self.instructions[:]
        self.instructions.clear()
        return taken
