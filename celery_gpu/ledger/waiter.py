"""A place in line for memory on one or several devices."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import DeviceError
from ..units import format_size
from .choice import Candidate, to_aim_at, to_take
from .files import WAITER, LockedFile
from .ledger import Ledger, Reservation, admit, newcomer
from .records import WaiterRecord, turn_of
from .usage import Usage


class Waiter:
    """Waits for `size` bytes on each of `count` of `ledgers`. Call `try_reserve` every second or sooner.

    An exclusive waiter takes devices that have no other entry, and `size` is the least room that it accepts.
    `evictable` and `children` go to its entries; `WaiterRecord` describes the others. It keeps the turn
    of `earlier`, the place that it had on other terms.
    """

    def __init__(
        self,
        ledgers: Sequence[Ledger],
        size: int,
        *,
        count: int = 1,
        rank: int,
        label: str,
        exclusive: bool = False,
        evictable: bool = False,
        children: bool = False,
        max_foreign: int = -1,
        inside: Sequence[str] = (),
        earlier: WaiterRecord | None = None,
    ) -> None:
        if count < 1:
            raise ValueError("A waiter needs at least one device.")
        self.ledgers, self.count, self._children = list(ledgers), count, children
        self.place = newcomer(
            ledgers[0].page,
            size,
            label,
            rank,
            exclusive=exclusive,
            evictable=evictable,
            max_foreign=max_foreign,
        )
        self.place = replace(self.place, inside=sorted(inside))
        if earlier:
            turn = min(earlier.turn, turn_of(rank, earlier.since))
            self.place = replace(self.place, since=earlier.since, turn=turn)
        self.id = self.place.id
        self.candidates: list[Candidate] = []
        self._slots: dict[int, LockedFile] = {}
        self._faults: list[str] = []
        self._ended = False
        self._look()
        self._aim()

    @property
    def aimed(self) -> list[Ledger]:
        """Where it asks for evictions and holds others back."""
        return [self.ledgers[index] for index in sorted(self._slots)]

    @property
    def confirming(self) -> bool:
        """Whether it has found its devices, and only watches them a little longer."""
        return False

    def try_reserve(self, pid: int | None = None) -> list[Reservation] | None:
        """All of its reservations, which ends the wait, or None. A device that can't be read is left out."""
        if self._ended:
            return None
        self._look()
        if chosen := sorted(each.index for each in to_take(self.candidates, self.count)):
            ledgers = [self.ledgers[index] for index in chosen]
            try:
                if made := admit(ledgers, self.place, pid, self._children, self.cancel):
                    return made
            except DeviceError as error:
                self._faults.append(str(error))
        self._aim()
        return None

    def cancel(self) -> None:
        self._ended = True
        while self._slots:
            self._slots.popitem()[1].close()

    def explain(self, most_devices: int | None = None) -> str:
        """Why it waits, as of its last try."""
        place, count = self.place, self.count
        if place.exclusive:
            need = "a whole device" if count == 1 else f"{count} whole devices"
        else:
            need = format_size(place.size) + (f" on each of {count} devices" if count > 1 else "")
        shown = [each for each in self.candidates if each.index in self._slots] or self.candidates
        causes = [*(each.describe() for each in shown), *self._faults]
        return " ".join([f"{place.label} needs {need}.", *causes[:most_devices]])

    def _objection(self, index: int, usage: Usage) -> str:
        """For a subclass that wants more of a device than room."""
        return ""

    def _worth_waiting_for(self, index: int) -> bool:
        return True

    def _look(self) -> None:
        self.candidates, self._faults = [], []
        for index, ledger in enumerate(self.ledgers):
            try:
                usage = ledger.usage()
            except DeviceError as error:
                self._faults.append(str(error))
                continue
            place, objection = replace(self.place, budget=ledger.budget), self._objection(index, usage)
            self.candidates.append(Candidate(index, ledger.device.label, usage, place, objection))

    def _aim(self) -> None:
        candidates = [each for each in self.candidates if self._worth_waiting_for(each.index)]
        aims = to_aim_at(candidates, self.count, self._slots)
        for index in self._slots.keys() - {each.index for each in aims}:
            self._slots.pop(index).close()
        stalled = any(each.distance[0] for each in aims)
        for each in aims:
            page = self.ledgers[each.index].page
            record = vars(replace(each.place, seen=page.now(), stalled=stalled))
            if slot := self._slots.get(each.index):
                slot.write(record)
                continue
            try:
                with page.locked():
                    self._slots[each.index] = page.keep(WAITER, record)
            except DeviceError as error:
                self._faults.append(str(error))
