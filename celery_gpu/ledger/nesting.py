"""Which entries belong to a request's own callers, and so can't end before the request does."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from ..errors import DeviceError
from .ledger import Ledger, Reservation, lineage
from .records import NAMESPACE, Entry

_enclosing: ContextVar[tuple[str, ...]] = ContextVar("celery_gpu_enclosing", default=())
_on_threads: list[tuple[int, str]] = []


@contextmanager
def holding(reservations: Sequence[Reservation]) -> Iterator[None]:
    """Requests made in this block, and in asyncio tasks that it starts, are nested in `reservations`."""
    before = _enclosing.get()
    _enclosing.set((*before, *(each.entry.id for each in reservations)))
    try:
        with on_this_thread(reservations):
            yield
    finally:
        _enclosing.set(before)  # not reset(), since a block may end in another context


@contextmanager
def on_this_thread(reservations: Sequence[Reservation]) -> Iterator[None]:
    """`reservations` can't end while this thread waits."""
    marks = [(threading.get_ident(), each.entry.id) for each in reservations]
    _on_threads.extend(marks)
    try:
        yield
    finally:
        for mark in marks:
            _on_threads.remove(mark)


def enclosing() -> set[str]:
    """Other threads' and asyncio tasks' blocks end by themselves, unless this call blocks their thread."""
    thread = threading.get_ident()
    return {*_enclosing.get(), *(each for owner, each in list(_on_threads) if owner == thread)}


def callers_entries(ledgers: Sequence[Ledger]) -> list[str]:
    here, me = enclosing(), os.getpid()
    ancestors = set(lineage(me))

    def is_callers(entry: Entry) -> bool:
        if entry.namespace != NAMESPACE:
            return False
        if entry.pid == me:  # made by another process, it is this runner's or this command's
            return entry.id in here or entry.pinned or entry.maker != me
        return entry.pid in ancestors and not entry.idle

    found = set(here)
    for ledger in ledgers:
        with suppress(DeviceError):
            found.update(entry.id for entry in ledger.entries() if is_callers(entry))
    return sorted(found)
