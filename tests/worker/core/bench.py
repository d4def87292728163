"""Whole worker cores in a simulated world, with faults to inject and checks after every event."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field, replace

from celery_gpu.core import headers
from celery_gpu.ledger import Ledger, Waiter
from celery_gpu.ledger.files import ENTRY, Busy
from celery_gpu.models.sets import combine
from celery_gpu.runner.protocol import End, Failure, LoadFailed, Report, Sleep
from celery_gpu.scheduling import LaneSpec, ModelSpec, QueueKey
from celery_gpu.simulation.replay import declared
from celery_gpu.units import GIB, MIB
from celery_gpu.worker.core import events
from celery_gpu.worker.core import instructions as told
from celery_gpu.worker.core.resident import Abort
from celery_gpu.worker.simulated.broker import Broker, Message
from celery_gpu.worker.simulated.runners import Runner
from celery_gpu.worker.simulated.world import World

LANES = [LaneSpec("realtime", 3), LaneSpec("interactive", 8), LaneSpec("batch", 20)]
FOREIGN = 1 << 29  # the pid of other programs' memory
CONTEXT = 512 * MIB
PATIENCE = 150.0  # of a task that waits for another


@dataclass(eq=False)
class Job(Message):
    does: str = ""  # "crash", "raise" or "overrun"
    child: Job | None = None  # a task that it sends and waits for
    borrows: int = 0  # memory for a direct call of another model
    limits: tuple = (None, None)
    revoked: bool = False
    void: bool = False  # its lease was lost, and another delivery stands for it
    runs: list = field(default_factory=list)  # shared by its deliveries

    def is_revoked(self):
        return self.revoked

    def is_lost(self):
        return self.void


class CountingBroker(Broker):
    def __init__(self, clock):
        super().__init__(clock)
        self.open = {}  # messages that have not ended
        self.ended = []

    def send(self, message):
        self.open[message] = None
        super().send(message)

    def put(self, message, *, first=False):
        if not getattr(message, "void", False):
            super().put(message, first=first)

    def end(self, message, outcome):
        if not getattr(message, "void", False):
            del self.open[message]  # so a second end is an error
            self.ended.append(message)
            super().end(message, outcome)


class FaultyRunner(Runner):
    def __init__(self, bench, *args):
        self.bench, self.lent = bench, []
        super().__init__(bench.clock, *args)

    def start(self, instruction, load_seconds):
        bench, parts = self.bench, instruction.resident.entry.parts
        self.weights = {
            part.name: bench.versions[copy] if copy else bench.weights[part.name]
            for part, copy in zip(parts, instruction.copies, strict=True)
        }
        super().start(instruction, load_seconds)

    def hold(self, size):
        super().hold(size)
        for device in self.devices:
            assert sum(device.held.values()) <= device.total, "a load took its device past its budget"

    def load(self, seconds):
        faults = self.bench.load_faults.get(self.resident.entry.name)
        match faults.pop() if faults else "":
            case "raise":
                self.say(LoadFailed(Failure.of(OSError("no such file"))))
            case "crash":
                self.end("signal 11")
            case "hang":
                pass
            case fault:
                super().load(seconds * (20 if fault == "slow" else 1))

    def run(self, call):
        job = call.jobs[0]
        for each in call.jobs:
            getattr(each, "runs", []).append(self._clock.now)
            each.weights = self.weights
        does = {getattr(each, "does", "") for each in call.jobs}
        if "crash" in does:
            self.end("signal 11")
        elif does & {"raise", "overrun"} and len(call.jobs) > 1:
            self.finish(call, [(End.RUN_ALONE, None, 0)] * len(call.jobs))
        elif "raise" in does:
            self.finish(call, [(End.RAISED, Failure.of(ValueError()), 0)])
        elif "overrun" in does and not self.resident.exclusive:
            self.finish(call, [(End.OUT_OF_MEMORY, Failure.of(MemoryError()), 0)])
        elif getattr(job, "child", None):
            child = replace(job.child, runs=[])
            self.bench.broker.send(child)
            self.wait(call, lambda: any(each.runs is child.runs for each in self.bench.broker.ended))
        elif getattr(job, "borrows", 0):
            self.borrow(call, job.borrows)
        else:
            super().run(call)

    def borrow(self, call, size):
        device = self.devices[0]
        inside = [share.id for share in self.resident.shares.values()]
        waiter = Waiter([Ledger(device.folder, device, None)], size, rank=0, label="direct", inside=inside)
        self.lent.append(waiter.cancel)

        def served():
            with contextlib.suppress(Busy):
                if made := waiter.try_reserve(0):
                    self._clock.after(0.1, made[0].release)
                return made

        self.wait(call, served, waiter.cancel, says=False)

    def wait(self, call, until, finally_=lambda: None, says=True):
        def look():
            if call not in self.running:
                finally_()
            elif until():
                del self.bench.blocked[call]
                Runner.run(self, call)
            elif self._clock.now > began + PATIENCE:
                self.bench.gave_up_waiting(self, call)
                finally_()
                Runner.run(self, call)
            else:
                self.later(min(1.0, 0.02 + (self._clock.now - began) / 10), look)

        began = self._clock.now
        self.bench.blocked[call] = self
        if says:
            self.say(Report(waits=True))
        look()

    def finish(self, call, outcomes):
        if call in self.running:
            super().finish(call, outcomes)

    def obey(self, message):
        if isinstance(message, Sleep):
            self.later(0.002, self.drop_model)
            return
        for call in [each for each in self.running if each.ticket == message.ticket and not message.soft]:
            self.finish(call, [(End.STOPPED, None, 0)] * len(call.jobs))

    def recall(self):
        return super().recall().union(*(each.handlers.recall(self.resident) for each in self.bench.workers))

    def end(self, reason):
        while self.lent:
            self.lent.pop()()
        super().end(reason)


class SlowHandlers:
    """Holds calls back from their runner, as a handler of `task_received` does on its thread."""

    def __init__(self, bench, worker):
        self._bench, self._worker, self.unsent = bench, worker, {}
        self._submit_now = worker.driver.handlers[told.Submit]
        worker.driver.handlers[told.Submit] = self._submit

    def _submit(self, question):
        def send():
            if self.unsent.get(question.resident) is question:
                del self.unsent[question.resident]
                self._submit_now(question)
                self._worker.report(events.Refresh())
            else:
                self._worker.report(events.Answer(question))

        assert question.resident not in self.unsent, "calls would pass those that have yet to be sent"
        if seconds := self._bench.handler_seconds():
            self.unsent[question.resident] = question
            self._bench.clock.after(seconds, send)
        else:
            self._submit_now(question)

    def calls(self, resident):
        return self.unsent[resident].calls if resident in self.unsent else []

    def recall(self, resident):
        calls = self.calls(resident)
        self.unsent.pop(resident, None)
        return {call.ticket for call in calls}


class Bench(World):
    def __init__(self, lanes=LANES):
        super().__init__(lanes)
        self.broker = CountingBroker(self.clock)
        self.load_faults = {}  # by model, what its next loads do
        self.blocked = {}  # calls that wait for a task or for memory
        self.events = 0
        self.handler_seconds = lambda: 0  # how long the next handler of `task_received` takes
        self.weights = Counter()  # by model, the version of its files
        self.versions = {}  # of what each copy in RAM has read
        self._overrun = set()  # devices whose budget has been lowered under their models

    # Setting up

    def device(self, gib):
        return self.add_device(f"GPU {len(self.devices)}", gib * GIB, CONTEXT)

    def model(self, name, gib, load=1.0, in_ram=False, **options):
        self.models[name] = replace(declared(ModelSpec(name, int(gib * GIB)), in_ram=in_ram), **options)
        self.load_seconds[name], self.upload_seconds[name] = load, load / 10

    def combine(self, *names):
        """The name of a set of these models."""
        model = combine(*(self.models[each] for each in names))
        for name in (model.name, *(f"{model.name}:{each}" for each in sorted(model.list_variants()))):
            self.models[name] = model
        for seconds in (self.load_seconds, self.upload_seconds):
            seconds[model.name] = sum(seconds[each] for each in names)
        return model.name

    def add_worker(self, devices, **options):
        worker = super().add_worker(devices, **options)
        carry_out = worker.driver.carry_out

        def checked(instructions):
            self.events += 1
            for instruction in instructions:
                self._check_promises(worker, instruction)
                carry_out([instruction])
            if not worker.driver._events:
                self._check_agreement(worker)

        worker.driver.carry_out, worker.handlers = checked, SlowHandlers(self, worker)
        worker.driver.handlers[told.Tell] = lambda it: worker.runners.of[it.resident].obey(it.message)
        return worker

    def new_runner(self, report):
        return FaultyRunner(self, report, next(self.pids))

    def send(self, queue, seconds=0.1, at=None, **options):
        job = Job(QueueKey(*queue.split(".")), seconds, **options)
        self.broker.send(job) if at is None else self.clock.at(at, self.broker.send, job)
        return job

    # Faults

    def runners(self):
        return [each for worker in self.workers for each in worker.runners.of.values() if not each.dying]

    def lose_lease(self, worker):
        worker.driver.settle()
        for job in reversed(list(held_by(worker))):
            if not job.void:
                again = replace(job, marks={**job.marks, headers.WORKERS_LOST: 1})
                job.void, self.broker.open[again] = True, self.broker.open.pop(job)
                self.broker.put(again, first=True)
        worker.report(events.Disconnected(lease_lost=True))
        self.clock.after(0.3, worker.report, events.Connected())

    def take_memory(self, device, size, seconds):
        """Another program takes what nobody has reserved."""

        def give_back():
            device.held[FOREIGN] -= taken

        with contextlib.suppress(Busy):
            taken = max(0, min(size, Ledger(device.folder, device, None).usage().room))
            device.held[FOREIGN] = device.held.get(FOREIGN, 0) + taken
            self.clock.after(seconds, give_back)

    def lock_ledger(self, device, seconds):
        def locked(*, wait=True):
            if not wait and self.clock.now < until:
                raise Busy
            return contextlib.nullcontext()

        until, device.folder.locked = self.clock.now + seconds, locked

    def revoke(self, job):
        job.revoked = True
        for worker in self.workers:
            worker.report(events.Terminate(job, 15, soft=False))

    def steer(self, worker, command, *args):
        worker.report(events.Refresh())
        worker.driver.settle()
        answer = getattr(worker.core.controls, command)(*args)
        worker.report(events.Refresh())  # a real worker decides after each command
        return answer

    def reload(self, worker, model):
        """With new files."""
        for part in worker.core.catalog.get(model).parts:
            self.weights[part.name] += 1
        self.steer(worker, "reload", model)
        return worker.core.reloads.pending[-1][0]

    # Running

    def run(self, until=None, limit=20_000.0):
        until = until or (lambda: not self.broker.unfinished)
        while not until():
            assert self.clock.step() and self.clock.now < limit, f"work never ended: {self.reasons()}"

    def reasons(self):
        waiting = {job.key for job in self.broker.open}
        return [worker.core.reasons(waiting) for worker in self.workers]

    def stop(self):
        """After which nothing may be left behind."""
        for worker in self.workers:
            worker.report(events.Stop(abort=False))
        self.clock.run_until(self.clock.now + 1)
        self.run(lambda: not any(each.core.residents or each.core.reloads.pending for each in self.workers))
        for device in filter(None, (*self.devices, self.ram)):
            usage = Ledger(device.folder, device, None).usage()
            assert (usage.entries, usage.waiters, device.held.keys() - {FOREIGN}) == ([], [], set())

    # Checks

    def gave_up_waiting(self, runner, call):
        """That is right only where the tasks that wait leave no room for what they wait for."""
        job, waiting = call.jobs[0], {each for it, each in self.blocked.items() if it in each.running}
        needs = job.borrows or self.models[job.child.key.model].vram + CONTEXT
        for device in runner.devices[:1] if job.borrows else self.devices:
            held = sum(each.resident.reserved for each in waiting if device in each.devices)
            if held + needs <= device.total and self.clock.now > self._last_gave_up + PATIENCE:
                raise AssertionError(f"deadlock: {job.key} on {device.label}: {self.reasons()}")
        self._last_gave_up = self.clock.now
        del self.blocked[call]

    _last_gave_up = -math.inf

    def _check_promises(self, worker, instruction):
        match instruction:
            case told.StartRead(copy):
                self.versions[copy] = self.weights[copy.entry.name]
            case told.StartLoad(resident):
                assert resident.shares.keys() == set(resident.devices), "a load began with no reservation"
                assert resident.reserved >= resident.entry.size_on(resident.device)
            case told.Signal(resident, "stop"):
                assert not worker.runners.of[resident].running, "a model in use was evicted"
            case told.Signal(resident, "kill") if resident.abort is Abort.PREEMPTED:
                jobs = (job for call in resident.calls.values() for job in call.jobs)
                assert all(job.task.preemptible for job in jobs), "a model in use was evicted"
                assert not (resident.calls and resident.entry.pin)
            case told.Submit(resident, calls):
                assert resident.phase == "running"
                assert not any(each.drained for each in resident.devices), "a drained device took a task"
                assert len({call.jobs[0].key.model for call in resident.calls.values()}) == 1
                needed = calls[0].jobs[0].key.model.partition(":")[0].split("+")
                assert set(needed) <= set(resident.entry.model.name.split("+")), (
                    "a task ran without its model"
                )

    def _check_agreement(self, worker):
        """Between the core, the ledger, the runners and the broker."""
        core, runners = worker.core, worker.runners.of
        for device in (each.device for each in core.devices.values()):
            entries = {each["id"]: each for each in device.folder.records(ENTRY)}
            assert sum(each["size"] for each in entries.values()) <= device.total
            for resident in core.residents.on(state := core.devices[device.label]):
                entry = entries[resident.shares[state].id]
                assert entry["size"] >= resident.reserved
                assert entry["pid"] == (resident.pid if resident.has_runner else 0)
        for resident in core.residents:
            runner = runners.get(resident)
            assert resident.has_runner == bool(runner and runner.alive)
            assert set(resident.calls.values()) == (
                {*runner.waiting, *runner.running, *worker.handlers.calls(resident)}
                if resident.has_runner
                else set()
            )
            assert resident.phase == "evicting" or (resident.phase == "running") == bool(resident.calls)
            assert resident.reusable or resident.schedule.residents[resident.name] is resident
        assert all(resident.phase != "gone" for resident, runner in runners.items() if runner.alive)
        if not any(each.driver._events for each in self.workers):
            held = [job for each in self.workers for job in held_by(each) if not getattr(job, "void", False)]
            queued = sum(map(len, self.broker.queues.values()))
            assert len(set(held)) == len(held) == len(self.broker.open) - queued, "a task was lost or doubled"


def held_by(worker):
    yield from worker.core.shortages.undecided
    for resident in worker.core.residents:
        yield from [resident.claimed] if resident.claimed else []
        yield from (job for call in resident.calls.values() for job in call.jobs)
