"""Celery's part in each step of a task's life: its signals, its events, its state and its ack.

A step that may run users' code or write to the backend is done on its model's thread, and the task's
later steps queue behind it. The usual ones are done at once.
"""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from billiard.exceptions import Terminated
from celery import signals
from celery.app import trace
from celery.exceptions import Ignore, Reject, Retry, WorkerLostError
from celery.worker import state

from ...broker import Consumer
from ...compat.worker import announce_revoked
from ..core.events import Answer, Reporter
from ..core.instructions import Accept, GiveUp, Raise, Receive, Requeue, RetryLost, Revoke, Succeed, TimeOut
from ..core.job import Job
from ..driver import Handlers
from .failures import despite_outage, exception_info
from .messages import Messages
from .request import GpuRequest
from .threads import Threads

logger = logging.getLogger(__name__)
received_logger = logging.getLogger("celery.worker.strategy")
_state: Any = state
_STATES = ((Retry, "RETRY"), (Ignore, "IGNORED"), (Reject, "REJECTED"))


def _nothing() -> None:
    pass


class Tasks:
    def __init__(
        self, worker: Any, threads: Threads, broker: Consumer, messages: Messages,
        record: Callable[[GpuRequest, str, str], None], report: Reporter,
    ) -> None:  # fmt: skip
        self._worker, self._threads, self._broker, self._messages = worker, threads, broker, messages
        self._record_attempt, self._report = record, report
        self.handlers: Handlers = {
            Receive: lambda it: self.receive([it.job], _nothing),
            Accept: self._accept,
            Succeed: self._succeed,
            Raise: self._raise,
            Revoke: self._revoke,
            TimeOut: self._time_out,
            RetryLost: self._retry_lost,
            Requeue: lambda it: self._after(it.jobs, functools.partial(self._requeue, it)),
            GiveUp: lambda it: self._after([it.job], functools.partial(self._give_up, it)),
        }

    def receive(self, jobs: Sequence[Job], then: Callable[[], None]) -> None:
        """`then` is called once every handler of `task_received` has run."""
        logs, send = received_logger.isEnabledFor(logging.INFO), signals.task_received.send
        for job in cast("Sequence[GpuRequest]", jobs):
            if job.received:
                continue
            job.received = True
            if logs:
                data = {
                    "id": job.id,
                    "name": job.name,
                    "args": job.argsrepr,
                    "kwargs": job.kwargsrepr,
                    "eta": job.eta,
                }
                received_logger.info(trace.LOG_RECEIVED, data, extra={"data": data})
            if job.eventer.enabled:
                job.send_event(
                    "task-received", name=job.name, args=job.argsrepr, kwargs=job.kwargsrepr,
                    root_id=job.root_id, parent_id=job.parent_id, retries=job.request_dict.get("retries", 0),
                    eta=job.eta and job.eta.isoformat(), expires=job.expires and job.expires.isoformat(),
                )  # fmt: skip
            if isinstance(earlier := _state.requests.get(job.id), GpuRequest):
                earlier.successor = job
            _state.task_reserved(job)
            if signals.task_received.receivers:
                self._on_thread(job, functools.partial(send, sender=self._worker.consumer, request=job))
            elif job.is_custom:
                self._on_thread(job, _nothing)  # or earlier tasks' slow methods would pile up
        self._after(jobs, then)

    def _accept(self, instruction: Accept) -> None:
        call = instruction.call
        for job in cast("Sequence[GpuRequest]", instruction.jobs):
            job.call = call
            if job.is_custom or job.behind:
                if not job.task.acks_late:
                    job.acknowledge()  # now, since it is running already
                self._on_thread(job, functools.partial(job.on_accepted, call.resident.pid, call.started))
            else:
                job.on_accepted(call.resident.pid, call.started)

    def _succeed(self, instruction: Succeed) -> None:
        job, outcome = cast("GpuRequest", instruction.job), (0, instruction.result, instruction.runtime)
        if job.is_custom or job.behind:
            if job.task.acks_late:
                job.acknowledge()  # its result is stored, so it must not run again for a slow handler's sake
            self._conclude(job, "SUCCESS", "", lambda: job.on_success(outcome))
        else:
            job.on_success(outcome)
            self._concluded(job, "SUCCESS", "")

    def _raise(self, instruction: Raise) -> None:
        job, failure = cast("GpuRequest", instruction.job), instruction.failure
        error, text = failure.exception(), failure.name
        ended = next((name for kind, name in _STATES if isinstance(error, kind)), "FAILURE")
        action = functools.partial(job.on_success, (1, exception_info(error, failure.traceback), 0.0))
        if job.is_custom or job.behind or isinstance(error, Reject | WorkerLostError | Terminated):
            self._conclude(job, ended, text, action)
        else:
            _guarded(job, action)
            self._concluded(job, ended, text)

    def _revoke(self, question: Revoke) -> None:
        job = cast("GpuRequest", question.job)
        revocation = job.revocation or ("terminated", True, question.signal, False)
        self._conclude(job, "REVOKED", "", lambda: announce_revoked(job, revocation))
        self._after([job], lambda: self._report(Answer(question)))

    def _time_out(self, instruction: TimeOut) -> None:
        job, soft = cast("GpuRequest", instruction.job), instruction.soft
        action = functools.partial(job.on_timeout, soft, job.limits[soft])
        if soft:
            self._on_thread(job, action)
        else:
            self._conclude(job, "FAILURE", f"TimeLimitExceeded: {job.limits[0]}", action)

    def _retry_lost(self, instruction: RetryLost) -> None:
        job, error = cast("GpuRequest", instruction.job), instruction.error
        text = f"{type(error).__name__}: {error}"
        self._conclude(job, "RETRY", text, lambda: job.on_failure(exception_info(error)))

    def _requeue(self, instruction: Requeue) -> None:
        jobs = cast("Sequence[GpuRequest]", instruction.jobs)
        for job in jobs:
            if instruction.marks is None and not job.task.acks_late:
                job.acknowledged = False  # it never began
            if job.acknowledged and self._broker.holds(job.claim):  # or else whoever has it now fails it
                lost = WorkerLostError(
                    f"The runner of {job.key.model} ended during this task: {instruction.error}."
                    if instruction.state == "CRASHED"
                    else "Its runner ended, and with acks_late=False a task never runs twice."
                )
                self._give_up(GiveUp(job, lost, str(lost)))
            elif job.received:
                _forget(job)
                if job.call and instruction.marks is not None:
                    self._record(job, instruction.state, instruction.error)
        self._broker.release([job.claim for job in jobs if not job.acknowledged], instruction.marks)

    def _give_up(self, question: GiveUp) -> None:
        def done() -> None:
            self._record(job, "FAILURE", f"{type(error).__name__}: {error}")
            self._report(Answer(question))

        job, error = cast("GpuRequest", question.job), question.error
        _forget(job)
        self._messages.give_up(job.claim, error, question.reason, question.traceback, done)

    def _conclude(self, job: GpuRequest, ended: str, error: str, action: Callable[[], Any]) -> None:
        self._on_thread(job, action, functools.partial(self._concluded, job, ended, error))

    def _concluded(self, job: GpuRequest, ended: str, error: str) -> None:
        if job.successor or not job.acknowledged:
            _forget(job)
            job.acknowledge()
        if not job.task.acks_late:
            self._broker.ack(job.claim)
        self._record(job, ended, error)

    def _record(self, job: GpuRequest, ended: str, error: str) -> None:
        self._record_attempt(job, ended, error)
        if job.claim.turn:
            self._broker.charge(job.claim, _gpu_seconds(job))
        job.call = None  # which refers to the job, so that only the garbage collector could free them

    def _on_thread(
        self, job: GpuRequest, action: Callable[[], Any], then: Callable[[], None] = _nothing
    ) -> None:
        def done(_: None) -> None:
            job.behind -= 1
            then()

        job.behind += 1
        work = functools.partial(_guarded, job, lambda: despite_outage(job.task.backend, action))
        self._threads.submit(job.key.model, work, done)

    def _after(self, jobs: Sequence[Job], action: Callable[[], None]) -> None:
        """Once these jobs, which are of one model, have no step left to be done."""
        if self._threads.pending and any(cast("GpuRequest", job).behind for job in jobs):
            self._threads.submit(jobs[0].key.model, _nothing, lambda _: action())
        else:
            action()


def _forget(job: GpuRequest) -> None:
    """Celery knows requests by their ids, so it would forget a retry along with the attempt before it."""
    _state.task_ready(job)
    later = job
    while later.successor:
        later = later.successor
    if later in _state.reserved_requests:
        _state.requests[job.id] = later


def _gpu_seconds(job: GpuRequest) -> float:
    """Its part of its call, which may have been a batch, or have run beside others."""
    if not (call := job.call) or call.started is None:
        return 0.0
    return max(0.0, (call.ended or time.monotonic()) - call.started) / call.size / (1 + call.max_concurrent)


def _guarded(job: GpuRequest, action: Callable[[], Any]) -> None:
    try:
        action()
    except BaseException:
        logger.exception("A handler of %s raised.", job.humaninfo())
