"""When a waiting task will start: the worker's present state, played out on a simulated one.

Later arrivals are unknown, and so is when other processes will give memory back.
"""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...hosting import Traits
from ...scheduling import QueueKey
from ..core.core import Core
from ..core.entry import ModelEntry
from ..simulated.broker import Message
from ..simulated.world import World

_MOST_QUEUES = 16
_MOST_MESSAGES = 128  # shared among the queues; beyond that, each stands for several tasks
_GUESSES = (0.5, 3.0)  # for times that were never measured. If the answer depends on which, there is none
_CLOSE = 0.1
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class _Copy:
    model: str
    devices: list[str]
    loading_for: float | None
    ready_for: float
    work: list[
        tuple[QueueKey, float | None]
    ]  # its claimed and running tasks, with the time that each has left


class Forecast:
    def __init__(self, core: Core, tasks: Mapping[str, Any], key: QueueKey, ahead: int) -> None:
        catalog, queues, now = core.catalog, core.queues, core.now
        self._key, self._ahead, self._setup = key, ahead, replace(core.setup, names=())
        entry = catalog.of(key)
        assert entry
        self._devices = [
            (each.device, each.usage.room + sum(it.reserved for it in core.residents.on(each)))
            for each in catalog.devices_for(entry)
            if not core.availability.closed(each)[0]
        ]
        labels = {device.label for device, _ in self._devices}
        residents = [
            each
            for each in core.residents
            if each.staying and labels >= {on.label for on in each.devices}
            if each.name == each.entry.name  # not a second copy, in a reload
        ]
        runnable = (
            each for each in queues.depths if each != key and queues.available(each) and catalog.of(each)
        )
        others = heapq.nsmallest(_MOST_QUEUES, runnable, key=queues.urgency)
        # By queue, longest waiting first: the tasks that are this worker's share, and their wait so far.
        self._queues = {
            each: (queues.available(each) / (1 + core.peers.able(each)), now - queues.served_at[each])
            for each in sorted([key, *others], key=queues.served_at.__getitem__)
        }
        entries = [
            *filter(None, map(catalog.of, self._queues)),
            *(each.entry for each in residents),
        ]
        entries += [part for each in entries for part in each.parts]
        self._models = {name: _plain(each) for each in entries for name in (each.name, *each.names)}
        self._loads = {each.name: _seconds_to_load(core, each) for each in entries}
        self._runs = {
            name: _seconds_a_task(_run_times(core, each), tasks)
            for each in entries
            for name in (each.name, *each.names)
        }
        for times in (self._loads, self._runs):  # a variant that has not been timed is like the others
            of_family = {name.partition(":")[0]: seconds for name, seconds in times.items() if seconds}
            times.update({name: of_family.get(name.partition(":")[0]) for name in times if not times[name]})
        for queue in self._queues:  # a model's tasks may differ a lot, so go by the last one from each queue
            name = getattr(core.runs.heads.get(queue), "name", "")
            if (entry := catalog.of(queue)) and (seconds := _run_times(core, entry).get(name)):
                self._runs[queue.model] = _seconds_a_task({name: seconds}, tasks)
        self._copies = []
        for each in residents:
            left = ((call.jobs[0].key, core.paces.time_left(call, now)) for call in each.calls.values())
            work = [(queue, seconds if seconds < math.inf else None) for queue, seconds in left]
            work += [(each.claimed.key, self._runs[each.entry.name])] if each.claimed else []
            loading_for = None if each.ready else now - each.since
            self._copies.append(
                _Copy(each.name, [on.label for on in each.devices], loading_for, now - each.ready_at, work)
            )

    def play(self) -> tuple[float | None, float | None]:
        """The seconds until the queue's first task starts, and the tasks a second from then on."""
        if not self._devices:
            return None, None
        (first, last), other = (self._play(guess) for guess in _GUESSES)
        spread = _CLOSE * min(last, other[1]) + 0.01 if last < math.inf else 0.01
        if not abs(first - other[0]) <= spread:
            return None, None
        if not abs(last - other[1]) <= spread:
            return first, None
        if self._ahead:
            return first, self._ahead / max(last - first, 1e-6)
        run = self._runs[self._key.model]
        return first, run and self._models[self._key.model].concurrency / run

    def _play(self, guess: float) -> tuple[float, float]:
        """When the queue's first task starts, and when the one in question does."""
        world, loads = World(self._setup.lanes), {name: each or guess for name, each in self._loads.items()}
        world.models, world.load_seconds, clock = self._models, loads, world.clock
        devices = [world.add_device(each.label, max(0, room), each.context) for each, room in self._devices]
        worker = world.add_worker(devices, binpack=self._setup.binpack)
        for copy in sorted(self._copies, key=lambda each: each.loading_for is not None):
            usual = loads[copy.model]
            left = usual - (copy.loading_for or 0.0)
            loads[copy.model] = max(0.0, left) if left > -0.5 * usual - 0.05 else guess
            worker.load(copy.model, copy.devices)
            loads[copy.model] = usual
            while copy.loading_for is None and worker.core.residents.having("loading") and clock.step():
                pass
        began = clock.now
        ages = {(each.model, each.devices[0]): each.ready_for for each in self._copies}
        for resident in worker.core.residents.having("idle"):
            resident.ready_at = began - ages.get((resident.name, resident.device.label), 0.0)
        for queue, seconds in (each for copy in self._copies for each in copy.work):
            world.broker.send(Message(queue, guess if seconds is None else seconds))
        clock.run_until(began + 0.005)  # they start before what waits
        for queue, (depth, waited) in self._queues.items():
            run = self._runs[queue.model] or guess
            tasks = self._ahead if queue == self._key else depth
            count = min(
                math.ceil(tasks),
                max(_MOST_MESSAGES // len(self._queues), self._models[queue.model].concurrency),
            )
            messages = [Message(queue, run * tasks / count) for _ in range(count)]
            if queue == self._key:
                watched = messages = [*messages, Message(queue, run)]
            for message in messages:
                world.broker.send(message)
            worker.backdate(queue, waited)
        for _ in range(_MOST_STEPS):
            if watched[-1].started < math.inf or not clock.step():
                break
        return watched[0].started - began, watched[-1].started - began


def _run_times(core: Core, entry: ModelEntry) -> dict[str, float]:
    """Its tasks may have run only in a set."""
    own = core.catalog.known(entry).runs
    return own or next((core.catalog.known(each.entry).runs for each in core.residents.holding(entry)), {})


def _seconds_to_load(core: Core, entry: ModelEntry) -> float | None:
    """From where its models are now."""
    load, ram, waits = core.catalog.known(entry).load, core.ram, [0.0]
    for part in entry.parts:
        if part.model.in_ram and ram.device and not (part in ram.plain or ram.of(part)):
            if not (read := ram.read_seconds(part)):
                return None
            waits.append(read - (core.now - copy.since if (copy := ram.copies.get(part)) else 0))
    return load + max(waits) if load else None


def _plain(entry: ModelEntry) -> Any:
    """Its model at the size that it has now, with nothing to look up."""
    return replace(
        entry.model, name=entry.name, variants=() if entry.model.switch else None,
        vram=entry.size, gpus=entry.count, auto=False,
        pin=entry.pin, preload=False, keep_alive=math.inf, concurrency=entry.concurrency,
        cpu_fallback=None, where=(), files="", traits=Traits(remote=entry.model.traits.remote),
    )  # fmt: skip


def _seconds_a_task(runs: Mapping[str, float], tasks: Mapping[str, Any]) -> float | None:
    """Tasks that wait make full batches."""
    times = [
        seconds / (getattr(getattr(tasks.get(name), "gpu", None), "batch_size", None) or 1)
        for name, seconds in runs.items()
        if seconds > 0
    ]
    return sum(times) / len(times) if times else None
