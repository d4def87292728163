"""The worker's dealings with the ledger. A locked ledger is tried again later, and never waited for."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...errors import DeviceError
from ...ledger import Ledger, Reservation, Waiter
from ...ledger.files import Busy
from ..core.events import Answer, Reporter
from ..core.instructions import (
    LeaveLine,
    Note,
    Question,
    Read,
    Reading,
    Release,
    Reserve,
    SetBudget,
    Terms,
    Turn,
    Wait,
)
from ..core.resident import Share
from ..driver import Handlers

_RETRY_AFTER = 0.002


class Reservations:
    def __init__(
        self, ledgers: Iterable[Ledger], later: Callable[[float, Callable[[], None]], Any],
        host_memory: Callable[[], float], report: Reporter,
    ) -> None:  # fmt: skip
        self._ledgers = {each.device.label: each for each in ledgers}
        self._later, self._host_memory, self._report = later, host_memory, report
        self._made: dict[str, Reservation] = {}
        self._waiters: dict[object, tuple[Terms, Waiter]] = {}
        self.handlers: Handlers = {
            Read: self._read,
            Reserve: lambda it: self._answer(it, [it.device], self._reserve),
            Wait: lambda it: self._answer(it, it.terms.devices, self._wait),
            LeaveLine: lambda it: self._leave(it.waiter),
            Note: lambda it: self._made[it.share].update(**it.changes),
            Release: lambda it: self._made.pop(it.share).release(),
            SetBudget: lambda it: setattr(self._ledgers[it.device], "budget", it.budget),
        }

    def path(self, share: Share) -> str:
        return str(self._made[share.id].path)

    def leave_line(self) -> None:
        for waiter in list(self._waiters):
            self._leave(waiter)

    def _answer[Q: Question[Any]](
        self, question: Q, devices: Sequence[str], work: Callable[[Q], Any]
    ) -> None:
        try:
            with contextlib.ExitStack() as locks:
                for device in devices:
                    with contextlib.suppress(DeviceError):  # `work` meets it again, at once
                        locks.enter_context(self._ledgers[device].page.locked(wait=False))
                self._report(Answer(question, work(question)))
        except Busy:
            self._later(_RETRY_AFTER, functools.partial(self._answer, question, devices, work))

    def _read(self, question: Read) -> None:
        if question.if_waiters and not self._ledgers[question.device].has_waiters():
            self._report(Answer(question))
        else:
            self._answer(question, [question.device], self._reading)

    def _reading(self, question: Read) -> Reading:
        try:
            return Reading(self._ledgers[question.device].usage(), "", self._host_memory())
        except DeviceError as error:
            return Reading(None, str(error))

    def _reserve(self, question: Reserve) -> Share | str:
        ledger = self._ledgers[question.device]
        try:
            made = ledger.reserve(question.size, question.label, 0, rank=question.rank, evictable=True)
        except DeviceError as error:
            return str(error)
        return self._keep(made) if made else ""

    def _wait(self, question: Wait) -> Turn:
        terms, known = question.terms, self._waiters.get(question.waiter)
        if known and known[0] == terms:
            waiter = known[1]
        else:
            self._leave(question.waiter)
            waiter = Waiter(
                [self._ledgers[each] for each in terms.devices], terms.size, count=terms.gpus,
                rank=terms.rank, label=terms.label, exclusive=terms.exclusive, evictable=terms.evictable,
                children=True, earlier=question.earlier,
            )  # fmt: skip
            self._waiters[question.waiter] = terms, waiter
        if made := waiter.try_reserve(0):
            del self._waiters[question.waiter]
            shares = {each.ledger.device.label: self._keep(each) for each in made}
            return Turn(shares, min(each.entry.size for each in made), waiter.place, [], "")
        aimed = [each.device.label for each in waiter.aimed]
        return Turn({}, 0, waiter.place, aimed, waiter.explain(terms.gpus))

    def _leave(self, waiter: object) -> None:
        if known := self._waiters.pop(waiter, None):
            known[1].cancel()

    def _keep(self, reservation: Reservation) -> Share:
        self._made[reservation.entry.id] = reservation
        return Share(reservation.entry.id, reservation.foreign_before)
