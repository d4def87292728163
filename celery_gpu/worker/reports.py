"""What a runner reports: outcomes, times and memory."""

import logging
import time
from typing import TYPE_CHECKING

import psutil

from ..core.torch_memory import Memory
from ..hosting import Health
from ..runner.protocol import End, Outcome, Report
from .resident import PendingCall, Resident

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)


class Reports:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def take(self, resident: Resident, report: Report) -> None:
        engine, runs, site = self._engine, self._engine.runs, resident.site
        if resident.queue is None:
            return
        if report.memory:
            self._note_memory(resident, report.memory)
        count, seconds, key = 0, 0.0, resident.queue
        outcomes: list[Outcome] = []
        for ticket, started, ended, outcomes in report.calls:
            call = resident.calls.pop(ticket)
            call.cancel_timers()
            if call.started is None:
                runs.accept(call, started, running=False)
            call.started, call.ended, key = started, ended, call.jobs[0].key
            count, seconds = count + len(outcomes), seconds + ended - started
            if outcomes[0][0] <= End.RAISED:
                runs.pace(call.jobs[0].task, resident).add(ended - started, len(outcomes))
            self._end(call, outcomes)
        for task, size in report.batch_limits.items():
            logger.warning(
                "%s ran out of memory on %s, so its batches now hold %d.", task, resident.name, size
            )
            engine.recorder.out_of_memory(resident)
            resident.overran = True
            runs.pace(engine.app.tasks[task], resident).batch_size = size
        resident.tasks_run += count
        resident.used_at = now = time.monotonic()
        site.scheduler.run_progress(site.id, key, count, seconds / resident.listing.concurrency, now)
        for call in resident.calls.values() if report.waits else ():
            call.waits = True
        site.scheduler.run_waits(site.id, resident.name, any(call.waits for call in resident.calls.values()))
        if report.health:
            self.health(resident, report.health)
        if report.context_corrupt and resident.phase == "ready":
            cause = next(
                (value.text for end, value, _ in outcomes if getattr(value, "context_corrupt", False)),
                "a CUDA error",
            )
            resident.card.fault(cause.partition("\n")[0])
            engine.evictions.evict(resident, "its CUDA context is spoilt", engine.recovery.suspect)
        elif resident.phase == "ready" and report.calls:
            for card in resident.cards:
                card.worked()
                card.model_worked(resident.name)
            runs.expect_report(resident, afresh=True)
        if not resident.calls:
            self.idle(resident)

    def health(self, resident: Resident, health: Health) -> None:
        resident.health = health
        if health.state == "dead":
            self._engine.recovery.server_died(resident, health.detail)

    def _end(self, call: PendingCall, outcomes: list[Outcome]) -> None:
        engine, cut_short, lost = self._engine, [], None
        for job, (end, value, runtime) in zip(call.jobs, outcomes, strict=True):
            if end is End.SUCCEEDED:
                engine.messages.succeeded(job, value, runtime)
            elif end in (End.STOPPED, End.SERVER_LOST):
                cut_short.append(job)
                lost = value or lost
            else:
                engine.recovery.unsuccessful(call.resident, job, end, value)
        call.jobs = cut_short
        if cut_short and call.on_abort:
            call.on_abort(call)
        elif lost:
            engine.recovery.crashed(call, lost.text, error=lost.exception())

    @staticmethod
    def _note_memory(resident: Resident, memory: Memory) -> None:
        card, reservation = resident.card, resident.reservations[0]
        if memory.held and reservation.entry.pid and reservation.measure(card.usage) is None:
            reservation.update(held=resident.context + memory.held)
        if memory.peak:
            resident.rise = 0
            resident.peak = max(resident.peak, memory.peak + resident.context)

    def idle(self, resident: Resident) -> None:
        """Its last call has ended."""
        engine, key, listing = self._engine, resident.queue, resident.listing
        if key is None:
            return
        del engine.runs.busy[resident]
        resident.queue, resident.accepts_more = None, False
        if resident.phase != "ready":
            return
        resident.site.scheduler.run_finished(resident.site.id, resident.name, time.monotonic())
        if resident.card.breaker.pause:
            resident.card.tell()
        if resident.overran:
            self._forget_peak(resident)
        if resident.exclusive:
            engine.recovery.ran_exclusively(resident, key)
        elif listing.trial and resident.card in engine.catalog.cards_for(listing):
            resident.retiring = "it is to be loaded on a device of its own"
        elif resident.peak > resident.peak_noted and resident.tasks_run:
            self.note_peak(resident)
        most_memory = engine.worker.max_memory_per_child
        if engine.runs.tasks_left(resident) <= 0:
            engine.evictions.evict(resident, "max_tasks_per_child", for_good=True)
        elif most_memory and _kibibytes(resident.runner.pid) > most_memory:
            engine.evictions.evict(resident, "max_memory_per_child", for_good=True)
        elif resident.must_leave:
            engine.evictions.evict(resident, resident.must_leave)

    def _forget_peak(self, resident: Resident) -> None:
        resident.overran, resident.peak, resident.rise = False, 0, 0
        for card in resident.cards:
            card.refresh()
        resident.peak_noted = resident.peak
        if not resident.exclusive:
            size = self._engine.catalog.size_on(resident.listing, resident.card)
            self._engine.loads.resize(resident, max(size, resident.peak))

    def note_peak(self, resident: Resident) -> None:
        engine, card = self._engine, resident.card
        if resident.peak_noted < 0:
            card.refresh()  # what the first task left allocated
        resident.peak_noted = resident.peak
        engine.catalog.measured(resident, complete=True)
        if card in engine.catalog.cards_for(resident.listing) and not resident.listing.exclusive:
            resident.exclusive = False
            size = engine.catalog.size_on(resident.listing, card)
            engine.loads.resize(resident, max(size, resident.peak * card.device.is_gpu))


def _kibibytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss) // 1024
    except psutil.Error:
        return 0
