"""Pins. A set that has a pinned model takes over its pin, so that there is one copy of it."""

from .catalog import Catalog
from .entry import ModelEntry
from .outbox import Outbox
from .queues import Queues
from .resident import Resident
from .residents import Residents

_PATIENCE = 1.0  # in which a load may begin on another device


class Pins:
    def __init__(self, out: Outbox, catalog: Catalog, queues: Queues, residents: Residents) -> None:
        self._out, self._catalog, self._queues, self._residents = out, catalog, queues, residents
        self._heirs: set[ModelEntry] = set()  # sets that hold a model's pin

    def set(self, entry: ModelEntry, pin: bool) -> None:
        self._catalog.change(entry, wants_pin=pin)
        self._apply(entry)
        self.poll()

    def poll(self) -> None:
        if not (self._catalog.sets_with_pins or self._heirs):
            return
        waiting = map(self._catalog.of, filter(self._queues.available, self._queues.depths))
        wanted = {each for each in waiting if each and not (each.breakers or self._catalog.refusal(each))}
        staying = {each.entry for each in self._residents if each.staying and not each.fallback}
        before = self._heirs
        self._heirs = (
            wanted | staying | self._catalog.asked_for.keys()
        ) & self._catalog.sets_with_pins.keys()
        for entry in sorted(before ^ self._heirs, key=lambda each: each.name):
            for each in (entry, *entry.parts):
                was_pinned = each.pin
                self._apply(each)
                if each.pin > was_pinned and each is not entry and not self._queues.drained:
                    self._catalog.change(each, asked_for=True)

    def in_the_way(self, resident: Resident) -> str:
        """Why a set must go back to its pinned models alone: the others in it keep a queue from loading."""
        entry, device, queues = resident.entry, resident.device, self._queues
        if entry not in self._heirs or entry.wants_pin or resident.retiring:
            return ""
        busy, free = any(map(queues.available, queues.of(entry.name))), device.budget - device.pinned
        for key in filter(queues.available, queues.depths):
            patience = queues.lanes[key.lane].starve_after if busy else _PATIENCE
            other = self._catalog.of(key)
            if (
                not other
                or self._residents.holding(other)
                or self._out.now < max(queues.served_at[key], resident.ready_at) + patience
            ):
                continue
            kept = sum(
                each.size_on(device) for each in entry.parts if each.wants_pin and each not in other.parts
            )
            if free < other.size_on(device) <= free + resident.reserved - kept:
                return f"{other.name} needs the memory of its models that are not pinned"
        return ""

    def _apply(self, entry: ModelEntry) -> None:
        lent = len(entry.parts) == 1 and not self._heirs.isdisjoint(entry.hosts)
        self._catalog.change(entry, pin=entry in self._heirs or (entry.wants_pin and not lent))
        for resident in self._residents.of(entry):
            if resident.phase != "evicting" and not resident.fallback:
                self._residents.note(resident, pinned=entry.pin, evictable=not entry.pin)
