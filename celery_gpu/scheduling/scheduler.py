"""The policy's one door: the worker reports events, and asks what to do."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

from . import peers
from .decisions import Decision, Run
from .eviction import is_hung
from .explain import explain
from .loading import LoadPlan, Plan, look_ahead, may_hold
from .running import next_run, preemption
from .specs import LaneSpec, ModelSpec, QueueKey
from .state import LAST, RESCUE, Device, Model, Phase, Queue, Rank, Resident, Schedule, State, Times
from .upkeep import expired, preload, warm

REFUSAL_PAUSE = 0.05
RETRY_PAUSE = 1.0  # before another load with no claim, when one has ended early
RESCUE_SHARE = 0.1  # of a device's time
SHORT_RUN = 0.01  # peers are not told of each run shorter than this
REPORT_EVERY = 1.0  # but hear this often how busy the device is

_NEXT: dict[Phase, tuple[Phase, ...]] = {
    "loading": ("idle", "evicting"),
    "idle": ("running", "evicting"),
    "running": ("idle", "evicting"),
    "evicting": ("asleep", "gone"),
    "asleep": ("evicting", "gone"),
    "gone": (),
}


class Scheduler:
    """Sizes are bytes, and times are seconds on the caller's monotonic clock."""

    def __init__(self, lanes: Sequence[LaneSpec], *, binpack: bool = False) -> None:
        """With `binpack`, loads fill one device before the next, and nothing is warmed on spare ones."""
        self.summary_version = 0
        self._state = State(lanes, binpack)
        self._chosen: tuple[Schedule, Queue, Rank] | None = None  # a claim's new depth changes the rank
        self._reported_at, self._reported_running = -math.inf, False
        self._settled = False  # the last answer was None, and nothing has happened since

    # What there is

    def add_device(self, device: str, capacity: int, context: int) -> Device:
        self._state.devices[device] = Device(device, capacity=capacity, context=context)
        self._changed()
        return self._state.devices[device]

    def set_capacity(self, device: str, capacity: int) -> None:
        self._state.devices[device].capacity = capacity
        self._changed()

    def recall(self, model: str, load: float, run: float) -> None:
        """Times measured before this start, each 0 if there is none."""
        state, times = self._state, self._state.models[model].times
        for seconds, own, typical in (
            (load, times.load, state.typical.load),
            (run, times.run, state.typical.run),
        ):
            if seconds and not own.samples:
                own.add(seconds)
                typical.add(seconds)

    def set_outside(self, device: str, outside: int, *, crowded: str = "") -> None:
        """`outside` is held by others, and `crowded` says why it can take no further runner."""
        known = self._state.devices[device]
        if (known.outside, known.crowded) != (outside, crowded):
            known.outside, known.crowded = outside, crowded
            self._changed()

    def close(self, schedule: Schedule, reason: str, open_lanes: int = 0) -> None:
        """Start nothing but the top `open_lanes`' tasks, until called with no reason."""
        if (schedule.closed, schedule.open_lanes) != (reason, open_lanes):
            schedule.closed, schedule.open_lanes = reason, open_lanes
            self._changed()

    def limit(self, schedule: Schedule, queues: Container[QueueKey]) -> None:
        """It takes from these queues only."""
        schedule.serves, self._settled = queues.__contains__, False

    def bar(self, device: str, model: str, reason: str, now: float) -> None:
        """Keep `model` from loading here, until called with no reason."""
        barred = self._state.devices[device].barred
        if barred.get(model, "") != reason:
            barred[model] = reason
            if not reason:
                del barred[model]
                self._state.models[model].unbarred_at = now
            self._changed()

    def declare(self, model: ModelSpec) -> Model:
        state = self._state
        self._settled = False
        if known := state.models.get(model.name):
            known.spec = model
            state.least_sizes.clear()
            return known
        family = state.families.setdefault(model.family, Times()) if model.family else Times()
        known = state.models[model.name] = Model(model, family)
        if model.preload:
            state.preloads[known] = None
        return known

    def alias(self, name: str, model: str) -> None:
        """The tasks of queues with this name run on `model`."""
        self._state.models[name] = self._state.models[model]

    def host(self, host: str, guest: str) -> None:
        """A resident of the set `host` also runs the tasks of `guest`."""
        outer, inner = self._state.models[host], self._state.models[guest]
        outer.guests.append(inner)
        inner.hosts.append(outer)
        outer.queues += [queue for queue in inner.queues if queue.model is inner]
        inner.copies += [r for r in outer.copies if r.model is outer and inner in r.copy_of]

    def set_read_time(self, model: str, seconds: float) -> None:
        """What its next load takes on top of the usual, since it has no copy in RAM."""
        self._state.models[model].read_time, self._settled = seconds, False

    def demand(self, model: str, now: float) -> float:
        return self._state.demand(self._state.models[model], now)

    def resize(self, resident: Resident, size: int) -> None:
        if resident.size != size:
            resident.size = size
            self._changed()

    def set_peer(
        self,
        peer: str,
        summary: dict[str, Any] | None,
        now: float,
        serves: Callable[[QueueKey], bool] | None = None,
    ) -> None:
        """Take in another worker's summary, or None when it has gone."""
        self._settled = False
        peers.forget(self._state, peer)
        if summary is not None:
            peers.learn(self._state, peer, summary, serves, now)

    # What happened

    def set_depth(self, queue: QueueKey, depth: int, now: float) -> None:
        state = self._state
        known = state.queue(queue)
        before, known.depth = known.depth, depth
        if depth == before:
            return
        self._settled = False
        if depth < before or not before:
            self._served(known, now)
        if depth > before:
            state.arrived(known.model, now)
            for host in dict.fromkeys(r.model for r in known.model.copies) if known.model.hosts else ():
                if host is not known.model:
                    state.arrived(host, now)
            known.arrivals += depth - before

    def backdate(self, queue: QueueKey, seconds: float) -> None:
        """For a forecast, which begins with queues that have waited already."""
        self._state.queue(queue).since -= seconds

    def add(self, resident: Resident, queue: QueueKey | None, now: float) -> None:
        """Its load has begun, for a message of `queue` if it holds one."""
        state, model, schedule = self._state, resident.model, resident.schedule
        resident.since, resident.expected = now, state.load_time(model)
        schedule.residents[resident.name] = resident
        if not resident.takes_turns:
            state.schedules[schedule] = None
        self._recount(resident, [])
        if queue:
            self._take(resident, state.queue(queue), now)
        self._changed()

    def move(self, resident: Resident, phase: Phase, now: float) -> None:
        """The one place where a resident's phase changes."""
        state, model, schedule, before = self._state, resident.model, resident.schedule, resident.phase
        if phase not in _NEXT[before]:
            raise ValueError(f"{resident.name} can't go from {before} to {phase}.")
        scheduled = schedule.residents.get(resident.name) is resident  # not once it has slept
        counted = resident.copy_of
        schedule.busy, schedule.busy_at = state.busy(schedule, now), now
        if before == "loading" and phase == "idle":
            self._loaded(resident, now)
        elif phase == "idle":
            self._release(resident, now)
        elif phase == "evicting" and scheduled:
            if before == "loading" and not resident.fallback:
                model.aborts += 1
                if not resident.queue:
                    model.unclaimed_load_after = now + RETRY_PAUSE * min(model.aborts, 30)
            self._release(resident, now)
            resident.expected = None
        elif before == "evicting" and scheduled:
            del schedule.residents[resident.name]
            state.schedules.pop(schedule, None)
            if model.spec.pin and model.spec.preload and all(r.schedule.peer for r in model.copies):
                state.preloads[model] = None
        resident.phase, resident.since, resident.waits = phase, now, False
        self._recount(resident, counted)
        short = resident.expected is not None and resident.expected < SHORT_RUN
        if short and {before, phase} == {"idle", "running"} and not self._reported_running:
            self._settled = False
            self.summary_version += now > self._reported_at + REPORT_EVERY
        else:
            self._changed()

    def rename(self, resident: Resident, model: ModelSpec) -> None:
        """A device has one resident of each name, so a second copy of a model goes by another."""
        counted, residents = resident.copy_of, resident.schedule.residents
        del residents[resident.name]
        resident.model, residents[model.name] = self.declare(model), resident
        self._recount(resident, counted)
        self._changed()

    def load_refused(self, model: str, now: float) -> None:
        """Another worker has just begun this load, or the ledger said no."""
        self._state.models[model].load_after = now + REFUSAL_PAUSE
        self._settled = False

    def run_started(
        self,
        resident: Resident,
        queue: QueueKey,
        now: float,
        *,
        expected: float | None = None,
        preemptible: bool = False,
    ) -> None:
        known = self._state.queue(queue)
        self._take(resident, known, now)
        if (expected is None or known.run_time.samples) and not resident.fallback:
            expected = self._state.run_time(known)
        resident.expected, resident.preemptible, resident.used = expected, preemptible, True
        self.move(resident, "running", now)

    def run_progress(self, resident: Resident, queue: QueueKey, messages: int, seconds: float) -> None:
        """These messages finished, and took this much compute in all."""
        if messages > 0:
            known, model = self._state.queue(queue), resident.model
            for mean in () if resident.fallback else (known.run_time, model.times.run, model.family.run):
                mean.add(seconds / messages)
            if resident.takes_turns:
                self._state.typical.run.add(seconds / messages)
            resident.schedule.runs_since_rescue += messages
            self._settled = False

    def run_waits(self, resident: Resident, waits: bool) -> None:
        """Whether its task waits for something else, such as another task that needs this device."""
        counted, resident.waits, self._settled = resident.copy_of, waits, False
        self._recount(resident, counted)

    def run_dropped(self, resident: Resident, now: float) -> None:
        """The message that it held has gone back, or could not start."""
        if resident.phase == "idle" and resident.queue:
            self._release(resident, now)
            resident.used = True
            self._changed()

    # What to do

    def decide(self, now: float) -> Decision | None:
        """The next thing to do. Carry it out, report the events, and ask again until None."""
        state = self._state
        if self._settled and now < state.wake:
            return None
        state.wake = math.inf
        state.news += not self._settled
        decision = self._decide(now)
        self._settled = decision is None
        return decision

    def wake_at(self, now: float) -> float | None:
        """When `decide` could change its answer with no new event."""
        if self.decide(now):
            return now
        return self._state.wake if self._state.wake < math.inf else None

    def may_continue(self, resident: Resident, queue: QueueKey, now: float) -> bool:
        """Whether `queue`, which the resident is running, would be picked again now."""
        schedule = resident.schedule
        if resident.phase != "running" or schedule.closed:
            return False
        if resident.rank[0] == RESCUE or not resident.model.spec.cache:
            return False
        best = next_run(self._state, schedule, self._look_ahead(schedule, now), now, resident)
        return best is not None and best[0].key == queue

    def is_hung(self, resident: Resident, lane: int, since: float, now: float) -> bool:
        """Whether to end its load for someone of `lane` who has waited in the ledger's line `since` then."""
        lanes = self._state.lanes
        return is_hung(self._state, resident, since, lanes[min(lane, len(lanes) - 1)].starve_after, now)

    def stands_in(self, resident: Resident, model: str, now: float) -> bool:
        return self._state.stands_in(resident, self._state.models[model], now)

    def may_hold(self, device: str, queue: QueueKey, now: float) -> bool:
        """Whether a load that was decided elsewhere may claim a message."""
        return may_hold(self._state, self._state.devices[device], self._state.queue(queue), now)

    def summary(self, now: float) -> dict[str, Any]:
        """What peers need to know. Publish it whenever `summary_version` has changed."""
        self._reported_at = now
        self._reported_running = any(device.having("running") for device in self._state.devices.values())
        return peers.summarize(self._state, now)

    def explain(self, now: float, only: Container[QueueKey] | None = None) -> dict[QueueKey, str]:
        """Why each non-empty queue waits."""
        return explain(self._state, now, only)

    def _decide(self, now: float) -> Decision | None:
        state, quiet = self._state, []
        second_best: Plan | None = None
        schedules = (*state.devices.values(), *state.schedules)
        for schedule in schedules:
            if eviction := expired(state, schedule, now):
                return eviction
            if schedule.closed and not schedule.open_lanes:
                continue
            # Loads are planned first, or the model that has to go would always be busy.
            load_plan = self._look_ahead(schedule, now)
            plan = load_plan.plan
            if plan and not plan.room.blockers:
                if not plan.second_best:
                    return self._load(plan, now)
                second_best = second_best or plan
                continue
            if best := next_run(state, schedule, load_plan, now):
                self._chosen = (schedule, *best)
                return Run(_resident_for(schedule, best[0]), best[0].key)
            if isinstance(schedule, Device) and not plan and not schedule.closed:
                quiet.append(schedule)
        if second_best:
            return self._load(second_best, now)
        for schedule in schedules:
            if not schedule.closed and (eviction := preemption(state, schedule, now)):
                return eviction
        for device in quiet:
            if load := preload(state, device, now) or warm(state, device, now):
                return load
        return None

    def _load(self, plan: Plan, now: float) -> Decision:
        self._chosen = (plan.room.device, plan.queue, plan.rank)
        return plan.decision(now)

    def _look_ahead(self, schedule: Schedule, now: float) -> LoadPlan:
        may_load = isinstance(schedule, Device) and not schedule.closed
        return look_ahead(self._state, cast("Device", schedule), now) if may_load else LoadPlan()

    def _loaded(self, resident: Resident, now: float) -> None:
        state, model, took = self._state, resident.model, now - resident.since
        resident.ready_at, resident.load_seconds = now, took
        if not resident.fallback:
            model.aborts = 0
            model.times.load.add(took)
            model.family.load.add(took)
        if resident.takes_turns:
            state.typical.load.add(took)
            state.load_seconds.add(took)
            state.load_size.add(resident.size)

    def _recount(self, resident: Resident, before: list[Model]) -> None:
        if (after := resident.copy_of) != before:
            for model in before:
                model.copies.remove(resident)
            for model in after:
                model.copies.append(resident)
                self._state.preloads.pop(model, None)

    def _served(self, queue: Queue, now: float) -> None:
        waiting = self._state.waiting[queue.lane]
        if (queue in waiting) != bool(queue.depth):
            self._state.least_sizes.pop(queue.lane, None)
        waiting.pop(queue, None)
        queue.since = now
        if queue.depth:
            waiting[queue] = None

    def _take(self, resident: Resident, queue: Queue, now: float) -> None:
        """It has claimed a message from `queue`, or starts the one it holds."""
        device, rank = resident.schedule, (float(queue.lane), math.inf)
        if self._chosen and self._chosen[:2] == (device, queue):
            rank = self._chosen[2]
        if rank[0] == RESCUE and resident.rank[0] != RESCUE:
            device.rescue_began, device.rescue_after = now, math.inf
        if resident.held is not queue:
            self._served(queue, now)
        resident.queue, resident.rank, self._chosen = queue, min(rank, resident.rank), None

    def _release(self, resident: Resident, now: float) -> None:
        device = resident.schedule
        if resident.rank[0] == RESCUE:
            device.runs_since_rescue = 0
            device.rescue_after = device.rescue_began + (now - device.rescue_began) / RESCUE_SHARE
        resident.queue, resident.rank = None, LAST

    def _changed(self) -> None:
        self._settled = False
        self.summary_version += 1


def _resident_for(schedule: Schedule, queue: Queue) -> Resident:
    """The one that holds its message; or else its own model's, or a set that has that."""
    if not queue.model.hosts:
        return schedule.residents[queue.model.spec.name]
    idle = (r for r in schedule.having("idle") if r.held in (queue, None) and queue in r.model.queues)
    return min(idle, key=lambda r: (r.held is None, r.model is not queue.model))
