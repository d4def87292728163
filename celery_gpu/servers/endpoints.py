"""The addresses behind one resident: how each is doing, and which one a task gets."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from ..core.breaker import Breaker
from ..errors import ServerError
from ..hosting import Health
from .api import Api
from .backends.base import Backend, Probe

STALE_AFTER = 30.0
DEAD_AFTER = 60.0

type State = Literal["idle", "busy", "loading", "stale", "dead"]
_BEST_FIRST: tuple[State, ...] = ("busy", "idle", "loading", "stale", "dead")


class Endpoint:
    def __init__(self, api: Api, now: float) -> None:
        self.api, self.breaker = api, Breaker()
        self.tasks = 0  # of this resident
        self.others = 0  # requests from elsewhere, at the last probe
        self.chosen_at = 0
        self.probe = Probe("loading")
        self.answered_at = now
        self.silence = ""  # why it has not answered since
        self.fails_requests = False  # so a good probe doesn't close its breaker

    def state(self, now: float) -> tuple[State, str]:
        if self.probe.state == "dead":
            return "dead", self.probe.detail
        if self.silence and (silent := now - self.answered_at) >= STALE_AFTER:
            return (
                "dead" if silent >= DEAD_AFTER else "stale",
                f"No answer for {silent:.0f} s. {self.silence}",
            )
        busy = self.probe.state == "idle" and self.tasks + self.others
        return "busy" if busy else self.probe.state, self.silence or self.probe.detail

    def takes_tasks(self, now: float) -> bool:
        breaker = self.breaker.state(now)
        tried = breaker == "closed" or (breaker == "half-open" and not self.tasks and not self.silence)
        return tried and self.state(now)[0] in ("idle", "busy")


class Endpoints:
    def __init__(
        self, backend: Backend, apis: Sequence[Api], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._backend, self._clock, self._lock = backend, clock, threading.Lock()
        self.all = [Endpoint(api, clock()) for api in apis]

    def check_all(self) -> None:
        with ThreadPoolExecutor(len(self.all)) as pool:  # one that hangs must not delay the others' news
            list(pool.map(self.check, self.all))

    def check(self, endpoint: Endpoint) -> None:
        tasks, api = endpoint.tasks, endpoint.api
        try:
            probe = self._backend.probe(api)
        except (ServerError, LookupError, TypeError) as error:
            odd = f"{api.label} does not answer as {self._backend.title} does ({error!r}). Check url=."
            self._unanswered(endpoint, str(error) if isinstance(error, ServerError) else odd)
            return
        with self._lock:
            endpoint.probe, endpoint.answered_at, endpoint.silence = probe, self._clock(), ""
            endpoint.others = max(0, probe.requests - max(tasks, endpoint.tasks))
            if not endpoint.fails_requests:
                endpoint.breaker.succeed()

    def _unanswered(self, endpoint: Endpoint, cause: str) -> None:
        with self._lock:
            endpoint.silence = cause
            endpoint.breaker.fail(cause, self._clock())

    def health(self) -> Health:
        now = self._clock()
        states = [endpoint.state(now) for endpoint in self.all]
        best = min((state for state, _ in states), key=_BEST_FIRST.index)
        details = [detail for _, detail in states if detail]
        if len(self.all) == 1:
            return Health(best, states[0][1])
        details += [
            f"{each.api.label} is paused after {each.breaker.describe()}"
            for each in self.all
            if each.fails_requests and each.breaker.state(now) == "open"
        ]
        parts = tuple((each.api.url, state) for each, (state, _) in zip(self.all, states, strict=True))
        return Health(best, " ".join(details), parts)

    def dead(self) -> list[tuple[Endpoint, str]]:
        states = {endpoint: endpoint.state(self._clock()) for endpoint in self.all}
        return [(endpoint, cause) for endpoint, (state, cause) in states.items() if state == "dead"]

    def take(self, avoiding: Collection[Endpoint] = ()) -> Endpoint | None:
        """The least busy healthy one. A local server has no stand-in, and the worker's breaker covers it."""
        with self._lock:
            now, remote = self._clock(), self._backend.spec.mode == "remote"
            usable = [
                each for each in self.all if each not in avoiding and (not remote or each.takes_tasks(now))
            ]
            if not usable:
                return None
            chosen = min(
                usable, key=lambda each: (bool(each.silence), each.tasks + each.others, each.chosen_at)
            )
            chosen.tasks += 1
            chosen.chosen_at = 1 + max(each.chosen_at for each in self.all)
            return chosen

    def give_back(self, endpoint: Endpoint) -> None:
        with self._lock:
            endpoint.tasks -= 1

    def record(self, endpoint: Endpoint, fault: str) -> None:
        """How a task's request went."""
        with self._lock:
            endpoint.fails_requests = bool(fault)
            if fault:
                endpoint.breaker.fail(fault, self._clock())
            else:
                endpoint.breaker.succeed()
