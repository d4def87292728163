"""What the policy knows: models, queues, devices and residents, its own and its peers'."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..units import GIB
from .specs import LaneSpec, ModelSpec, QueueKey

type Phase = Literal["loading", "idle", "running", "evicting", "asleep", "gone"]
type Rank = tuple[float, float]  # a place among the lanes, then starving since when; lower goes first

RESCUE = -1.0  # the place of a starving queue whose turn has come
LAST: Rank = (math.inf, math.inf)
RUNS_PER_RESCUE = 10
STALLED = 3.0  # a load that has taken this many times as long as expected
RECENT_MODELS = 32
LANE_WEIGHT = 3.0  # a second's wait counts this many times more than in the lane below
DEMAND_LOADS, DEMAND_RUNS = 80.0, 640.0  # arrivals are remembered for this many typical loads, or runs
BUSY_HORIZON = 10.0  # how long a device's activity is remembered, in typical load times


@dataclass(slots=True)
class Mean:
    """A mean that follows recent samples. It is 0 until there is one."""

    value: float = 0.0
    samples: int = 0

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) / min(self.samples, 8)


@dataclass(slots=True)
class Times:
    load: Mean = field(default_factory=Mean)
    run: Mean = field(default_factory=Mean)


@dataclass(eq=False, slots=True)
class Model:
    spec: ModelSpec
    family: Times
    times: Times = field(default_factory=Times)
    queues: list[Queue] = field(default_factory=list)  # with those of its guests
    copies: list[Resident] = field(default_factory=list)  # on any worker, unless leaving; also loaded hosts
    guests: list[Model] = field(default_factory=list)  # of a set: each model, or set, that it has all of
    hosts: list[Model] = field(default_factory=list)  # the reverse
    wanted_at: float = -math.inf  # the latest arrival
    gap: Mean = field(default_factory=Mean)  # between arrivals
    read_time: float = 0.0
    aborts: int = 0  # loads that ended early since one last finished
    unbarred_at: float = -math.inf  # as when it has been read into RAM
    load_after: float = -math.inf
    unclaimed_load_after: float = -math.inf

    @property
    def usual(self) -> Queue | None:
        """The queue that most of its recent tasks came through."""
        if len(self.queues) == 1:
            return self.queues[0]
        return max(self.queues, key=lambda queue: (queue.arrivals, -queue.lane), default=None)


@dataclass(eq=False, slots=True)
class Queue:
    key: QueueKey
    lane: int
    model: Model
    starve_after: float
    weight: float
    depth: int = 0
    since: float = 0.0  # non-empty and unserved since
    arrivals: float = 0.0  # a fading count, as of the model's `wanted_at`
    run_time: Mean = field(default_factory=Mean)

    @property
    def passed_over_since(self) -> float:
        """A wait for something that no device could help with says nothing against any of them."""
        return max(self.since, self.model.unbarred_at)


@dataclass(eq=False, slots=True)
class Resident:
    """Only `Scheduler.move` changes its phase."""

    model: Model
    schedule: Schedule
    size: int  # on each of its devices
    phase: Phase = "loading"
    since: float = 0.0  # when this phase began
    expected: float | None = None  # how long this load or run should take
    fallback: bool = False  # on the CPU in place of a GPU, so it is no copy and its times say nothing
    ready_at: float = -math.inf
    load_seconds: float = 0.0
    queue: Queue | None = None  # what it runs, or holds a message of
    rank: Rank = LAST  # that queue's, when it was chosen
    preemptible: bool = False
    used: bool = False
    waits: bool = False  # its task waits for another task

    @property
    def name(self) -> str:
        return self.model.spec.name

    @property
    def pinned(self) -> bool:
        return self.model.spec.pin and not self.fallback

    @property
    def takes_turns(self) -> bool:
        return isinstance(self.schedule, Device)

    @property
    def copy_of(self) -> list[Model]:
        """A set's guests don't count on a load that may never end, or on a task that may wait for theirs."""
        if self.fallback or self.phase in ("evicting", "asleep", "gone"):
            return []
        return [self.model] if self.phase == "loading" or self.waits else [self.model, *self.model.guests]

    @property
    def held(self) -> Queue | None:
        return None if self.phase == "running" else self.queue

    def time_left(self, now: float) -> float:
        """Of its load or run. What is overdue, or unknown, is taken to last as long again."""
        return abs((self.expected or 0.0) - (now - self.since))


@dataclass(eq=False, slots=True)
class Schedule:
    """Residents that take turns. One that runs beside its devices' other work has a schedule to itself."""

    name: str
    peer: str = ""  # the worker that drives it, if not this one
    serves: Callable[[QueueKey], bool] | None = None
    closed: str = ""
    open_lanes: int = 0  # how many of the top lanes may still run while it is closed
    residents: dict[str, Resident] = field(default_factory=dict)
    busy: float = 0.0  # the share of time it had lately spent computing, as of `busy_at`
    busy_at: float = -math.inf
    runs_since_rescue: int = RUNS_PER_RESCUE
    rescue_began: float = 0.0
    rescue_after: float = -math.inf

    def having(self, phase: Phase) -> list[Resident]:
        return [r for r in self.residents.values() if r.phase == phase]

    def takes(self, queue: Queue) -> bool:
        return not self.closed and (self.serves is None or self.serves(queue.key))

    @property
    def is_free(self) -> bool:
        """It runs no task, and holds none."""
        return not any(r.queue and not r.waits for r in self.residents.values())

    def time_left(self, now: float) -> float:
        return sum([r.time_left(now) for r in self.residents.values() if r.phase == "running"])


