"""A claimed message, as a Celery request."""

import functools
import pickle
from typing import TYPE_CHECKING, Any

from celery.app.task import Context
from celery.platforms import signals
from celery.utils.imports import symbol_by_name
from celery.worker import strategy
from celery.worker.request import Request

from ..broker import Claim
from ..core import headers
from ..scheduling import QueueKey

if TYPE_CHECKING:
    from .engine import Engine
    from .resident import PendingCall

    _Request: Any = Request
else:
    _Request = Request


# Any other header, such as a tenant's, may decide what a task does, so it must be the same across a batch.
_PER_CALL = frozenset(
    {*dir(Context), "lang", "task", "meth", "argsrepr", "kwargsrepr", "compression", "redelivered"}
    - {"headers"}
    | {*headers.PLACEMENT, headers.SENT_AT, headers.INHERITED}
    # RabbitMQ's
    | {"x-death", "x-delivery-count", "x-acquired-count"}
    | {f"x-{end}-death-{part}" for end in ("first", "last") for part in ("exchange", "queue", "reason")}
    # Tracing and log correlation
    | {"traceparent", "tracestate", "baggage", "sentry-trace", "sentry-task-enqueued-time", "newrelic", "b3"}
    | {f"x-datadog-{part}" for part in ("trace-id", "parent-id", "sampling-priority", "origin", "tags")}
    | {f"x-b3-{part}" for part in ("traceid", "spanid", "parentspanid", "sampled", "flags")}
    | {"uber-trace-id", "x-amzn-trace-id", "elasticapm", "__django_structlog__"}
    | {"request_id", "x-request-id", "correlation-id", "x-correlation-id"}
)


class Job(_Request):  # type: ignore[misc]
    """Celery's own request sends the events and signals; only acks and kills go elsewhere."""

    engine: Engine
    claim: Claim
    key: QueueKey
    marks: dict[str, Any]
    limits: tuple[float | None, ...]  # hard and soft
    admitted = False
    call: PendingCall | None = None  # while it runs

    def acknowledge(self) -> None:
        if not self.acknowledged:
            self.acknowledged: bool = True
            self.engine.broker.ack(self.claim)

    def reject(self, requeue: bool = False) -> None:
        if not self.acknowledged:
            if requeue:
                self.engine.broker.release([self.claim], {})
            else:
                self.engine.messages.dead_letter(self.claim, "The task was rejected.")
            self.acknowledged = True
            self.send_event("task-rejected", requeue=requeue)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        """Called on Celery's thread."""
        number = signals.signum(signal or "SIGTERM")
        self.engine.loop.post(lambda: self.engine.runs.terminate(self, number))

    def cancel(self, *_: Any, **__: Any) -> None:
        """A claim outlives Celery's connection, and at a cold shutdown the engine requeues it."""

    def send_event(self, type: str, **fields: Any) -> None:
        if self.engine.events.enabled:
            if type == "task-received":
                fields |= {
                    name: self.request_dict.get(name)
                    for name in (headers.LANE, headers.MODEL, headers.PROJECT)
                }
            elif type == "task-started" and self.call:
                fields |= {
                    headers.DEVICE: self.call.resident.where,
                    "gpu_wait": self.waited,
                    "gpu_load": self.call.load_seconds,
                }
            super().send_event(type, **fields)

    @property
    def queued_at(self) -> float | None:
        """When it was sent, or became due, by the wall clock."""
        sent_at = self.request_dict.get(headers.SENT_AT)
        times = [each for each in (sent_at, self.eta and self.eta.timestamp()) if isinstance(each, float)]
        return max(times, default=None)

    @property
    def waited(self) -> float | None:
        queued_at = self.queued_at
        return max(0.0, self.time_start - queued_at) if queued_at and self.time_start else None

    def to_run_on(self, devices: str) -> dict[str, Any]:
        request: dict[str, Any] = self.request_dict
        request[headers.DEVICE] = devices
        return request

    def mark(self, name: str) -> int:
        return headers.count(self.marks, name)

    @property
    def runs_alone(self) -> bool:
        return bool(self.marks) and not self.marks.keys() <= {headers.PREEMPTIONS, headers.WORKERS_LOST}

    def batch_key(self) -> object:
        """Equal for jobs that may share a call."""
        if not self.task.gpu.batch_size or self.runs_alone:
            return self
        try:
            _, args, kwargs = self.task.split_item(self.args, self.kwargs)
            own = _custom_headers(self.request_dict)
            # Pickled, since 1, 1.0 and True are equal, and lists can't be hashed.
            shared = pickle.dumps((*args, sorted(kwargs.items()), own)) if args or kwargs or own else b""
        except Exception:
            return self
        return self.task.name, shared, self.limits


def _custom_headers(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    own = [
        (name, fields[name]) for name in sorted(fields.keys() - _PER_CALL) if name.lower() not in _PER_CALL
    ]
    # Sentry and Datadog repeat theirs in a header named "headers".
    return [
        (name, _custom_headers(value) if name == "headers" and isinstance(value, dict) else value)
        for name, value in own
    ]


def decode(message: Any) -> tuple[dict[str, Any], Any]:
    """A task message's headers and (args, kwargs, embed), in any of Celery's protocols."""
    if message.errors:
        raise message.errors[0][1]
    payload = message.payload
    if not isinstance(payload, dict):
        return message.headers, payload
    convert = strategy.hybrid_to_proto2 if "task" in message.headers else strategy.proto1_to_proto2  # type: ignore[attr-defined]
    body, fields, *_ = convert(message, dict(payload))
    return {**message.headers, **fields}, body


@functools.cache
def job_class(custom: Any) -> type[Job]:
    """With a task's own `Request` class, if it has one."""
    base = symbol_by_name(custom)
    return Job if base is Request else type(base.__name__, (Job, base), {})
