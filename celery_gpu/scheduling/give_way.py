"""Who gives up memory to whom: for the scheduler's own loads, the ledger's line and direct calls alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

TURN = 5  # in its load times: how long a model keeps its memory from a waiter of its own rank
LONG_TASK = 1.0


def yields_at(
    own: Any, asker: Any, ready_at: float, load_seconds: float, asked_at: float = math.inf
) -> float:
    """When a model with work of the rank `own` gives way to one of the rank `asker`. Lower goes first.

    It stays at least as long as it took to load. Equals take turns, if `asked_at` is given.
    """
    if own < asker:
        return math.inf
    if own == asker:
        return max(ready_at, asked_at) + max(1, TURN * load_seconds)
    return ready_at + load_seconds


@dataclass(frozen=True)
class Asker:
    """A waiter in the ledger's line."""

    rank: float
    since: float
    nested: bool = False  # it is asked for by a running task, which can't end until it is served


@dataclass(frozen=True)
class Holder:
    """A loaded model that may be evicted."""

    size: int
    rank: float  # of its best waiting work, or infinite with none
    ready_at: float
    load_seconds: float
    used_at: float
    running_since: float | None = None  # of a task that has to end first
    claimed: bool = False  # it was loaded for a task that has yet to start
    asleep: bool = False  # it frees little and takes minutes to start again
    asked: bool = False  # it has been chosen before, and takes no new work
    blocked: bool = False  # its task waits for memory or for another task, and so may never end by itself


def choose[T](holders: Mapping[T, Holder], asker: Asker | None, lacking: int, now: float) -> list[T]:
    """Those that free `lacking` bytes, or as much as may be freed. With no asker, the device is overdrawn."""

    def cost(key: T) -> tuple[bool, bool, bool, float]:
        holder = holders[key]
        return not holder.asked, holder.rank < math.inf, holder.running_since is not None, holder.used_at

    chosen, willing = [], [key for key in sorted(holders, key=cost) if _yields(holders[key], asker, now)]
    enough = sum(holders[key].size for key in willing) >= lacking
    for key in sorted(willing, key=lambda key: holders[key].asleep):
        if lacking > 0 and (enough or not holders[key].asleep):
            lacking -= holders[key].size
            chosen.append(key)
    slow = [key for key in chosen if now - (holders[key].running_since or now) > LONG_TASK]
    if not slow or (asker and asker.nested):
        return chosen
    # While a long task is in the way, the others may as well go on working.
    return [key for key in chosen if key in slow or holders[key].rank == math.inf]


def _yields(holder: Holder, asker: Asker | None, now: float) -> bool:
    if holder.blocked:
        return False
    # The task that asks has the device's turn, so only a higher lane's work could run meanwhile.
    if holder.asked or (asker and asker.nested and holder.rank >= asker.rank):
        return True
    if holder.claimed:
        return False
    if asker is None or holder.rank == math.inf:
        return True
    return now >= yields_at(holder.rank, asker.rank, holder.ready_at, holder.load_seconds, asker.since)