@dataclass(eq=False, slots=True, kw_only=True)
class Device(Schedule):
    """A device's schedule, and its memory."""

    capacity: int
    context: int
    outside: int = 0  # held by anything that is not in its schedule
    crowded: str = ""  # why a further resident needs another to leave, whatever their sizes
    barred: dict[str, str] = field(default_factory=dict)
    warm_after: float = -math.inf
    warmed_for: int = -1  # the state's `news` when warming was last considered

    def needs(self, model: Model) -> int:
        return model.spec.size + self.context

    @property
    def free(self) -> int:
        return self.capacity - self.outside - sum([r.size for r in self.residents.values()])

    @property
    def pinned(self) -> list[Resident]:
        return [r for r in self.residents.values() if r.model.spec.pin and r.phase != "evicting"]

    @property
    def reach(self) -> int:
        """The room there would be with everything evicted that ever may be."""
        pinned = self.pinned
        if any(r.model.spec.exclusive for r in pinned):
            return 0
        return self.capacity - self.outside - sum([r.size for r in pinned])


class State:
    def __init__(self, lanes: Sequence[LaneSpec], binpack: bool = False) -> None:
        self.lanes, self.binpack = list(lanes), binpack
        self.lane_index = {lane.name: index for index, lane in enumerate(lanes)}
        self.devices: dict[str, Device] = {}
        self.schedules: dict[Schedule, None] = {}  # of the residents that take no turns
        self.peers: dict[str, list[Device]] = {}
        self.models: dict[str, Model] = {}
        self.families: dict[str, Times] = {}
        self.queues: dict[QueueKey, Queue] = {}
        # Dicts serve as ordered sets.
        self.waiting: list[dict[Queue, None]] = [{} for _ in lanes]  # by lane, longest unserved first
        self.least_sizes: dict[int, int] = {}  # by lane; dropped whenever one may have changed
        self.recent: dict[Model, None] = {}  # the models most lately asked for, latest last
        self.preloads: dict[Model, None] = {}
        self.typical = Times()
        self.load_seconds, self.load_size = Mean(), Mean()
        self.wake = math.inf
        self.news = 0  # grows with events, but not with time alone

    def queue(self, key: QueueKey) -> Queue:
        queue = self.queues.get(key)
        if queue is None:
            lane, model = self.lane_index[key.lane], self.models[key.model]
            weight = LANE_WEIGHT ** (len(self.lanes) - 1 - lane)
            queue = self.queues[key] = Queue(key, lane, model, self.lanes[lane].starve_after, weight)
            for each in (model, *model.hosts):
                each.queues.append(queue)
        return queue

    def least_size(self, lane: int) -> int:
        """Of the models that wait in this lane."""
        if lane not in self.least_sizes:
            self.least_sizes[lane] = min([queue.model.spec.size for queue in self.waiting[lane]])
        return self.least_sizes[lane]

    def reached(self, moment: float, now: float) -> bool:
        """Whether `moment` has come. If not, the policy is asked again when it does."""
        if now < moment < self.wake:
            self.wake = moment
        return now >= moment

    def arrived(self, model: Model, now: float) -> None:
        """Bring its arrival counts up to `now`, before adding to them."""
        fade = math.exp((model.wanted_at - now) / self.horizon)
        for queue in model.queues:
            if queue.model is model:
                queue.arrivals *= fade
        if model.wanted_at > -math.inf:
            model.gap.add(now - model.wanted_at)
        model.wanted_at = now
        self.recent.pop(model, None)
        self.recent[model] = None
        if len(self.recent) > RECENT_MODELS:
            del self.recent[next(iter(self.recent))]

    # Estimates

    def load_time(self, model: Model) -> float:
        measured = model.times.load.value or model.family.load.value
        return model.read_time + (measured or max(0.05, model.spec.size * self._load_pace))

    @property
    def _load_pace(self) -> float:
        """Seconds a byte. A ratio of means, since a tiny model's load is all overhead."""
        return self.load_seconds.value / self.load_size.value if self.load_size.value else 1 / GIB

    def run_time(self, queue: Queue) -> float | None:
        for mean in (queue.run_time, queue.model.times.run, queue.model.family.run):
            if mean.samples:
                return mean.value
        return None

    def run_guess(self, queue: Queue) -> float:
        known = self.run_time(queue)
        if known is not None and queue.model.times.run.samples == 1:  # one run may be unusually short
            return max(known, self.typical.run.value)
        return self.typical.run.value if known is None else known

    @property
    def beat(self) -> float:
        """The policy's unit of time: a typical load. So it acts alike at any time scale."""
        return self.typical.load.value or 1.0

    @property
    def horizon(self) -> float:
        """Loads from RAM are so short that counting only those would leave too few arrivals to go by."""
        loads, runs = DEMAND_LOADS * self.beat, DEMAND_RUNS * self.typical.run.value
        return loads if loads > runs else runs

    def demand(self, model: Model, now: float, lane: float = math.inf) -> float:
        """Arrivals a second lately, in `lane` and those above it."""
        arrivals, horizon = 0.0, self.horizon
        for queue in model.queues:
            if queue.lane <= lane:
                arrivals += queue.arrivals
        return arrivals and arrivals * math.exp((model.wanted_at - now) / horizon) / horizon

    def busy(self, device: Schedule, now: float) -> float:
        """The share of its time that it has lately spent computing."""
        target = 0.0
        for resident in device.residents.values():
            if resident.phase == "running":
                target = 1.0
        return target + (device.busy - target) * math.exp((device.busy_at - now) / (BUSY_HORIZON * self.beat))

    def stalled(self, resident: Resident, now: float) -> bool:
        """Whether a load is so late that it must be waiting for something else than the device's link."""
        usual = max(resident.expected or 0.0, self.beat)
        return resident.phase == "loading" and self.reached(resident.since + STALLED * usual, now)

    def stands_in(self, resident: Resident, model: Model, now: float) -> bool:
        """Whether it is a set that runs `model`'s tasks, or soon will. A waiting task may wait for them."""
        return model in resident.model.guests and not (
            resident.phase == "evicting" or resident.waits or self.stalled(resident, now)
        )

    # Order

    def admits(self, device: Schedule, queue: Queue, now: float, but: Resident | None = None) -> bool:
        """One task at a time, except that a higher lane starts beside lower ones.

        A task gives up its turn when it waits for another, which it may do unseen. So it also does once
        it has kept a queue waiting for all of that queue's `starve_after`.
        """
        if device.closed and queue.lane >= device.open_lanes:
            return False
        for r in device.residents.values():
            in_the_way = r.phase == "running" and r is not but and r.queue and r.queue.lane <= queue.lane
            if in_the_way and not (
                r.waits or self.reached(max(r.since, queue.since) + queue.starve_after, now)
            ):
                return False
        return True

    def rank(self, device: Schedule, queue: Queue, now: float, since: float | None = None) -> Rank:
        since = queue.since if since is None else since
        if not self.reached(since + queue.starve_after, now):
            return (queue.lane, math.inf)
        due = device.runs_since_rescue >= RUNS_PER_RESCUE and self.reached(device.rescue_after, now)
        return (RESCUE if due else queue.lane - 0.5, since)


def starving(rank: Rank) -> bool:
    return rank[1] < math.inf
