"""What the ledger's files say. Processes of different versions read each other's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from ..scheduling.give_way import Asker

LOWEST = 9  # the rank that comes after every waiter
AGE_PER_RANK = 60.0  # seconds of waiting that are worth one lane
ABSENT_AFTER = 30.0  # a waiter that has not asked for this long is frozen, and is passed until it asks again
LONGEST_LABEL = 200

_PID_NAMESPACE = Path("/proc/self/ns/pid")
NAMESPACE = _PID_NAMESPACE.stat().st_ino if _PID_NAMESPACE.exists() else 0


@dataclass(frozen=True)
class Entry:
    label: str
    size: int
    pid: int  # of the process that uses the memory; 0 before it starts and after it ends
    held: int = 0  # what that process is known to hold, for when the driver doesn't say
    namespace: int = NAMESPACE
    evictable: bool = False  # a model that leaves on request, as soon as it is idle
    pinned: bool = False  # never leaves
    idle: bool = False  # a direct call's model, which no call is using
    waits: bool = False  # its task waits for another task, which may need memory too
    exclusive: bool = False  # nothing is admitted beside it
    children: bool = False  # what the process's descendants hold is part of it
    base: int = 0  # what the process held already, which is no part of it
    foreign: int = 0  # what was surely foreign when it was made
    maker: int = 0  # the pid that made it
    id: str = ""


@dataclass(frozen=True)
class WaiterRecord:
    """A waiter, as others see it on a device that it aims at."""

    id: str
    label: str
    size: int  # in a survey, an exclusive waiter's is more than any room
    rank: int  # in a survey, with what it has gained by age
    since: float
    turn: float  # lower is served first; the same on every device and for ever, so waiters can't deadlock
    seen: float  # when it last asked
    budget: int
    exclusive: bool = False
    max_foreign: int = -1  # the most foreign use that it accepts, or -1 for any
    evictable: bool = False  # it is for a model that will leave on request
    stalled: bool = False  # it waits for entries that can't be evicted, so evicting now gains nothing
    inside: Sequence[str] = ()  # the entries that can't end until it has been served

    @property
    def order(self) -> tuple[float, str]:
        return self.turn, self.id

    @property
    def own_rank(self) -> int:
        return round((self.turn - self.since) / AGE_PER_RANK)

    def as_asker(self, now: float, wall: float) -> Asker:
        """With its time on the clock that reads `now` when the wall clock reads `wall`."""
        return Asker(self.rank, now - (wall - self.since), bool(self.inside))

    def rank_at(self, now: float) -> int:
        """It is ahead of any newcomer of this rank."""
        return max(0, min(self.rank, math.ceil((self.turn - now) / AGE_PER_RANK)))


def turn_of(rank: int, now: float) -> float:
    return now + min(rank, LOWEST) * AGE_PER_RANK


_IN_JSON: dict[Any, Any] = {float: int | float, Sequence[str]: list}
_TYPES = {
    kind: {name: _IN_JSON.get(hint, hint) for name, hint in get_type_hints(kind).items()}
    for kind in (Entry, WaiterRecord)
}


def decode[R: (Entry, WaiterRecord)](kind: type[R], records: Iterable[dict[str, Any]]) -> Iterator[R]:
    """Leaves out the fields that this version doesn't know, and the records that make no sense."""
    types = _TYPES[kind]
    for record in records:
        known = {name: value for name, value in record.items() if isinstance(value, types.get(name, ()))}
        try:
            decoded = kind(**known)
        except TypeError:
            continue
        if decoded.size >= 0:
            yield decoded
