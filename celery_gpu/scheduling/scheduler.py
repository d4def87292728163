"""The policy's one door: the worker reports events, and asks what to do."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from . import peers
from .explain import explain
from .loading import LoadPlan, look_ahead, may_hold
from .running import next_run, preemption
from .specs import Decision, LaneSpec, ModelSpec, QueueKey, Run
from .state import LAST, RESCUE, Device, Model, Phase, Queue, Rank, Resident, State, Times
from .upkeep import expired, preload, warm

REFUSAL_PAUSE = 0.05
RETRY_PAUSE = 1.0  # before another load with no claim, when one has ended early
RESCUE_SHARE = 0.1  # of a device's time
SHORT_RUN = 0.01  # peers are not told of each run shorter than this
REPORT_EVERY = 1.0  # but hear this often how busy the device is


class Scheduler:
    """Sizes are bytes, and times are seconds on the caller's monotonic clock."""

    def __init__(self, lanes: Sequence[LaneSpec], *, binpack: bool = False) -> None:
        """With `binpack`, loads fill one device before the next, and nothing is warmed on spare ones."""
        self.summary_version = 0
        self._state = State(lanes, binpack)
        self._undeclared: dict[QueueKey, tuple[int, float]] = {}
        self._chosen: tuple[Device, Queue, Rank] | None = None  # a claim's new depth changes the rank
        self._reported_at, self._reported_running = -math.inf, False
        self._settled = False  # the last answer was None, and nothing has happened since

    # What there is

    def add_device(self, device: str, capacity: int, context: int) -> None:
        self._state.devices[device] = Device(device, capacity, context)
        self._changed()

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

    def set_device(
        self, device: str, *, outside: int, crowded: bool = False, closed: str = "", open_lanes: int = 0
    ) -> None:
        """`outside` is held by others, `crowded` means no RAM for a further runner, `closed` is a reason."""
        known, told = self._state.devices[device], (outside, crowded, closed, open_lanes)
        if (known.outside, known.crowded, known.closed, known.open_lanes) != told:
            known.outside, known.crowded, known.closed, known.open_lanes = told
            self._changed()

    def bar(self, device: str, model: str, reason: str) -> None:
        """Keep `model` from loading here, until called with no reason."""
        barred = self._state.devices[device].barred
        if barred.get(model, "") != reason:
            barred[model] = reason
            if not reason:
                del barred[model]
            self._changed()

    def declare(self, model: ModelSpec) -> None:
        state = self._state
        self._settled = False
        if known := state.models.get(model.name):
            known.spec = model
            state.least_sizes.clear()
            return
        family = state.families.setdefault(model.family, Times()) if model.family else Times()
        known = state.models[model.name] = Model(model, family)
        if model.preload:
            state.preloads[known] = None
        for lane in state.lane_index:
            if early := self._undeclared.pop(QueueKey(lane, model.name), None):
                self.set_depth(QueueKey(lane, model.name), *early)

    def resize(self, device: str, model: str, size: int) -> None:
        resident = self._state.devices[device].residents.get(model)
        if resident and resident.size != size:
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
        if queue.model not in state.models:
            since = self._undeclared.pop(queue, (0, now))[1]
            if depth:
                self._undeclared[queue] = (depth, since)
            return
        known = self._state.queue(queue)
        before, known.depth = known.depth, depth
        if depth == before:
            return
        self._settled = False
        if depth < before or not before:
            self._served(known, now)
        if depth > before:
            state.arrived(known.model, now)
            known.arrivals += depth - before

    def load_started(self, device: str, model: str, size: int, queue: QueueKey | None, now: float) -> None:
        state = self._state
        place, known = state.devices[device], state.models[model]
        resident = Resident(known, place, size, "loading", now, expected=state.load_time(known))
        place.residents[model] = resident
        known.copies.append(resident)
        state.preloads.pop(known, None)
        if queue:
            self._take(resident, self._state.queue(queue), now)
        self._changed()

    def load_finished(self, device: str, model: str, now: float) -> None:
        state = self._state
        if resident := self._resident(device, model, "loading"):
            took, known = now - resident.since, resident.model
            for times in (known.times, known.family, state.typical):
                times.load.add(took)
            known.aborts = 0
            state.load_pace.add(took / max(resident.size, 1))
            resident.phase, resident.since, resident.ready_at = "idle", now, now
            self._changed()

    def load_refused(self, model: str, now: float) -> None:
        """Another worker has just begun this load, or the ledger said no."""
        self._state.models[model].load_after = now + REFUSAL_PAUSE
        self._settled = False

    def evict_started(self, device: str, model: str, now: float) -> None:
        resident = self._state.devices[device].residents.get(model)
        if resident and resident.phase != "leaving":
            if resident.phase == "loading":
                resident.model.aborts += 1
                if not resident.queue:
                    resident.model.unclaimed_load_after = now + RETRY_PAUSE * min(resident.model.aborts, 30)
            self._release(resident, now)
            resident.phase, resident.since, resident.expected = "leaving", now, None
            resident.model.copies.remove(resident)
            self._changed()

    def gone(self, device: str, model: str, now: float) -> None:
        self.evict_started(device, model, now)
        if resident := self._state.devices[device].residents.pop(model, None):
            known = resident.model
            if known.spec.pin and known.spec.preload and all(r.device.peer for r in known.copies):
                self._state.preloads[known] = None
            self._changed()

    def run_started(
        self,
        device: str,
        queue: QueueKey,
        now: float,
        *,
        expected: float | None = None,
        preemptible: bool = False,
    ) -> None:
        known, resident = self._state.queue(queue), self._state.devices[device].residents[queue.model]
        self._tally(resident.device, now)
        self._take(resident, known, now)
        if expected is None or known.run_time.samples:
            expected = self._state.run_time(known)
        resident.phase, resident.since, resident.used = "running", now, True
        resident.expected, resident.preemptible = expected, preemptible
        self._ran(resident, now)

    def run_progress(self, device: str, queue: QueueKey, messages: int, seconds: float, now: float) -> None:
        """These messages finished, and took this much compute in all."""
        if messages > 0:
            known = self._state.queue(queue)
            each, model = seconds / messages, known.model
            for mean in (known.run_time, model.times.run, model.family.run, self._state.typical.run):
                mean.add(each)
            self._state.devices[device].runs_since_rescue += messages
            self._settled = False

    def run_waits(self, device: str, model: str, waits: bool) -> None:
        """Whether its task waits for another task, which may need this device."""
        resident = self._resident(device, model, "running")
        if resident and resident.waits != waits:
            resident.waits, self._settled = waits, False

    def run_finished(self, device: str, model: str, now: float) -> None:
        if resident := self._resident(device, model, "running"):
            self._release(resident, now)
            resident.phase, resident.since, resident.waits = "idle", now, False
            self._ran(resident, now)

    def run_dropped(self, device: str, queue: QueueKey, now: float) -> None:
        """A Run found nothing to start."""
        resident = self._resident(device, queue.model, "idle")
        if resident and resident.queue and resident.queue.key == queue:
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

    def may_continue(self, device: str, queue: QueueKey, now: float) -> bool:
        """Whether `queue`, which is running here, would be picked again now."""
        state, resident = self._state, self._resident(device, queue.model, "running")
        if (
            not resident
            or resident.device.closed
            or resident.rank[0] == RESCUE
            or not resident.model.spec.cache
        ):
            return False
        best = next_run(state, resident.device, look_ahead(state, resident.device, now), now, resident)
        return best is not None and best[0].key == queue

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

    def fits(self, model: str) -> bool:
        """Whether it could ever load on one of this worker's devices."""
        known = self._state.models.get(model)
        return known is not None and any(d.needs(known) <= d.capacity for d in self._state.devices.values())

    def _decide(self, now: float) -> Decision | None:
        state, quiet = self._state, []
        for device in state.devices.values():
            if eviction := expired(state, device, now):
                return eviction
            if device.closed and not device.open_lanes:
                continue
            # Loads are planned first, or the model that has to go would always be busy.
            load_plan = LoadPlan() if device.closed else look_ahead(state, device, now)
            plan = load_plan.plan
            if plan and not plan.room.blockers:
                self._chosen = (device, plan.queue, plan.rank)
                return plan.decision(now)
            if best := next_run(state, device, load_plan, now):
                self._chosen = (device, *best)
                return Run(device.name, best[0].key)
            if not plan and not device.closed:
                quiet.append(device)
        for device in state.devices.values():
            if not device.closed and (eviction := preemption(state, device, now)):
                return eviction
        for device in quiet:
            if load := preload(state, device, now) or warm(state, device, now):
                return load
        return None

    def _resident(self, device: str, model: str, phase: Phase) -> Resident | None:
        resident = self._state.devices[device].residents.get(model)
        return resident if resident and resident.phase == phase else None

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
        device, rank = resident.device, (float(queue.lane), math.inf)
        if self._chosen and self._chosen[:2] == (device, queue):
            rank = self._chosen[2]
        if rank[0] == RESCUE and resident.rank[0] != RESCUE:
            device.rescue_began, device.rescue_after = now, math.inf
        if resident.held is not queue:
            self._served(queue, now)
        resident.queue, resident.rank, self._chosen = queue, min(rank, resident.rank), None

    def _release(self, resident: Resident, now: float) -> None:
        device = resident.device
        self._tally(device, now)
        if resident.rank[0] == RESCUE:
            device.runs_since_rescue = 0
            device.rescue_after = device.rescue_began + (now - device.rescue_began) / RESCUE_SHARE
        resident.queue, resident.rank = None, LAST

    def _tally(self, device: Device, now: float) -> None:
        device.busy, device.busy_at = self._state.busy(device, now), now

    def _ran(self, resident: Resident, now: float) -> None:
        self._settled = False
        short = resident.expected is not None and resident.expected < SHORT_RUN
        if not short or self._reported_running or now > self._reported_at + REPORT_EVERY:
            self.summary_version += 1

    def _changed(self) -> None:
        self._settled = False
        self.summary_version += 1
