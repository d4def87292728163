"""Claiming and reading messages, and keeping those that can't run as dead letters."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from celery.exceptions import NotRegistered, WorkerLostError
from kombu.serialization import prepare_accept_content

from ...broker import Claim, aside
from ...broker.contents import context_of
from ...client.task import GpuTask
from ...core import headers
from ...core.lanes import queue_name
from ...core.settings import Settings
from ...scheduling import QueueKey
from ...units import format_duration, parse_duration
from ..core import instructions
from ..core.events import Reporter, Terminate
from ..core.job import Job
from ..driver import Handlers
from .connection import Connection
from .events import Events
from .failures import dead_letter, exception_info, fail, has_ended
from .loop import Loop
from .reading import choices_for, decode
from .request import GpuRequest, request_class
from .threads import Threads

logger = logging.getLogger(__name__)


@functools.lru_cache
def warn_of_set_aside(task: str, queue: str, wait: str) -> None:
    """Cached, so that it is said once."""
    logger.warning(
        "This worker has no GPU task named %r. Its messages wait in %s for a worker that has it, and fail if "
        "none has for %s (gpu_unknown_task_wait).", task, queue, wait,
    )  # fmt: skip


class Messages:
    def __init__(
        self, worker: Any, settings: Settings, loop: Loop, threads: Threads, connection: Connection,
        events: Events, report: Reporter,
    ) -> None:  # fmt: skip
        self.rate_limits: bool = not worker.disable_rate_limits
        self.revokes, self._connection = connection.revokes, connection
        self._worker, self._app, self._settings, self._loop = worker, worker.app, settings, loop
        self._threads, self._broker, self._events, self._report = threads, connection.consumer, events, report
        self._accept = prepare_accept_content(self._app.conf.accept_content)
        self.handlers: Handlers = {
            instructions.Claim: lambda it: connection.answer(
                it, functools.partial(self._claim, it), ([], None)
            ),
            instructions.Delay: lambda it: self._broker.delay(it.job.claim, it.seconds),
        }

    def _claim(self, question: instructions.Claim) -> tuple[list[Job], int | None]:
        beside = question.beside.claim if isinstance(question.beside, GpuRequest) else None
        claims, depth = self._broker.claim(queue_name(*question.queue), question.limit, beside)
        key = question.queue
        if was_set_aside := key.model.startswith("~"):
            key = QueueKey(key.lane, aside.split(key.model)[1])
        return [job for claim in claims if (job := self._open(claim, key, was_set_aside))], depth

    def _open(self, claim: Claim, key: QueueKey, was_set_aside: bool) -> GpuRequest | None:
        """A message that is not to run here and now is dealt with."""
        try:
            job = self._read(claim, key)
            if headers.STARTED in job.marks:
                self._interrupted(claim)
                return None
            if not key.model:
                self._forward(claim, job)
                return None
            if job.eta and (early := job.eta.timestamp() - time.time()) > 0:
                self._broker.delay(claim, early)
                return None
        except NotRegistered as error:
            self._lacks_task(claim, key, error, was_set_aside)
        except Exception as error:
            self.give_up(claim, error, f"The message can't be read: {error!r:.2000}")
        else:
            return job
        return None

    def _forward(self, claim: Claim, job: GpuRequest) -> None:
        """It came by a bare lane to a worker that could not know its model."""
        chosen = choices_for(job.task, claim.message, job.args, job.key.lane)
        target = queue_name(chosen[headers.LANE], chosen[headers.MODEL])
        self._broker.move(claim, target, chosen | {headers.INHERITED: {}})

    def _lacks_task(self, claim: Claim, key: QueueKey, error: NotRegistered, was_set_aside: bool) -> None:
        name, wait = error.args[0], format_duration(self._settings.unknown_task_wait)
        if name in self._app.tasks and claim.queue == aside.for_unreadable(key.lane):
            self.give_up(claim, error, "Celery's consumer could not handle it. A worker's log has the error.")
            return
        if was_set_aside or not (queue := aside.queue_for(*key, aside.label(name))):
            hint = " It must be a @gpu_task to run from a lane." * (name in self._app.tasks)
            self.give_up(claim, error, f"No worker has a GPU task named {name!r}.{hint}")
            return
        self._broker.move(claim, queue, {})
        warn_of_set_aside(name, queue, wait)

    def _read(self, claim: Claim, key: QueueKey) -> GpuRequest:
        worker, message = self._worker, claim.message
        if message is None:
            raise ValueError("it is not a Celery message")
        message.accept = self._accept
        fields, body = decode(message)
        if not isinstance(task := self._app.tasks.get(fields["task"]), GpuTask):
            raise NotRegistered(fields["task"])
        job = request_class(task.Request)(
            message, app=self._app, task=task, hostname=worker.hostname, eventer=self._events,
            headers=fields, body=body, decoded=True,
        )  # fmt: skip
        request = job.request_dict
        job.owner, job.claim, job.key = self, claim, key
        hard, soft = job.time_limits
        hard = hard or task.time_limit or worker.time_limit
        soft = soft or task.soft_time_limit or worker.soft_time_limit
        job.limits = (
            hard and parse_duration(hard, "time_limit"),
            soft and parse_duration(soft, "soft_time_limit"),
        )
        job.marks = {name: request.pop(name) for name in request.keys() & headers.MARKS}
        if (project := request.get(headers.PROJECT)) is not None and type(project) is not str:
            request[headers.PROJECT] = str(project)
        request.update(body[2] or ())
        request[headers.LANE], request[headers.MODEL], request["is_eager"] = key.lane, key.model, False
        return job

    def mark_started(self, jobs: Sequence[Job]) -> bool:
        """Whether they may start. One that must never run twice may only once the broker knows."""
        requests = cast("Sequence[GpuRequest]", jobs)
        if self._broker.may_be_elsewhere(job.claim for job in requests):
            return False
        claims = [job.claim for job in requests if not job.task.acks_late]
        return not claims or self._connection.mark_started(claims)

    def adopt(self, claims: Sequence[Claim]) -> None:
        """Messages that a dead worker held."""
        if claims:
            logger.warning("A worker was lost. Its %d GPU tasks go back to their queues.", len(claims))
        for claim in reversed(claims):
            marks = claim.message.headers if claim.message else {}
            lost = 1 + headers.count(marks, headers.WORKERS_LOST)
            if headers.STARTED in marks:
                self._interrupted(claim)
            elif lost < self._settings.max_workers_lost:
                self._broker.release([claim], {headers.WORKERS_LOST: lost})
            else:
                error = WorkerLostError(f"Its worker was lost {lost} times (gpu_max_workers_lost).")
                self.give_up(claim, error, str(error))

    def _interrupted(self, claim: Claim) -> None:
        """Its worker may also have died between storing its outcome and acking it."""

        def known(ended: bool) -> None:
            if ended:
                self._broker.ack(claim)
            else:
                self.give_up(claim, error, str(error))

        error = WorkerLostError("Its worker was lost, and with acks_late=False a task never runs twice.")
        look = functools.partial(has_ended, self._app, self._context_of(claim))
        self._threads.submit(claim.queue.partition(".")[2], look, known)

    def _context_of(self, claim: Claim) -> Any:
        if claim.message:
            claim.message.accept = self._accept
        return context_of(claim)

    def give_up(
        self, claim: Claim, error: Exception, reason: str, traceback: str = "",
        then: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        def store() -> None:
            try:
                fail(self._app, context, error, info)
            except BaseException:
                logger.exception("Failing the task %s raised.", context.id)

        def stored(_: None) -> None:
            if context.id and self._events.enabled:
                self._events.send(
                    "task-failed", uuid=context.id, exception=repr(error), traceback=info.traceback
                )
            self._broker.dead_letter(claim, dead_letter(claim, self._worker.hostname, reason, traceback))
            then()

        context, info = self._context_of(claim), exception_info(error, traceback)
        logger.error(
            "Gave up on %s[%s]: %s", context.get("task") or "a message", context.id or claim.queue, reason
        )
        self._threads.submit(claim.queue.partition(".")[2], store, stored)

    # For requests

    def holds(self, job: GpuRequest) -> bool:
        return self._broker.holds(job.claim)

    def ack(self, job: GpuRequest) -> None:
        self._loop.call(self._broker.ack, job.claim)

    def reject(self, job: GpuRequest, requeue: bool) -> None:
        if requeue:
            self._loop.call(self._broker.release, [job.claim], {})
        else:
            letter = dead_letter(job.claim, self._worker.hostname, "The task was rejected.")
            self._loop.call(self._broker.dead_letter, job.claim, letter)

    def terminate(self, event: Terminate) -> None:
        self._loop.post(lambda: self._report(event))
