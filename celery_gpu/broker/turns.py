"""Charging projects for GPU time, which decides whose turn it is.

A claim is charged at once what its queue's tasks usually take, so that running tasks count too. When the
task ends, that is corrected to the time that it took, over its project's weight.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ..core.projects import Projects

_FIRST_ESTIMATE = 0.01


@dataclass(slots=True)
class Turn:
    account: str  # the queue, or on Redis its list for one priority
    project: str  # its label
    estimate: float  # charged, and not yet corrected


class Meter:
    def __init__(self, projects: Projects) -> None:
        self.owed: defaultdict[tuple[str, str], float] = defaultdict(float)  # by account and project
        self._projects = projects
        self._usual: dict[str, float] = {}

    def estimate(self, queue: str) -> float:
        return self._usual.get(queue, _FIRST_ESTIMATE)

    def charge(self, queue: str, turn: Turn, seconds: float) -> None:
        cost = seconds / self._projects.of(turn.project).weight
        self.owed[turn.account, turn.project] += cost - turn.estimate
        turn.estimate = 0.0
        if cost > 0:
            self._usual[queue] = 0.9 * self._usual.get(queue, cost) + 0.1 * cost

    def collect(self) -> dict[tuple[str, str], float]:
        owed, self.owed = self.owed, defaultdict(float)
        return owed


class Turns:
    """One queue's, where each worker keeps its own. Redis keeps them for all workers, in projects.lua."""

    def __init__(self) -> None:
        self._used: dict[str, float] = {}
        self._waiting: set[str] = set()
        self._level = 0.0  # what the latest project to be served had used

    def next(self, waiting: Collection[str]) -> str:
        used = self._used
        for project in set(waiting) - self._waiting:  # time spent idle earns nothing but the next turn
            used[project] = max(used.get(project, -1.0), self._level - 1e-6)
        self._waiting = set(waiting)
        project = min(waiting, key=used.__getitem__)
        self._level = max(self._level, used[project])
        return project

    def charge(self, project: str, cost: float) -> None:
        used = self._used[project] = max(0.0, self._used.get(project, self._level) + cost)
        if cost < 0:
            self._level = min(self._level, used)
