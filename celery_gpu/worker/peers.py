"""What this worker and the others know of each other."""

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from ..broker import notices
from ..broker.notices import Profile
from ..core.breaker import LONGEST_PAUSE
from ..scheduling import QueueKey
from ..units import format_duration
from .catalog import ModelEntry
from .device_state import DeviceState
from .resident import Resident

if TYPE_CHECKING:
    from .engine import Engine

_FIRST_CLAIM = 5.0  # how long a worker that has a model's files may take to claim its task


class Peers:
    def __init__(self, engine: Engine) -> None:
        self.profiles: dict[str, Profile] = {}
        self.profile_changed = True
        self._engine = engine
        self._notices: dict[tuple[str, str], Any] = {}
        self._published = -1
        self._copies: dict[str, int] = {}
        self._told_copies = self._copies
        self._deferred: dict[ModelEntry, str] = {}

    def hear(self, news: dict[tuple[str, str], Any]) -> None:
        # A notice is repeated to keep it alive, but the times in it count from its first appearance.
        changed = {name for name, notice in news.items() if notice != self._notices.get(name)}
        for worker, topic in changed:
            before, notice = self._notices.pop((worker, topic), None), news[worker, topic]
            if notice is not None:
                self._notices[worker, topic] = notice
            if topic == notices.WORKER:
                self.profiles.pop(worker, None)
                if notice:
                    self.profiles[worker] = Profile.from_json(notice)
                    self._published = -1
            elif topic == notices.COPIES:
                for name in {*(before or ()), *(notice or ())}:
                    self._recount(name)
        for worker in {worker for worker, topic in changed if topic != notices.COPIES}:
            self._tell_scheduler(worker)

    def _tell_scheduler(self, worker: str) -> None:
        profile, holdings = self.profiles.get(worker), self._notices.get((worker, notices.HOLDINGS))
        serves = (lambda key: profile.can_run(*key)) if profile else None
        self._engine.scheduler.set_peer(worker, holdings if profile else None, time.monotonic(), serves)

    def forget(self) -> None:
        """After an outage, everyone is heard anew."""
        self.hear(dict.fromkeys(self._notices))

    def publish(self) -> None:
        engine = self._engine
        if self.profile_changed:
            engine.broker.publish(notices.WORKER, self.profile().as_json())
            self.profile_changed = False
        if self._copies is not self._told_copies:
            engine.broker.publish(notices.COPIES, self._copies)
            self._told_copies = self._copies
        if self.profiles and self._published != engine.scheduler.summary_version:
            engine.broker.publish(notices.HOLDINGS, engine.scheduler.summary(time.monotonic()))
            self._published = engine.scheduler.summary_version

    def profile(self) -> Profile:
        engine = self._engine
        listings = list(engine.catalog.listings.values())
        usable = {
            each.name.lower()
            for each in listings
            if not (engine.queues.drained or engine.catalog.refusal(each))
        }
        tried = {name for card in engine.all_cards for name in card.model_breakers}
        failing = {name for name in tried if not self._could_load(engine.catalog[name])}
        return Profile(
            engine.hostname,
            engine.queues.selection,
            frozenset(name for name in usable if ":" not in name),
            frozenset(
                failing | {each.name for each in listings if each.variant and each.name.lower() not in usable}
            ),
            frozenset(each.name for each in listings if each.found.has_files),
        )

    def could_run_elsewhere(self, key: QueueKey) -> bool:
        """On a device where its model has not just failed to load."""
        engine = self._engine
        breakers = (card.model_breakers.get(key.model) for card in engine.all_cards)
        if any(each and each.pause >= LONGEST_PAUSE for each in breakers):
            # Whoever could have tried has had time to.
            return bool(self.holders(key) or self._copies.get(key.model))
        here = self._could_load(engine.catalog[key.model])
        return here or any(profile.can_run(*key) for profile in self.profiles.values())

    def _could_load(self, listing: ModelEntry) -> bool:
        def may(card: DeviceState) -> bool:
            if listing.name in card.model_breakers or card.unreadable or card in listing.refusals:
                return False
            pinned = card.usage.taken_by(lambda entry: entry.pinned and entry.label != listing.name)
            return engine.catalog.size_on(listing, card) <= card.ledger.budget - pinned

        engine = self._engine
        fallback = engine.cpu is not None and engine.catalog.can_fall_back(listing) and may(engine.cpu)
        return fallback or sum(map(may, engine.catalog.cards_for(listing))) >= listing.count

    # Copies

    def count_copies(self, listing: ModelEntry) -> None:
        """After one has come or gone here."""
        engine = self._engine
        copies = Counter(
            each.name
            for each in engine.residents()
            if each.phase != "asleep" and each.card in engine.catalog.cards_for(each.listing)
        )
        if copies != self._copies:
            self._copies = dict(copies)
            self._recount(listing.name)

    def _recount(self, name: str) -> None:
        listing = self._engine.catalog.listings.get(name)
        if listing and listing.model.max_copies:
            self._sync_exclusions(listing)

    def _sync_exclusions(self, listing: ModelEntry) -> None:
        for card in self._engine.cards.values():
            card.sync_exclusions(listing)
        self._engine.reservations.due_at = 0.0

    def holders(self, key: QueueKey) -> int:
        """Copies on other workers that take from the queue."""
        workers = (worker for worker, profile in self.profiles.items() if profile.can_run(*key))
        return sum(self._notices.get((worker, notices.COPIES), {}).get(key.model, 0) for worker in workers)

    def refusal(self, listing: ModelEntry, *, counted: bool = True) -> str:
        """Why no further copy may be loaded for now."""
        if counted and (most := listing.model.max_copies):
            theirs = (notice for (_, topic), notice in self._notices.items() if topic == notices.COPIES)
            if sum(copies.get(listing.name, 0) for copies in (self._copies, *theirs)) >= most:
                return f"its max_copies of {most} is reached"
        return self._deferred.get(listing, "")

    def pass_on(self, resident: Resident) -> None:
        """Give up one of a model's limited copies, for a queue that only a worker without one serves."""
        engine, listing, now = self._engine, resident.listing, time.monotonic()
        if not listing.model.max_copies or listing.pin or resident.retiring or not self.refusal(listing):
            return
        busy_above, settled = False, now - resident.since >= resident.load_seconds
        for lane in engine.settings.lanes.values():
            key = QueueKey(lane.name, listing.name)
            if engine.queues.selection.serves(*key):
                busy_above |= bool(engine.queues.available(key))
            elif key in engine.queues.depths and settled and not self.holders(key):
                patience = lane.starve_after if busy_above else 1.0
                wanted = any(profile.can_run(*key) for profile in self.profiles.values())
                if wanted and now - engine.queues.served_at[key] > patience:
                    resident.retiring = f"another worker needs its copy for {lane.name}"
                    resident.passed_on = True
                    if not resident.calls:
                        engine.evictions.evict(resident, resident.retiring)
                    return

    def defer(self, listing: ModelEntry, seconds: float, reason: str) -> None:
        def lift() -> None:
            self._deferred.pop(listing, None)
            self._sync_exclusions(listing)

        self._deferred[listing] = reason
        self._sync_exclusions(listing)
        self._engine.loop.later(seconds, lift)

    def leaves_to_others(self, listing: ModelEntry, key: QueueKey | None) -> bool:
        """A worker that has the model's files gets first claim over one that must download them."""
        if not key or not listing.model.files or listing.found.has_files:
            return False
        left = self._engine.queues.served_at.get(key, 0) + _FIRST_CLAIM - time.monotonic()
        for profile in self.profiles.values():
            if left > 0 and listing.name in profile.has_files and profile.can_run(*key):
                self.defer(
                    listing,
                    left,
                    f"{profile.hostname} has its files, and first claim for {format_duration(left)}",
                )
                return True
        return False
