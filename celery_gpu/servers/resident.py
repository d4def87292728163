"""A server's model, as its runner holds it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from celery.exceptions import TaskPredicate

from ..errors import ServerError, ServerLost
from ..hosting import Health, Hosted, placement
from .client import Server
from .endpoints import Endpoints
from .guard import guarded
from .kinds.base import Kind, Probe
from .managed import Managed
from .relay import Relay
from .visit import Visit

RESTART_SECONDS = 5.0  # the tasks of a server that was just restarted should not fail for that
_EXIT_SECONDS = 0.5  # a dying process closes its connections before it can be seen to have ended


@contextmanager
def serving(kind: Kind) -> Iterator[Resident]:
    spec, managed = kind.spec, None
    with ExitStack() as cleanup:
        if spec.mode != "remote":
            kind.place = placement()
        if spec.mode == "managed":
            managed = Managed(kind, placement())
            managed.start()
            cleanup.callback(managed.stop)
        endpoints = Endpoints(kind, [managed.api] if managed else [kind.connect(url) for url in spec.urls])
        deadline = time.monotonic() + RESTART_SECONDS
        while not _is_ready(endpoints, deadline):
            time.sleep(0.1)
        if spec.mode == "attached":
            cleanup.enter_context(guarded(kind))
            kind.load(endpoints.all[0].api)
        else:
            cleanup.callback(_detach, kind, endpoints)
        resident = Resident(kind, endpoints, managed)
        cleanup.callback(resident.close)
        yield resident


def _is_ready(endpoints: Endpoints, deadline: float) -> bool:
    """One that says that it is loading is waited for, and one that is silent until `deadline`."""
    endpoints.check_all()
    alive = {each.probe.state for each in endpoints.all if not each.silence} - {"dead"}
    if not alive and (time.monotonic() > deadline or not any(each.silence for each in endpoints.all)):
        raise ServerError(endpoints.health().detail)
    return "idle" in alive


def _detach(kind: Kind, endpoints: Endpoints) -> None:
    for endpoint in endpoints.all:
        if not endpoint.silence:
            with suppress(ServerError):
                kind.detach(endpoint.api)


class Resident(Hosted):
    def __init__(self, kind: Kind, endpoints: Endpoints, managed: Managed | None) -> None:
        self._kind, self._endpoints, self._managed = kind, endpoints, managed
        self._visits: dict[Visit, str] = {}  # with the id of each one's task
        self._interrupted: set[Visit] = set()
        self._spare: list[Relay] = []
        self._death = ""
        self._changed = threading.Condition()

    def health(self) -> Health:
        kind, endpoints = self._kind, self._endpoints
        with self._changed:
            if not self._visits:
                self._move_if_wanted()
            if self._managed and not self._death:
                self._death = self._managed.fate()
                self._managed.trim_log()
        if self._death:
            return Health("dead", self._death)
        endpoints.check_all()
        if kind.spec.mode == "attached" and not endpoints.all[0].silence:
            with suppress(ServerError):
                kind.renew(endpoints.all[0].api)
        if len(endpoints.all) > 1:
            for endpoint, cause in endpoints.dead():
                for visit in list(self._visits):
                    visit.drop_if_on(endpoint, cause)
        return endpoints.health()

    @contextmanager
    def for_task(self, task_id: str) -> Iterator[Server]:
        kind, spec = self._kind, self._kind.spec
        with self._changed:
            self._changed.wait_for(lambda: not self._visits or not kind.should_move())
            if not self._visits:
                self._move_if_wanted()
            if self._death:
                raise ServerLost(self._death)
            relay = self._spare.pop() if self._spare else Relay(f"{kind.title} ({spec.name})", spec.api_key)
            visit = relay.visit = Visit(kind, self._endpoints)
            self._visits[visit] = task_id
        try:
            yield kind.client(relay.api, kind.model, spec.api_key)
        except BaseException as error:
            visit.cancel_jobs()
            # A retry has been sent by the time that it is raised.
            blameless = isinstance(error, Exception) and not isinstance(error, TaskPredicate)
            if blameless and visit not in self._interrupted and (loss := self._loss(visit)):
                raise ServerLost(loss) from error
            raise
        else:
            if visit.crashed:
                raise ServerLost(visit.fault)
        finally:
            visit.end()
            with self._changed:
                del self._visits[visit]
                self._interrupted.discard(visit)
                self._spare.append(relay)
                self._changed.notify_all()

    def interrupt(self, task_id: str) -> None:
        with self._changed:
            visits = [visit for visit, owner in self._visits.items() if owner == task_id]
            self._interrupted.update(visits)
        for visit in visits:
            visit.cut()
            if visit.jobs:  # also from here, in case the task's thread never ends
                threading.Thread(target=visit.cancel_jobs, daemon=True).start()

    def sleep(self) -> None:
        self._kind.sleep(self._endpoints.all[0].api)

    def wake(self) -> None:
        self._kind.wake(self._endpoints.all[0].api)

    def close(self) -> None:
        for visit in list(self._visits):
            visit.end()
        for relay in self._spare:
            relay.close()

    def _loss(self, visit: Visit) -> str:
        """After a task has raised: how the server failed it, if it did."""
        if not (endpoint := visit.endpoint):
            return visit.fault
        broken = bool(visit.fault) and not visit.crashed
        if self._managed and (fate := self._managed.fate(_EXIT_SECONDS if broken else 0)):
            self._death = fate
            return fate
        self._endpoints.check(endpoint)
        if (
            broken and endpoint.silence and self._kind.spec.mode != "remote"
        ):  # no more tasks should find that out
            endpoint.probe = Probe("dead", visit.fault)
        return visit.fault or (endpoint.probe.detail if endpoint.probe.state == "dead" else "")

    def _move_if_wanted(self) -> None:
        if self._managed and not self._death and self._kind.should_move():
            self._managed.stop()
            try:
                self._managed.start()
            except ServerError as error:
                self._death = str(error)
            self._endpoints.all[0].api = self._managed.api
