"""Each resident's runner: starting it, giving it calls, signalling it, and reporting what it says."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import psutil

from ...runner.protocol import Call, Loaded, LoadFailed, LoadModel, Report
from ..core.events import Answer, Reporter, RunnerEnded, RunnerSaid, RunnerStarted
from ..core.instructions import LearnImports, Recall, Signal, StartLoad, Submit, Tell, Withdrawn
from ..core.job import Job
from ..core.resident import Resident, Share
from ..driver import Handlers
from .launcher import Launcher
from .loop import Loop
from .processes import Runner
from .release import ReleaseWatch
from .request import GpuRequest

_KILL_SECONDS = 10.0  # a process stuck in the driver can take minutes to die, and its tasks needn't wait
_SLOW_HANDLER = 0.05  # from here, other models may have the device's turn


class Runners:
    def __init__(
        self, loop: Loop, launcher: Launcher, release: ReleaseWatch, path_of: Callable[[Share], str],
        receive: Callable[[Sequence[Job], Callable[[], None]], None],
        mark_started: Callable[[Sequence[Job]], bool], report: Reporter, *, measure_rss: bool,
        files: Mapping[Any, int],
    ) -> None:  # fmt: skip
        self._loop, self._launcher, self._path_of = loop, launcher, path_of
        self._receive, self._report, self._measure_rss = receive, report, measure_rss
        self._release, self._mark_started = release, mark_started
        self._files = files  # of the copies in RAM
        self._runners: dict[Resident, Runner] = {}
        self._loading: set[Resident] = set()  # whose runners have yet to say how that ended
        self._unchecked: dict[Resident, list[RunnerSaid | RunnerEnded]] = {}
        self._unsent: dict[Resident, Submit] = {}  # until their `task_received` handlers have run
        self.handlers: Handlers = {
            StartLoad: self._start,
            Submit: self._submit,
            Recall: lambda it: report(Answer(it, self._recall(it.resident))),
            Tell: self._tell,
            Signal: self._signal,
            LearnImports: lambda it: launcher.learn({it.family: it.imports}),
        }

    def _start(self, instruction: StartLoad) -> None:
        resident, sleeper = instruction.resident, instruction.sleeper
        devices, family = [each.device for each in resident.devices], resident.entry.model.name
        runner = self._runners.pop(sleeper) if sleeper else self._launcher.take(devices, family)
        self._runners[resident] = runner
        self._loading.add(resident)
        paths = [self._path_of(each) for each in resident.shares.values()]
        in_ram = tuple(each in self._files for each in instruction.copies)
        fds = [self._files[each] for each in instruction.copies if each in self._files]
        runner.send(LoadModel(instruction.exact_name, paths, resident.reserved, in_ram), fds)
        runner.on_message = functools.partial(self._said, resident, is_new=not sleeper)
        runner.on_exit = functools.partial(self._ended, resident, gone=True)
        runner.on_start = lambda: self._report(RunnerStarted(resident, runner.pid))
        if runner.pid:
            runner.on_start()
        if not sleeper and len(devices) == 1 and resident.device.schedule:
            self._launcher.prepare(devices[0], family)

    def _submit(self, question: Submit) -> None:
        def send() -> None:
            error = None
            if self._unsent.get(resident) is question:
                del self._unsent[resident]
                revoked = deferred and any(job.is_revoked() for job in jobs)
                may_start = resident in self._runners and not revoked and self._mark_started(jobs)
                error = self._send(question) if may_start else Withdrawn()
            self._report(Answer(question, error))

        def still_waits() -> None:
            if self._unsent.get(resident) is question:
                self._report(RunnerSaid(resident, Report(waits=True)))

        resident, deferred = question.resident, False
        jobs = [job for call in question.calls for job in call.jobs]
        self._unsent[resident] = question
        self._receive(jobs, send)
        if deferred := resident in self._unsent:
            self._loop.later(_SLOW_HANDLER, still_waits)

    def _send(self, question: Submit) -> Exception | None:
        where, room, calls = question.resident.where, question.resident.room, []
        for call in question.calls:
            jobs = cast("list[GpuRequest]", call.jobs)
            calls.append(
                Call(call.ticket, jobs[0].type, [job.to_run_on(where) for job in jobs], call.last, room)
            )
        try:
            self._runners[question.resident].submit(calls)
        except Exception as error:
            return error
        return None

    def _recall(self, resident: Resident) -> set[int]:
        runner, unsent = self._runners.get(resident), self._unsent.pop(resident, None)
        return (runner.recall() if runner else set()) | {
            call.ticket for call in (unsent.calls if unsent else ())
        }

    def _tell(self, instruction: Tell) -> None:
        if runner := self._runners.get(instruction.resident):
            runner.send(instruction.message)

    def _signal(self, instruction: Signal) -> None:
        if not (runner := self._runners.get(instruction.resident)):
            return
        if instruction.signal == "soft limit":
            runner.raise_soft_limit()
        elif instruction.signal == "stop":
            runner.stop()
        else:
            runner.kill()
            self._loop.later(_KILL_SECONDS, functools.partial(self._ended, instruction.resident, gone=False))

    def _said(self, resident: Resident, message: Any, *, is_new: bool) -> None:
        rss = 0
        if self._measure_rss:
            with contextlib.suppress(psutil.Error):
                rss = psutil.Process(self._runners[resident].pid).memory_info().rss // 1024
        if isinstance(message, Loaded | LoadFailed):
            self._loading.discard(resident)
            if is_new or isinstance(message, LoadFailed):
                self._check_release(resident)
        self._pass_on(RunnerSaid(resident, message, rss))

    def _check_release(self, resident: Resident) -> None:
        """The core hears how a load ended only after it has heard whether that was of another release."""

        def checked() -> None:
            for event in self._unchecked.pop(resident):
                self._report(event)

        if resident not in self._unchecked:
            self._unchecked[resident] = []
            self._release.check(checked)

    def _pass_on(self, event: RunnerSaid | RunnerEnded) -> None:
        if (held := self._unchecked.get(event.resident)) is None:
            self._report(event)
        else:
            held.append(event)

    def _ended(self, resident: Resident, *, gone: bool) -> None:
        if runner := self._runners.get(resident):
            if resident.phase == "loading" and resident in self._loading:
                self._check_release(resident)
            self._loading.discard(resident)
            self._pass_on(
                RunnerEnded(resident, runner.exit_reason, self._recall(resident), runner.stack, gone)
            )
            if gone:
                del self._runners[resident]
