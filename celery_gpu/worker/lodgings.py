"""Residents outside any one device's schedule: multi-GPU models, tasks with no model, and CPU fallbacks.

Each gets its memory by waiting in the ledger's line, as another worker would, and then has a scheduler
of its own, for which that memory is the whole device.
"""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core import headers
from ..scheduling import QueueKey, Scheduler
from .catalog import ModelEntry
from .device_state import DeviceState
from .job import Job
from .resident import Resident

if TYPE_CHECKING:
    from .engine import Engine


class Lodging:
    def __init__(self, engine: Engine, listing: ModelEntry, cards: list[DeviceState], fallback: bool) -> None:
        self.id = ", ".join(card.id for card in cards)
        self.listing, self.cards, self.fallback = listing, cards, fallback
        self.residents: dict[str, Resident] = {}
        self.scheduler = Scheduler(engine.lane_specs)
        self.scheduler.add_device(self.id, 1 << 60, 0)
        self.declare()

    def declare(self) -> None:
        spec = self.listing.spec
        self.scheduler.declare(
            replace(spec, exclusive=False, preload=False, pin=spec.pin and not self.fallback)
        )


class Lodgings:
    def __init__(self, engine: Engine) -> None:
        self.all: list[Lodging] = []
        self._engine = engine
        self._not_before: dict[QueueKey, float] = {}

    def of(self, listing: ModelEntry, *, fallback: bool) -> list[Resident]:
        lodgings = (each for each in self.all if each.listing is listing and each.fallback == fallback)
        return [resident for lodging in lodgings for resident in lodging.residents.values()]

    def open(self, listing: ModelEntry, cards: list[DeviceState], fallback: bool) -> Lodging:
        lodging = Lodging(self._engine, listing, cards, fallback)
        self.all.append(lodging)
        for lane in self._engine.settings.lanes:
            self._tell(lodging, QueueKey(lane, listing.name))
        return lodging

    def redeclare(self, listing: ModelEntry) -> None:
        for lodging in self.all:
            if lodging.listing is listing:
                lodging.declare()

    def tell_depth(self, key: QueueKey) -> None:
        for lodging in self.all:
            if lodging.listing.name == key.model:
                self._tell(lodging, key)

    def _tell(self, lodging: Lodging, key: QueueKey) -> None:
        depth = self._engine.queues.available(key)
        if depth and lodging.fallback and not self.falls_back(lodging.listing, key):
            depth = 0
        lodging.scheduler.set_depth(key, depth, time.monotonic())

    def tell_closed(self, card: DeviceState) -> None:
        for lodging in self.all:
            if card in lodging.cards:
                closed = next(filter(None, (each.closed for each in lodging.cards)), "")
                open_lanes = min((each.open_lanes for each in lodging.cards if each.closed), default=0)
                lodging.scheduler.set_device(lodging.id, outside=0, closed=closed, open_lanes=open_lanes)

    # CPU fallback

    def falls_back(self, listing: ModelEntry, key: QueueKey) -> bool:
        """Whether the queue's first task has waited long enough, and the CPU would finish it no later."""
        engine, now = self._engine, time.monotonic()
        if not engine.catalog.can_fall_back(listing) or key not in engine.queues.filled_at:
            return False
        due = max(
            engine.queues.filled_at[key] + (listing.model.cpu_fallback or 0), self._not_before.get(key, 0)
        )
        return now >= due and not self._gpu_is_sooner(listing, now - max(due, engine.queues.served_at[key]))

    def too_soon(self, job: Job, listing: ModelEntry) -> bool:
        """A queue can be long-lived while its first task is new. If so, the job is put back."""
        sent_at = job.request_dict.get(headers.SENT_AT)
        waited = time.time() - sent_at if isinstance(sent_at, float) else -1
        if not 0 <= waited < (listing.model.cpu_fallback or 0):
            return False
        self._not_before[job.key] = time.monotonic() + (listing.model.cpu_fallback or 0) - waited
        self.tell_depth(job.key)
        return True

    def _gpu_is_sooner(self, listing: ModelEntry, overdue: float) -> bool:
        engine = self._engine
        gpus = [card for card in engine.cards.values() if not card.closed and not card.refusal(listing)]
        if not engine.cpu or not gpus:
            return False
        if any(
            each.phase == "loading" and each.held and each.listing is listing
            for c in gpus
            for each in c.tenants
        ):
            return True  # its turn has come
        on_cpu, on_gpu = (
            engine.catalog.measurements.get(listing.name, listing.model, card.device.name)
            for card in (engine.cpu, gpus[0])
        )
        if not on_cpu.runs or not on_gpu.runs:
            return False
        cpu_seconds = max(on_cpu.runs.values()) + (0 if self.of(listing, fallback=True) else on_cpu.load)
        if overdue > cpu_seconds:
            return False  # whatever was guessed has proved wrong
        for card in gpus:
            resident = any(each.listing is listing for each in card.tenants)
            if not resident and card.usage.room + sum(
                t.size for t in card.tenants if not t.listing.pin
            ) < engine.catalog.size_on(listing, card):
                continue  # others hold it, for who knows how long
            if (
                engine.runs.time_left(card) + (0 if resident else on_gpu.load) + max(on_gpu.runs.values())
                < cpu_seconds
            ):
                return True
        return False
