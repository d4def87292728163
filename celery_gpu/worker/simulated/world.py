"""Workers, their devices and their broker, put together."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...core.selection import Selection
from ...ledger import Ledger
from ...models.model import GpuModel
from ...runner.protocol import Kept, Sized
from ...scheduling import LaneSpec, QueueKey
from ..core.core import Core
from ..core.entry import Found
from ..core.events import Answer, Connected, Event, ReaderSaid, Reporter
from ..core.instructions import DropCopy, KeepCopy, LookUp, Record, RecordRead, StartLoad, StartRead
from ..core.ram_copy import RamCopy
from ..core.setup import Setup
from ..driver import Driver
from ..io.reservations import Reservations
from .broker import Broker, Connection
from .clock import Clock, Shared
from .devices import MemoryFolder, VirtualDevice
from .runners import Runner, Runners

_SILENT = logging.Logger("simulated", logging.CRITICAL)


class World:
    def __init__(self, lanes: Sequence[LaneSpec]) -> None:
        self.lanes, self.clock = lanes, Clock()
        self.broker = Broker(self.clock)
        self.models: dict[str, GpuModel[Any]] = {}
        self.load_seconds: dict[str, float] = {}
        self.upload_seconds: dict[str, float] = {}  # the part of that which is left for a model in RAM
        self.ram: VirtualDevice | None = None
        self.devices: list[VirtualDevice] = []
        self.workers: list[Worker] = []
        self.records: Counter[str] = Counter()
        self.pids = itertools.count(1 << 30)  # which no real process has

    def add_device(self, label: str, memory: int, context: int) -> VirtualDevice:
        clock = self.clock
        device = VirtualDevice(
            label, label, "simulated", memory, memory, context, "cpu", {},
            folder=MemoryFolder(label, clock), compute=Shared(clock), link=Shared(clock),
        )  # fmt: skip
        self.devices.append(device)
        return device

    def add_ram(self, budget: int) -> None:
        self.ram = self.add_device("RAM", 2 * budget + (1 << 30), 0)
        self.ram.default_budget, self.ram.is_gpu = budget, False
        self.devices.pop()

    def add_worker(self, devices: Sequence[VirtualDevice], *, alone: bool = True, **options: Any) -> Worker:
        """`alone` and `options` are those of `Setup`."""
        setup = Setup(
            f"worker{len(self.workers)}", self.lanes, Selection({lane.name for lane in self.lanes}),
            [(each, each.default_budget) for each in devices], self.models.get, list(self.models), _SILENT,
            ram=(self.ram, self.ram.default_budget) if self.ram else None, alone=alone, **options,
        )  # fmt: skip
        self.workers.append(Worker(self, setup, devices))
        return self.workers[-1]

    def new_runner(self, report: Reporter) -> Runner:
        return Runner(self.clock, report, next(self.pids))

    def seconds_to_load(self, instruction: StartLoad) -> float:
        name = instruction.resident.entry.name
        return (self.upload_seconds if all(instruction.copies) else self.load_seconds)[name]


class Worker:
    def __init__(self, world: World, setup: Setup, devices: Sequence[VirtualDevice]) -> None:
        self._clock = clock = world.clock
        self._alarm = math.inf
        self.core = Core(setup, clock.now)
        self.driver = driver = Driver(self.core, lambda: clock.now)
        self.connection = Connection(world.broker, clock, setup.hostname, self.report)
        self.runners = Runners(lambda: world.new_runner(self.report), world.seconds_to_load, self.report)
        ledgers = [Ledger(each.folder, each, None) for each in (*devices, world.ram) if each]
        reservations = Reservations(ledgers, clock.after, lambda: math.inf, self.report)
        driver.handlers |= self.connection.handlers | self.runners.handlers | reservations.handlers
        driver.handlers[LookUp] = lambda it: self.report(Answer(it, Found()))
        driver.handlers[Record] = lambda it: world.records.update([it.what])
        driver.handlers[RecordRead] = lambda _: world.records.update(["read"])
        driver.handlers[StartRead] = lambda it: self._read(it.copy, world)
        driver.handlers[KeepCopy] = lambda it: self.report(ReaderSaid(it.copy, Kept()))
        driver.handlers[DropCopy] = lambda _: None
        self.report(Connected())

    def _read(self, copy: RamCopy, world: World) -> None:
        seconds = world.load_seconds[copy.entry.name] - world.upload_seconds[copy.entry.name]
        self._clock.after(
            seconds, self.report, ReaderSaid(copy, Sized(copy.entry.size * copy.entry.count, []))
        )

    def report(self, event: Event) -> None:
        self.driver.report(event)
        self._wake_at(self._clock.now)

    def load(self, model: str, labels: Sequence[str]) -> None:
        """Begin a load that the core has not chosen."""
        self._turn()
        entry, devices = self.core.catalog.entries[model], [self.core.devices[each] for each in labels]
        if entry.takes_turns:
            self.core.loads.begin(entry, devices, entry.size_on(devices[0]), None, "")
        else:
            self.core.catalog.change(entry, asked_for=True)
        self._turn()

    def backdate(self, queue: QueueKey, seconds: float) -> None:
        """The queue has waited this long already."""
        self.connection.look()
        self.driver.settle()
        self.core.scheduler.backdate(queue, seconds)

    def _wake_at(self, moment: float) -> None:
        if moment < self._alarm:
            self._alarm = moment
            self._clock.at(moment, self._ring, moment)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._turn()

    def _turn(self) -> None:
        self._alarm = -math.inf  # what is reported meanwhile is seen in this turn
        wake_at = self.driver.turn()
        self._alarm = math.inf
        self._wake_at(wake_at)
