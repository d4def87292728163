"""What becomes of a task that doesn't simply return: after a crash, an abort or a lack of memory."""

from billiard.exceptions import WorkerLostError

from ...core import headers
from ...errors import OutOfMemory
from ...runner.faults import asked_for
from ...runner.protocol import Failure
from ...units import format_size
from .catalog import Catalog
from .evictions import Evictions
from .instructions import GiveUp, Record, Requeue, RetryLost, Revoke, TimeOut
from .job import Job
from .outbox import Outbox
from .resident import Abort, PendingCall, Resident
from .residents import Residents

ALONE = {headers.ALONE: "batch"}
_AFTER_A_CRASH = "crash"


class Recovery:
    def __init__(
        self, out: Outbox, max_crashes: int, catalog: Catalog, residents: Residents, evictions: Evictions
    ) -> None:
        self._max_crashes = max_crashes
        self._out, self._catalog, self._residents, self._evictions = out, catalog, residents, evictions

    def aborted(self, call: PendingCall, abort: Abort) -> None:
        give = self._out.give
        if abort is Abort.PREEMPTED:
            for job in reversed(call.jobs):
                self._out.log.info("%s was preempted, and goes back to its queue.", job.title)
                give(Requeue([job], {headers.PREEMPTIONS: job.mark(headers.PREEMPTIONS) + 1}, "PREEMPTED"))
        elif abort is Abort.SERVER_DIED:
            self.crashed(call, "its server died")
        elif abort is Abort.TIMED_OUT and len(call.jobs) == 1:
            give(TimeOut(call.jobs[0], soft=False))
        elif abort in (Abort.TIMED_OUT, Abort.SUSPECTED):
            give(Requeue(call.jobs, ALONE))
        else:
            revoked = dict(call.revoked)
            for job in (each for each in call.jobs if each in revoked):
                give(Revoke(job, revoked[job]))
            give(Requeue([job for job in call.jobs if job not in revoked], {}))

    def crashed(
        self,
        call: PendingCall,
        cause: str,
        stack: str = "",
        error: Exception | None = None,
        alone: bool = True,
    ) -> None:
        job, give = call.jobs[0], self._out.give
        if len(call.jobs) > 1 or not alone:
            give(Requeue(call.jobs, {headers.ALONE: _AFTER_A_CRASH}, "CRASHED", cause))
            return
        # A task that crashes alone was also the cause of the crash that it shared.
        crashes = 1 + (job.mark(headers.CRASHES) or job.marks.get(headers.ALONE) == _AFTER_A_CRASH)
        text = f"The runner of {call.resident.name} ended during this task: {cause} (try {crashes})."
        error = error or WorkerLostError(text)
        if job.task.retry_on_worker_lost:
            give(RetryLost(job, error))
        elif crashes < self._max_crashes and job.task.acks_late:
            give(Requeue([job], {headers.CRASHES: crashes}, "CRASHED", str(error)))
        else:
            give(GiveUp(job, error, str(error), stack))

    # Lack of memory

    def out_of_memory(self, call: PendingCall, job: Job, failure: Failure) -> None:
        out, resident, entry = self._out, call.resident, call.resident.entry
        out.give(Record("out of memory", resident))
        resident.overran, text = True, f"{failure.name}: {failure.text}"
        hopeless = has_whole_device(resident) and (headers.OUT_OF_MEMORY in job.marks or entry.wants_whole)
        if hopeless or resident.fallback or resident.hosted:
            error = too_big(f"{job.name} on {resident.name}", resident, failure)
            out.give(GiveUp(job, error, str(error), failure.traceback))
            if hopeless:  # what it took says nothing of the model's other tasks
                self._catalog.end_measuring(entry)
                self._evictions.evict(resident, "it ran out of memory", Abort.BLAMELESS)
        elif not job.task.acks_late:
            out.give(GiveUp(job, failure.exception(), failure.text, failure.traceback))
        elif most := call.max_concurrent:
            if most < entry.concurrency:
                out.log.warning("%s ran out of memory, so it now runs %d tasks at once.", entry.name, most)
                self._catalog.change(entry, concurrency=most)
            out.give(Requeue([job], {}, error=text))
        else:
            out.log.warning("%s ran out of memory, and will run again with a device to itself.", job.title)
            needs = resident.shares[resident.device].held + asked_for(failure.text)
            needs = max(needs, (resident.reserved + 1) * resident.exclusive)
            out.give(Requeue([job], {headers.OUT_OF_MEMORY: needs}, error=text))
            if resident.exclusive:
                self._catalog.measure_alone(entry, job.key, needs)
                self._evictions.evict(resident, "it needs more of the device", Abort.BLAMELESS)

    def clear_device_for(self, job: Job) -> None:
        """Put back a job that ran out of memory, until its model has a device to itself."""
        entry = self._catalog.entries[job.key.model]
        self._catalog.measure_alone(entry, job.key, job.mark(headers.OUT_OF_MEMORY))
        self._out.give(Requeue([job]))
        for copy in self._residents.of(entry):
            if not copy.calls and not entry.model.is_bare:
                self._evictions.evict(copy, "it is to be loaded on a device of its own", for_good=True)


def needs_more_room(job: Job, resident: Resident) -> bool:
    return headers.OUT_OF_MEMORY in job.marks and not (resident.exclusive or resident.fallback)


def has_whole_device(resident: Resident) -> bool:
    """Whether no wait could give it more memory."""
    return resident.exclusive and not any(
        other.id != share.id and other.size and not other.pinned
        for device, share in resident.shares.items()
        for other in device.usage.entries
    )


def too_big(what: str, resident: Resident, failure: Failure) -> OutOfMemory:
    on = resident.device
    where = f"with {resident.where} to itself" if resident.exclusive else f"on {resident.where}"
    return OutOfMemory(
        f"{what} ran out of memory {where}: {format_size(resident.reserved)} of "
        f"{format_size(on.device.total)}, while pinned models and other processes held "
        f"{format_size(on.usage.foreign + on.pinned)}. Use a smaller input, a smaller model or a larger "
        f"device. {failure.name}: {failure.text}"
    )
