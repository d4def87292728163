"""What this worker makes of each model: how much memory, on how many devices, and on which."""

import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..core import fit
from ..models.model import GpuModel, find_model, missing_variant
from ..scheduling import ModelSpec, QueueKey
from ..units import MIB, format_size
from .device_state import DeviceState
from .io.lookups import Found, Lookups, fetch, look_up, may_be_slow
from .measurements import Measured, Measurements

if TYPE_CHECKING:
    from .engine import Engine
    from .resident import Resident

logger = logging.getLogger(__name__)

_FRESH = 1.0  # for this long, a lookup is not repeated before a load
_LOOKING_UP = "its files and size are being looked up"
_MARGIN = 1.1  # on a measurement that replaces an estimate, since inputs vary


@dataclass
class MeasuringRun:
    """A model has its devices to itself, to be measured, for a task of `queue`."""

    queue: QueueKey | None
    at_least: int = 0  # what the task is known to need, with the context
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ModelEntry:
    name: str
    model: GpuModel[Any]
    size: int  # on each device, without the context
    count: int = 1
    concurrency: int = 1  # lowered if that many tasks run out of memory together
    estimated: bool = False  # `size` is not measured yet
    unknown: bool = False  # nor even estimated
    pin: bool = False
    preload: bool = False
    found: Found = field(default_factory=Found)
    found_at: float = -math.inf
    awaits: str = ""  # what is being looked up or fetched, which no load may begin without
    refreshing: bool = False
    retried: bool = False  # `found` is an error, and has been checked again since a load last failed by it
    fetched: bool = False
    starts_alone: bool = False  # its start needs quiet, and has failed beside the top lane's tasks
    refusals: dict[DeviceState, str] = field(default_factory=dict)  # devices that can never hold it, and why
    trial: MeasuringRun | None = None
    warned: bool = False

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]

    @property
    def lodges(self) -> bool:
        """It takes its memory straight from the ledger, rather than a turn in one device's schedule."""
        return self.count > 1 or self.model.is_bare or self.model.traits.remote

    @property
    def wants_whole(self) -> bool:
        return self.model.is_bare and not self.model.vram and not self.model.auto

    @property
    def exclusive(self) -> bool:
        return self.wants_whole or self.unknown or self.trial is not None

    @property
    def spec(self) -> ModelSpec:
        model, size = self.model, 0 if self.lodges else self.size
        return ModelSpec(
            self.name, size, model.keep_alive, self.pin, self.preload and not self.lodges, model.cache,
            self.exclusive and not self.lodges, model.name,
        )  # fmt: skip


