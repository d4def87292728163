"""Loading: from a decision, or a turn in the ledger's line, to a model that is ready."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...runner.protocol import Failure, Loaded
from ...scheduling import Device, ModelSpec, QueueKey, Schedule, Scheduler
from ...units import format_duration, format_size
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .evictions import Evictions
from .fallback import Fallback
from .instructions import LearnImports, Receive, Record, RegisterLoad, Release, Requeue, Reserve, StartLoad
from .job import Job
from .load_failures import LoadFailures
from .outbox import Outbox
from .peaks import Peaks
from .peers import Peers
from .queues import Queues
from .ram import RamCopies
from .readings import Readings
from .resident import Resident, Share
from .residents import Residents
from .shortages import Shortages, needs_more_room

_RESERVING = -1
_LEDGER_PAUSE = 5.0


class Loads:
    def __init__(
        self, out: Outbox, max_tasks: float, scheduler: Scheduler, catalog: Catalog, queues: Queues,
        residents: Residents, readings: Readings, evictions: Evictions, peers: Peers, peaks: Peaks,
        fallback: Fallback, shortages: Shortages, failures: LoadFailures, ram: RamCopies,
    ) -> None:  # fmt: skip
        self._out, self._max_tasks, self._scheduler, self._catalog = out, max_tasks, scheduler, catalog
        self._queues, self._residents, self._readings, self._evictions = (
            queues,
            residents,
            readings,
            evictions,
        )
        self._peers, self._peaks, self._fallback = peers, peaks, fallback
        self._shortages, self._failures = shortages, failures
        self._ram = ram
        self._tried: dict[Resident, int] = {}  # the table's version when each last asked for its memory

    def begin(
        self, entry: ModelEntry, devices: Sequence[DeviceState], size: int, key: QueueKey | None, reason: str,
        *, shares: dict[DeviceState, Share] | None = None, make_room: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """Claim a message of `key` and call `make_room`, unless the load proves to be off."""

        def registered(is_first: bool) -> None:
            if not is_first:
                self._catalog.defer(entry, 0.05, "another worker has just begun loading it")
                self._residents.release(resident)
            elif key and (not shares or self._may_claim(resident, key)):
                self._queues.claim(key, 1, claimed)
            else:
                proceed(None)

        def claimed(jobs: list[Job]) -> None:
            if jobs and resident.fallback and self._fallback.too_soon(jobs[0], entry):
                self._out.give(Requeue(jobs))
            elif jobs and needs_more_room(jobs[0], resident):
                self._shortages.clear_device_for(jobs[0])
            elif jobs and self._queues.admit(jobs[0]):
                self._out.give(Receive(jobs[0]))
                proceed(jobs[0])
                return
            self._residents.release(resident)

        def proceed(job: Job | None) -> None:
            if error := entry.found.error or self._ram.take_error(entry):
                self._residents.release(resident)
                self._failures.failed(devices, entry, job, Failure.of(error))
                return
            make_room()
            resident.claimed = job
            self._residents.add(resident)
            self._out.log.info(
                "Loading %s (%s) on %s: %s", entry.name, format_size(size), resident.where, reason
            )

        resident = self._new(entry, entry.spec, devices, size)
        self._residents.hold(resident, shares or {})
        is_there = entry.name in resident.schedule.residents  # if its turn in the line came late
        prepared = not is_there and self._catalog.is_prepared(entry)
        if prepared and not self._peers.leaves_to_others(entry, key) and self._ram.is_ready(entry):
            self._out.ask(RegisterLoad(entry.name), registered)
        else:
            self._residents.release(resident)

    def begin_trial(self, entry: ModelEntry, size: int, shares: dict[DeviceState, Share]) -> Resident:
        """It counts as a preload, which gives way to other work only if it hangs."""
        spec = replace(entry.spec, name=f"{entry.name} (new)", pin=False, preload=True, takes_turns=False)
        resident = self._new(entry, spec, list(shares), size)
        resident.trial = True
        self._residents.hold(resident, shares)
        self._residents.add(resident)
        self._out.log.info("Loading the new weights of %s on %s.", entry.name, resident.where)
        return resident

    def _new(self, entry: ModelEntry, spec: ModelSpec, devices: Sequence[DeviceState], size: int) -> Resident:
        fallback = devices[0] not in self._catalog.devices_for(entry)
        schedule = devices[0].schedule if entry.takes_turns else None
        return Resident(
            self._scheduler.declare(spec),
            schedule or Schedule(", ".join(each.label for each in devices)),
            size,
            fallback=fallback,
            entry=entry,
            devices=tuple(devices),
            reserved=size,
            granted=size,
            exclusive=entry.exclusive and not fallback,
            tasks_left=self._max_tasks,
        )

    def _may_claim(self, resident: Resident, key: QueueKey) -> bool:
        if resident.exclusive or not resident.takes_turns:
            return True
        return self._scheduler.may_hold(resident.device.label, key, self._out.now)

    def start_waiting(self) -> None:
        """Start each load whose memory is there, and whose devices are as quiet as it needs."""
        residents = self._residents
        for resident in residents.having("loading"):
            if resident.has_runner or residents.quiet_start(resident.devices):
                continue
            others = (each for device in resident.devices for each in residents.on(device))
            if resident.entry.model.traits.quiet_start and any(
                each.phase == "evicting" or (each.phase == "loading" and each.has_runner) for each in others
            ):
                continue
            if self._tried.get(resident) == _RESERVING or not self._choose_sleeper(resident):
                continue
            if resident.shares:
                self._start(resident)
            elif self._tried.get(resident) != residents.version and not self._awaits_eviction(resident):
                self._tried[resident] = _RESERVING
                rank = self._queues.rank(resident.claimed.key if resident.claimed else None)
                size = max(0, resident.reserved - (resident.sleeper.reserved if resident.sleeper else 0))
                question = Reserve(resident.device.label, size, resident.name, rank)
                self._out.ask(question, functools.partial(self._reserved, resident, residents.version))
        if self._tried:
            self._tried = {each: tried for each, tried in self._tried.items() if each.phase == "loading"}

    def _choose_sleeper(self, resident: Resident) -> bool:
        """Find a runner to take over. False if there is none yet, but one is dropping its model."""
        here = self._residents.on(resident.device)
        taken = {each.sleeper for each in self._residents.having("loading") if each is not resident}
        reuses = all(self._ram.for_load(resident)) and not resident.exclusive
        fitting = (
            each
            for each in here
            if each.phase == "asleep" and each not in taken and each.devices == resident.devices
            if (reuses if each.reusable else each.entry is resident.entry and not resident.trial)
        )
        resident.sleeper = next(fitting, None)
        return bool(resident.sleeper or not reuses or not any(each.dropping for each in here))

    def _awaits_eviction(self, resident: Resident) -> bool:
        schedule = resident.schedule
        return isinstance(schedule, Device) and schedule.free < 0 and bool(schedule.having("evicting"))

    def _reserved(self, resident: Resident, version: int, share: Share | str) -> None:
        self._tried[resident] = version
        evicting = any(each.phase == "evicting" for each in self._residents.on(resident.device))
        sleeper, here = resident.sleeper, self._residents.on(resident.device)
        spares = [each for each in here if each.is_spare and each is not sleeper]
        if resident.phase != "loading" or (sleeper and sleeper.phase != "asleep"):
            if isinstance(share, Share):
                self._out.give(Release(share.id))
        elif isinstance(share, Share):
            self._residents.hold(resident, {resident.device: share})
            if sleeper and self._residents.quiet_start(resident.devices):
                self._residents.release(resident)  # it is too small without the sleeper's, which may go
                del self._tried[resident]
            elif sleeper:
                self._start(resident)
        elif share:
            self._out.log.error("%s can't be loaded. %s", resident.name, share)
            self._evictions.evict(resident, "the ledger can't be written")
            self._catalog.defer(resident.entry, _LEDGER_PAUSE, share)
        elif not evicting and spares:
            for spare in spares:
                self._evictions.evict(spare, f"{resident.name} needs its memory")
        elif not evicting and version == self._residents.version:
            self._evictions.evict(resident, "its room was taken meanwhile")
            self._scheduler.load_refused(resident.name, self._out.now)

    def _take_over(self, resident: Resident) -> Resident | None:
        """The runner keeps the old shares alive, so those are the ones to carry on with."""
        if sleeper := resident.sleeper:
            resident.shares, sleeper.shares = sleeper.shares, resident.shares
            for device, share in resident.shares.items():
                share.foreign_before = sleeper.shares[device].foreign_before
            self._residents.hold(resident, resident.shares)
            self._residents.note(resident, label=resident.entry.name, size=resident.reserved, held=0)
            resident.tasks_left = sleeper.tasks_left if sleeper.reusable else resident.tasks_left
            self._residents.move(sleeper, "gone")
        return sleeper

    def _start(self, resident: Resident) -> None:
        def timed_out() -> None:
            self._failures.raised(resident, Failure.of(resident.entry.too_slow()))

        entry, model, copies = resident.entry, resident.entry.model, self._ram.for_load(resident)
        sleeper = self._take_over(resident)
        resident.has_runner, resident.sleeper = True, None
        resident.foreign_at_load = resident.shares[resident.device].foreign_before
        for copy in filter(None, copies):
            copy.used = True
        if entry.guests and all(copies):  # no loader will show what it imports
            lists = [self._catalog.measurements.imports(each.name) for each in model.members]
            self._out.give(LearnImports(model.name, [name for each in lists for name in each if all(lists)]))
        self._out.give(StartLoad(resident, entry.found.exact_name or entry.name, sleeper, copies))
        if model.load_timeout:
            resident.timer = self._out.later(model.load_timeout, timed_out)
        if resident.exclusive:
            self._readings.read(resident.devices)  # which starts the watch for its peak

    def loaded(self, resident: Resident, news: Loaded) -> None:
        def settled() -> None:
            if resident.phase != "loading":
                return
            self._peaks.loaded(resident, news.host_memory, news.memory)
            self._residents.move(resident, "idle")
            seconds = catalog.measurements.change(entry, resident.device.device.name).load = (
                resident.load_seconds
            )
            out.log.info("Loaded %s on %s in %s.", entry.name, resident.where, format_duration(seconds))
            out.give(Record("loaded", resident, "", seconds, resident.claimed))

        out, catalog, entry = self._out, self._catalog, resident.entry
        resident.timer.cancel()
        resident.pid, resident.threaded, resident.hosted = news.pid, news.threaded, news.hosted
        resident.reusable = news.reusable and resident.takes_turns and not resident.device.device.one_process
        for place, why in news.bad_copies.items():
            if resident.trial:
                self._ram.forget(entry.parts[place])
            self._ram.do_without(entry.parts[place], why)
        self._residents.note(resident, pid=news.pid)
        for device in resident.devices:
            device.runner_memory = max(device.runner_memory, news.host_memory)
            if not news.hosted:  # a server proves itself by serving
                catalog.worked(entry, device)
        if entry.starts_alone:
            catalog.change(entry, starts_alone=False)
        # A task without a model imports for itself, and a reader has told what a copy in RAM needs.
        if not (entry.model.is_bare or all(self._ram.for_load(resident))):
            catalog.measurements.set_imports(entry.model.name, news.imports)
            out.give(LearnImports(entry.model.name, news.imports))
        catalog.refresh(entry)
        self._readings.read(resident.devices, settled)
