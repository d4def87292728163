"""Reading a device's ledger, and making reservations in it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ..devices.base import Device
from ..units import Budget
from .files import ENTRY, WAITER, DeviceFolder
from .records import LONGEST_LABEL, LOWEST, NAMESPACE, Entry, WaiterRecord, decode, turn_of
from .usage import Usage, by_holder, is_present, usage_of


class Reservation:
    def __init__(self, ledger: Ledger, entry: Entry, foreign: int) -> None:
        self.ledger, self.entry, self.foreign_before = ledger, entry, foreign
        self._slot = ledger.page.keep(ENTRY, vars(entry))

    @property
    def path(self) -> Path:
        return self._slot.path

    def fileno(self) -> int:
        """A process that inherits this keeps the reservation alive if its maker is killed."""
        return self._slot.fd

    def update(self, **changes: Any) -> None:
        if changes.get("pid", self.entry.pid) != self.entry.pid:
            changes.setdefault("base", 0)
        self.entry = replace(self.entry, **changes)
        self._slot.write(vars(self.entry))

    def settle(self) -> int:
        """After a load: record what it took, which the driver may show only as a rise in total use."""
        usage = self.ledger.usage()
        rise = min(max(0, usage.foreign - self.foreign_before), self.entry.size)
        self.update(held=usage.measured.get(self.entry.id, rise))
        return self.entry.held

    def release(self) -> None:
        self._slot.close()


class Ledger:
    """One device's reservations and waiters."""

    def __init__(self, folder: Path | DeviceFolder | None, device: Device, budget: Budget | None) -> None:
        self.device = device
        self.budget = budget.of(device.total) if budget else device.default_budget
        self.page = (
            folder if isinstance(folder, DeviceFolder) else DeviceFolder(folder, device.uuid, device.label)
        )

    def usage(self) -> Usage:
        with self.page.locked():
            self.page.is_whole()  # which notes the files that there are
            return self._usage()

    def reserve(
        self, size: int, label: str, pid: int | None = None, *, rank: int = LOWEST, evictable: bool = False
    ) -> Reservation | None:
        """None when there is no room, or a waiter ahead of a newcomer of `rank` needs it."""
        made = reserve_together([self], size, label, pid, rank=rank, evictable=evictable)
        return made[0] if made else None

    def has_waiters(self) -> bool:
        """Takes no lock and asks no driver."""
        try:
            return any(
                is_present(place, self.page.now())
                for place in decode(WaiterRecord, self.page.records(WAITER))
            )
        except OSError:
            return False  # the next survey mends the folder, or says what is wrong

    def entries(self) -> list[Entry]:
        """Asks no driver."""
        with self.page.locked():
            return self._entries()

    def _entries(self) -> list[Entry]:
        return sorted(decode(Entry, self.page.records(ENTRY)), key=lambda entry: entry.id)

    def _usage(self) -> Usage:
        entries, places = self._entries(), decode(WaiterRecord, self.page.records(WAITER))
        return usage_of(
            self.device, self.budget, self.device.read(), entries, places, lineage, self.page.now()
        )


def reserve_together(
    ledgers: Sequence[Ledger],
    size: int,
    label: str,
    pid: int | None = None,
    *,
    rank: int = LOWEST,
    evictable: bool = False,
) -> list[Reservation] | None:
    """`size` on each of `ledgers`, or nothing."""
    return admit(ledgers, newcomer(ledgers[0].page, size, label, rank, evictable=evictable), pid)


def newcomer(page: DeviceFolder, size: int, label: str, rank: int, **options: Any) -> WaiterRecord:
    now = page.now()
    return WaiterRecord(
        page.new_id(), label[:LONGEST_LABEL], size, rank, now, turn_of(rank, now), now, 0, **options
    )


def admit(
    ledgers: Sequence[Ledger], place: WaiterRecord, pid: int | None, children: bool = False,
    leave_line: Callable[[], None] = lambda: None,
) -> list[Reservation] | None:  # fmt: skip
    """`leave_line` is called under the locks, so that nobody counts a waiter beside its own entries."""
    if len({ledger.page.folder for ledger in ledgers}) < len(ledgers):
        raise ValueError("A reservation names one device twice.")
    with ExitStack() as locks, ExitStack() as undo:
        for ledger in sorted(ledgers, key=lambda ledger: ledger.device.uuid):  # one order for everybody
            locks.enter_context(ledger.page.locked())
        if not all(ledger.page.is_whole() for ledger in ledgers):
            return None
        usages = {ledger: ledger._usage() for ledger in ledgers}
        if any(place.size > each.available(replace(place, budget=on.budget)) for on, each in usages.items()):
            return None
        made = []
        for ledger, usage in usages.items():
            entry = Entry(
                place.label,
                usage.room if place.exclusive else place.size,
                os.getpid() if pid is None else pid,
                evictable=place.evictable,
                exclusive=place.exclusive,
                children=children,
                foreign=usage.foreign - usage.doubt,
                maker=os.getpid(),
                id=ledger.page.new_id(),
            )
            made.append(Reservation(ledger, replace(entry, base=_base(entry, usage)), usage.foreign))
            undo.callback(made[-1].release)
        undo.pop_all()
        leave_line()
        return made


def _base(new: Entry, usage: Usage) -> int:
    """What the process holds outside its reservations must not pass for the new one's memory."""
    holds = by_holder(usage.reading, [*usage.entries, new], lineage).get(new.pid, 0)
    others = [entry for entry in usage.entries if (entry.namespace, entry.pid) == (NAMESPACE, new.pid)]
    return max([0, holds - sum(entry.size for entry in others), *(entry.base for entry in others)])


def lineage(pid: int) -> Iterator[int]:
    """A process's ancestors, nearest first."""
    with suppress(psutil.Error):
        while pid := psutil.Process(pid).ppid():
            yield pid
