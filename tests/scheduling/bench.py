"""A scheduler driven by hand. Sizes are in GiB, and a context costs nothing."""

from celery_gpu.scheduling import Evict, LaneSpec, Load, ModelSpec, QueueKey, Resident, Run, Scheduler
from celery_gpu.units import GIB

LANES = [LaneSpec("realtime", 30), LaneSpec("interactive", 120), LaneSpec("batch", 600)]


def key(name):
    return QueueKey(*name.split("."))


class Bench:
    def __init__(self, *cards, **models):
        self.scheduler = Scheduler(LANES)
        self.now = 0.0
        self.models = {}
        self.depths = {}
        self.devices = {
            f"GPU {index}": self.scheduler.add_device(f"GPU {index}", card * GIB, 0)
            for index, card in enumerate(cards)
        }
        for name, size in models.items():
            self.declare(name, size)

    def declare(self, name, size, **options):
        self.models[name] = self.scheduler.declare(ModelSpec(name, size * GIB, **options))

    def resident(self, model, device="GPU 0"):
        return self.devices[device].residents[model]

    def move(self, model, *phases, device="GPU 0"):
        resident = self.resident(model, device)
        for phase in phases:
            self.scheduler.move(resident, phase, self.now)

    def remove(self, model, device="GPU 0"):
        self.move(model, "evicting", "gone", device=device)

    def send(self, queue, count=1):
        self.depths[queue] = self.depths.get(queue, 0) + count
        self.scheduler.set_depth(key(queue), self.depths[queue], self.now)

    def place(self, *models, device="GPU 0", takes=10):
        """Load these, and leave them idle for longer than that took."""
        for model in models:
            known = self.models[model]
            self.scheduler.add(Resident(known, self.devices[device], known.spec.size), None, self.now)
            self.now += takes
            self.move(model, "idle", device=device)
        self.now += takes

    def start(self, queue, device="GPU 0", **options):
        self.send(queue)
        self.send(queue, -1)
        self.scheduler.run_started(self.resident(key(queue).model, device), key(queue), self.now, **options)

    def finish(self, queue, device="GPU 0", takes=1):
        self.now += takes
        self.scheduler.run_progress(self.resident(key(queue).model, device), key(queue), 1, takes)
        self.move(key(queue).model, "idle", device=device)

    def use(self, queue, times=1, device="GPU 0", takes=1):
        for _ in range(times):
            self.start(queue, device)
            self.finish(queue, device, takes)

    def decide(self):
        return self.scheduler.decide(self.now)

    def begin_load(self):
        load = self.decide()
        if load.queue:
            self.send(".".join(load.queue), -1)
        for victim in load.evict:
            self.remove(victim.name, load.device)
        self.scheduler.add(
            Resident(self.models[load.model], self.devices[load.device], load.size), load.queue, self.now
        )
        return load

    def next(self):
        """The next decision, in brief."""
        match self.decide():
            case Run(queue=queue):
                return f"run {queue.lane}.{queue.model}"
            case Load(model=model, evict=victims):
                return f"load {model}" + "".join(
                    f" -{victim}" for victim in sorted(each.name for each in victims)
                )
            case Evict(resident):
                return f"evict {resident.name}"
        return "wait"

    def why(self, queue):
        return self.scheduler.explain(self.now)[key(queue)]

    def hear(self, other, **options):
        self.scheduler.set_peer("peer", other.scheduler.summary(other.now), self.now, **options)
