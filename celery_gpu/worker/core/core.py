"""The core's one door. It builds the parts, each from those before it, and passes events to them."""

import math
from collections.abc import Container
from typing import cast

from ...broker import Changes, notices
from ...scheduling import Evict, Load, QueueKey, Run, Scheduler
from ...units import format_duration
from . import events
from .availability import Availability
from .calls import Calls
from .catalog import Catalog
from .controls import Controls
from .device import DeviceState
from .evictions import Evictions
from .fallback import Fallback
from .instructions import Instruction, Publish
from .limits import Limits
from .line import Line
from .load_failures import LoadFailures
from .loads import Loads
from .outbox import Outbox
from .peaks import Peaks
from .peers import Peers
from .pins import Pins
from .queues import Queues
from .ram import RamCopies
from .readings import Readings
from .recovery import Recovery
from .reloads import Reloads
from .reports import Reports
from .resident import Abort, Resident
from .residents import Residents
from .run_times import Paces
from .runs import Runs
from .setup import Setup
from .shortages import Shortages
from .unknown_tasks import UnknownTasks
from .waiters import Waiters

_WATCH_EVERY = 0.25  # devices are read this often while there is work, and the ledger's line always
_IDLE_READ_EVERY = 2.0
_DECISIONS = 32  # at most, in one call of `decide`


