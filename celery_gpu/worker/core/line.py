"""This worker in the ledger's line, where it waits for memory that the scheduler can't simply take."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ...ledger import WaiterRecord
from ...scheduling import QueueKey, Scheduler
from .availability import Availability
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .fallback import Fallback
from .instructions import LeaveLine, Release, Terms, Turn, Wait
from .loads import Loads
from .outbox import Outbox
from .peers import Peers
from .queues import Queues
from .readings import Readings, pause_after
from .resident import Share
from .residents import Residents

type Purpose = Literal["tasks", "fallback", "trial"]
type Granted = Callable[[int, dict[DeviceState, Share]], None]

_EVERY = 0.05
_MOST_WAITS = 8
_LEAST_TO_MEASURE = 1 << 30


@dataclass(eq=False)
class Waiting:
    entry: ModelEntry
    purpose: Purpose
    since: float
    due_at: float = 0.0  # when to ask again, if nothing changes here
    key: QueueKey | None = None
    place: WaiterRecord | None = None  # which it keeps while its terms or its candidates change
    reason: str = ""  # empty while no device would take it
    asking: bool = False


class Line:
    def __init__(
        self, out: Outbox, alone: bool, scheduler: Scheduler, catalog: Catalog, queues: Queues,
        residents: Residents, readings: Readings, peers: Peers, availability: Availability,
        fallback: Fallback, loads: Loads,
    ) -> None:  # fmt: skip
        self.waits: dict[tuple[ModelEntry, Purpose], Waiting] = {}
        self._trials: dict[ModelEntry, Granted] = {}
        self.due_at = 0.0
        self._out, self._alone, self._catalog, self._queues = out, alone, catalog, queues
        self._residents, self._readings, self._peers = residents, readings, peers
        self._availability, self._fallback, self._loads = availability, fallback, loads
        self._scheduler = scheduler
        self._seen: object = None
        self._fills = 0

    def poll(self) -> None:
        queues, catalog = self._queues, self._catalog
        now, seen = self._out.now, (self._residents.version, queues.version, catalog.changes)
        changed = seen != self._seen
        if not changed and queues.fills == self._fills and now < self.due_at:
            return
        self._seen, self._fills = seen, queues.fills
        self._fallback.tell_scheduler()
        shared = self._is_shared()
        keys = [key for name in catalog.in_line for key in queues.of(name) if queues.available(key)]
        wanted = self._wanted(sorted(keys, key=queues.urgency), shared)
        watching = wanted or keys or (queues.depths and (shared or not self._alone))
        self.due_at = now + _EVERY if watching else math.inf
        for which in [each for each in self.waits if each not in wanted]:
            self._out.give(LeaveLine(self.waits.pop(which)))
        for which, key in sorted(wanted.items(), key=lambda each: queues.rank(each[1])):
            wait = self.waits.setdefault(which, Waiting(*which, now))
            if changed or key != wait.key:
                wait.key, wait.due_at = key, now
            if not wait.asking and now >= wait.due_at:
                wait.due_at = now + pause_after(now - wait.since)
                self._ask(wait)

    def ask_for_trial(self, entry: ModelEntry, granted: Granted) -> None:
        """Memory in which to try its new weights. `granted` gets the size and the shares."""
        self._trials[entry], self.due_at = granted, 0.0

    def cancel_trial(self, entry: ModelEntry) -> None:
        self._trials.pop(entry, None)
        if wait := self.waits.pop((entry, "trial"), None):
            self._out.give(LeaveLine(wait))

    def leave(self, entry: ModelEntry | None = None) -> None:
        """Without a model, every wait ends."""
        for which in [each for each in self.waits if not entry or each == (entry, "tasks")]:
            self._out.give(LeaveLine(self.waits.pop(which)))
        self.due_at = 0.0

    def must_join(self, entry: ModelEntry, device: DeviceState, key: QueueKey | None) -> bool:
        """Whether a load for `key` would pass someone in the line, or needs others to leave the device."""
        own, rank = self.waits.get((entry, "tasks")), self._queues.rank(key)
        ahead = (place for place in device.usage.waiters if not place.stalled and place.rank <= rank)
        if any(not own or not own.place or place.order < own.place.order for place in ahead):
            return True
        scheduled = self._readings.scheduled_shares(device)
        others = (each for each in device.usage.entries if each.id not in scheduled)
        return entry.exclusive and any(each.size and not each.pinned for each in others)

    def _is_shared(self) -> bool:
        """Whether anything but this worker's own schedule has a say in its devices."""
        own = {
            wait.place.id
            for wait in self.waits.values()
            if wait.place and wait.purpose != "trial" and wait.entry.takes_turns and not wait.entry.asked_for
        }
        return any(
            device.reserved_outside or any(place.id not in own for place in device.usage.waiters)
            for device in self._catalog.scheduled
        )

    def _wanted(
        self, keys: list[QueueKey], shared: bool
    ) -> dict[tuple[ModelEntry, Purpose], QueueKey | None]:
        """`keys` are those of the models that the scheduler alone can't always load."""
        catalog, queues = self._catalog, self._queues
        wanted = dict[tuple[ModelEntry, Purpose], QueueKey | None]()
        for key in sorted(queues.depths, key=queues.urgency) if shared else ():
            if len(wanted) == _MOST_WAITS:
                break
            entry = catalog.of(key)
            if entry and entry.takes_turns and queues.available(key) and self._needs_copy(entry, key):
                wanted.setdefault((entry, "tasks"), key)
        for key in keys:
            if not (entry := catalog.of(key)):
                continue
            on_cpu = any(each.fallback for each in self._residents.of(entry))
            if not on_cpu and self._fallback.is_due(entry, key):
                wanted.setdefault((entry, "fallback"), key)
            if not entry.takes_turns and self._needs_copy(entry, key):
                wanted.setdefault((entry, "tasks"), key)
        for entry in list(catalog.asked_for):
            copies = [each for each in self._residents.holding(entry) if not each.fallback]
            if any(each.staying for each in copies):
                if entry.takes_turns or not entry.always_loaded:
                    catalog.change(entry, asked_for=False)
            elif all(each.phase == "asleep" for each in copies):
                wanted.setdefault((entry, "tasks"), None)
        return wanted | {(entry, "trial"): None for entry in self._trials}

    def _needs_copy(self, entry: ModelEntry, key: QueueKey) -> bool:
        model = entry.model
        mine = [
            each
            for each in self._residents.holding(entry)
            if each.phase != "asleep" and not each.fallback
            if each.entry is entry or self._scheduler.stands_in(each, entry.name, self._out.now)
        ]
        if mine and (entry.takes_turns or model.traits.remote or not all(each.ready for each in mine)):
            return False
        holders = len(mine) + self._peers.holders(key)
        if not holders or not model.cache or model.traits.remote:
            return True
        known, waited = self._catalog.known(entry), self._out.now - self._queues.served_at[key]
        work = self._queues.available(key) * max(known.runs.values(), default=0) / entry.concurrency
        return work / holders > max(1.0, known.load) or (not mine and waited > max(1.0, 2 * known.load))

    def _ask(self, wait: Waiting) -> None:
        entry, cpu, fallback = wait.entry, self._catalog.fallback_for(wait.entry), wait.purpose == "fallback"
        devices = [cpu] if fallback and cpu else self._catalog.devices_for(entry)
        devices = [each for each in devices if not self._is_barred(wait, each)]
        if not entry.takes_turns:
            devices = [each for each in devices if not (each.crowded and self._residents.on(each))]
        count = 1 if fallback else entry.count
        if len(devices) < count:
            if wait.reason:
                wait.reason = ""
                self._out.give(LeaveLine(wait))
            return
        size, whole = max(map(entry.size_on, devices)), entry.wants_whole and not fallback
        if entry.exclusive and not (whole or fallback):
            at_least = max(size, entry.measuring.at_least if entry.measuring else 0, _LEAST_TO_MEASURE)
            size = max(size, sorted(_room_alone(each, at_least) for each in devices)[-count])
            if wait.place and 0.95 * size <= wait.place.size <= size:
                size = wait.place.size  # foreign use flickers
        labels, evictable = tuple(each.label for each in devices), not (entry.pin or entry.model.is_bare)
        terms = Terms(entry.name, labels, size, count, self._queues.rank(wait.key), whole, evictable)
        wait.asking = True
        self._out.ask(Wait(wait, terms, wait.place), functools.partial(self._answered, wait, devices))

    def _is_barred(self, wait: Waiting, device: DeviceState) -> bool:
        if wait.purpose == "trial":  # max_copies, and the old weights' failures, don't count against it
            return bool(self._availability.closed(device)[0]) or device in wait.entry.refusals
        return bool(self._availability.obstacle(wait.entry, device))

    def _answered(self, wait: Waiting, devices: list[DeviceState], turn: Turn) -> None:
        wait.asking, wait.place, wait.reason = False, turn.place, turn.reason
        if self.waits.get((wait.entry, wait.purpose)) is not wait:  # it left while the ledger was locked
            self._out.give(LeaveLine(wait))
            for share in turn.shares.values():
                self._out.give(Release(share.id))
        elif turn.shares:
            del self.waits[wait.entry, wait.purpose]
            shares = {each: turn.shares[each.label] for each in devices if each.label in turn.shares}
            if wait.purpose == "trial":
                self._trials.pop(wait.entry)(turn.size, shares)
                return
            reason = (
                "its turn in the ledger has come" if wait.purpose == "tasks" else "no GPU was free in time"
            )
            self._loads.begin(wait.entry, list(shares), turn.size, wait.key, reason, shares=shares)
        else:
            # Its own residents may have to give way.
            self._readings.read(
                [each for each in devices if each.label in turn.aimed and not each.usage.waiters]
            )


def _room_alone(device: DeviceState, at_least: int) -> int:
    """For a model to be measured: all that it can soon have, if that may do; else all there is."""
    ceiling = device.usage.ceiling(device.budget)
    soon = ceiling - device.usage.taken_by(lambda entry: entry.pinned or not entry.evictable)
    return soon if soon >= at_least else ceiling - device.pinned
