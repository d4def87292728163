"""Simulated runners, which take the time and the memory that they are told to."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

from ...core.torch_memory import Memory
from ...runner.protocol import End, Loaded, Outcome, Report, Sleep
from ..core.events import Answer, Reporter, RunnerEnded, RunnerSaid, RunnerStarted
from ..core.instructions import LearnImports, Recall, Signal, StartLoad, Submit, Tell
from ..core.resident import PendingCall, Resident
from ..driver import Handlers
from .broker import Message
from .clock import Clock
from .devices import VirtualDevice

NEW_PROCESS = 0.06  # with its context, before each load
HANDOVER = 0.001  # from a claim to the task's body
EXIT = 0.01
DROP = 0.002  # for a runner to drop its model, and again to take the next


class Runner:
    def __init__(self, clock: Clock, report: Reporter, pid: int) -> None:
        self.pid, self.alive, self.dying = pid, True, False
        self.waiting: deque[PendingCall] = deque()
        self.running: dict[PendingCall, float] = {}  # since when
        self._clock, self._report = clock, report

    def start(self, instruction: StartLoad, load_seconds: float) -> None:
        self.resident = resident = instruction.resident
        self.devices = [cast("VirtualDevice", each.device) for each in resident.devices]
        self.threaded = resident.entry.concurrency > 1
        self.reusable = all(instruction.copies) and not self.threaded
        self._report(RunnerStarted(resident, self.pid))
        self.later(DROP if instruction.sleeper else NEW_PROCESS, lambda: self.load(load_seconds))

    def drop_model(self) -> None:
        self.hold(self.devices[0].context)
        self.say(Sleep())

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self._clock.after(seconds, lambda: None if self.dying else action())

    def say(self, message: Any) -> None:
        self._report(RunnerSaid(self.resident, message))

    def hold(self, size: int) -> None:
        for device in self.devices:
            device.held[self.pid] = size

    def load(self, seconds: float) -> None:
        self.hold(self.resident.entry.size_on(self.resident.device))
        loaded = Loaded(self.pid, 0, Memory(0, 0), [], self.threaded, hosted=False, reusable=self.reusable)
        self.devices[0].link.start(self, seconds, lambda: self.say(loaded))

    def submit(self, calls: Sequence[PendingCall]) -> None:
        self.waiting += calls
        while self.waiting and not self.dying and (self.threaded or not self.running):
            call = self.waiting.popleft()
            self.running[call] = self._clock.now
            self.later(HANDOVER, functools.partial(self.run, call))

    def run(self, call: PendingCall) -> None:
        seconds = max(cast("Message", job).seconds for job in call.jobs)
        done = functools.partial(self.finish, call, [(End.SUCCEEDED, "", seconds)] * len(call.jobs))
        if self.threaded:  # its times were measured with the others beside it
            self.later(seconds, done)
        else:
            self.devices[0].compute.start(self, seconds, done)

    def finish(self, call: PendingCall, outcomes: list[Outcome]) -> None:
        self.say(Report([(call.ticket, self.running.pop(call), self._clock.now, outcomes)]))
        self.submit([])

    def recall(self) -> set[int]:
        tickets = {call.ticket for call in self.waiting}
        self.waiting.clear()
        return tickets

    def end(self, reason: str) -> None:
        def ended() -> None:
            self.alive = False
            for device in self.devices:
                device.held.pop(self.pid, None)
            self._report(RunnerEnded(self.resident, reason, self.recall()))

        if not self.dying:
            self.dying = True
            self.devices[0].compute.cancel(self)
            self.devices[0].link.cancel(self)
            self._clock.after(EXIT, ended)


class Runners:
    def __init__(
        self, new: Callable[[], Runner], seconds: Callable[[StartLoad], float], report: Reporter
    ) -> None:
        self.of: dict[Resident, Runner] = {}
        self._new, self._seconds, self._report = new, seconds, report
        self.handlers: Handlers = {
            StartLoad: self._start_load,
            Submit: self._submit,
            Recall: lambda it: report(Answer(it, self.of[it.resident].recall())),
            Signal: lambda it: None if it.signal == "soft limit" else self.of[it.resident].end(it.signal),
            Tell: lambda it: self.of[it.resident].later(DROP, self.of[it.resident].drop_model),
            LearnImports: lambda _: None,
        }

    def _start_load(self, instruction: StartLoad) -> None:
        runner = self.of.pop(instruction.sleeper) if instruction.sleeper else self._new()
        self.of = {
            resident: each for resident, each in self.of.items() if each.alive or resident.phase != "gone"
        }
        self.of[instruction.resident] = runner
        runner.start(instruction, self._seconds(instruction))

    def _submit(self, question: Submit) -> None:
        self.of[question.resident].submit(question.calls)
        self._report(Answer(question))
