"""This worker in the ledger's line: waiting for memory that others hold, and giving way to those who wait."""

import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..ledger import Waiter, WaiterRecord
from ..ledger.records import turn_of
from ..scheduling import QueueKey
from ..scheduling.give_way import Holder, choose
from .catalog import ModelEntry
from .device_state import DeviceState
from .resident import Resident

if TYPE_CHECKING:
    from .engine import Engine

_EVERY = 0.05
_MOST_WAITS = 8
_LEAST_TRIAL = 1 << 30


@dataclass
class Wait:
    waiter: Waiter
    terms: object  # None while no device would take it


class Reservations:
    def __init__(self, engine: Engine) -> None:
        self.waits: dict[tuple[ModelEntry, bool], Wait] = {}  # by model, and whether it is for a CPU fallback
        self.asked_for: set[ModelEntry] = set()  # to be loaded with no task waiting
        self.due_at = 0.0
        self._engine = engine
        self._ranks = {lane: rank for rank, lane in enumerate(engine.settings.lanes)}

    def rank(self, key: QueueKey | None) -> int:
        return self._ranks[key.lane] if key else len(self._ranks) - 1

    # Waiting

    def poll(self) -> None:
        engine = self._engine
        wanted = self._wanted()
        self.due_at = time.monotonic() + _EVERY if wanted or engine.queues.depths else math.inf
        for which in self.waits.keys() - wanted.keys():
            self.waits.pop(which).waiter.cancel()
        for which, key in wanted.items():
            listing, fallback = which
            wait = self._wait_for(listing, key, fallback)
            if wait and (reservations := wait.waiter.try_reserve(pid=0)):
                del self.waits[which]
                self.due_at = 0.0
                engine.loads.load_reserved(listing, key, reservations, fallback)
            elif wait:
                for card in engine.all_cards:
                    if card.ledger in wait.waiter.aimed and not card.usage.waiters:
                        card.read_at = 0.0  # its own residents may have to give way

    def leave(self, listing: ModelEntry | None = None) -> None:
        for which in [
            each for each in self.waits if listing in (None, each[0]) and (not listing or not each[1])
        ]:
            self.waits.pop(which).waiter.cancel()

    def others_wait(self, card: DeviceState, listing: ModelEntry, key: QueueKey | None) -> bool:
        """Whether a load for `key` would pass someone in the line."""
        own = self.waits.get((listing, False))
        ahead = (place for place in card.usage.waiters if not place.stalled and place.rank <= self.rank(key))
        return any(not own or place.order < own.waiter.place.order for place in ahead)

    def _is_shared(self) -> bool:
        """Whether anything but this worker's own schedule has a say in its cards."""
        own = {
            wait.waiter.id
            for (each, _), wait in self.waits.items()
            if not (each.lodges or each in self.asked_for)
        }
        cards = self._engine.cards.values()
        return any(
            card.reserved_outside or any(place.id not in own for place in card.usage.waiters)
            for card in cards
        )

    def _wanted(self) -> dict[tuple[ModelEntry, bool], QueueKey | None]:
        engine = self._engine
        wanted: dict[tuple[ModelEntry, bool], QueueKey | None] = {}
        shared = self._is_shared()
        keys = engine.queues.depths if shared else engine.queues.special
        for key in sorted(keys, key=lambda key: (self.rank(key), engine.queues.served_at[key])):
            listing = engine.catalog.listings.get(key.model)
            if not listing or not engine.queues.available(key):
                continue
            if listing.model.cpu_fallback is not None:
                engine.lodgings.tell_depth(key)
                if not engine.lodgings.of(listing, fallback=True) and engine.lodgings.falls_back(
                    listing, key
                ):
                    wanted.setdefault((listing, True), key)
            room_in_line = listing.lodges or (shared and len(wanted) < _MOST_WAITS)
            if room_in_line and (listing, False) not in wanted and self._needs_copy(listing, key):
                wanted[listing, False] = key
        self.asked_for -= {
            each.listing for each in engine.residents() if each.phase not in ("leaving", "asleep")
        }
        leaving = {each.listing for each in engine.residents() if each.phase == "leaving"}
        return dict.fromkeys(((listing, False) for listing in self.asked_for - leaving), None) | wanted

    def _needs_copy(self, listing: ModelEntry, key: QueueKey) -> bool:
        engine, model = self._engine, listing.model
        mine = [each for each in engine.residents() if each.listing is listing and each.phase != "asleep"]
        mine = [each for each in mine if each.card in engine.catalog.cards_for(listing)]
        if any(each.phase != "ready" for each in mine) or (
            mine and (not listing.lodges or model.traits.remote)
        ):
            return False
        holders = len(mine) + engine.peers.holders(key)
        if not holders or not model.cache or model.traits.remote:
            return True
        known = engine.catalog.measurements.get(
            listing.name, model, engine.catalog.cards_for(listing)[0].device.name
        )
        backlog = (
            engine.queues.available(key)
            * max(known.runs.values(), default=0)
            / (holders * listing.concurrency)
        )
        stuck = not mine and time.monotonic() - engine.queues.served_at[key] > max(1.0, 2 * known.load)
        return stuck or backlog > max(1.0, known.load)

    def _wait_for(self, listing: ModelEntry, key: QueueKey | None, fallback: bool) -> Wait | None:
        """The model's place in line, which it keeps while its terms or its candidates change."""
        engine, wait = self._engine, self.waits.get((listing, fallback))
        cards = [engine.cpu] if fallback and engine.cpu else engine.catalog.cards_for(listing)
        cards = [card for card in cards if not card.closed and not card.refusal(listing)]
        if listing.lodges:
            cards = [card for card in cards if not (card.crowded and card.tenants)]
        count = 1 if fallback else listing.count
        if len(cards) < count:
            if wait:
                wait.waiter.cancel()
                wait.terms = None
            return None
        size = max(engine.catalog.size_on(listing, card) for card in cards)
        exclusive = listing.wants_whole and not fallback
        if listing.exclusive and not (exclusive or fallback):
            at_least = max(size, listing.trial.at_least if listing.trial else 0, _LEAST_TRIAL)
            size = max(size, sorted(card.room_alone(at_least) for card in cards)[-count])
            if wait and 0.95 * size <= wait.waiter.place.size <= size:
                size = wait.waiter.place.size  # foreign use flickers
        terms = (size, self.rank(key), exclusive, cards)
        if wait and wait.terms == terms:
            return wait
        waiter = Waiter(
            [card.ledger for card in cards], size, count=count, rank=self.rank(key), label=listing.name,
            exclusive=exclusive, evictable=not listing.pin and not listing.model.is_bare, children=True,
        )  # fmt: skip
        if wait:
            wait.waiter.cancel()
            old = wait.waiter.place
            turn = min(old.turn, turn_of(self.rank(key), old.since))
            waiter.place = replace(waiter.place, since=old.since, turn=turn)
        self.waits[listing, fallback] = Wait(waiter, terms)
        return self.waits[listing, fallback]

    # Giving way

    def give_way(self, card: DeviceState) -> None:
        """Evict as much as the first waiter lacks."""
        if card.unreadable or not card.tenants:
            return
        place, lacking = card.usage.shortfall(lambda stalled: self._could_free(card, stalled))
        reason = f"{place.label} waits for its memory" if place else ""
        if not place:
            lacking, reason = self._overdrawn(card)
        lacking -= sum(each.size for each in card.tenants if each.phase == "leaving")
        now = time.monotonic()
        holders = {each: holder for each in card.tenants if (holder := self._holder(each, card, place, now))}
        for resident in card.tenants:
            resident.wanted_on.pop(card, None)
        for resident in choose(holders, place.as_asker(now) if place else None, lacking, now):
            if holders[resident].running_since is None:
                self._engine.evictions.evict(resident, reason, for_good=resident.phase == "asleep")
            else:
                resident.wanted_on[card] = reason

    def _holder(
        self, resident: Resident, card: DeviceState, place: WaiterRecord | None, now: float
    ) -> Holder | None:
        """None for one that can't be evicted."""
        preempted = place is not None and self._preempts(place, resident)
        stays = resident.phase != "ready" or resident.listing.pin or not resident.size
        if resident.phase != "asleep" and (stays or (resident.listing.model.is_bare and not preempted)):
            return None
        calls = [] if preempted else list(resident.calls.values())
        has_work = resident.phase == "ready" and not resident.listing.model.is_bare
        return Holder(
            resident.size,
            self._best_rank(resident) if has_work else math.inf,
            resident.since,
            resident.load_seconds,
            resident.used_at,
            running_since=min((call.started or now for call in calls), default=None),
            claimed=resident.held is not None,
            asked=card in resident.wanted_on,
            blocked=bool(calls)
            and (card.tenants[resident].entry.id in card.usage.blocked or any(call.waits for call in calls)),
        )

    def _preempts(self, place: WaiterRecord, resident: Resident) -> bool:
        """By the waiter's own lane, not the rank that it has gained by waiting."""
        if not resident.calls or resident.listing.pin or place.own_rank >= self.rank(resident.queue):
            return False
        return self._engine.runs.may_preempt(resident)

    def _could_free(self, card: DeviceState, place: WaiterRecord) -> bool:
        """Whether preempting tasks here would serve a waiter that takes them to be immovable."""
        ids = {held.entry.id for each, held in card.tenants.items() if self._preempts(place, each)}
        asked = replace(place, size=0) if place.exclusive else place
        return bool(ids) and card.usage.fits_beside(
            asked,
            lambda entry: not entry.evictable and entry.id not in ids,
            card.usage.ceiling(place.budget),
        )

    @staticmethod
    def _overdrawn(card: DeviceState) -> tuple[int, str]:
        usage = card.usage
        if (over := sum(each.listing.size for each in card.residents.values()) - card.ledger.budget) > 0:
            return over, "the budget has been lowered"
        if usage.foreign and not usage.doubt and all(each.phase == "ready" for each in card.tenants):
            return (
                usage.unheld - usage.reading.free,
                "other processes have taken memory that it needs at its peak",
            )
        return 0, ""

    def _best_rank(self, resident: Resident) -> float:
        keys = (QueueKey(lane, resident.name) for lane in self._ranks)
        return next((self.rank(key) for key in keys if self._engine.queues.available(key)), math.inf)
