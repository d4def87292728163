"""A claimed message, as a Celery request."""

import functools
import inspect
import logging
import pickle
import time
from typing import TYPE_CHECKING, Any, Protocol

from celery.app.task import Context
from celery.platforms import signals
from celery.utils.imports import symbol_by_name
from celery.utils.time import rate
from celery.worker import state
from celery.worker.request import Request

from ...broker import Claim
from ...compat.worker import Revocation, revocation_of
from ...core import headers
from ..core.events import Terminate
from ..core.job import Job
from ..core.resident import PendingCall
from .revokes import Revokes

if TYPE_CHECKING:
    _Request: Any = Request
else:
    _Request = Request
logger = logging.getLogger(__name__)
_state: Any = state
_SOFT_LIMIT = signals.signum("SIGUSR1")


# Any other header, such as a tenant's, may decide what a task does, so it must be the same across a batch.
_PER_CALL = frozenset(
    {*dir(Context), "lang", "task", "meth", "argsrepr", "kwargsrepr", "compression", "redelivered"}
    - {"headers"}
    | {*headers.PLACEMENT, headers.SENT_AT, headers.BEGAN_AT, headers.INHERITED}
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


class Owner(Protocol):
    """Whoever claimed the message. These may be called on any thread."""

    rate_limits: bool
    revokes: Revokes

    def holds(self, job: GpuRequest) -> bool: ...
    def ack(self, job: GpuRequest) -> None: ...
    def reject(self, job: GpuRequest, requeue: bool) -> None: ...
    def terminate(self, event: Terminate) -> None: ...


class GpuRequest(Job, _Request):  # type: ignore[misc]
    """Celery's own request sends the events and signals; only acks and kills go elsewhere."""

    owner: Owner
    claim: Claim
    is_custom = False  # its class is the user's, so any of its methods may be slow
    received = False
    behind = 0  # how many steps of its life have yet to be done on its model's thread
    successor: GpuRequest | None = None  # its retry, if that was received before this one had ended
    revocation: Revocation | None = None
    call: PendingCall | None = None  # while it runs

    def acknowledge(self) -> None:
        if not self.acknowledged:
            self.acknowledged: bool = True
            if self.task.acks_late:  # or else the claim is kept, so that someone fails it if this worker dies
                self.owner.ack(self)

    def reject(self, requeue: bool = False) -> None:
        if not self.acknowledged:
            self.acknowledged = True
            self.owner.reject(self, requeue)
            self.send_event("task-rejected", requeue=requeue)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        number = signals.signum(signal or "SIGTERM")
        self.owner.terminate(Terminate(self, number, soft=number == _SOFT_LIMIT))

    def cancel(self, *_: Any, **__: Any) -> None:
        """A claim outlives Celery's connection, and at a cold shutdown the engine requeues it."""

    def send_event(self, type: str, **fields: Any) -> None:
        if self.eventer.enabled:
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

    @functools.cached_property
    def yields(self) -> bool:  # type: ignore[override]
        """A runner tells of a function that only returns a generator."""
        return not self.task.gpu.batch_size and inspect.isgeneratorfunction(self.task.body)

    @property
    def queued_at(self) -> float | None:
        """When it was sent, or became due, by the wall clock."""
        sent_at = self.request_dict.get(headers.SENT_AT)
        return headers.queued_at(sent_at, self.eta and self.eta.timestamp())

    @property
    def waited(self) -> float | None:
        queued_at = self.queued_at
        return max(0.0, self.time_start - queued_at) if queued_at and self.time_start else None

    def to_run_on(self, devices: str) -> dict[str, Any]:
        request: dict[str, Any] = self.request_dict
        request[headers.DEVICE] = devices
        return request

    def age(self) -> float | None:
        return None if (queued_at := self.queued_at) is None else time.time() - queued_at

    def is_revoked(self) -> bool:
        if self.owner.revokes.at and self.owner.revokes.cover(self.request_dict, self.stamps):
            self.revocation = ("revoked", False, None, False)
            logger.info("Discarding revoked task: %s", self.title)
        elif self.expires or self.id in _state.revoked or self.stamped_headers:
            self.revocation = revocation_of(self)
        return self.revocation is not None

    def is_lost(self) -> bool:
        return not self.owner.holds(self)

    def per_second(self) -> float:
        return float(rate(self.task.rate_limit)) if self.task.rate_limit and self.owner.rate_limits else 0.0

    def batch_key(self) -> object:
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


@functools.cache
def request_class(custom: Any) -> type[GpuRequest]:
    """With a task's own `Request` class, if it has one."""
    base = symbol_by_name(custom)
    return GpuRequest if base is Request else type(base.__name__, (GpuRequest, base), {"is_custom": True})
