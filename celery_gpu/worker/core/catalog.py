"""The models that this worker knows: how much memory each needs, on how many devices, and on which."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...core import fit
from ...core.breaker import Breaker
from ...models.registry import missing_variant
from ...scheduling import QueueKey, Scheduler
from ...units import MIB, format_size
from .device import DeviceState
from .entry import Found, MeasuringRun, ModelEntry
from .instructions import Fetch, LookUp
from .measurements import Measured
from .outbox import Outbox
from .setup import Setup

MARGIN = 1.1  # on a measurement that replaces an estimate, since inputs vary
_FRESH = 1.0  # for this long, a lookup is not repeated before a load
_LOOKING_UP = "its files and size are being looked up"
_FORGET_FAILURES_AFTER = 600.0
_FLICKER = 32 * MIB  # in foreign use


class Catalog:
    def __init__(
        self, out: Outbox, setup: Setup, scheduler: Scheduler, devices: Sequence[DeviceState]
    ) -> None:
        self.entries: dict[str, ModelEntry] = {}
        self.alone = setup.alone
        self._named: dict[str, ModelEntry] = {}
        self.measuring: dict[ModelEntry, None] = {}
        self.asked_for: dict[ModelEntry, None] = {}
        self.in_line: dict[str, None] = {}  # the names of those that the scheduler alone can't always load
        self.sets_with_pins: dict[ModelEntry, None] = {}
        self.reloaded_at: dict[str, float] = {}  # by model
        self.changes = 0
        self.version = 0  # grows when what this worker can offer has changed
        self.devices = devices
        self.scheduled = [each for each in devices if each.schedule]
        self.cpu = next((each for each in devices if not each.device.is_gpu), None)
        self.measurements = setup.measurements
        self._out, self._setup, self._scheduler = out, setup, scheduler
        self._changed: dict[ModelEntry, None] = {}
        self._flexible: dict[ModelEntry, None] = {}  # those whose size depends on what their devices can give
        self._taken: dict[DeviceState, tuple[int, int, int]] = {}

    def get(self, name: str) -> ModelEntry | None:
        """None for a model that this worker doesn't have. Its tasks are left to one that does."""
        if name not in self._named and (model := self._setup.find_model(name)):
            served = any(self._setup.selection.serves(lane.name, name) for lane in self._setup.lanes)
            if (shared := model.resident_name(name)) != name and (base := self.get(shared)):
                self._named[name] = base
                base.names.append(name)
                self._scheduler.alias(name, base.name)
                return base
            pin = model.pin and len(model.members) == 1
            entry = self.entries[name] = self._named[name] = ModelEntry(
                name, model, model.vram, model.gpus or 1, model.concurrency, pin, preload=False, wants_pin=pin
            )
            entry.parts = [entry]
            entry.preload = model.preload and served and not entry.is_family
            self.version += 1
            if entry.is_family:
                self.change(entry, found=Found(error=missing_variant(model)), found_at=math.inf)
            else:
                self._look_up(entry, hold=True)
                if len(model.members) > 1:
                    self._combine(entry)
                known = self.known(entry)
                if entry.takes_turns:
                    self._scheduler.recall(name, known.load, max(known.runs.values(), default=0))
        return self._named.get(name)

    def _combine(self, entry: ModelEntry) -> None:
        entry.parts = [each for part in entry.model.parts(entry.name) if (each := self.get(part))]
        for other in dict.fromkeys(each for part in entry.parts for each in (part, *part.hosts)):
            for host, guest in ((entry, other), (other, entry)):
                if set(guest.parts) <= set(host.parts):
                    host.guests.append(guest)
                    guest.hosts.append(host)
                    self._scheduler.host(host.name, guest.name)
        self.change(entry)

    def of(self, key: QueueKey) -> ModelEntry | None:
        """The model that runs a queue's tasks. With `switch`, that is one for all of its variants."""
        return self._named.get(key.model)

    def variants(self, entry: ModelEntry) -> list[ModelEntry]:
        """Those of a family that are known here, or else the model itself."""
        if not entry.is_family:
            return [entry]
        return [
            each for each in self.entries.values() if each.model.name == entry.model.name and each.variant
        ]

    def change(self, entry: ModelEntry, **changes: Any) -> None:
        vars(entry).update(changes)
        before = entry.refusals
        entry.refusals = {each: why for each in self.devices if (why := self._refusal_on(entry, each))}
        self.version += before != entry.refusals
        _list(self.measuring, entry, entry.measuring)
        _list(self.asked_for, entry, entry.asked_for)
        _list(self.in_line, entry.name, not entry.takes_turns or entry.model.cpu_fallback is not None)
        for each in (entry, *(entry.hosts if "wants_pin" in changes else ())):
            _list(self.sets_with_pins, each, each.guests and any(part.wants_pin for part in each.parts))
        self._scheduler.declare(entry.spec)
        self.touch(entry)

    def touch(self, entry: ModelEntry) -> None:
        """Where it may be loaded has to be worked out again."""
        self._changed[entry] = None
        self.changes += 1

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def take_changed(self) -> list[ModelEntry]:
        changed, self._changed = self._changed, {}
        return list(changed)

    def measure_alone(self, entry: ModelEntry, queue: QueueKey | None, at_least: int) -> None:
        self.change(entry, measuring=MeasuringRun(queue, at_least, self._out.now))

    def end_measuring(self, entry: ModelEntry) -> None:
        if entry.measuring:
            self.change(entry, measuring=None)

    # Where it can run

    def devices_for(self, entry: ModelEntry) -> list[DeviceState]:
        """Apart from any fallback."""
        return [self.cpu] if entry.model.traits.remote and self.cpu else self.scheduled

    def fallback_for(self, entry: ModelEntry) -> DeviceState | None:
        cpu, wanted = self.cpu, entry.model.cpu_fallback is not None and not entry.model.traits.remote
        return cpu if wanted and cpu and not cpu.schedule and cpu not in entry.refusals else None

    def refusal(self, entry: ModelEntry) -> str:
        """Why this worker can never run it."""
        devices = self.devices_for(entry)
        usable = [each for each in devices if each not in entry.refusals]
        if len(usable) >= entry.count or self.fallback_for(entry):
            return ""
        if usable or not entry.refusals:
            size = format_size(entry.size)
            return f"it needs {entry.count} devices with {size} each, and there are {len(usable)}"
        if not any(self._objection(entry, each) for each in devices):
            return entry.refusals[max(devices, key=lambda each: each.room_for_models)]
        alike = {entry.refusals[each].replace(each.label, "each device") for each in devices}
        if len(devices) > 1 and len(alike) == 1:
            return alike.pop()
        return "; ".join(dict.fromkeys(entry.refusals[each] for each in devices))

    def _refusal_on(self, entry: ModelEntry, on: DeviceState) -> str:
        if (reason := self._objection(entry, on)) or (size := entry.size_on(on)) <= on.budget:
            return reason
        return f"it needs {format_size(size)}, and {on.label}'s budget is {format_size(on.budget)}"

    def _objection(self, entry: ModelEntry, on: DeviceState) -> str:
        if entry.found.missing:
            return f"this host has no {entry.found.missing}"
        for condition in entry.model.where:
            # A fallback is on the CPU by definition, so only the worker's labels count against it.
            applies = on.schedule or condition.key == "label"
            if applies and (reason := condition.refusal(on.device, self._setup.labels)):
                return reason
        if entry.count > 1 and on.schedule and not on.device.combinable:
            return f"{on.label} can't be used together with other devices"
        return ""

    def defer(self, entry: ModelEntry, seconds: float, reason: str) -> None:
        self.change(entry, deferred=reason)
        self._out.later(seconds, lambda: self.change(entry, deferred=""))

    def failed(self, entry: ModelEntry, device: DeviceState, cause: str) -> Breaker:
        def forget() -> None:
            if entry.breakers.get(device) is breaker and breaker.last_at == failed_at:
                self.worked(entry, device)

        breaker, failed_at = entry.breakers.setdefault(device, Breaker()), self._out.now
        breaker.fail(cause, failed_at)
        self.version += 1
        self.touch(entry)
        # A device loads one copy of a model at a time, so what follows the pause is a single probe.
        self._out.later(breaker.pause, lambda: self.touch(entry))
        self._out.later(_FORGET_FAILURES_AFTER, forget)
        return breaker

    def worked(self, entry: ModelEntry, device: DeviceState) -> None:
        if entry.breakers.pop(device, None):
            self.version += 1
            self.touch(entry)

    # Lookups

    def refresh(self, entry: ModelEntry, *, hold: bool = False) -> None:
        """Its files may have arrived or gone, or its server be back. With `hold`, loads wait for this."""
        if entry.slow_to_look_up and not entry.is_family and not (hold and self._is_fresh(entry)):
            self._look_up(entry, hold=hold)

    def is_prepared(self, entry: ModelEntry) -> bool:
        """Whether a load may begin, or fail, on what is known. If not, what it lacks is now under way."""
        if entry.found.error:
            entry.retried = not entry.retried and not self._is_fresh(entry)
            if entry.retried:
                self.refresh(entry, hold=True)
        elif entry.model.traits.fetch and not entry.fetched and not entry.awaits:
            self.change(entry, awaits="its files are being fetched")
            self._out.ask(Fetch(entry), lambda _: self.change(entry, awaits="", fetched=True))
        return not entry.awaits

    def _is_fresh(self, entry: ModelEntry) -> bool:
        return self._out.now - entry.found_at <= _FRESH

    def _look_up(self, entry: ModelEntry, *, hold: bool) -> None:
        if hold:
            self.change(entry, awaits=entry.awaits or _LOOKING_UP)
        if not entry.refreshing:
            entry.refreshing = True
            sized = entry.found.estimate is not None or self._is_measured(entry)
            then: Callable[[Found], None] = functools.partial(self._found, entry)
            self._out.ask(LookUp(entry, entry.model.auto and not sized), then)

    def _found(self, entry: ModelEntry, found: Found) -> None:
        before, is_first = entry.found, entry.found_at == -math.inf
        if found.estimate is None:
            found = replace(found, estimate=before.estimate)
        entry.found, entry.found_at, entry.refreshing = found, self._out.now, False
        self.version += found.has_files != before.has_files
        if is_first or (found.missing, found.estimate) != (before.missing, before.estimate):
            self._size(entry)
            entry.asked_for |= entry.preload and not entry.takes_turns
        self.change(entry, awaits="" if entry.awaits == _LOOKING_UP else entry.awaits)

    # Sizes

    def known(self, entry: ModelEntry) -> Measured:
        """What was measured on the type of device where it took most."""
        kinds = dict.fromkeys(each.device.name for each in self.devices_for(entry))
        known = (self.measurements.get(entry, kind) for kind in kinds)
        return max(known, key=lambda each: (each.peak * each.gpus, each.load))

    def resize(self, entry: ModelEntry, learned: int, **changes: Any) -> None:
        """A learned size never shuts a model out: it gets what there is, down to what its load takes."""
        vars(entry).update(changes, learned=learned)
        known = self.known(entry)
        loaded = known.loaded * (known.gpus == entry.count and not entry.model.traits.fixed_size)
        entry.least = max(entry.stated, loaded)
        _list(self._flexible, entry, learned > entry.least)
        self._taken.clear()
        self.change(entry, size=self._within_reach(entry))

    def follow(self, device: DeviceState) -> None:
        """After a reading."""
        if self._flexible and self._taken.get(device) != (
            taken := (device.budget, device.foreign, device.pinned)
        ):
            self._taken[device] = taken
            for entry in self._flexible:
                if entry.size != (size := self._within_reach(entry)):
                    self.change(entry, size=size)

    def _within_reach(self, entry: ModelEntry) -> int:
        if entry.learned <= entry.least:
            return entry.least
        usable = (each for each in self.devices_for(entry) if not self._objection(entry, each))
        reaches = sorted(
            each.room_for_models - each.foreign - each.pinned_beside(entry.name) for each in usable
        )
        reach = reaches[-min(entry.count, len(reaches))] if reaches else entry.learned
        if entry.pin:  # it never leaves, so it must leave room for whatever fits beside its stated size
            context = max(each.device.context for each in self.devices)
            others = (
                each.least + context for each in self.entries.values() if each is not entry and not each.pin
            )
            reach -= max((each for each in others if each <= reach - entry.least), default=0)
        return max(entry.least, entry.learned if entry.learned <= reach else reach - _FLICKER)

    def _is_measured(self, entry: ModelEntry) -> bool:
        return self.known(entry).complete and not entry.model.traits.fixed_size

    def _size(self, entry: ModelEntry) -> None:
        model, best, found = entry.model, self.known(entry), entry.found
        totals, stated = [], model.vram * (model.gpus or 1)
        if model.auto and self._is_measured(entry):
            totals = [int(best.peak * best.gpus * MARGIN), best.peak * best.gpus, best.loaded * best.gpus]
        elif model.auto and not found.missing:
            stated, entry.estimated = found.estimate or 0, True
            entry.unknown = not (stated or found.error or model.traits.remote)
        rooms = [each.room_for_models for each in self.devices_for(entry) if each.device.is_gpu]
        for total in totals or [stated]:
            entry.count = fit.count_for(total, model.gpus, rooms) if rooms else 1
            if fit.fits(total, entry.count, rooms):
                break
        learned = fit.share(totals[0], entry.count) if totals else best.peak * (best.gpus == entry.count)
        self.resize(entry, learned, stated=fit.share(stated, entry.count))


def _list[T](index: dict[T, None], item: T, belongs: object) -> None:
    if belongs:
        index[item] = None
    else:
        index.pop(item, None)
