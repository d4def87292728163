"""Learning how much memory a model needs, from what its residents have held."""

from ...core.torch_memory import Memory
from ...scheduling import QueueKey
from ...units import MIB, format_size
from .catalog import MARGIN, Catalog
from .entry import ModelEntry
from .outbox import Outbox
from .queues import Queues
from .readings import Readings
from .resident import Resident
from .residents import Residents


class Peaks:
    def __init__(
        self, out: Outbox, catalog: Catalog, queues: Queues, residents: Residents, readings: Readings
    ) -> None:
        self._out, self._catalog, self._queues = out, catalog, queues
        self._residents, self._readings = residents, readings
        self._warned: set[ModelEntry] = set()

    def loaded(self, resident: Resident, host_memory: int, memory: Memory) -> None:
        """Called after a new reading."""
        if resident.device.device.is_gpu:
            resident.peak = max(resident.peak, self._readings.settle(resident))
            if resident.peak > resident.reserved:
                self._residents.resize(resident, resident.peak)
        else:
            self._residents.note(resident, held=min(host_memory, resident.reserved))
            resident.peak = host_memory
        resident.context = max(0, resident.shares[resident.device].held - memory.held)
        self._learn(resident, complete=False)

    def reported(self, resident: Resident, memory: Memory) -> None:
        """PyTorch's own figures."""
        share = resident.shares[resident.device]
        if memory.held and share.id not in resident.device.usage.measured:
            self._residents.note_share(share, held=resident.context + memory.held)
        if memory.peak:
            resident.rise, resident.peak = 0, max(resident.peak, memory.peak + resident.context)

    def after_tasks(self, resident: Resident, key: QueueKey) -> None:
        """Called after a new reading, if it has overrun or these were its first."""
        entry = resident.entry
        if resident.overran:
            resident.overran, resident.rise = False, 0
            resident.peak = resident.peak_noted = max(share.held for share in resident.shares.values())
            if not resident.exclusive:
                self._residents.resize(resident, max(entry.size_on(resident.device), resident.peak))
        if resident.exclusive:
            self.ran_alone(resident, key)
        elif entry.measuring and not resident.fallback:
            resident.retiring = "it is to be loaded on a device of its own"
        elif resident.peak > resident.peak_noted:
            self._note(resident)

    def ran_alone(self, resident: Resident, key: QueueKey | None) -> None:
        """End a measuring run once the task that caused it has run, here or elsewhere."""
        entry, run = resident.entry, resident.entry.measuring
        if run and run.queue and run.queue != key and self._queues.available(run.queue):
            return
        if key and run:
            resident.peak = max(resident.peak, min(run.at_least, resident.reserved))
        if key or run or not entry.unknown:
            self._catalog.end_measuring(entry)
            self._note(resident)

    def end_unwanted_runs(self) -> None:
        """Another worker may have taken the task that a measuring run was for."""
        for entry in list(self._catalog.measuring):
            run = entry.measuring
            wanted = run and (run.queue in self._queues.depths or self._out.now - run.since < 1)
            if not wanted and not self._residents.of(entry):
                self._catalog.end_measuring(entry)

    def _note(self, resident: Resident) -> None:
        resident.peak_noted = resident.peak
        self._learn(resident, complete=True)
        if not resident.fallback and not resident.entry.exclusive:
            resident.exclusive, peak = False, resident.peak * resident.device.device.is_gpu
            self._residents.resize(resident, max(resident.entry.size_on(resident.device), peak))

    def _learn(self, resident: Resident, *, complete: bool) -> None:
        """A measurement replaces an estimate, and raises a declaration but never lowers it."""
        entry, device, catalog = resident.entry, resident.device.device, self._catalog
        model, peak = entry.model, max(0, max(resident.peak, resident.rise) - device.context)
        if resident.fallback or model.traits.fixed_size or model.traits.remote:
            return
        if not (resident.peak or resident.rise) or not (device.is_gpu or model.auto):
            return
        record = catalog.measurements.get(entry, device.name)
        # A rise in total use may be another program's, so it is not kept for ever.
        if resident.rise <= resident.peak and (peak > record.peak or (complete and not record.complete)):
            record = catalog.measurements.change(entry, device.name)
            record.peak, record.gpus = max(peak, record.peak), entry.count
            record.complete |= complete
        size, most, learnt = entry.size, max(peak, record.peak), {}
        if model.auto and ((complete and entry.estimated) or peak > size):
            size, learnt = (
                int(most * MARGIN),
                {"estimated": entry.estimated and not complete, "unknown": False},
            )
        catalog.change(entry, size=min(max(size, peak), max(catalog.largest(entry), entry.size)), **learnt)

        declared = model.vram if model.gpus else model.vram // entry.count
        far_off = peak > 1.2 * declared + 256 * MIB or (complete and declared > 2 * most + 1024 * MIB)
        if declared and far_off and entry not in self._warned:
            self._warned.add(entry)
            advice = "which it gets from now on. Raise" if peak > declared else "so far. Consider lowering"
            self._out.log.warning(
                "The model %s declares %s but needs %s, %s its vram=.",
                entry.name, format_size(declared), format_size(peak), advice,
            )  # fmt: skip
