"""What follows when a task runs out of memory, and whose fault that was."""

from ...core import headers
from ...errors import OutOfMemory
from ...runner.faults import asked_for
from ...runner.protocol import Failure
from ...units import MIB, format_size
from .catalog import Catalog
from .evictions import Evictions
from .instructions import GiveUp, Record, Requeue
from .job import Job
from .limits import Limits
from .outbox import Outbox
from .readings import Readings
from .resident import Abort, PendingCall, Resident
from .residents import Residents

_NOISE = 32 * MIB
_MOST_EXCUSES = 3


class Shortages:
    def __init__(
        self, out: Outbox, catalog: Catalog, residents: Residents, readings: Readings, evictions: Evictions,
        limits: Limits,
    ) -> None:  # fmt: skip
        self.undecided: list[Job] = []  # until their devices have been read
        self._out, self._catalog, self._residents = out, catalog, residents
        self._readings, self._evictions, self._limits = readings, evictions, limits

    def batch_too_big(self, resident: Resident, task: str, size: int) -> None:
        def decide() -> None:
            if not self._was_squeezed(resident, since, 0):
                self._limits.lower_batch_size(resident, task, size)

        since = resident.use.observed_at
        self._note(resident)
        self._readings.read(resident.devices, decide)

    def out_of_memory(self, call: PendingCall, job: Job, failure: Failure) -> None:
        def decide() -> None:
            self.undecided.remove(job)
            excuses = job.mark(headers.PREEMPTIONS)
            may_repeat = job.task.acks_late and excuses < _MOST_EXCUSES
            if may_repeat and self._was_squeezed(resident, call.started or 0, asked_for(failure.text)):
                self._out.log.warning("%s ran out of memory because another took its share.", job.title)
                self._out.give(Requeue([job], {headers.PREEMPTIONS: excuses + 1}, "PREEMPTED"))
                if not self._has_its_room(resident, 0):
                    self._evictions.evict(resident, "another has taken its memory", Abort.BLAMELESS)
            else:
                self._charge(call, job, failure)

        resident = call.resident
        self.undecided.append(job)
        self._note(resident)
        self._readings.read(resident.devices, decide)

    def _note(self, resident: Resident) -> None:
        self._out.give(Record("out of memory", resident))
        resident.use.ran_out = True
        for device in resident.devices:
            device.ran_out_at = self._out.now

    def _was_squeezed(self, resident: Resident, since: float, asked: int) -> bool:
        """Whether it seems to have stayed within its reservation while something else went beyond its own."""
        if resident.use.overran_at >= since or resident.holds + asked > resident.reserved:
            return False
        others = (each for device in resident.devices for each in self._residents.on(device))
        return any(each.use.overran_at >= since for each in others) or not self._has_its_room(
            resident, _NOISE
        )

    def _has_its_room(self, resident: Resident, slack: int) -> bool:
        return all(
            device.unreadable or resident.reserved - share.held <= device.usage.reading.free + slack
            for device, share in resident.shares.items()
        )

    def _charge(self, call: PendingCall, job: Job, failure: Failure) -> None:
        out, resident, entry = self._out, call.resident, call.resident.entry
        text = f"{failure.name}: {failure.text}"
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
            self._limits.lower_concurrency(resident, most)
            out.give(Requeue([job], {}, error=text))
        else:
            out.log.warning("%s ran out of memory, and will run again with a device to itself.", job.title)
            needs = min(resident.holds, resident.use.settled or resident.holds) + asked_for(failure.text)
            needs = max(needs, (resident.reserved + 1) * resident.exclusive)
            out.give(Requeue([job], {headers.OUT_OF_MEMORY: needs}, error=text))
            if resident.exclusive:
                self._catalog.measure_alone(entry, job.key, needs)
                self._evictions.evict(resident, "it needs more of the device", Abort.BLAMELESS)

    def clear_device_for(self, job: Job) -> None:
        """Put back a job that ran out of memory, until its model has a device to itself."""
        entry = self._catalog.of(job.key)
        assert entry
        self._catalog.measure_alone(entry, job.key, job.mark(headers.OUT_OF_MEMORY))
        self._out.give(Requeue([job]))
        for copy in self._residents.holding(entry):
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
