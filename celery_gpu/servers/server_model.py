"""A server's model, as its runner holds it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from celery.exceptions import TaskPredicate

from ..errors import ServerError, ServerLost
from ..hosting import Health, Hosted, placement
from .backends.base import Backend, Probe
from .client import Server
from .endpoints import Endpoints
from .guard import guarded
from .managed import Managed
from .proxy import Proxy
from .session import Session

RESTART_SECONDS = 5.0  # the tasks of a server that was just restarted should not fail for that
_EXIT_SECONDS = 0.5  # a dying process closes its connections before it can be seen to have ended


@contextmanager
def serving(backend: Backend) -> Iterator[ServerModel]:
    spec, managed = backend.spec, None
    with ExitStack() as cleanup:
        if spec.mode != "remote":
            backend.place = placement()
        if spec.mode == "managed":
            managed = Managed(backend, placement())
            managed.start()
            cleanup.callback(managed.stop)
        endpoints = Endpoints(
            backend, [managed.api] if managed else [backend.connect(url) for url in spec.urls]
        )
        deadline = time.monotonic() + RESTART_SECONDS
        while not _is_ready(endpoints, deadline):
            time.sleep(0.1)
        if spec.mode == "attached":
            cleanup.enter_context(guarded(backend))
            backend.load(endpoints.all[0].api)
        else:
            cleanup.callback(_detach, backend, endpoints)
        resident = ServerModel(backend, endpoints, managed)
        cleanup.callback(resident.close)
        yield resident


def _is_ready(endpoints: Endpoints, deadline: float) -> bool:
    """One that says that it is loading is waited for, and one that is silent until `deadline`."""
    endpoints.check_all()
    alive = {each.probe.state for each in endpoints.all if not each.silence} - {"dead"}
    if not alive and (time.monotonic() > deadline or not any(each.silence for each in endpoints.all)):
        raise ServerError(endpoints.health().detail)
    return "idle" in alive


def _detach(backend: Backend, endpoints: Endpoints) -> None:
    for endpoint in endpoints.all:
        if not endpoint.silence:
            with suppress(ServerError):
                backend.detach(endpoint.api)


class ServerModel(Hosted):
    def __init__(self, backend: Backend, endpoints: Endpoints, managed: Managed | None) -> None:
        self._backend, self._endpoints, self._managed = backend, endpoints, managed
        self._sessions: dict[Session, str] = {}  # with the id of each one's task
        self._interrupted: set[Session] = set()
        self._spare: list[Proxy] = []
        self._death = ""
        self._changed = threading.Condition()

    def health(self) -> Health:
        backend, endpoints = self._backend, self._endpoints
        with self._changed:
            if not self._sessions:
                self._move_if_wanted()
            if self._managed and not self._death:
                self._death = self._managed.fate()
                self._managed.trim_log()
        if self._death:
            return Health("dead", self._death)
        endpoints.check_all()
        if backend.spec.mode == "attached" and not endpoints.all[0].silence:
            with suppress(ServerError):
                backend.renew(endpoints.all[0].api)
        if len(endpoints.all) > 1:
            for endpoint, cause in endpoints.dead():
                for session in list(self._sessions):
                    session.drop_if_on(endpoint, cause)
        return endpoints.health()

    @contextmanager
    def for_task(self, task_id: str) -> Iterator[Server]:
        backend, spec = self._backend, self._backend.spec
        with self._changed:
            self._changed.wait_for(lambda: not self._sessions or not backend.should_move())
            if not self._sessions:
                self._move_if_wanted()
            if self._death:
                raise ServerLost(self._death)
            proxy = (
                self._spare.pop() if self._spare else Proxy(f"{backend.title} ({spec.name})", spec.api_key)
            )
            session = proxy.session = Session(backend, self._endpoints)
            self._sessions[session] = task_id
        try:
            yield backend.client(proxy.api, backend.model, spec.api_key)
        except BaseException as error:
            session.cancel_jobs()
            # A retry has been sent by the time that it is raised.
            blameless = isinstance(error, Exception) and not isinstance(error, TaskPredicate)
            if blameless and session not in self._interrupted and (loss := self._loss(session)):
                raise ServerLost(loss) from error
            raise
        else:
            if session.crashed:
                raise ServerLost(session.fault)
        finally:
            session.end()
            with self._changed:
                del self._sessions[session]
                self._interrupted.discard(session)
                self._spare.append(proxy)
                self._changed.notify_all()

    def interrupt(self, task_id: str) -> None:
        with self._changed:
            sessions = [session for session, owner in self._sessions.items() if owner == task_id]
            self._interrupted.update(sessions)
        for session in sessions:
            session.cut()
            if session.jobs:  # also from here, in case the task's thread never ends
                threading.Thread(target=session.cancel_jobs, daemon=True).start()

    def sleep(self) -> None:
        self._backend.sleep(self._endpoints.all[0].api)

    def wake(self) -> None:
        self._backend.wake(self._endpoints.all[0].api)

    def close(self) -> None:
        for session in list(self._sessions):
            session.end()
        for proxy in self._spare:
            proxy.close()

    def _loss(self, session: Session) -> str:
        """After a task has raised: how the server failed it, if it did."""
        if not (endpoint := session.endpoint):
            return session.fault
        broken = bool(session.fault) and not session.crashed
        if self._managed and (fate := self._managed.fate(_EXIT_SECONDS if broken else 0)):
            self._death = fate
            return fate
        self._endpoints.check(endpoint)
        if (
            broken and endpoint.silence and self._backend.spec.mode != "remote"
        ):  # no more tasks should find that out
            endpoint.probe = Probe("dead", session.fault)
        return session.fault or (endpoint.probe.detail if endpoint.probe.state == "dead" else "")

    def _move_if_wanted(self) -> None:
        if self._managed and not self._death and self._backend.should_move():
            self._managed.stop()
            try:
                self._managed.start()
            except ServerError as error:
                self._death = str(error)
            self._endpoints.all[0].api = self._managed.api
