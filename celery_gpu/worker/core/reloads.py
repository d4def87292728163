"""Reloading: a model's new weights take the place of the old in RAM, and then on one device after another.

Each reload is a generator, which yields what it is waiting for and goes on before the next decision.
"""

import functools
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal

from .calls import Calls
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .evictions import Evictions
from .instructions import Release, Reserve
from .line import Line
from .loads import Loads
from .outbox import Outbox
from .queues import Queues
from .ram import RamCopies
from .readings import Readings
from .resident import Resident, Share
from .residents import Residents

type Steps[T] = Generator[str, None, T]
type Shares = dict[DeviceState, Share]

_REPLACED = "it is being reloaded"
_REMEMBERED = 20


@dataclass
class Reload:
    model: str
    ticket: str  # chosen by whoever asked for it
    state: Literal["running", "done", "failed"] = "running"
    detail: str = "it waits for an earlier reload"


class _Failed(Exception):
    pass


class Reloads:
    def __init__(
        self, out: Outbox, catalog: Catalog, queues: Queues, residents: Residents, readings: Readings,
        evictions: Evictions, calls: Calls, loads: Loads, line: Line, ram: RamCopies,
    ) -> None:  # fmt: skip
        self.ended: deque[Reload] = deque(maxlen=_REMEMBERED)
        self.pending: deque[tuple[Reload, Steps[str]]] = deque()
        self._out, self._catalog, self._queues, self._residents = out, catalog, queues, residents
        self._readings, self._evictions, self._calls = readings, evictions, calls
        self._loads, self._line, self._ram = loads, line, ram

    def add(self, entry: ModelEntry, ticket: str) -> None:
        self.pending.append((Reload(entry.name, ticket), self._reload(entry)))

    def poll(self) -> None:
        while self.pending:
            reload, steps = self.pending[0]
            try:
                reload.detail = next(steps)
                return
            except StopIteration as end:
                reload.state, reload.detail = "done", end.value
                self._out.log.info("%s.", reload.detail)
            except _Failed as error:
                reload.state, reload.detail = "failed", str(error)
                self._out.log.error("%s", reload.detail)
            self.ended.append(self.pending.popleft()[0])

    def _reload(self, entry: ModelEntry) -> Steps[str]:
        places: list[str] = []
        in_ram: list[str] = []  # the variants that are renewed there, and are on no device
        for each in self._catalog.variants(entry):
            try:
                before = len(places)
                yield from self._renew(each, places)
                in_ram += [each.name] * (len(places) == before and self._is_in_ram(each))
            except _Failed as error:
                mixed = f" The new weights are in use on {', '.join(places)}." if places else ""
                mixed += f" The new weights of {', '.join(in_ram)} are in RAM." if in_ram else ""
                raise _Failed(f"{each.name} could not be reloaded: {error}{mixed}") from None
            finally:
                for part in each.parts:
                    self._ram.end_renewal(part, keep=False)
        names = {each.name for each in entry.model.members}
        self._catalog.reloaded_at |= dict.fromkeys(names, self._out.now)
        for caller in [each for each in self._residents if names & each.beside.keys()]:
            yield from self._end(caller)  # its tasks' direct calls have a copy of their own
            self._load_again(caller.entry, caller.entry.pin)
        if in_ram and not places:
            return f"{entry.name} is reloaded in RAM, and its new weights have been tried on a device"
        if not places:
            return f"{entry.name} is not loaded, and its next load will have the new weights"
        return f"{entry.name} is reloaded on {', '.join(dict.fromkeys(places))}"

    def _renew(self, entry: ModelEntry, places: list[str]) -> Steps[None]:
        parts = entry.parts
        copies = [copy for part in parts if (copy := self._ram.renew(part))]
        yield from _until(lambda: not any(map(self._ram.is_reading, copies)), "it is being read into RAM")
        for copy in (each for each in copies if each.failure):
            raise _Failed(f"{copy.failure}. The old weights stay.")
        new = yield from self._prove(entry)
        for part in parts:
            self._ram.end_renewal(part, keep=True)
            for user in (part, *part.hosts):
                for device in list(user.breakers):
                    self._catalog.worked(user, device)
        places += [new.where] if new else []
        for old in [each for each in self._holders(entry) if each is not new]:
            was_loading = old.phase == "loading" and old.entry.model.cache  # perhaps the old weights
            if _is_worth_replacing(old):
                new = yield from self._replace(old)
                places += [new.where] if new else []
            yield from self._end(old)
            self._load_again(old.entry, was_loading or old.entry.pin)

    def _holders(self, entry: ModelEntry) -> list[Resident]:
        return list(dict.fromkeys(each for part in entry.parts for each in self._residents.holding(part)))

    def _prove(self, entry: ModelEntry) -> Steps[Resident | None]:
        """The old copy in RAM serves every other load until the new weights have loaded on a device.

        Returns the resident that has them, if it has replaced one.
        """

        def serving() -> Resident | None:
            return next(filter(_is_worth_replacing, self._holders(entry)), None)

        granted: list[tuple[int, Shares]] = []
        while not granted:
            if (old := serving()) and (new := (yield from self._replace(old))):
                return new
            if not self._is_in_ram(entry):
                return None
            if not self._could_fit(entry):
                raise _Failed(
                    "its new weights can't be tried, since pinned models, a drain or the budget leave it no "
                    "device. The old weights stay in RAM, until `celery gpu unload` drops them."
                )
            self._line.ask_for_trial(entry, lambda size, shares: granted.append((size, shares)))
            yield from _until(
                lambda: granted or serving() or not (self._is_in_ram(entry) and self._could_fit(entry)),
                "it waits for room in which to try its new weights",
            )
            self._line.cancel_trial(entry)
        if self._queues.drained:
            self._release(granted[0][1])
        else:
            tried = yield from self._try(entry, *granted[0], functools.partial(self._left_in_ram, entry))
            self._evictions.evict(tried, "its new weights have been tried", for_good=True)
        return None

    def _is_in_ram(self, entry: ModelEntry) -> bool:
        return not self._queues.drained and any(map(self._ram.of, entry.parts))

    def _left_in_ram(self, entry: ModelEntry) -> str:
        kept = all(map(self._ram.of, entry.parts))
        return "The old weights stay in RAM." if kept else "The old weights are no longer in RAM."

    def _could_fit(self, entry: ModelEntry) -> bool:
        devices = (each for each in self._catalog.devices_for(entry) if not each.drained)
        fitting = [each for each in devices if entry.size_on(each) <= each.budget - each.pinned]
        return sum(each not in entry.refusals for each in fitting) >= entry.count

    def _replace(self, old: Resident) -> Steps[Resident | None]:
        """None if the old one has gone, and its memory has been taken before the new one could load."""
        entry, traits = old.entry, old.entry.model.traits
        size = old.reserved if old.exclusive else max(map(entry.size_on, old.devices))
        # Two residents of a server that the worker did not start would be one and the same.
        alone = old.exclusive or entry.exclusive or traits.attached or traits.remote
        lost: list[str] = []
        shares = {} if alone else (yield from self._room_beside(old, size, lost))
        if not _is_worth_replacing(old):
            self._release(shares)
            return None
        if shares:
            but = f", but not those of {', '.join(lost)}, evicted to make room" if lost else ""
            return (yield from self._load(old, size, shares, lambda: f"The old weights stay{but}."))
        in_ram = all(self._ram.for_load(old))

        def outcome() -> str:
            return self._left_in_ram(entry) if in_ram else "There was no room to keep the old ones."

        self._catalog.change(entry, reloading=f"{_REPLACED}, with no room for two copies")
        try:
            yield from self._end(old)
            if not (shares := (yield from self._reserve(old, size))):
                return None
            return (yield from self._load(old, size, shares, outcome))
        finally:
            self._catalog.change(entry, reloading="")
            self._load_again(entry, entry.pin)

    def _load(self, old: Resident, size: int, shares: Shares, outcome: Callable[[], str]) -> Steps[Resident]:
        new = yield from self._try(old.entry, size, shares, outcome)
        for each in filter(None, (self._residents.promote(new), old)):
            self._calls.retire(each, _REPLACED)
        return new

    def _try(
        self, entry: ModelEntry, size: int, shares: Shares, outcome: Callable[[], str]
    ) -> Steps[Resident]:
        new = self._loads.begin_trial(entry, size, shares)
        yield from _until(lambda: new.phase != "loading", f"its new weights are loading on {new.where}")
        if not new.ready:
            yield from _until(lambda: _has_left(new), "its new runner is ending")
            cause = new.failure or "its load was ended, for an operator or for other work"
            raise _Failed(f"{cause.rstrip('.')}. {outcome()}")
        return new

    def _end(self, old: Resident) -> Steps[None]:
        """A server that sleeps keeps its weights, so that won't do."""
        while not _has_left(old):
            if old.retiring != _REPLACED or old.phase == "asleep":
                self._calls.retire(old, _REPLACED)
            if not _has_left(old):
                yield f"its old weights are in use on {old.where}"

    def _load_again(self, entry: ModelEntry, wanted: bool) -> None:
        """Even if no task asks for it."""
        if wanted and not self._queues.drained:
            self._catalog.change(entry, asked_for=True)

    # Memory

    def _room_beside(self, old: Resident, size: int, lost: list[str]) -> Steps[Shares]:
        """Models that no task wants make room. `lost` gets those whose old weights can't be had again."""
        read: list[None] = []
        self._readings.read(old.devices, lambda: read.append(None))
        yield from _until(lambda: read, "it waits for the ledger")
        victims: dict[Resident, None] = {}
        for device in old.devices:
            lacking, here = size - device.usage.room, self._residents.on(device)
            unwanted = (each for each in here if each is not old and self._is_unwanted(each))
            for each in sorted(
                unwanted, key=lambda each: (self._is_last_copy(each, old), each.ready, each.since)
            ):
                if lacking > 0:
                    victims[each], lacking = None, lacking - each.reserved
            if lacking > 0 or device.crowded or device.device.one_process:
                return {}
        lost += [each.name for each in victims if self._is_last_copy(each, old)]
        for each in victims:
            self._evictions.evict(each, f"to make room for reloading {old.name}", for_good=True)
        yield from _until(lambda: all(each.phase != "evicting" for each in victims), "it waits for memory")
        return (yield from self._reserve(old, size))

    def _is_last_copy(self, other: Resident, old: Resident) -> bool:
        """Whether it has a model of `old`'s, as another variant or in another set, that RAM doesn't keep."""
        models = {part.model.name for part in old.entry.parts}
        parts = zip(other.entry.parts, self._ram.for_load(other), strict=True)
        return other.staying and any(part.model.name in models and not copy for part, copy in parts)

    def _is_unwanted(self, resident: Resident) -> bool:
        if resident.phase != "idle":
            return not resident.staying
        queued = any(map(self._queues.available, self._queues.run_by(resident.entry)))
        return not (queued or resident.claimed or resident.pinned)

    def _reserve(self, old: Resident, size: int) -> Steps[Shares]:
        """On each of its devices, or on none."""
        answers: dict[DeviceState, Share | str] = {}
        for device in old.devices:
            then = functools.partial(answers.__setitem__, device)
            self._out.ask(Reserve(device.label, size, old.entry.name, 0), then)
        yield from _until(lambda: len(answers) == len(old.devices), "it waits for the ledger")
        shares = {each: share for each in old.devices if isinstance(share := answers[each], Share)}
        if shares == answers and not self._queues.drained:
            return shares
        self._release(shares)
        return {}

    def _release(self, shares: Shares) -> None:
        for share in shares.values():
            self._out.give(Release(share.id))


def _is_worth_replacing(resident: Resident) -> bool:
    return resident.ready and resident.entry.model.cache and not resident.retiring


def _has_left(resident: Resident) -> bool:
    return resident.phase == "gone" or resident.is_spare


def _until(condition: Callable[[], Any], reason: str) -> Steps[None]:
    while not condition():
        yield reason
