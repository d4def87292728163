"""The copies that this worker keeps in RAM: which models to read, and which copy goes first."""

import functools
import itertools
import math

from ...runner.protocol import Kept, NotKept, Sized
from ...scheduling import Scheduler
from ...units import MIB, format_duration, format_size
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .instructions import DropCopy, KeepCopy, LearnImports, Note, RecordRead, Release, Reserve, StartRead
from .outbox import Outbox
from .peers import Peers
from .queues import Queues
from .ram_copy import RamCopy
from .readings import Readings
from .resident import Resident, Share
from .residents import Residents

READING = "it is being read into RAM"
_AT_ONCE = 2  # readers, and also copies that wait for their first load
_PATIENCE = 10.0  # after which either holds no other back
_RETRY_AFTER = 600.0
_CHECK_EVERY = 2.0
_SPARE_RAM = 512 * MIB  # is left free on the host


class RamCopies:
    def __init__(
        self, out: Outbox, device: DeviceState | None, scheduler: Scheduler, catalog: Catalog, queues: Queues,
        residents: Residents, readings: Readings, peers: Peers,
    ) -> None:  # fmt: skip
        self.device = device  # None where no copies can be kept
        self.copies: dict[ModelEntry, RamCopy] = {}
        self.plain: dict[ModelEntry, tuple[str, float]] = {}  # why each is loaded without one, and until when
        self._out, self._scheduler, self._catalog, self._queues = out, scheduler, catalog, queues
        self._residents, self._readings, self._peers = residents, readings, peers
        self._wanted: dict[ModelEntry, bool] = {}  # and whether even with no task waiting
        self._renewals: dict[ModelEntry, RamCopy | None] = {}  # the new copies of those being reloaded
        self._timed_out: set[ModelEntry] = set()  # and no load has failed for that yet
        self._fills, self._watching, self._retry_at = 0, False, 0.0

    def of(self, entry: ModelEntry) -> RamCopy | None:
        copy = self.copies.get(entry)
        return copy if copy and copy.kept else None

    def for_load(self, resident: Resident) -> list[RamCopy | None]:
        renewed, entry = self._renewals if resident.trial else {}, resident.entry
        return [renewed.get(each, self.of(each)) if entry.count == 1 else None for each in entry.parts]

    def is_ready(self, entry: ModelEntry, *, anyway: bool = True) -> bool:
        """Whether a load may begin. If not, the model is read first."""
        if not (self.device and entry.model.in_ram) or entry.count > 1 or entry.found.error or self.of(entry):
            return True
        if entry in self._timed_out or (entry in self.plain and self._out.now < self.plain[entry][1]):
            return True
        if entry.guests:
            if False not in [self.is_ready(each, anyway=anyway) for each in entry.parts]:
                return True
        elif entry not in self.copies:
            self._wanted[entry] = anyway or self._wanted.get(entry, False)
        if not entry.unread:
            self._catalog.change(entry, unread=READING)
        return False

    def take_error(self, entry: ModelEntry) -> Exception | None:
        """A read that timed out stands for one failed load."""
        late = [each for each in entry.parts if each in self._timed_out]
        self._timed_out.difference_update(late)
        return late[0].too_slow() if late else None

    def poll(self) -> None:
        """Read ahead for queues that have just filled, and start the readers whose turn has come."""
        queues, now = self._queues, self._out.now
        filled, self._fills = queues.fills - self._fills, queues.fills
        for key in list(itertools.islice(reversed(queues.depths), filled)) if self.device else ():
            entry = self._catalog.of(key)
            if not (entry and entry.model.in_ram and entry not in self.copies and queues.available(key)):
                continue
            self._timed_out.difference_update(entry.parts)  # that was before this task
            if not (
                self._residents.holding(entry) or self._peers.holders(key) or self._catalog.refusal(entry)
            ):
                self.is_ready(entry, anyway=False)
        for entry in sorted(self._wanted, key=self._rank):
            rank = self._rank(entry)
            if queues.drained or (rank == math.inf and not self._wanted[entry]):
                del self._wanted[entry]
                self._unbar(entry)
                continue
            ahead = [
                each.since
                for each in self.copies.values()
                if now < each.since + _PATIENCE
                and self._rank(each.entry) <= rank
                and not (each.kept and (each.used or self._rank(each.entry) == math.inf))
                and not (each.kept and set(each.entry.hosts) & set(entry.hosts))  # it may wait for this one
            ]
            if len(ahead) >= _AT_ONCE:
                if self._retry_at <= now:
                    self._retry_at = min(ahead) + _PATIENCE
                    self._out.timers.at(self._retry_at, lambda: None)
                return
            if not entry.awaits:
                self._read(entry)

    def said(self, copy: RamCopy, message: Sized | Kept | NotKept) -> None:
        out, entry = self._out, copy.entry
        if not (self.is_reading(copy) and self.device):
            return
        if isinstance(message, NotKept):
            if not message.lasting:  # its loader has failed, so the same would happen on a device
                copy.failure = f"{message.reason}: {message.detail}".rstrip(": .")
            self._give_up(copy, message)
        elif isinstance(message, Sized):
            copy.size = self._catalog.measurements.change(entry, self.device.label).peak = message.size
            self._catalog.measurements.set_imports(entry.model.name, message.imports)
            out.give(LearnImports(entry.model.name, message.imports))
            self._readings.read([self.device], functools.partial(self._make_room, copy, self.device))
        elif copy.share:
            seconds, copy.since, copy.kept = out.now - copy.since, out.now, True
            copy.timer.cancel()
            out.log.info(
                "Read %s into RAM (%s) in %s.", entry.name, format_size(copy.size), format_duration(seconds)
            )
            out.give(Note(copy.share.id, {"held": copy.size}))
            out.give(RecordRead(entry, copy.size, seconds))
            self._catalog.measurements.change(entry, self.device.label).load = seconds
            if copy is self.copies.get(entry):
                self.plain.pop(entry, None)
                self._changed(entry)
            self._watch(self.device)

    def is_reading(self, copy: RamCopy) -> bool:
        return not copy.kept and copy in (self.copies.get(copy.entry), self._renewals.get(copy.entry))

    def renew(self, entry: ModelEntry) -> RamCopy | None:
        """Read it again beside its copy, if it has one. Until `end_renewal`, only a trial gets that."""
        copy = self._renewals[entry] = RamCopy(entry, self._out.now) if entry in self.copies else None
        if copy:
            self._start(copy)
        return copy

    def end_renewal(self, entry: ModelEntry, *, keep: bool) -> None:
        copy = self._renewals.pop(entry, None)
        if not keep:
            self._discard(copy)
            return
        self.forget(entry)
        if copy and self.device:
            self.copies[entry] = copy
            self._changed(entry)
            self._watch(self.device)

    def read_seconds(self, entry: ModelEntry) -> float:
        return self._catalog.measurements.get(entry, self.device.label).load if self.device else 0.0

    def do_without(self, entry: ModelEntry, why: NotKept) -> None:
        if self.plain.get(entry, ("",))[0] != why.reason:
            detail = f" ({why.detail})" if why.detail else ""
            self._out.log.warning(
                "%s is not kept in RAM, so each load runs its loader: %s%s.", entry.name, why.reason, detail
            )
        self.plain[entry] = why.reason, math.inf if why.lasting else self._out.now + _RETRY_AFTER
        self.drop(entry)

    def drop(self, entry: ModelEntry) -> None:
        self._wanted.pop(entry, None)
        self._discard(self.copies.pop(entry, None))
        self._changed(entry)

    def forget(self, entry: ModelEntry | None = None) -> None:
        """Its loader, or every loader, is to be run afresh."""
        for each in (
            entry.parts
            if entry
            else [*self.copies, *self._wanted, *self.plain, *self._timed_out, *self._renewals]
        ):
            self.plain.pop(each, None)
            self._timed_out.discard(each)
            self._stop_renewing(each)
            self.drop(each)

    def _unbar(self, entry: ModelEntry) -> None:
        for each in (entry, *(host for host in entry.hosts if host.unread)):
            self._catalog.change(each, unread="")

    def _changed(self, entry: ModelEntry) -> None:
        self._unbar(entry)
        has_to_read = entry not in self.copies and entry not in self.plain
        self._scheduler.set_read_time(entry.name, self.read_seconds(entry) * has_to_read)

    def _rank(self, entry: ModelEntry) -> float:
        """Of its best waiting work."""
        queues, keys = self._queues, list(self._queues.of(entry.name))
        keys += [key for key in queues.depths if self._catalog.of(key) in entry.hosts] if entry.hosts else []
        return min(map(queues.rank, filter(queues.available, keys)), default=math.inf)

    def _read(self, entry: ModelEntry) -> None:
        def start() -> None:
            if not self.is_reading(copy):
                return
            if self._could_have(device) < max(1, size):  # or its loader would run twice
                self.do_without(entry, _too_big(size))
            else:
                self._start(copy)

        assert self.device
        device = self.device
        del self._wanted[entry]
        size = self._catalog.measurements.get(entry, device.label).peak or entry.found.estimate or 0
        copy = self.copies[entry] = RamCopy(entry, self._out.now)
        self._readings.read([device], start)

    def _start(self, copy: RamCopy) -> None:
        def timed_out() -> None:
            copy.failure = str(entry.too_slow()).rstrip(".")
            if copy is self._renewals.get(entry):
                self._stop_renewing(entry)
            else:
                self._timed_out.add(entry)
                self.drop(entry)

        entry = copy.entry
        self._out.give(StartRead(copy, entry.found.exact_name or entry.name))
        if limit := entry.model.load_timeout:
            copy.timer = self._out.later(limit, timed_out)

    def _give_up(self, copy: RamCopy, why: NotKept) -> None:
        if copy is self._renewals.get(copy.entry):
            self._stop_renewing(copy.entry)
        else:
            self.do_without(copy.entry, why)

    def _stop_renewing(self, entry: ModelEntry) -> None:
        """A trial then runs the loader."""
        if copy := self._renewals.get(entry):
            self._renewals[entry] = None
            self._discard(copy)

    def _discard(self, copy: RamCopy | None) -> None:
        if copy:
            copy.timer.cancel()
            self._out.give(DropCopy(copy))
            if copy.share:
                self._out.give(Release(copy.share.id))

    def _make_room(self, copy: RamCopy, device: DeviceState) -> None:
        def reserved(share: Share | str) -> None:
            if not self.is_reading(copy):
                if isinstance(share, Share):
                    self._out.give(Release(share.id))
            elif isinstance(share, Share):
                copy.share = share
                self._out.give(KeepCopy(copy))
            else:
                self._give_up(copy, _too_big(copy.size))

        if not self.is_reading(copy):
            return
        if copy.size > self._could_have(device):
            reserved("")
            return
        self._free(copy.size - self._room(device), f"to make room for {copy.entry.name}")
        self._out.ask(Reserve(device.label, copy.size, copy.entry.name, 0), reserved)

    def _could_have(self, device: DeviceState) -> int:
        return self._room(device) + sum(each.size for each in self.copies.values() if each.kept)

    def _room(self, device: DeviceState) -> int:
        """Models that run on the CPU share the budget, and come first."""
        cpu = self._catalog.cpu
        on_cpu = (
            cpu.usage.taken_by(lambda _: True) + sum(each.size for each in cpu.usage.waiters) if cpu else 0
        )
        within_budget = device.budget - device.usage.taken_by(lambda _: True) - on_cpu
        unheld = device.usage.unheld + (cpu.usage.unheld if cpu else 0)
        # What is free can keep a model off a CPU that has room in its budget.
        kept_out = cpu.foreign if cpu and self._waits_for(cpu) else 0
        return min(within_budget, device.usage.reading.free - unheld - _SPARE_RAM, -kept_out or within_budget)

    def _waits_for(self, cpu: DeviceState) -> bool:
        entries = (self._catalog.of(key) for key in self._queues.depths if self._queues.available(key))
        reach = cpu.budget - cpu.foreign - cpu.pinned
        return bool(cpu.schedule) and any(
            each and reach < each.size_on(cpu) <= cpu.budget for each in entries
        )

    def _by_use(self) -> list[RamCopy]:
        """Least useful first, by the reading that each saves for a byte."""

        def use(copy: RamCopy) -> tuple[bool, bool, float, float]:
            entry, residents = copy.entry, self._residents.holding(copy.entry)
            needed = not any(each.ready for each in residents) and self._rank(entry) < math.inf
            demand = max(self._scheduler.demand(each.name, self._out.now) for each in (entry, *entry.hosts))
            saves = demand * self.read_seconds(entry)
            return needed, not (entry.pin and residents), saves / max(1, copy.size), copy.since

        return sorted((each for each in self.copies.values() if each.kept), key=use)

    def _free(self, lacking: int, reason: str) -> None:
        for copy in self._by_use() if lacking > 0 else ():
            if lacking > 0:
                self._out.log.info("Dropping %s from RAM: %s", copy.entry.name, reason)
                lacking -= copy.size
                if not copy.used:  # or it would be read again at once, and dropped again
                    self.do_without(copy.entry, _too_big(copy.size))
                self.drop(copy.entry)

    def _watch(self, device: DeviceState) -> None:
        def check() -> None:
            self._free(0 if device.unreadable else -self._room(device), "the host is short of RAM")
            self._watching = False
            self._watch(device)

        if self.copies and not (self._watching or self._catalog.alone):
            self._watching = True
            self._out.later(_CHECK_EVERY, lambda: self._readings.read([device], check))


def _too_big(size: int) -> NotKept:
    what = f"its {format_size(size)}" if size else "it"
    return NotKept(f"there is no room for {what} within gpu_ram_budget and the free RAM", lasting=False)
