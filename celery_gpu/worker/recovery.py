"""What becomes of a task that doesn't simply return: crashes, time limits, revokes and lack of memory."""

import functools
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from celery.exceptions import WorkerLostError

from ..core import headers
from ..errors import OutOfMemory
from ..runner.faults import asked_for
from ..runner.protocol import End, Failure, Interrupt
from ..runner.threads import STOP_SECONDS
from ..scheduling import QueueKey
from ..units import format_size
from .catalog import MeasuringRun
from .job import Job
from .messages import exception_info
from .resident import PendingCall, Resident

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)

_AFTER_A_CRASH = "crash"


class Recovery:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._messages = engine, engine.messages

    def unsuccessful(self, resident: Resident, job: Job, end: End, failure: Failure) -> None:
        if end is End.RAISED:
            self._messages.raised(job, failure)
        elif end is End.RUN_ALONE:
            self._messages.requeue([job], {headers.ALONE: "batch"})
        elif end is End.OUT_OF_MEMORY:
            self._out_of_memory(resident, job, failure)
        else:
            reason = f"It could not be run or recorded. {failure.name}: {failure.text}"
            self._messages.give_up(job, failure.exception(), reason, failure.traceback)

    # A runner's end

    def runner_ended(self, resident: Resident) -> None:
        running = self._engine.runs.recall(resident)
        calls, resident.calls = resident.calls.values(), {}
        if running and not resident.on_abort and not running[0].jobs[0].runs_alone:
            # A task that keeps crashing says nothing of the device.
            resident.card.fault(f"the runner of {resident.name} ended: {resident.runner.exit_reason}")
        for call in reversed(calls):
            call.cancel_timers()
            if call not in running:
                self.requeue_uncounted(call)  # it had ended, but its result may not be stored
            elif on_abort := call.on_abort or resident.on_abort:
                on_abort(call)
            else:
                self.crashed(call, resident.runner.exit_reason, alone=len(running) == 1)
        self._engine.reports.idle(resident)

    def requeue_uncounted(self, call: PendingCall) -> None:
        self._messages.requeue(call.jobs, {})

    def suspect(self, call: PendingCall) -> None:
        """It may have been the cause, so next time it runs with nothing beside it."""
        self._messages.requeue(call.jobs, {headers.ALONE: "batch"})

    def preempted(self, call: PendingCall) -> None:
        for job in reversed(call.jobs):
            logger.info("%s was preempted, and goes back to its queue.", job.humaninfo())
            self._messages.requeue(
                [job], {headers.PREEMPTIONS: job.mark(headers.PREEMPTIONS) + 1}, "PREEMPTED"
            )

    @staticmethod
    def lost(text: str) -> Exception:
        error: Exception = WorkerLostError(text)
        return error

    def crashed(
        self, call: PendingCall, cause: str, *, alone: bool = True, error: Exception | None = None
    ) -> None:
        job = call.jobs[0]
        if len(call.jobs) > 1 or not alone:
            self._messages.requeue(call.jobs, {headers.ALONE: _AFTER_A_CRASH}, "CRASHED", cause)
            return
        # A task that crashes alone was also the cause of the crash that it shared.
        crashes = 1 + (job.mark(headers.CRASHES) or job.marks.get(headers.ALONE) == _AFTER_A_CRASH)
        error = error or self.lost(
            f"The runner of {call.resident.name} ended during this task: {cause} (try {crashes})."
        )
        if job.task.retry_on_worker_lost:
            self._messages.conclude(job, "RETRY", lambda: job.on_failure(exception_info(error)), str(error))
        elif crashes < self._engine.settings.max_crashes and not job.acknowledged:
            self._messages.requeue([job], {headers.CRASHES: crashes}, "CRASHED", str(error))
        else:
            self._messages.give_up(job, error, str(error), call.resident.runner.stack)

    def server_died(self, resident: Resident, detail: str) -> None:
        if resident.phase == "ready":
            engine, cause = self._engine, f"The server of {resident.name} is dead. {detail}".strip()
            engine.evictions.evict(resident, cause, lambda call: self.crashed(call, "its server died"))
            engine.loads.failed(resident.cards, resident.listing, None, Failure.of(self.lost(cause)))

    # Time limits and revokes

    def _stop(self, call: PendingCall, reason: str, on_abort: Callable[[PendingCall], None]) -> None:
        """End one call. A thread is asked to; where that can't be done, its runner is replaced."""
        engine, resident = self._engine, call.resident
        call.on_abort = call.on_abort or on_abort
        replace = functools.partial(engine.evictions.evict, resident, reason, self.requeue_uncounted)
        if resident.threaded:
            resident.runner.send(Interrupt(call.ticket, soft=False))
            call.timers += (engine.loop.later(STOP_SECONDS * (10 if resident.hosted else 1), replace),)
        else:
            replace()

    @staticmethod
    def _raise_soft_limit(call: PendingCall) -> None:
        if call.resident.threaded:
            call.resident.runner.send(Interrupt(call.ticket, soft=True))
        else:
            call.resident.runner.signal(signal.SIGUSR1)

    def soft_limit(self, call: PendingCall, seconds: float) -> None:
        if call in self._engine.runs.recall(call.resident):
            self._raise_soft_limit(call)
            if len(call.jobs) == 1:
                self._messages.guarded(call.jobs[0], lambda: call.jobs[0].on_timeout(True, seconds))

    def hard_limit(self, call: PendingCall, seconds: float) -> None:
        def timed_out(_: PendingCall) -> None:
            job = call.jobs[0]
            if len(call.jobs) > 1:
                self._messages.requeue(call.jobs, {headers.ALONE: "batch"})
            else:
                self._messages.conclude(
                    job, "FAILURE", lambda: job.on_timeout(False, seconds), f"TimeLimitExceeded: {seconds}"
                )

        if call in self._engine.runs.recall(call.resident):
            self._stop(call, "a task ran past its time limit", timed_out)

    def revoke(self, call: PendingCall, job: Job, number: int) -> None:
        def revoked(_: PendingCall) -> None:
            if job in call.jobs:
                self._messages.conclude(
                    job, "REVOKED", lambda: job._announce_revoked("terminated", True, number, False)
                )
            self._messages.requeue([mate for mate in call.jobs if mate is not job], {})

        if number == signal.SIGUSR1:  # Celery's way of raising SoftTimeLimitExceeded in a task
            self._raise_soft_limit(call)
        else:
            self._stop(call, f"{job.humaninfo()} was revoked", revoked)

    # Lack of memory

    def _out_of_memory(self, resident: Resident, job: Job, failure: Failure) -> None:
        engine, listing = self._engine, resident.listing
        engine.recorder.out_of_memory(resident)
        resident.overran = True
        hopeless = self.has_whole_device(resident) and (
            headers.OUT_OF_MEMORY in job.marks or listing.wants_whole
        )
        if hopeless or resident.card not in engine.catalog.cards_for(listing) or resident.hosted:
            error = OutOfMemory(self.figures(f"{job.name} on {resident.name}", resident, failure))
            self._messages.give_up(job, error, str(error), failure.traceback)
            if hopeless:  # what it took says nothing of the model's other tasks
                engine.catalog.set_trial(listing, None)
                engine.evictions.evict(resident, "it ran out of memory", self.requeue_uncounted)
        elif job.acknowledged:
            self._messages.give_up(job, failure.exception(), failure.text, failure.traceback)
        elif job.call and (max_concurrent := job.call.max_concurrent):
            if max_concurrent < listing.concurrency:
                logger.warning(
                    "%s ran out of memory, so it now runs %d tasks at once.", listing.name, max_concurrent
                )
                listing.concurrency = max_concurrent
            self._messages.requeue([job], {}, error=f"{failure.name}: {failure.text}")
        else:
            logger.warning(
                "%s ran out of memory, and will run again with a device to itself.", job.humaninfo()
            )
            needs = resident.reservations[0].entry.held + asked_for(failure.text)
            marks = {headers.OUT_OF_MEMORY: max(needs, (resident.size + 1) * resident.exclusive)}
            self._messages.requeue([job], marks, error=f"{failure.name}: {failure.text}")
            if resident.exclusive:
                engine.catalog.set_trial(listing, MeasuringRun(job.key, marks[headers.OUT_OF_MEMORY]))
                engine.evictions.evict(resident, "it needs more of the device", self.requeue_uncounted)

    @staticmethod
    def has_whole_device(resident: Resident) -> bool:
        """Whether no wait could give it more memory."""
        for card in resident.cards:
            card.refresh()
        return resident.exclusive and not any(card.neighbours(resident) for card in resident.cards)

    def figures(self, what: str, resident: Resident, failure: Failure) -> str:
        card = resident.card
        where = f"with {resident.where} to itself" if resident.exclusive else f"on {resident.where}"
        others = card.usage.foreign + card.usage.taken_by(lambda entry: entry.pinned)
        return (
            f"{what} ran out of memory {where}: {format_size(resident.size)} of "
            f"{format_size(card.device.total)}, while pinned models and other processes held "
            f"{format_size(others)}. Use a smaller input, a smaller model or a larger device. "
            f"{failure.name}: {failure.text}"
        )

    def wants_device(self, job: Job) -> bool:
        """Put back a job that ran out of memory, until its model has a device to itself."""
        if headers.OUT_OF_MEMORY not in job.marks:
            return False
        engine = self._engine
        listing = engine.catalog[job.key.model]
        engine.catalog.set_trial(listing, MeasuringRun(job.key, job.mark(headers.OUT_OF_MEMORY)))
        engine.messages.requeue([job])
        for copy in engine.residents():
            if copy.listing is listing and not copy.calls and not listing.model.is_bare:
                engine.evictions.evict(copy, "it is to be loaded on a device of its own", for_good=True)
        return True

    def ran_exclusively(self, resident: Resident, key: QueueKey | None) -> None:
        """End a trial once the task that caused it has run, here or elsewhere."""
        engine, trial = self._engine, resident.listing.trial
        if trial and trial.queue and trial.queue != key and engine.queues.available(trial.queue):
            return
        if key and trial:
            resident.peak = max(resident.peak, min(trial.at_least, resident.size))
        if resident.phase == "ready" and (key or trial or not resident.listing.unknown):
            engine.catalog.set_trial(resident.listing, None)
            engine.reports.note_peak(resident)
