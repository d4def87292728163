"""What an operator can tell a running worker. Each runs on the GPU thread, and says what it did."""

from typing import TYPE_CHECKING

from ..errors import ConfigurationError
from ..scheduling import QueueKey
from ..units import format_size, parse_budget
from .catalog import ModelEntry
from .device_state import DeviceState
from .resident import Resident

if TYPE_CHECKING:
    from .engine import Engine

_DRAINING = "the worker is draining"
_UNLOADED = "an operator unloaded it"


class Controls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._before_drain: set[ModelEntry] = set()  # those of them that are pinned come back
        self._to_load: set[ModelEntry] = set()

    def _listing(self, name: str) -> ModelEntry:
        self._engine.catalog.get(name)
        return self._engine.catalog[name]

    def _residents(self, listing: ModelEntry | None) -> list[Resident]:
        return [
            each
            for each in self._engine.residents()
            if listing in (None, each.listing) and each.phase != "leaving"
        ]

    def load(self, model: str) -> str:
        """It waits in the ledger's line, so idle models make room for it."""
        engine, listing = self._engine, self._listing(model)
        if not listing.model.cache:
            raise ConfigurationError(f"{listing.name} is not cached, so it is only loaded for a task.")
        if engine.queues.drained:
            raise ConfigurationError("The worker is drained. Resume it first.")
        if awake := [each for each in self._residents(listing) if each.phase != "asleep"]:
            for resident in awake:
                resident.retiring = "" if resident.retiring == _UNLOADED else resident.retiring
            return f"{listing.name} is {'loaded' if awake[0].phase == 'ready' else 'loading'} already"
        if reason := engine.catalog.refusal(listing) or self._obstacle(listing):
            raise ConfigurationError(f"{listing.name} can't be loaded here: {reason.rstrip('.')}.")
        self._ask_for(listing)
        return f"loading {listing.name}"

    def _obstacle(self, listing: ModelEntry) -> str:
        """What no eviction would clear."""
        catalog = self._engine.catalog

        def on(card: DeviceState) -> str:
            pinned = [each for each in card.tenants if each.listing.pin and each.phase != "leaving"]
            left = card.ledger.budget - sum(each.size for each in pinned)
            if pinned and (size := catalog.size_on(listing, card)) > left:
                names = ", ".join(each.name for each in pinned)
                return (
                    f"it needs {format_size(size)}, and the pinned models on {card.id} ({names}) "
                    f"leave {format_size(max(0, left))}"
                )
            return "" if (reason := card.refusal(listing)) == listing.awaits else reason

        reasons = [on(card) for card in catalog.cards_for(listing)]
        return next(filter(None, reasons), "") if reasons.count("") < listing.count else ""

    def _ask_for(self, listing: ModelEntry) -> None:
        self._to_load.add(listing)
        self._pass_on()

    def _pass_on(self) -> None:
        """The line would take a copy that is still leaving for the one asked for."""
        engine = self._engine
        leaving = {each.listing for each in engine.residents() if each.phase == "leaving"}
        engine.reservations.asked_for |= self._to_load - leaving
        engine.reservations.due_at = 0.0
        self._to_load &= leaving
        if self._to_load:
            engine.loop.later(0.05, self._pass_on)

    def unload(self, model: str) -> str:
        engine, listing = self._engine, self._listing(model)
        if listing.pin:
            raise ConfigurationError(f"{listing.name} is pinned. Unpin it first.")
        engine.reservations.asked_for.discard(listing)
        self._to_load.discard(listing)
        engine.reservations.due_at = 0.0
        if listing.preload:
            listing.preload = False
            engine.catalog.update(listing)
        busy = self._retire(listing, _UNLOADED)
        if busy is None:
            return f"{listing.name} is not loaded"
        wanted = any(engine.queues.available(QueueKey(lane, listing.name)) for lane in engine.settings.lanes)
        return (
            f"unloading {listing.name}"
            + " once its running tasks have ended" * busy
            + "; tasks are queued for it, so it will be loaded again" * wanted
        )

    def _retire(self, listing: ModelEntry | None, reason: str) -> bool | None:
        """Whether any is busy, or None if there is none."""
        engine, residents = self._engine, self._residents(listing)
        for resident in residents:
            if engine.runs.recall(resident):
                resident.retiring = reason
            else:
                engine.evictions.evict(resident, reason, for_good=True)
        return any(each.calls for each in residents) if residents else None

    def pin(self, model: str) -> str:
        """Loads it too."""
        loading = self.load(model).startswith("loading")
        return self._set_pin(model, True) + ", and loading" * loading

    def unpin(self, model: str) -> str:
        return self._set_pin(model, False)

    def _set_pin(self, model: str, pin: bool) -> str:
        engine, listing = self._engine, self._listing(model)
        was_pinned, listing.pin = listing.pin, pin
        engine.catalog.update(listing)
        for resident in self._residents(listing):
            resident.note(pinned=pin, evictable=not pin)
            resident.retiring = "" if pin and not engine.queues.drained else resident.retiring
        return f"{listing.name} is {'pinned' if pin else 'no longer pinned' if was_pinned else 'not pinned'}"

    def drain(self) -> str:
        """Take no more work, finish what runs, and free the devices, of pinned models too."""
        line = self._engine.reservations
        self._before_drain |= (
            {each.listing for each in self._residents(None)} | line.asked_for | self._to_load
        )
        line.asked_for.clear()
        self._to_load.clear()
        self._set_drained(True)
        busy = self._retire(None, _DRAINING)
        return "drained" if busy is None else "draining" + ": running tasks will finish first" * busy

    def resume(self) -> str:
        if not self._engine.queues.drained:
            return "it was not drained"
        self._set_drained(False)
        for resident in self._engine.residents():
            resident.retiring = "" if resident.retiring == _DRAINING else resident.retiring
        while self._before_drain:
            if (listing := self._before_drain.pop()).pin:
                self._ask_for(listing)
        return "taking work again"

    def _set_drained(self, drained: bool) -> None:
        engine = self._engine
        engine.queues.drained = drained
        engine.reservations.leave()
        engine.queues.retell()
        for card in engine.all_cards:
            card.tell()

    def budget(self, size: str, device: str = "") -> str:
        """`device` is an index, a label or the start of a UUID; without one, all devices change."""
        engine, budget, word = self._engine, parse_budget(size, "The budget"), device.replace(" ", "").lower()
        cards = [
            card
            for card in engine.cards.values()
            if word in ("", str(card.device.index), card.id.replace(" ", "").lower())
            or (not word.isdecimal() and card.device.uuid.lower().startswith(word))
        ]
        if not cards:
            raise ConfigurationError(
                f"There is no device {device!r} here. Choose from: {', '.join(engine.cards)}."
            )
        for card, size_there in [(card, budget.of(card.device.total)) for card in cards]:
            card.ledger.budget = size_there
            engine.scheduler.set_capacity(card.id, card.ledger.budget)
            card.read_at = 0.0
        for listing in engine.catalog.listings.values():
            engine.catalog.update(listing)
        engine.reservations.leave()  # a waiter carries the budget that it was made with
        engine.reservations.due_at = 0.0
        return ", ".join(f"{card.id} has a budget of {format_size(card.ledger.budget)}" for card in cards)
