"""What runners say, and their ends."""

from billiard.exceptions import WorkerLostError

from ...hosting import Health
from ...runner.protocol import End, Failure, Loaded, LoadFailed, Outcome, Report, Sleep, Storing, Yields
from ...scheduling import Scheduler
from .availability import Availability
from .calls import Calls
from .catalog import Catalog
from .events import RunnerEnded, RunnerSaid
from .evictions import Evictions
from .instructions import GiveUp, Raise, Record, Requeue, Succeed
from .load_failures import LoadFailures
from .loads import Loads
from .outbox import Outbox
from .peaks import Peaks
from .recovery import ALONE, Recovery
from .resident import Abort, PendingCall, Resident
from .residents import Residents
from .run_times import Paces
from .shortages import Shortages


class Reports:
    def __init__(
        self, out: Outbox, max_memory: float, scheduler: Scheduler, catalog: Catalog, residents: Residents,
        evictions: Evictions, availability: Availability, paces: Paces, peaks: Peaks, recovery: Recovery,
        calls: Calls, failures: LoadFailures, loads: Loads, shortages: Shortages,
    ) -> None:  # fmt: skip
        self._out, self._max_memory, self._scheduler, self._catalog = out, max_memory, scheduler, catalog
        self._residents, self._evictions, self._availability = residents, evictions, availability
        self._paces, self._peaks, self._recovery, self._calls = paces, peaks, recovery, calls
        self._failures, self._loads, self._shortages = failures, loads, shortages

    def said(self, event: RunnerSaid) -> None:
        resident = event.resident
        match event.message:
            case Report() as report if resident.calls:
                if event.rss > self._max_memory:
                    resident.retiring = "max_memory_per_child"
                if report.spoilt:
                    resident.retiring = "its switch has failed"
                resident.beside, reloaded_at = report.beside, self._catalog.reloaded_at
                if any(at < reloaded_at.get(name, at) for name, at in report.beside.items()):
                    resident.retiring = resident.retiring or "a model that its tasks call has been reloaded"
                self._report(resident, report)
            case Storing() as news:
                self._calls.storing(resident, news)
            case Yields(ticket):
                if call := resident.calls.get(ticket):
                    call.jobs[0].yields = True
            case Health() as health:
                self._health(resident, health)
            case Loaded() as news if resident.phase == "loading":
                self._loads.loaded(resident, news)
            case LoadFailed(failure) if resident.phase == "loading":
                self._failures.raised(resident, failure)
            case Sleep():
                self._evictions.fell_asleep(resident)

    def ended(self, event: RunnerEnded, *, hurry: bool) -> None:
        out, resident, reason = self._out, event.resident, event.reason
        if resident.phase != "evicting":
            out.log.error(
                "The runner of %s on %s ended unexpectedly: %s.%s",
                resident.name, resident.where, reason, event.stack and f"\n{event.stack}",
            )  # fmt: skip
            if resident.pid:  # or else its fork server failed before it began
                out.give(Record("crashed", resident, reason))
                if resident.phase == "loading":
                    self._failures.crashed(resident, reason, event.stack)
            if resident.ready:
                out.give(Record("evicted", resident, f"its runner ended: {reason}"))
            self._residents.move(resident, "evicting")
        self._calls.take_back(resident, event.unstarted)
        calls, resident.calls = list(resident.calls.values()), {}
        running = calls if resident.threaded else calls[-1:]
        if running and not resident.abort and not running[0].jobs[0].runs_alone:
            # A task that keeps crashing says nothing of the device.
            self._availability.fault(resident.device, f"the runner of {resident.name} ended: {reason}")
        for call in reversed(calls):
            call.cancel_timers()
            if call not in running:  # it had ended, but its result may not be stored
                self._recovery.aborted(call, Abort.BLAMELESS)
            elif abort := call.abort or resident.abort:
                self._recovery.aborted(call, abort)
            else:
                self._recovery.crashed(call, reason, event.stack, alone=len(running) == 1)
        if event.gone:
            self._evictions.runner_gone(resident, hurry=hurry)

    def _report(self, resident: Resident, report: Report) -> None:
        entry, calls = resident.entry, resident.calls
        if report.memory:
            self._peaks.reported(resident, report.memory)
        count, seconds, first = 0, 0.0, next(iter(calls.values())).jobs[0]
        key, outcomes = first.key, list[Outcome]()
        for ticket, started, ended, outcomes in report.calls:
            call = calls.pop(ticket)
            call.cancel_timers()
            if call.started is None:
                self._calls.accept(call, started, running=False)
            call.started, call.ended, key = started, ended, call.jobs[0].key
            count, seconds = count + len(outcomes), seconds + ended - started
            if outcomes[0][0] <= End.RAISED and not call.storing:
                self._paces.of(call.jobs[0].task, resident).add(ended - started, len(outcomes))
            self._end(call, outcomes)
        for task, size in report.batch_limits.items():
            self._shortages.batch_too_big(resident, task, size)
        self._peaks.progress(resident, count)
        resident.tasks_left -= count
        self._scheduler.run_progress(resident, key, count, seconds / entry.concurrency)
        for call in calls.values() if report.waits else ():
            call.waits = True
        self._residents.set_waits(resident, any(call.waits for call in calls.values()))
        if report.health:
            self._health(resident, report.health)
        if report.context_corrupt and resident.ready:
            causes = (value.text for _, value, _ in outcomes if getattr(value, "context_corrupt", False))
            self._availability.fault(resident.device, next(causes, "a CUDA error").partition("\n")[0])
            self._evictions.evict(resident, "its CUDA context is spoilt", Abort.SUSPECTED)
        elif report.calls and resident.ready:
            for device in resident.devices:
                device.breaker.succeed()
                self._catalog.worked(entry, device)
            resident.timer.cancel()
            self._calls.expect_report(resident)
        if not calls:
            self._calls.idle(resident)

    def _end(self, call: PendingCall, outcomes: list[Outcome]) -> None:
        give, cut_short, lost = self._out.give, [], None
        for job, (end, value, runtime) in zip(call.jobs, outcomes, strict=True):
            if end is End.SUCCEEDED:
                give(Succeed(job, value, runtime))
            elif end is End.RAISED:
                give(Raise(job, value))
            elif end is End.RUN_ALONE:
                give(Requeue([job], ALONE))
            elif end is End.OUT_OF_MEMORY:
                self._shortages.out_of_memory(call, job, value)
            elif end is End.UNRECORDED:
                reason = f"It could not be run or recorded. {value.name}: {value.text}"
                give(GiveUp(job, value.exception(), reason, value.traceback))
            else:
                cut_short.append(job)
                lost = value or lost
        call.jobs = cut_short
        if cut_short and call.abort:
            self._recovery.aborted(call, call.abort)
        elif lost:
            self._recovery.crashed(call, "its server died", error=lost.exception())

    def _health(self, resident: Resident, health: Health) -> None:
        resident.health = health
        if health.state == "dead" and resident.ready:
            cause = f"The server of {resident.name} is dead. {health.detail}".strip()
            self._evictions.evict(resident, cause, Abort.SERVER_DIED)
            self._failures.failed(resident.devices, resident.entry, None, Failure.of(WorkerLostError(cause)))