class Core:
    """Report each event to `handle`. Once none is left, call `decide`, until it has no instructions."""

    def __init__(self, setup: Setup, now: float) -> None:
        self.setup, self.online, self.stopping, self.wake_at = setup, False, False, now
        self._out = out = Outbox(setup.log, now)
        self.scheduler = scheduler = Scheduler(setup.lanes, binpack=setup.binpack)
        self.devices = {}
        for device, budget in setup.devices:
            takes_turns = device.is_gpu == setup.devices[0][0].is_gpu
            schedule = scheduler.add_device(device.label, budget, device.context) if takes_turns else None
            self.devices[device.label] = DeviceState(device, budget, schedule)
        self.paces = paces = Paces(setup.measurements)
        self.residents = residents = Residents(out, scheduler)
        self._readings = readings = Readings(out, scheduler, residents)
        self._evictions = evictions = Evictions(out, residents, readings)
        self.catalog = catalog = Catalog(out, setup, scheduler, list(self.devices.values()))
        self.queues = queues = Queues(out, setup, scheduler, catalog, residents)
        self.peers = peers = Peers(out, setup, scheduler, catalog, queues, residents)
        self._unknown_tasks = UnknownTasks(out, setup, queues, peers)
        self.availability = availability = Availability(out, scheduler, catalog, queues, residents, peers)
        fallback = Fallback(out, scheduler, catalog, queues, residents, availability, paces)
        self.ram = ram = RamCopies(
            out,
            setup.ram and DeviceState(*setup.ram, None),
            scheduler,
            catalog,
            queues,
            residents,
            readings,
            peers,
        )
        limits = Limits(out, catalog, paces)
        self._peaks = peaks = Peaks(out, catalog, queues, residents, readings, limits)
        self.shortages = shortages = Shortages(out, catalog, residents, readings, evictions, limits)
        recovery = Recovery(out, setup.max_crashes)
        self._calls = calls = Calls(out, residents, readings, evictions, peaks, queues.throttle)
        self.runs = Runs(
            out, setup.max_preemptions, scheduler, queues, residents, paces, calls, shortages, fallback
        )
        self._failures = LoadFailures(out, setup.max_crashes, catalog, queues, peers, availability, evictions)
        self.loads = loads = Loads(
            out, setup.max_tasks_per_child, scheduler, catalog, queues, residents, readings, evictions, peers,
            peaks, fallback, shortages, self._failures, ram,
        )  # fmt: skip
        self._reports = Reports(
            out, setup.max_memory_per_child, scheduler, catalog, residents, evictions, availability, paces,
            peaks, recovery, calls, self._failures, loads, shortages,
        )  # fmt: skip
        self._line = line = Line(
            out, setup.alone, scheduler, catalog, queues, residents, readings, peers, availability, fallback,
            loads,
        )  # fmt: skip
        self._pins = pins = Pins(out, catalog, queues, residents)
        self._waiters = Waiters(out, scheduler, queues, residents, evictions, self.runs)
        self.reloads = Reloads(out, catalog, queues, residents, readings, evictions, calls, loads, line, ram)
        self.controls = Controls(
            out,
            scheduler,
            catalog,
            queues,
            residents,
            readings,
            availability,
            calls,
            line,
            ram,
            pins,
            self.reloads,
        )
        for name in setup.names:
            if (entry := catalog.get(name)) and entry.preload:
                ram.is_ready(entry)
        readings.read(catalog.devices)
        if not setup.alone:
            out.later(_WATCH_EVERY, self._watch)

    @property
    def now(self) -> float:
        return self._out.now

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        self._out.now = now
        match event:
            case events.Answer(question, value):
                self._out.answer(question, value)
            case events.RunnerSaid():
                self._reports.said(event)
            case Changes(depths, news):
                self.queues.update(depths)
                if news:
                    self.peers.hear(news)
            case events.RunnerStarted(resident, pid):
                resident.pid = pid
                self.residents.note(resident, pid=pid)
            case events.RunnerEnded():
                self._reports.ended(event, hurry=self.stopping)
            case events.ReaderSaid(copy, message):
                self.ram.said(copy, message)
            case events.Terminate():
                self._calls.terminate(*event)
            case events.Connected():
                self.online = True
                self.peers.forget()
            case events.Disconnected(lease_lost):
                self.online = False
                for resident in self.residents if lease_lost else ():
                    self.residents.drop_claim(resident)
                    if any(job.is_lost() for call in resident.calls.values() for job in call.jobs):
                        self._evictions.evict(resident, "the lease was lost", Abort.BLAMELESS)
            case events.Upkeep():
                self._upkeep()
            case events.Refresh():
                self.paces.remember()
                for device in self.devices.values():
                    self._readings.refresh(device)
            case events.Select(queue, wanted):
                self.queues.select(queue, wanted)
            case events.Outdated(reason):
                self.controls.outdate(reason)
            case events.Restart(tasks):
                self.queues.add_tasks(tasks)
                self.ram.forget()
                for resident in self.residents:
                    self._calls.retire(resident, "the pool is restarting")
            case events.Stop(abort):
                self.stopping = True
                self.ram.forget()
                self._line.leave()
                for resident in self.residents if abort else ():
                    self._evictions.evict(resident, "the worker is stopping", Abort.BLAMELESS)
        return self._out.take()

    def decide(self, now: float) -> list[Instruction]:
        """With none, nothing more will happen before the next event or `wake_at`."""
        out = self._out
        out.now = self.wake_at = now
        out.timers.run_due(now)
        self._tidy()
        due = math.inf
        if self.online and not self.stopping and not out.instructions:
            due = self._work()
        if self.online and not out.instructions:
            self.peers.publish()
        if not out.instructions:
            self.wake_at = min(due, out.timers.next_at())
        return out.take()

    def reasons(self, only: Container[QueueKey]) -> dict[QueueKey, str]:
        """Why each of these queues, which this worker serves, has to wait here."""
        queues, catalog, found = self.queues, self.catalog, self.scheduler.explain(self.now, only)
        for key in (each for each in queues.depths if each in only):
            if not (entry := catalog.of(key)):
                found[key] = f"This worker has no model {key.model}."
            elif refusal := catalog.refusal(entry):
                found[key] = f"{key.model} can never run on this worker: {refusal}."
            elif queues.drained:
                found[key] = self.controls.outdated or "The worker is drained."
            elif key in queues.pauses:
                found[key] = queues.pauses[key].reason
            elif (wait := self._line.waits.get((entry, "tasks"))) and wait.reason:
                found[key] = wait.reason
            elif not entry.takes_turns:
                obstacles = (self.availability.obstacle(entry, each) for each in catalog.devices_for(entry))
                why = next((f"{key.model} waits: {each}." for each in obstacles if each), found.get(key))
                found[key] = why or f"Another worker holds {key.model}."
        return found

    def _tidy(self) -> None:
        """What follows from the state itself, whichever event led to it."""
        self.reloads.poll()
        self._pins.poll()
        self.controls.poll()
        for device in self._readings.take_fresh():
            self.catalog.follow(device)
            self._waiters.give_way(device)
            for resident in (each for each in self.residents.on(device) if each.ready):
                if not resident.claimed and (reason := self._reason_to_leave(resident)):
                    self._calls.retire(resident, reason)
                elif resident.phase == "idle" and resident.claimed:
                    if self.availability.closed(device)[0] and not self.residents.quiet_start([device]):
                        self.residents.drop_claim(resident)
                elif resident.phase == "idle" and resident.exclusive:
                    self._peaks.ran_alone(resident, None)
            self._peaks.end_unwanted_runs()
        for resident in self.residents if self.stopping else ():
            if resident.phase == "asleep" or (resident.staying and not resident.retiring):
                self._calls.retire(resident, "the worker is stopping")
        self._evictions.resume()
        self.loads.start_waiting()
        self.availability.tell_scheduler()

    def _reason_to_leave(self, resident: Resident) -> str:
        """A set that came through the ledger's line may have been loaded beside one of its models."""
        if resident.entry.hosts and not (resident.retiring or resident.waits or resident.calls):
            for each in self.residents.on(resident.device):
                has_it = resident.entry in each.entry.guests and each.devices == resident.devices
                if has_it and each.ready and not (each.retiring or each.waits or resident.exclusive):
                    return f"{each.name} runs its tasks now"
        return self.peers.pass_on(resident) or self._pins.in_the_way(resident)

    def _work(self) -> float:
        """Stops at the first instruction, since its answer changes what is best. Returns when to go on."""
        out, scheduler = self._out, self.scheduler
        for step in (self.runs.feed, self._failures.fail_backlog, self.ram.poll):
            step()
            if out.instructions:
                return out.now
        if self.catalog.has_changes:
            self.availability.tell_scheduler()
        for _ in range(_DECISIONS):
            match scheduler.decide(out.now):
                case Run(resident, queue):
                    self.runs.start(cast("Resident", resident), queue)
                case Evict(resident, reason):
                    self._evictions.evict(cast("Resident", resident), reason)
                case Load() as load:
                    self._load(load)
                case None:
                    self._line.poll()
                    self.ram.poll()
                    self.availability.tell_scheduler()
                    wake_at = scheduler.wake_at(out.now)
                    return min(math.inf if wake_at is None else wake_at, self._line.due_at)
            self.ram.poll()
            if out.instructions:
                break
            self.availability.tell_scheduler()
        return out.now

    def _load(self, load: Load) -> None:
        def make_room() -> None:
            self._line.leave(entry)
            for victim in load.evict:
                self._evictions.evict(cast("Resident", victim), f"to make room for {entry.name}")

        device, entry = self.devices[load.device], self.catalog.entries[load.model]
        if not self.setup.alone and self._readings.refresh(device):
            return  # the scheduler is asked again
        if self._line.must_join(entry, device, load.queue):
            self.scheduler.load_refused(entry.name, self.now)
        else:
            self.loads.begin(entry, [device], load.size, load.queue, load.reason, make_room=make_room)

    def _watch(self) -> None:
        self._out.later(_WATCH_EVERY, self._watch)
        busy = self.queues.depths or self.residents.having("running")
        for device in self.devices.values():
            read = self._readings.refresh(device, _WATCH_EVERY / 2 if busy else _IDLE_READ_EVERY)
            if not read and self.residents.on(device):
                self._readings.read([device], if_waiters=True)

    def _upkeep(self) -> None:
        if not self.stopping:
            self._unknown_tasks.tend()
        for call in (call for each in self.residents.having("running") for call in each.calls.values()):
            pace, spent = (
                self.paces.of(call.jobs[0].task, call.resident),
                self.now - (call.started or self.now),
            )
            if not call.slow and pace.is_slow(spent):
                call.slow = True
                self._out.log.warning(
                    "%s is slow: it has run for %s on %s, and usually takes %s.", call.jobs[0].title,
                    format_duration(spent), call.resident.where, format_duration(pace.typical or 0),
                )  # fmt: skip
        for key in self.queues.depths:
            if (entry := self.catalog.of(key)) and entry.found.missing:
                self.catalog.refresh(entry)
        self.paces.remember()
        # For senders: the time on a device that each waiting task stands for.
        devices, seconds = self.catalog.scheduled, {}
        for entry, mean in self.paces.per_task({each.device.name for each in devices}).items():
            copies = sum(not (each.takes_turns or each.fallback) for each in self.residents.of(entry))
            seconds[entry.name] = round(mean / entry.concurrency / max(1.0, copies / len(devices)), 5)
            seconds = {guest.name: seconds[entry.name] for guest in entry.guests} | seconds
        self._out.give(Publish(notices.PACE, {"devices": len(devices), "seconds": seconds}))
