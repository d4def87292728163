"""Who holds how much of which device on this host, and who waits for it."""

from .files import keep_alive
from .ledger import Ledger, Reservation, reserve_together
from .records import LOWEST, Entry, WaiterRecord
from .usage import Usage
from .waiter import Waiter

__all__ = [
    "LOWEST",
    "Entry",
    "Ledger",
    "Reservation",
    "Usage",
    "Waiter",
    "WaiterRecord",
    "keep_alive",
    "reserve_together",
]
