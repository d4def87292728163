"""What an operator can tell a running worker. Each says what it did."""

from ...core.device_names import named
from ...errors import ConfigurationError, StillPinned
from ...scheduling import Scheduler
from ...units import format_size, parse_budget
from .availability import Availability
from .calls import Calls
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .instructions import SetBudget
from .line import Line
from .outbox import Outbox
from .pins import Pins
from .queues import Queues
from .ram import RamCopies
from .readings import Readings
from .reloads import Reloads
from .resident import Resident
from .residents import Residents

_DRAINING = "the worker is draining"
_DRAINING_DEVICE = "its device is draining"
_UNLOADED = "an operator unloaded it"


class Controls:
    def __init__(
        self, out: Outbox, scheduler: Scheduler, catalog: Catalog, queues: Queues, residents: Residents,
        readings: Readings, availability: Availability, calls: Calls, line: Line, ram: RamCopies,
        pins: Pins, reloads: Reloads,
    ) -> None:  # fmt: skip
        self._out, self._scheduler, self._catalog, self._queues = out, scheduler, catalog, queues
        self._residents, self._readings, self._availability = residents, readings, availability
        self._calls, self._line, self._ram, self._pins = calls, line, ram, pins
        self._reloads = reloads
        self._before_drain: list[ModelEntry] = []  # those of them that are pinned come back
        self.outdated = ""  # why it has drained itself, in full sentences

    def load(self, model: str) -> str:
        """It waits in the ledger's line, so idle models make room for it."""
        entry = self._entry(model)
        if not entry.model.cache:
            raise ConfigurationError(f"{entry.name} is not cached, so it is only loaded for a task.")
        if self._queues.drained:
            raise ConfigurationError(self.outdated or "The worker is drained. Resume it first.")
        if staying := [each for each in self._residents.holding(entry) if each.staying and not each.fallback]:
            _keep(staying, _UNLOADED)
            return f"{entry.name} is {'loaded' if staying[0].ready else 'loading'} already"
        if reason := self._catalog.refusal(entry) or self._obstacle(entry):
            raise ConfigurationError(f"{entry.name} can't be loaded here: {reason.rstrip('.')}.")
        self._catalog.change(entry, asked_for=True)
        return f"loading {entry.name}"

    def unload(self, model: str) -> str:
        entry = self._entry(model)
        variants = self._catalog.variants(entry)
        residents = [it for each in variants for it in self._residents.holding(each)]
        for each in (*variants, *(it for held in residents for it in (held.entry, *held.entry.parts))):
            if each.wants_pin:
                shared = "" if each in variants else f", and shares a runner with {entry.name}"
                raise StillPinned(f"{each.name} is pinned{shared}. Unpin it first.")
        had_copy = any(part in self._ram.copies for each in variants for part in each.parts)
        for each in variants:
            self._catalog.change(each, asked_for=False, preload=False)
            self._ram.forget(each)
        busy = self._retire(residents, _UNLOADED)
        if busy is None:
            return f"{entry.name} is not loaded" + ", and its copy in RAM is dropped" * had_copy
        wanted = any(self._queues.available(key) for each in variants for key in self._queues.of(each.name))
        return (
            f"unloading {entry.name}"
            + " once its running tasks have ended" * busy
            + "; tasks are queued for it, so it will be loaded again" * wanted
        )

    def reload(self, model: str, ticket: str = "") -> str:
        entry = self._entry(model)
        if entry.model.is_bare:
            raise ConfigurationError(f"{entry.name} is a task without a model, so it has nothing to reload.")
        self._reloads.add(entry, ticket)
        return f"reloading {entry.name}"

    def pin(self, model: str) -> str:
        """Loads it too."""
        loading = self.load(model).startswith("loading")
        return self._set_pin(model, True) + ", and loading" * loading

    def unpin(self, model: str) -> str:
        return self._set_pin(model, False)

    def drain(self, device: str = "") -> str:
        """Take no more work, finish what runs, and free the devices, of pinned models too.

        Draining its last device drains the worker.
        """
        for each in (chosen := self._devices(device)):
            each.drained = True
        if self._told_to_drain:
            return f"{_labels(chosen)} was its last device, so the worker is " * bool(device) + self._drain()
        residents = list(dict.fromkeys(it for each in chosen for it in self._residents.planned_on(each)))
        self._before_drain += [each.entry for each in residents if not each.is_spare]
        self._take_work(not self._queues.drained)
        return f"{_labels(chosen)} is {_progress(self._retire(residents, _DRAINING_DEVICE))}"

    def resume(self, device: str = "") -> str:
        if self.outdated:
            raise ConfigurationError(self.outdated)
        chosen = self._devices(device)
        who = _labels(chosen) if device else "it"
        if not any(each.drained for each in chosen):
            return f"{who} was not drained"
        for each in chosen:
            each.drained = False
        self._resume()
        return f"{who} is " * bool(device) + "taking work again"

    def poll(self) -> None:
        """Nothing stays on a drained device, and a pinned model that has left one is loaded again."""
        for device in (each for each in self._catalog.scheduled if each.drained):
            here = self._residents.planned_on(device)
            self._retire(
                [each for each in here if not each.retiring or each.phase == "asleep"], _DRAINING_DEVICE
            )
        for entry in () if self._queues.drained else list(self._before_drain):
            if not any(each.staying and each.retiring for each in self._residents.holding(entry)):
                self._before_drain.remove(entry)
                for each in [entry] if entry.wants_pin else [part for part in entry.parts if part.wants_pin]:
                    self._catalog.change(each, asked_for=True)

    def outdate(self, reason: str) -> None:
        """It drains, since even a runner that it has may import more at any time."""
        before = self.outdated
        self.outdated = reason and (
            f"The worker is outdated: {reason}. So as not to mix two releases, it takes no GPU tasks. "
            "Restart it."
        )
        if reason and not before:
            self._out.log.error("%s", self.outdated)
            self._drain()
        elif before and not reason:
            self._out.log.warning("The worker is no longer outdated.")
            if not self._told_to_drain:
                self._resume()

    def _drain(self) -> str:
        self._before_drain += [
            *(each.entry for each in self._residents if not each.is_spare),
            *self._catalog.asked_for,
        ]
        for entry in list(self._catalog.asked_for):
            self._catalog.change(entry, asked_for=False)
        self._take_work(False)
        self._ram.forget()
        return _progress(self._retire(list(self._residents), _DRAINING))

    def _resume(self) -> None:
        self._take_work(True)
        staying = [each for each in self._residents if not any(device.drained for device in each.devices)]
        for reason in (_DRAINING, _DRAINING_DEVICE):
            _keep(staying, reason)

    def _take_work(self, wanted: bool) -> None:
        """Peers hear of it, and those in the ledger's line choose their devices anew."""
        self._queues.drain(not wanted)
        self._line.leave()

    @property
    def _told_to_drain(self) -> bool:
        return all(each.drained for each in self._catalog.scheduled)

    def budget(self, size: str, device: str = "") -> str:
        budget = parse_budget(size, "The budget")
        chosen = {each: budget.of(each.device.total) for each in self._devices(device)}
        for each in chosen:
            each.budget = chosen[each]
            self._out.give(SetBudget(each.label, each.budget))
            self._scheduler.set_capacity(each.label, each.budget)
        self._readings.read(list(chosen))
        for entry in self._catalog.entries.values():
            self._catalog.change(entry)
        self._line.leave()  # a waiter carries the budget that it was made with
        alike: dict[str, list[DeviceState]] = {}
        for each in chosen:
            whole = ", which is all of its memory" * (each.budget == each.device.total)
            alike.setdefault(format_size(each.budget) + whole, []).append(each)
        return "; ".join(
            f"{_labels(some)} {'each have' if some[1:] else 'has'} a budget of {size}"
            for size, some in alike.items()
        )

    def _devices(self, name: str) -> list[DeviceState]:
        """Without a name, all."""
        devices = self._catalog.scheduled
        names = [(each.label, each.device.uuid) for each in devices]
        return [devices[position] for position in named(name, names)] if name else devices

    def _entry(self, name: str) -> ModelEntry:
        entry = self._catalog.get(name)
        assert entry
        return entry

    def _obstacle(self, entry: ModelEntry) -> str:
        """What no eviction would clear."""

        def on(device: DeviceState) -> str:
            if device.drained:
                return f"{device.label} is drained"
            here = (each for each in self._residents.on(device) if each.entry not in entry.guests)
            pinned = [each for each in here if each.entry.pin and each.phase != "evicting"]
            left = device.budget - sum(each.reserved for each in pinned)
            if pinned and (size := entry.size_on(device)) > left:
                names = ", ".join(each.name for each in pinned)
                return (
                    f"it needs {format_size(size)}, and the pinned models on {device.label} ({names}) "
                    f"leave {format_size(max(0, left))}"
                )
            return (
                ""
                if (reason := self._availability.refusal(entry, device)) in (entry.awaits, entry.unread)
                else reason
            )

        reasons = [on(device) for device in self._catalog.devices_for(entry)]
        return next(filter(None, reasons), "") if reasons.count("") < entry.count else ""

    def _retire(self, residents: list[Resident], reason: str) -> bool | None:
        """Whether any is busy, or None if there is none."""
        residents = [each for each in residents if each.phase != "evicting"]
        for resident in residents:
            self._calls.retire(resident, reason)
        return any(each.calls for each in residents) if residents else None

    def _set_pin(self, model: str, pin: bool) -> str:
        entry = self._entry(model)
        was_pinned = entry.wants_pin
        self._pins.set(entry, pin)
        return f"{entry.name} is {'pinned' if pin else 'no longer pinned' if was_pinned else 'not pinned'}"


def _labels(devices: list[DeviceState]) -> str:
    return ", ".join(each.label for each in devices)


def _progress(busy: bool | None) -> str:
    return "drained" if busy is None else "draining" + ": running tasks will finish first" * busy


def _keep(residents: list[Resident], reason: str) -> None:
    """Those that were to leave for this reason stay."""
    for resident in residents:
        if resident.retiring == reason:
            resident.retiring = ""
