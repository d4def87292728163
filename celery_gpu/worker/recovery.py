"""What becomes of a task that doesn't simply return: crashes, time limits, revokes and lack of memory."""

import functools
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from celery.exceptions import WorkerLostError

from .. import headers
from ..errors import OutOfMemory
from ..runner.faults import asked_for
from ..runner.protocol import End, Failure, Interrupt
from ..runner.threads import STOP_SECONDS
from ..scheduling import QueueKey
from ..units import format_size
from .catalog import Trial
from .desk import exception_info
from .job import Job
from .resident import Flight, Resident

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)

_AFTER_A_CRASH = "crash"


class Recovery:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._desk = engine, engine.desk

    def unsuccessful(self, resident: Resident, job: Job, end: End, failure: Failure) -> None:
        if end is End.RAISED:
            self._desk.raised(job, failure)
        elif end is End.RUN_ALONE:
            self._desk.requeue([job], {headers.ALONE: "batch"})
        elif end is End.OUT_OF_MEMORY:
            self._out_of_memory(resident, job, failure)
        else:
            reason = f"It could not be run or recorded. {failure.name}: {failure.text}"
            self._desk.give_up(job, failure.exception(), reason, failure.traceback)

    # A runner's end

    def runner_ended(self, resident: Resident) -> None:
        running = self._engine.runs.recall(resident)
        flights, resident.flights = resident.flights.values(), {}
        if running and not resident.ending and not running[0].jobs[0].runs_alone:
            # A task that keeps crashing says nothing of the device.
            resident.card.fault(f"the runner of {resident.name} ended: {resident.runner.fate}")
        for flight in reversed(flights):
            flight.cancel_timers()
            if flight not in running:
                self.blameless(flight)  # it had ended, but its result may not be stored
            elif ending := flight.ending or resident.ending:
                ending(flight)
            else:
                self.crashed(flight, resident.runner.fate, alone=len(running) == 1)
        self._engine.reports.idle(resident)

    def blameless(self, flight: Flight) -> None:
        self._desk.requeue(flight.jobs, {})

    def suspect(self, flight: Flight) -> None:
        """It may have been the cause, so next time it runs with nothing beside it."""
        self._desk.requeue(flight.jobs, {headers.ALONE: "batch"})

    def preempted(self, flight: Flight) -> None:
        for job in reversed(flight.jobs):
            logger.info("%s was preempted, and goes back to its queue.", job.humaninfo())
            self._desk.requeue([job], {headers.PREEMPTIONS: job.mark(headers.PREEMPTIONS) + 1}, "PREEMPTED")

    @staticmethod
    def lost(text: str) -> Exception:
        error: Exception = WorkerLostError(text)
        return error

    def crashed(
        self, flight: Flight, cause: str, *, alone: bool = True, error: Exception | None = None
    ) -> None:
        job = flight.jobs[0]
        if len(flight.jobs) > 1 or not alone:
            self._desk.requeue(flight.jobs, {headers.ALONE: _AFTER_A_CRASH}, "CRASHED", cause)
            return
        # A task that crashes alone was also the cause of the crash that it shared.
        crashes = 1 + (job.mark(headers.CRASHES) or job.marks.get(headers.ALONE) == _AFTER_A_CRASH)
        error = error or self.lost(
            f"The runner of {flight.resident.name} ended during this task: {cause} (try {crashes})."
        )
        if job.task.retry_on_worker_lost:
            self._desk.conclude(job, "RETRY", lambda: job.on_failure(exception_info(error)), str(error))
        elif crashes < self._engine.settings.max_crashes and not job.acknowledged:
            self._desk.requeue([job], {headers.CRASHES: crashes}, "CRASHED", str(error))
        else:
            self._desk.give_up(job, error, str(error), flight.resident.runner.stack)

    def server_died(self, resident: Resident, detail: str) -> None:
        if resident.phase == "ready":
            engine, cause = self._engine, f"The server of {resident.name} is dead. {detail}".strip()
            engine.evictions.evict(resident, cause, lambda flight: self.crashed(flight, "its server died"))
            engine.loads.failed(resident.cards, resident.listing, None, Failure.of(self.lost(cause)))

    # Time limits and revokes

    def _stop(self, flight: Flight, reason: str, ending: Callable[[Flight], None]) -> None:
        """End one call. A thread is asked to; where that can't be done, its runner is replaced."""
        engine, resident = self._engine, flight.resident
        flight.ending = flight.ending or ending
        replace = functools.partial(engine.evictions.evict, resident, reason, self.blameless)
        if resident.threaded:
            resident.runner.send(Interrupt(flight.ticket, soft=False))
            flight.timers += (engine.loop.later(STOP_SECONDS * (10 if resident.hosted else 1), replace),)
        else:
            replace()

    @staticmethod
    def _raise_soft_limit(flight: Flight) -> None:
        if flight.resident.threaded:
            flight.resident.runner.send(Interrupt(flight.ticket, soft=True))
        else:
            flight.resident.runner.signal(signal.SIGUSR1)

    def soft_limit(self, flight: Flight, seconds: float) -> None:
        if flight in self._engine.runs.recall(flight.resident):
            self._raise_soft_limit(flight)
            if len(flight.jobs) == 1:
                self._desk.guarded(flight.jobs[0], lambda: flight.jobs[0].on_timeout(True, seconds))

    def hard_limit(self, flight: Flight, seconds: float) -> None:
        def timed_out(_: Flight) -> None:
            job = flight.jobs[0]
            if len(flight.jobs) > 1:
                self._desk.requeue(flight.jobs, {headers.ALONE: "batch"})
            else:
                self._desk.conclude(
                    job, "FAILURE", lambda: job.on_timeout(False, seconds), f"TimeLimitExceeded: {seconds}"
                )

        if flight in self._engine.runs.recall(flight.resident):
            self._stop(flight, "a task ran past its time limit", timed_out)

    def revoke(self, flight: Flight, job: Job, number: int) -> None:
        def revoked(_: Flight) -> None:
            if job in flight.jobs:
                self._desk.conclude(
                    job, "REVOKED", lambda: job._announce_revoked("terminated", True, number, False)
                )
            self._desk.requeue([mate for mate in flight.jobs if mate is not job], {})

        if number == signal.SIGUSR1:  # Celery's way of raising SoftTimeLimitExceeded in a task
            self._raise_soft_limit(flight)
        else:
            self._stop(flight, f"{job.humaninfo()} was revoked", revoked)

    # Lack of memory

    def _out_of_memory(self, resident: Resident, job: Job, failure: Failure) -> None:
        engine, listing = self._engine, resident.listing
        engine.recorder.out_of_memory(resident)
        resident.overran = True
        hopeless = self.has_it_all(resident) and (headers.OUT_OF_MEMORY in job.marks or listing.wants_whole)
        if hopeless or resident.card not in engine.catalog.cards_for(listing) or resident.hosted:
            error = OutOfMemory(self.figures(f"{job.name} on {resident.name}", resident, failure))
            self._desk.give_up(job, error, str(error), failure.traceback)
            if hopeless:  # what it took says nothing of the model's other tasks
                engine.catalog.set_trial(listing, None)
                engine.evictions.evict(resident, "it ran out of memory", self.blameless)
        elif job.acknowledged:
            self._desk.give_up(job, failure.exception(), failure.text, failure.traceback)
        elif job.flight and (company := job.flight.company):
            if company < listing.concurrency:
                logger.warning(
                    "%s ran out of memory, so it now runs %d tasks at once.", listing.name, company
                )
                listing.concurrency = company
            self._desk.requeue([job], {}, error=f"{failure.name}: {failure.text}")
        else:
            logger.warning(
                "%s ran out of memory, and will run again with a device to itself.", job.humaninfo()
            )
            needs = resident.reservations[0].entry.held + asked_for(failure.text)
            marks = {headers.OUT_OF_MEMORY: max(needs, (resident.size + 1) * resident.exclusive)}
            self._desk.requeue([job], marks, error=f"{failure.name}: {failure.text}")
            if resident.exclusive:
                engine.catalog.set_trial(listing, Trial(job.key, marks[headers.OUT_OF_MEMORY]))
                engine.evictions.evict(resident, "it needs more of the device", self.blameless)

    @staticmethod
    def has_it_all(resident: Resident) -> bool:
        """Whether no wait could give it more memory."""
        for card in resident.cards:
            card.refresh()
        return resident.exclusive and not any(card.neighbours(resident) for card in resident.cards)

    def figures(self, what: str, resident: Resident, failure: Failure) -> str:
        card = resident.card
        where = f"with {resident.where} to itself" if resident.exclusive else f"on {resident.where}"
        others = card.survey.foreign + card.survey.taken_by(lambda entry: entry.pinned)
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
        engine.catalog.set_trial(listing, Trial(job.key, job.mark(headers.OUT_OF_MEMORY)))
        engine.desk.requeue([job])
        for copy in engine.residents():
            if copy.listing is listing and not copy.flights and not listing.model.is_bare:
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