class Catalog:
    def __init__(self, engine: Engine) -> None:
        self.listings: dict[str, ModelEntry] = {}
        self.trials: set[ModelEntry] = set()
        self.measurements = Measurements(engine.settings, engine.app.main or "")
        self._lookups = Lookups(engine.loop)
        self._engine, self._labels = engine, frozenset(engine.settings.labels)

    def __getitem__(self, name: str) -> ModelEntry:
        return self.listings[name]

    def get(self, name: str, *, wait: bool = False) -> ModelEntry | None:
        """None for a model that this worker doesn't have. Its tasks are left to one that does.

        With `wait`, which is for the worker's start, a slow lookup is done before this returns.
        """
        if name not in self.listings and (model := find_model(name)):
            # A model with variants is only a family: each variant is what has files and gets loaded.
            real = (":" in name) == (model.variants is not None)
            served = any(
                self._engine.queues.selection.serves(lane, name) for lane in self._engine.settings.lanes
            )
            listing = ModelEntry(
                name,
                model,
                model.vram,
                model.gpus or 1,
                pin=model.pin,
                preload=model.preload and real and served,
            )
            self.listings[name], listing.concurrency = listing, model.concurrency
            if wait or not may_be_slow(model):
                self._note(listing, self._lookup(listing)())
            else:
                self.refresh(listing, hold=True)
            if not listing.lodges:
                known = self.measurements.get(name, model, self.cards_for(listing)[0].device.name)
                self._engine.scheduler.recall(name, known.load, max(known.runs.values(), default=0))
        return self.listings.get(name)

    def cards_for(self, listing: ModelEntry) -> list[DeviceState]:
        """Where it runs, apart from any fallback."""
        engine = self._engine
        return [engine.cpu] if listing.model.traits.remote and engine.cpu else list(engine.cards.values())

    def refusal(self, listing: ModelEntry) -> str:
        """Why this worker can never run it."""
        cards = self.cards_for(listing)
        usable = [card for card in cards if card not in listing.refusals]
        if len(usable) >= listing.count or self.can_fall_back(listing):
            return ""
        if usable or not listing.refusals:
            each = format_size(listing.size)
            return f"it needs {listing.count} devices with {each} each, and there are {len(usable)}"
        return "; ".join(dict.fromkeys(listing.refusals[card] for card in cards))

    def can_fall_back(self, listing: ModelEntry) -> bool:
        cpu = self._engine.cpu
        wanted = listing.model.cpu_fallback is not None and not listing.model.traits.remote
        return wanted and cpu is not None and cpu.id not in self._engine.cards and cpu not in listing.refusals

    def size_on(self, listing: ModelEntry, card: DeviceState) -> int:
        """With the context."""
        if listing.model.traits.remote:
            return 0
        share = listing.size if card.device.is_gpu else listing.size * listing.count
        return share + (0 if listing.model.traits.attached else card.device.context)

    def update(self, listing: ModelEntry) -> None:
        engine = self._engine
        before, listing.refusals = listing.refusals, {}
        for card in engine.all_cards:
            if reason := self._refusal_on(listing, card):
                listing.refusals[card] = reason
        engine.peers.profile_changed |= before != listing.refusals
        if not listing.lodges:
            engine.scheduler.declare(listing.spec)
            for card in engine.cards.values():
                card.sync_exclusions(listing)
        engine.lodgings.redeclare(listing)

    def _refusal_on(self, listing: ModelEntry, card: DeviceState) -> str:
        if listing.found.missing:
            return f"this host has no {listing.found.missing}"
        # A fallback is on the CPU by definition, so only the worker's labels count against it.
        labels_only = card.id not in self._engine.cards
        for condition in listing.model.where:
            if (condition.key == "label" or not labels_only) and (
                reason := condition.refusal(card.device, self._labels)
            ):
                return reason
        if listing.count > 1 and not labels_only and not card.device.combinable:
            return f"{card.id} can't be used together with other devices"
        if (size := self.size_on(listing, card)) > card.ledger.budget:
            return (
                f"it needs {format_size(size)}, and {card.id}'s budget is {format_size(card.ledger.budget)}"
            )
        return ""

    # Lookups

    def refresh(self, listing: ModelEntry, *, hold: bool = False) -> None:
        """Its files may have arrived or gone, or its server be back. With `hold`, loads wait for this."""
        if not may_be_slow(listing.model):
            return
        if hold:
            self._hold(listing, listing.awaits or _LOOKING_UP)
        if not listing.refreshing:
            listing.refreshing = True
            done = functools.partial(self._refreshed, listing)
            self._lookups.submit(listing.model.name, self._lookup(listing), done)

    def expect_load(self, name: str) -> None:
        """A task has come for a model, which may not be loaded."""
        listing = self.listings.get(name)
        if not listing or not may_be_slow(listing.model) or time.monotonic() - listing.found_at <= _FRESH:
            return
        if not any(each.listing is listing for each in self._engine.residents()):
            self.refresh(listing, hold=True)

    def is_prepared(self, listing: ModelEntry) -> bool:
        """Whether a load may begin, or fail, on what is known. If not, what it lacks is now under way."""
        if listing.found.error:
            stale = may_be_slow(listing.model) and time.monotonic() - listing.found_at > _FRESH
            listing.retried = stale and not listing.retried
            if listing.retried:
                self.refresh(listing, hold=True)
        elif listing.model.traits.fetch and not listing.fetched and not listing.awaits:
            self._hold(listing, "its files are being fetched")
            done = functools.partial(self._fetched, listing)
            self._lookups.submit(listing.model.name, functools.partial(fetch, listing.model), done)
        return not listing.awaits

    def _lookup(self, listing: ModelEntry) -> Callable[[], Found]:
        model, found = listing.model, listing.found
        if model.variants is not None and not listing.variant:  # only a family
            return lambda: Found(error=missing_variant(model))
        sized = found.estimate is not None or (
            self._measured(listing).complete and not model.traits.fixed_size
        )
        return functools.partial(look_up, model, listing.name, estimate=model.auto and not sized)

    def _hold(self, listing: ModelEntry, reason: str) -> None:
        listing.awaits = reason
        self.update(listing)

    def _refreshed(self, listing: ModelEntry, found: Found) -> None:
        listing.refreshing = False
        if listing.awaits == _LOOKING_UP:
            listing.awaits = ""
        self._note(listing, found)
        self._engine.queues.retell()  # it may need several devices now

    def _fetched(self, listing: ModelEntry, _: None) -> None:
        listing.fetched = True
        self._hold(listing, "")
        self._engine.queues.retell()

    def _note(self, listing: ModelEntry, found: Found) -> None:
        before, is_first = listing.found, listing.found_at == -math.inf
        if found.estimate is None:
            found = replace(found, estimate=before.estimate)
        listing.found, listing.found_at = found, time.monotonic()
        self._engine.peers.profile_changed |= found.has_files != before.has_files
        is_family = listing.model.variants is not None and not listing.variant
        if not is_family and (
            is_first or (found.missing, found.estimate) != (before.missing, before.estimate)
        ):
            self._size(listing)
        self.update(listing)

    # Sizes

    def _measured(self, listing: ModelEntry) -> Measured:
        cards = self.cards_for(listing)
        known = (self.measurements.get(listing.name, listing.model, card.device.name) for card in cards)
        return max(known, key=lambda each: each.peak * each.gpus)

    def _size(self, listing: ModelEntry) -> None:
        model, best, found = listing.model, self._measured(listing), listing.found
        total = model.vram * (model.gpus or 1)
        if model.auto and best.complete and not model.traits.fixed_size:
            total = int(best.peak * best.gpus * _MARGIN)
        elif model.auto and not found.missing:
            total, listing.estimated = found.estimate or 0, True
            listing.unknown = not (total or found.error or model.traits.remote)
        listing.count = self._count(listing, total)
        listing.size = max(fit.share(total, listing.count), best.peak if best.gpus == listing.count else 0)
        if listing.size > total // listing.count + 1 or (model.auto and not listing.estimated):
            listing.size = min(listing.size, self._largest(listing))  # it did run here

    def _count(self, listing: ModelEntry, total: int) -> int:
        rooms = [card.room_for_models for card in self.cards_for(listing) if card.device.is_gpu]
        return fit.count_for(total, listing.model.gpus, rooms) if rooms else 1

    def _largest(self, listing: ModelEntry) -> int:
        rooms = sorted(card.room_for_models for card in self.cards_for(listing))
        return rooms[-min(listing.count, len(rooms))]

    def measured(self, resident: Resident, *, complete: bool) -> None:
        """A measurement replaces an estimate, and raises a declaration but never lowers it."""
        listing, device = resident.listing, resident.card.device
        model, peak = listing.model, max(0, max(resident.peak, resident.rise) - device.context)
        sized_here = resident.card in self.cards_for(listing) and (device.is_gpu or model.auto)
        if (
            not (resident.peak or resident.rise)
            or not sized_here
            or model.traits.fixed_size
            or model.traits.remote
        ):
            return
        record = self.measurements.get(listing.name, model, device.name)
        # A rise in total use may be another program's, so it is not kept for ever.
        if resident.rise <= resident.peak and (peak > record.peak or (complete and not record.complete)):
            record = self.measurements.change(listing.name, model, device.name)
            record.peak, record.gpus, record.complete = (
                max(peak, record.peak),
                listing.count,
                complete or record.complete,
            )
        size = listing.size
        if model.auto and ((complete and listing.estimated) or peak > size):
            size = int(max(peak, record.peak) * _MARGIN)
            listing.estimated, listing.unknown = listing.estimated and not complete, False
        size = min(max(size, peak), max(self._largest(listing), listing.size))
        if size != listing.size or (complete and not listing.trial):
            listing.size = size
            self.update(listing)
        declared = model.vram if model.gpus else model.vram // listing.count
        far_off = peak > 1.2 * declared + 256 * MIB or (
            complete and declared > 2 * max(peak, record.peak) + 1024 * MIB
        )
        if declared and far_off and not listing.warned:
            listing.warned = True
            advice = "which it gets from now on. Raise" if peak > declared else "so far. Consider lowering"
            logger.warning(
                "The model %s declares %s but needs %s, %s its vram=.",
                listing.name, format_size(declared), format_size(peak), advice,
            )  # fmt: skip

    def set_trial(self, listing: ModelEntry, trial: MeasuringRun | None) -> None:
        if trial or listing.trial:
            listing.trial = trial
            (self.trials.add if trial else self.trials.discard)(listing)
            self.update(listing)
