"""Watching what each resident holds, to tell what its tasks need from what it has merely kept."""

import math

from ...core.torch_memory import Memory
from ...scheduling import QueueKey
from ...units import MIB, format_size
from .catalog import Catalog
from .limits import Limits
from .outbox import Outbox
from .queues import Queues
from .readings import Readings
from .resident import Resident
from .residents import Residents
from .sizes import Sizes

_NOISE = 32 * MIB
_UNEXPLAINED = 512 * MIB  # the most that PyTorch's figures may leave out, where the driver gives none
_OBSERVE_EVERY = 1.0  # for a resident that is never idle
_RISES = 5  # after this many, a runner that is well over its size is taken to leak


class Peaks:
    def __init__(
        self, out: Outbox, catalog: Catalog, queues: Queues, residents: Residents, readings: Readings,
        limits: Limits,
    ) -> None:  # fmt: skip
        self._out, self._catalog, self._queues = out, catalog, queues
        self._residents, self._readings, self._limits = residents, readings, limits
        self._sizes = Sizes(out, catalog)

    def loaded(self, resident: Resident, host_memory: int, memory: Memory) -> None:
        """Called after a new reading."""
        use = resident.use
        if not resident.device.device.is_gpu:
            self._residents.note(resident, held=min(host_memory, resident.reserved))
            use.peak = use.rest = host_memory
        else:
            held = self._readings.settle(resident)
            if held > resident.reserved:
                self._residents.resize(resident, held)
            use.torch, use.context = memory, max(0, held - memory.held)
            use.rest = use.context + memory.allocated
            use.peak = max(use.rest, use.context + memory.peak if memory.held else use.peak)
        self._sizes.loaded(resident, self._is_sound(resident))

    def reported(self, resident: Resident, memory: Memory) -> None:
        """PyTorch's own figures."""
        use, share = resident.use, resident.shares[resident.device]
        if not memory.held:
            return
        if not use.torch.held and share.id in resident.device.usage.measured:
            use.peak = use.rest  # PyTorch has only now begun, and the driver's figure had its cache in it
        use.torch, use.peak = memory, max(use.peak, use.context + memory.peak)
        use.low = min(use.low, use.context + memory.allocated)
        if use.peak > resident.reserved + _NOISE:
            use.overran_at = self._out.now
        if share.id not in resident.device.usage.measured:
            self._residents.note_share(share, held=use.context + memory.held)
            if share.held > resident.reserved:
                self._residents.resize(resident, share.held)

    def progress(self, resident: Resident, tasks: int) -> None:
        use = resident.use
        use.tasks += tasks
        due = resident.calls and self._out.now > use.observed_at + _OBSERVE_EVERY
        if due and resident.ready and not (resident.exclusive or use.ran_out):
            self._observe(resident, at_rest=not resident.threaded)

    def wants_reading(self, resident: Resident) -> bool:
        """Before `after_tasks`, to see what they have left allocated."""
        use = resident.use
        if use.ran_out or use.settled is None:
            return True
        if use.torch.held:
            return resident.holds > use.context + use.torch.held + _NOISE
        return use.peak > use.rest + _NOISE

    def after_tasks(self, resident: Resident, key: QueueKey) -> None:
        use, entry = resident.use, resident.entry
        if use.torch.held and resident.shares[resident.device].id in resident.device.usage.measured:
            use.context = max(use.context, resident.holds - use.torch.held)  # other libraries' memory
        if use.ran_out:
            use.ran_out, use.rise, use.peak = False, 0, use.rest
            if not resident.exclusive:
                self._fit_reservation(resident)
                return
        if resident.exclusive:
            self.ran_alone(resident, key)
        elif entry.measuring and not resident.fallback:
            resident.retiring = "it is to be loaded on a device of its own"
        else:
            self._observe(resident, at_rest=True)

    def ran_alone(self, resident: Resident, key: QueueKey | None) -> None:
        """End a measuring run once the task that caused it has run, here or elsewhere."""
        entry, run = resident.entry, resident.entry.measuring
        if run and run.queue and run.queue != key and self._queues.available(run.queue):
            return
        if key and run:
            resident.use.peak = max(resident.use.peak, min(run.at_least, resident.reserved))
        if key or run or not entry.unknown:
            self._catalog.end_measuring(entry)
            self._observe(resident, at_rest=True)

    def end_unwanted_runs(self) -> None:
        """Another worker may have taken the task that a measuring run was for."""
        for entry in list(self._catalog.measuring):
            run = entry.measuring
            wanted = run and (run.queue in self._queues.depths or self._out.now - run.since < 1)
            if not wanted and not self._residents.of(entry):
                self._catalog.end_measuring(entry)

    def _observe(self, resident: Resident, *, at_rest: bool) -> None:
        use, before = resident.use, resident.use.rest
        rest = before
        if at_rest and resident.device.device.is_gpu:
            rest = use.context + use.torch.allocated if use.torch.held else resident.holds
        elif use.low < math.inf and use.settled is not None:
            rest = int(use.low)  # it is never between tasks, and this is the nearest to that
        # What earlier tasks have left behind, a new runner would not need.
        kept = (
            0
            if use.settled is None or resident.hosted
            else max(0, max(before, rest * (use.tasks > 1)) - use.settled)
        )
        need = max(use.peak, rest) - kept
        overran = use.overran_at >= use.observed_at
        if overran:
            self._limits.acquit_neighbours(resident, use.observed_at)
        did_harm = overran and any(each.ran_out_at >= use.observed_at for each in resident.devices)
        lasting = self._sizes.ran(
            resident, need, self._is_sound(resident), sure=resident.exclusive or did_harm
        )
        use.rises += rest > before + _NOISE
        use.peak, use.rest, use.rise, use.tasks, use.observed_at = rest, rest, 0, 0, self._out.now
        use.low = math.inf
        use.settled = rest if use.settled is None else use.settled
        if resident.fallback or resident.entry.exclusive:
            return
        resident.exclusive = False
        if at_rest:
            self._fit_reservation(resident)
        if (lasting or use.rises >= _RISES) and not resident.hosted:
            self._replace_if_grown(resident)

    def _fit_reservation(self, resident: Resident) -> None:
        size = max(resident.entry.size_on(resident.device), resident.holds)
        if size != resident.reserved and not resident.fallback:
            self._residents.resize(resident, size)

    def _replace_if_grown(self, resident: Resident) -> None:
        use = resident.use
        size = resident.entry.size_on(resident.device)
        usual = max(min(size, resident.granted) if use.rises >= _RISES else size, use.settled or 0)
        if use.rest > 1.25 * usual + 256 * MIB and not resident.retiring:
            self._sizes.unlearn(resident, usual)
            resident.retiring = "its runner has grown"
            self._out.log.warning(
                "The runner of %s has grown from %s to %s between tasks, so it is replaced. If that is no "
                "leak, raise the model's vram=.",
                resident.name, format_size(use.settled or 0), format_size(use.rest),
            )  # fmt: skip

    def _is_sound(self, resident: Resident) -> bool:
        """Whether its figures cover all of its memory, and nobody else's."""
        on, use = resident.device, resident.use
        if not on.device.is_gpu or resident.shares[on].id in on.usage.measured:
            return True
        unexplained = max(0, use.context - on.device.context) + on.usage.doubt
        return bool(use.torch.held) and unexplained <= _UNEXPLAINED
