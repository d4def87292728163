"""A message's way through the worker: from a claim to a job, and from a job to its end."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, NotRegistered, Reject, Retry, WorkerLostError
from celery.worker import state
from kombu.serialization import prepare_accept_content

from ..broker import Claim, DeadLetter
from ..client.task import GpuTask
from ..core import headers
from ..errors import ConfigurationError
from ..runner.protocol import Failure
from ..scheduling import QueueKey
from ..units import parse_duration
from .io.failures import Failures, is_outage
from .job import Job, decode, job_class
from .resident import PendingCall
from .throttle import Throttle

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)
received_logger = logging.getLogger("celery.worker.strategy")
_state: Any = state
_STATES = ((Retry, "RETRY"), (Ignore, "IGNORED"), (Reject, "REJECTED"))


class Messages:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._app = engine, engine.app
        self._accept = prepare_accept_content(self._app.conf.accept_content)
        self._throttle = Throttle()
        self._failures = Failures(self._app)
        self.failing = 0  # given up on, and not a dead letter yet

    # In

    def claim(self, key: QueueKey, limit: int) -> list[Job]:
        """Messages that are not due yet, or can't be read, are dealt with here."""
        queues = self._engine.queues
        claims, depth = self._engine.broker.claim(queues.name(key), limit)
        queues.set_depth(key, depth)
        return [job for claim in claims if (job := self._open(claim, key))]

    def _open(self, claim: Claim, key: QueueKey) -> Job | None:
        try:
            job = self._read(claim, key)
            if job.eta and (early := job.eta.timestamp() - time.time()) > 0:
                self._engine.broker.delay(claim, early)
                return None
        except NotRegistered as error:
            self.give_up(claim, error, f"This worker has no task named {error.args[0]!r}.")
        except Exception as error:
            self.give_up(claim, error, f"The message can't be read: {error!r}")
        else:
            return job
        return None

    def _read(self, claim: Claim, key: QueueKey) -> Job:
        engine, message = self._engine, claim.message
        if message is None:
            raise ValueError("it is not a Celery message")
        message.accept = self._accept
        fields, body = decode(message)
        task = self._app.tasks[fields["task"]]
        if not isinstance(task, GpuTask):
            raise ConfigurationError(f"{task.name} is not a @gpu_task, so it can't run from {claim.queue}.")
        job = job_class(task.Request)(
            message, app=self._app, task=task, hostname=engine.hostname, eventer=engine.events,
            headers=fields, body=body, decoded=True,
        )  # fmt: skip
        request = job.request_dict
        job.engine, job.claim, job.key = engine, claim, key
        hard, soft = job.time_limits
        hard = hard or task.time_limit or engine.worker.time_limit
        soft = soft or task.soft_time_limit or engine.worker.soft_time_limit
        job.limits = (
            hard and parse_duration(hard, "time_limit"),
            soft and parse_duration(soft, "soft_time_limit"),
        )
        job.marks = {name: request.pop(name) for name in request.keys() & headers.MARKS}
        request.update(body[2] or ())
        request[headers.LANE], request[headers.MODEL], request["is_eager"] = key.lane, key.model, False
        return job

    def admit(self, job: Job) -> bool:
        """Receive a job that is about to start or to be loaded for. If False, it has been dealt with."""
        if job.expires or job.id in _state.revoked or job.stamped_headers:
            if not self.guarded(job, job.revoked):
                self._engine.loop.later(1, lambda: self.requeue([job]))
                return False
            if job.acknowledged:
                self._engine.recorder.attempt(job, "REVOKED")
                return False
        if not job.admitted:
            if job.task.rate_limit and self._over_rate_limit(job):
                return False
            job.admitted = True
            self._announce(job)
        return True

    def _over_rate_limit(self, job: Job) -> bool:
        engine = self._engine
        if engine.worker.disable_rate_limits:
            return False
        seconds, has_slot = self._throttle.delay(job.task, job.id, time.monotonic())
        if has_slot:
            engine.broker.delay(job.claim, seconds)
        elif seconds:
            self.requeue([job])
            engine.queues.pause(job.key, seconds, f"{job.name} is at its rate limit")
        return bool(seconds)

    def _announce(self, job: Job) -> None:
        if received_logger.isEnabledFor(logging.INFO):
            data = {
                "id": job.id,
                "name": job.name,
                "args": job.argsrepr,
                "kwargs": job.kwargsrepr,
                "eta": job.eta,
            }
            received_logger.info(trace.LOG_RECEIVED, data, extra={"data": data})
        if signals.task_received.receivers:
            signals.task_received.send(sender=self._engine.celery_consumer, request=job)
        if self._engine.events.enabled:
            job.send_event(
                "task-received", name=job.name, args=job.argsrepr, kwargs=job.kwargsrepr,
                root_id=job.root_id, parent_id=job.parent_id, retries=job.request_dict.get("retries", 0),
                eta=job.eta and job.eta.isoformat(), expires=job.expires and job.expires.isoformat(),
            )  # fmt: skip
        _state.task_reserved(job)

    def accept(self, job: Job, call: PendingCall) -> None:
        job.call = call
        if job.task.rate_limit:
            self._throttle.started(job.task, time.monotonic())
        self.guarded(job, job.on_accepted, call.resident.runner.pid, call.started)

    # Out

    def guarded(self, job: Job, action: Callable[..., Any], *args: Any) -> bool:
        """Call Celery's code, which may run the user's handlers. False if it needs a server that is down."""
        try:
            action(*args)
        except Exception as error:
            if is_outage(job.task.backend, error):
                return False
            logger.exception("A handler of %s raised.", job.humaninfo())
        return True

    def conclude(self, job: Job, state: str, action: Callable[[], Any], error: str = "") -> None:
        """Do what Celery does at a task's end."""
        if not self.guarded(job, action):
            self._engine.loop.later(1, lambda: self.conclude(job, state, action, error))
            return
        if not job.acknowledged:
            _state.task_ready(job)
            job.acknowledge()
        self._record(job, state, error)

    def _record(self, job: Job, state: str, error: str) -> None:
        self._engine.recorder.attempt(job, state, error)
        job.call = None  # which refers to the job, so that only the garbage collector could free them

    def succeeded(self, job: Job, result: str, runtime: float) -> None:
        self.conclude(job, "SUCCESS", lambda: job.on_success((0, result, runtime)))

    def raised(self, job: Job, failure: Failure) -> None:
        """The runner has stored the failure or sent the retry already."""
        error = failure.exception()
        state = next((name for kind, name in _STATES if isinstance(error, kind)), "FAILURE")
        info = exception_info(error, failure.traceback)
        self.conclude(job, state, lambda: job.on_success((1, info, 0.0)), f"{failure.name}: {failure.text}")

    def requeue(
        self,
        jobs: Sequence[Job],
        marks: Mapping[str, Any] | None = None,
        state: str = "REQUEUED",
        error: str = "",
    ) -> None:
        """With `marks`, even empty ones, the jobs count as redelivered."""
        for job in jobs:
            if job.acknowledged:
                lost = WorkerLostError("Its runner ended, and with acks_late=False a task never runs twice.")
                self.give_up(job, lost, str(lost))
            elif job.admitted:
                if _state.requests.get(job.id) is job:
                    _state.task_ready(job)
                if job.call and marks is not None:
                    self._record(job, state, error)
        self._engine.broker.release([job.claim for job in jobs], marks)

    def adopt(self, claims: Sequence[Claim]) -> None:
        """Messages that a dead worker held."""
        most = self._engine.settings.max_workers_lost
        for claim in reversed(claims):
            lost = 1 + headers.count(claim.message.headers if claim.message else {}, headers.WORKERS_LOST)
            if lost < most:
                self._engine.broker.release([claim], {headers.WORKERS_LOST: lost})
            else:
                error = WorkerLostError(f"Its worker was lost {lost} times (gpu_max_workers_lost).")
                self.give_up(claim, error, str(error))

    def give_up(self, subject: Job | Claim, error: Exception, reason: str, traceback: str = "") -> None:
        """Fail a task, which releases its callers and its chord, and keep its message as a dead letter."""
        claim = subject.claim if isinstance(subject, Job) else subject
        if isinstance(subject, Job):
            _state.task_ready(subject)
        context = self._context(claim)
        info = exception_info(error, traceback)

        def conclude() -> None:
            self.failing -= 1
            if context.id and self._engine.events.enabled:
                self._engine.events.send(
                    "task-failed", uuid=context.id, exception=repr(error), traceback=info.traceback
                )
            self.dead_letter(claim, reason, traceback)
            if isinstance(subject, Job):
                self._record(subject, "FAILURE", f"{type(error).__name__}: {error}")

        logger.error(
            "Gave up on %s[%s]: %s", context.get("task") or "a message", context.id or claim.queue, reason
        )
        self.failing += 1
        self._failures.submit(context, error, info, lambda: self._engine.loop.post(conclude))

    def dead_letter(self, claim: Claim, reason: str, traceback: str = "") -> None:
        context = self._context(claim)
        letter = DeadLetter(
            id=" ".join(str(context.id or uuid.uuid4()).split()),
            task=str(context.get("task") or ""),
            queue=claim.queue,
            reason=reason,
            worker=self._engine.hostname,
            died_at=time.time(),
            arguments=" ".join(str(context.get(name) or "") for name in ("argsrepr", "kwargsrepr")).strip(),
            traceback=traceback,
            followers=list(_ids_in(context.chain)),
        )
        self._engine.broker.dead_letter(claim, letter)

    def _context(self, claim: Claim) -> Any:
        """As much of the request as can be read."""
        message = claim.message
        if message is None:
            return Context()
        message.accept = self._accept
        fields = {"delivery_info": message.delivery_info, "reply_to": message.properties.get("reply_to")}
        try:
            given, (args, kwargs, embed) = decode(message)
            return Context(
                {**given, **fields, **(embed or {})}, args=args, kwargs=kwargs, called_directly=False
            )
        except Exception:
            return Context({**message.headers, **fields})


def _ids_in(canvas: Any) -> Iterator[str]:
    """Of the signatures in a chain, at any depth."""
    if isinstance(canvas, list | tuple):
        for each in canvas:
            yield from _ids_in(each)
    elif isinstance(canvas, dict):
        if task_id := canvas.get("options", {}).get("task_id"):
            yield str(task_id)
        if canvas.get("subtask_type"):
            yield from _ids_in(list(canvas["kwargs"].values()))


def exception_info(error: Exception, traceback: str = "") -> Any:
    try:
        raise error.with_traceback(None)
    except Exception:
        info = ExceptionInfo()
    info.exception, info.traceback = error, traceback or f"{type(error).__name__}: {error}\n"
    return info
