"""What follows when a model fails to load: another try, another place, or its tasks' failure."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from billiard.exceptions import WorkerLostError

from ...core import headers
from ...errors import LoadTimeout
from ...runner.protocol import Failure
from ...scheduling import QueueKey
from .availability import Availability
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .evictions import Evictions
from .instructions import GiveUp, Record, Requeue
from .job import Job
from .outbox import Outbox
from .peers import Peers
from .queues import Queues
from .resident import Resident
from .shortages import has_whole_device, too_big

_PATIENCE = 5.0  # a shorter spell of failed loads doesn't cost a model its whole backlog


@dataclass
class _Backlog:
    """The tasks that were waiting when their model proved to load nowhere."""

    count: int
    failure: Failure


class LoadFailures:
    def __init__(
        self, out: Outbox, max_crashes: int, catalog: Catalog, queues: Queues, peers: Peers,
        availability: Availability, evictions: Evictions,
    ) -> None:  # fmt: skip
        self._out, self._max_crashes, self._catalog, self._queues = out, max_crashes, catalog, queues
        self._peers, self._availability, self._evictions = peers, availability, evictions
        self._backlogs: dict[QueueKey, _Backlog] = {}
        self._failing: Counter[str] = Counter()  # by model: given up on, and not a dead letter yet

    def raised(self, resident: Resident, failure: Failure) -> None:
        out, entry, job = self._out, resident.entry, self._record(resident, f"{failure.name}: {failure.text}")
        may_grow = failure.out_of_memory and not (resident.fallback or has_whole_device(resident))
        self._evictions.evict(resident, "its load failed", for_good=True)
        if failure.out_of_memory:
            out.give(Record("out of memory", resident))
        if resident.trial:  # its model is none the worse
            out.log.error("The new weights of %s failed to load.\n%s", entry.name, failure.traceback.rstrip())
        elif resident.disturbed and not entry.starts_alone and failure.name != LoadTimeout.__name__:
            out.log.warning("%s failed to start beside other tasks, so it starts again alone.", entry.name)
            self._catalog.change(entry, starts_alone=True)
            out.give(Requeue([job] if job else []))
        elif may_grow:
            out.log.warning(
                "%s ran out of memory while loading, and gets %s to itself.", entry.name, resident.where
            )
            self._catalog.measure_alone(entry, job.key if job else None, resident.reserved + 1)
            out.give(Requeue([job] if job else []))
        else:
            if failure.out_of_memory:
                failure = Failure.of(too_big(f"Loading {entry.name}", resident, failure), failure.traceback)
            elif failure.context_corrupt:
                self._availability.fault(resident.device, failure.text)
            self._catalog.end_measuring(entry)
            self.failed(resident.devices, entry, job, failure)

    def crashed(self, resident: Resident, reason: str, stack: str) -> None:
        """Unlike a loader's error this may be chance, so the task has its usual tries."""
        cause = f"The runner of {resident.name} ended while loading it: {reason}."
        job = self._record(resident, cause)
        if resident.trial:
            return
        if job and (crashes := job.mark(headers.CRASHES) + 1) < self._max_crashes:
            self._out.give(Requeue([job], {headers.CRASHES: crashes}))
            job = None
        self.failed(resident.devices, resident.entry, job, Failure.of(WorkerLostError(cause), stack))

    def _record(self, resident: Resident, cause: str) -> Job | None:
        job, resident.claimed, resident.failure = resident.claimed, None, cause
        self._out.give(Record("load failed", resident, cause, self._out.now - resident.since, job))
        return job

    def failed(
        self, devices: Sequence[DeviceState], entry: ModelEntry, job: Job | None, failure: Failure
    ) -> None:
        """Its tasks are left to a device that can load it, or else fail with the loader's error."""
        out, cause = self._out, f"{failure.name}: {failure.text}"
        out.log.error(
            "The model %s failed on %s.\n%s", entry.name, devices[0].label, failure.traceback.rstrip()
        )
        breaker, *_ = [self._catalog.failed(entry, device, cause) for device in devices]
        self._catalog.change(entry, asked_for=entry.asked_for and entry.always_loaded)
        self._catalog.refresh(entry)
        if job and self._peers.could_run_elsewhere(job.key):
            out.give(Requeue([job]))
        elif job:
            self._give_up(job, failure)
        if breaker.pause and breaker.last_at - breaker.first_at >= _PATIENCE:
            for key in self._queues.of(entry.name):
                self._backlogs[key] = _Backlog(self._queues.available(key), failure)

    def fail_backlog(self) -> None:
        """A few at a time, so that other work goes on."""

        def claimed(failure: Failure, jobs: list[Job]) -> None:
            for job in filter(self._queues.admit, jobs):
                self._give_up(job, failure)

        for key, backlog in list(self._backlogs.items()):
            if self._failing[key.model]:
                continue
            count = min(backlog.count, self._queues.available(key), 16)
            if count and not self._peers.could_run_elsewhere(key):
                backlog.count -= count
                self._queues.claim(key, count, functools.partial(claimed, backlog.failure))
                return
            del self._backlogs[key]

    def _give_up(self, job: Job, failure: Failure) -> None:
        def done(_: None) -> None:
            self._failing[job.key.model] -= 1

        self._failing[job.key.model] += 1
        reason = f"The model {job.key.model} failed to load. {failure.name}: {failure.text}"
        self._out.ask(GiveUp(job, failure.exception(), reason, failure.traceback), done)
