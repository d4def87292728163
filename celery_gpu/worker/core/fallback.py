"""When a queue's tasks run on the CPU rather than wait for a GPU."""

from ...scheduling import QueueKey, Scheduler
from .availability import Availability
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .job import Job
from .outbox import Outbox
from .queues import Queues
from .residents import Residents
from .run_times import Paces


class Fallback:
    def __init__(
        self, out: Outbox, scheduler: Scheduler, catalog: Catalog, queues: Queues, residents: Residents,
        availability: Availability, paces: Paces,
    ) -> None:  # fmt: skip
        self._out, self._scheduler, self._catalog, self._queues = out, scheduler, catalog, queues
        self._residents, self._availability, self._paces = residents, availability, paces
        self._not_before: dict[QueueKey, float] = {}

    def is_due(self, entry: ModelEntry, key: QueueKey) -> bool:
        """Whether the queue's first task has waited long enough, and the CPU would finish it no later."""
        queues, now, cpu = self._queues, self._out.now, self._catalog.fallback_for(entry)
        if not cpu or key not in queues.filled_at:
            return False
        due = max(queues.filled_at[key] + (entry.model.cpu_fallback or 0), self._not_before.get(key, 0))
        return now >= due and not self._gpu_is_sooner(entry, cpu, now - max(due, queues.served_at[key]))

    def too_soon(self, job: Job, entry: ModelEntry) -> bool:
        """A queue can be long-lived while its first task is new."""
        waited, patience = job.age(), entry.model.cpu_fallback or 0
        if waited is None or not 0 <= waited < patience:
            return False
        self._not_before[job.key] = self._out.now + patience - waited
        self.tell_scheduler()
        return True

    def tell_scheduler(self) -> None:
        for each in self._residents.beside:
            if each.fallback:
                due = {key for key in self._queues.of(each.name) if self.is_due(each.entry, key)}
                self._scheduler.limit(each.schedule, due)

    def _gpu_is_sooner(self, entry: ModelEntry, cpu: DeviceState, overdue: float) -> bool:
        gpus = [each for each in self._catalog.scheduled if not self._availability.obstacle(entry, each)]
        copies = self._residents.holding(entry)
        if not gpus:
            return False
        if any(each.phase == "loading" and each.claimed and not each.fallback for each in copies):
            return True  # its turn has come
        on_cpu, on_gpu = (self._catalog.measurements.get(entry, each.device.name) for each in (cpu, gpus[0]))
        if not on_cpu.runs or not on_gpu.runs:
            return False
        cpu_seconds = max(on_cpu.runs.values()) + (
            0 if any(each.fallback for each in copies) else on_cpu.load
        )
        if overdue > cpu_seconds:
            return False  # whatever was guessed has proved wrong
        for gpu in gpus:
            here = self._residents.on(gpu)
            loaded = any(each in copies for each in here)
            reach = gpu.usage.room + sum(each.reserved for each in here if not each.entry.pin)
            if not loaded and reach < entry.size_on(gpu):
                continue  # others hold it, for who knows how long
            calls = (call for each in here for call in each.calls.values())
            busy = max((self._paces.time_left(call, self._out.now) for call in calls), default=0.0)
            if busy + (0 if loaded else on_gpu.load) + max(on_gpu.runs.values()) < cpu_seconds:
                return True
        return False
