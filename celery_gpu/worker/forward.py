"""GPU tasks that reach Celery's own consumer: from a bare lane, the default queue or a user's route."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from celery.worker.request import Request

from ..broker import aside, for_sending
from ..client.plugin import installed, plugin_for
from ..compat.amqp import sendable
from ..core import headers
from ..core.lanes import queue_name
from ..errors import NotInstalled
from ..units import format_duration
from .io.failures import exception_info
from .io.messages import warn_of_set_aside
from .io.reading import choices_for, decode
from .startup import own_queues

logger = logging.getLogger(__name__)

_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")


def strategy(task: Any, app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    """Publishes the message to its `<lane>.<model>` queue, and only then acks it."""
    errors = consumer.connection_errors
    warned: set[str] = set()

    def forward(message: Any, _: Any, ack: Any, reject: Any, callbacks: Any) -> None:
        try:
            fields, body = decode(message)
        except Exception:
            _set_aside(consumer, message, _lane_of(app, message), aside.UNREADABLE)
            return
        try:
            chosen = choices_for(task, message, body[0], message.delivery_info.get("routing_key"))
        except Exception as error:
            try:
                request: Any = Request(
                    message, on_ack=ack, on_reject=reject, app=app, task=task, hostname=consumer.hostname,
                    eventer=consumer.event_dispatcher, connection_errors=errors,
                    headers=fields, body=body, decoded=True,
                )  # fmt: skip
                request.on_failure(exception_info(error))
                request.acknowledge()
            except Exception:  # a GPU worker tries again, and keeps a dead letter
                _set_aside(consumer, message, _lane_of(app, message), aside.UNREADABLE)
            return
        target = queue_name(chosen[headers.LANE], chosen[headers.MODEL])
        if not _pass_on(consumer, message, target, chosen | {headers.INHERITED: None}, ack):
            return
        engine = getattr(consumer.controller, "gpu", None)
        if target not in warned and not (engine and engine.selection.serves(*target.split(".", 1))):
            warned.add(target)
            logger.warning(
                "%s is a GPU task, so it has been passed on to a worker that takes %s.", task.name, target
            )

    if not installed:
        try:
            plugin_for(app)
        except NotInstalled as error:
            raise SystemExit(f"Error: {error}") from None
    return forward


def keeps_unknown(consumer: Any, message: Any) -> bool:
    """Set aside a message for a lane if this worker lacks its task or can't read it. Celery would drop it."""
    name = message.headers.get("task")
    if isinstance(name, str) and name in consumer.strategies and not message.errors:
        return False
    if not (lane := _lane_of(consumer.app, message)):
        return False
    label = aside.UNREADABLE
    with contextlib.suppress(Exception):
        name = decode(message)[0]["task"]
        if name in consumer.strategies:  # in protocol 1
            return False
        label, wait = aside.label(name), format_duration(plugin_for(consumer.app).settings.unknown_task_wait)
        warn_of_set_aside(name, aside.queue_for(lane, "", label), wait)
    _set_aside(consumer, message, lane, label)
    return True


def keeps_unreadable(consumer: Any, message: Any) -> bool:
    """Set aside a message of any queue that Celery has raised at, which would stop GPU tasks too."""
    if not consumer.controller.gpu or message.acknowledged:
        return False
    logger.exception("Celery can't handle a message, so it is kept as a dead letter.")
    _set_aside(consumer, message, _lane_of(consumer.app, message), aside.UNREADABLE)
    return True


def _lane_of(app: Any, message: Any) -> str | None:
    """None if nothing shows that it is meant for one."""
    queue, named = str(message.delivery_info.get("routing_key")), str(message.headers.get(headers.LANE))
    lanes = plugin_for(app).settings.lanes
    return queue if queue in lanes and queue not in own_queues(app) else named if named in lanes else None


def _set_aside(consumer: Any, message: Any, lane: str | None, label: str) -> None:
    queue = aside.queue_for(lane or plugin_for(consumer.app).settings.lanes.default, "", label)
    assert queue, "only a model's name can make it too long"
    _pass_on(consumer, message, queue, {}, message.ack_log_error)


def _pass_on(consumer: Any, message: Any, target: str, changes: dict[str, Any], ack: Any) -> bool:
    """A header that `changes` sets to None is left out."""
    try:
        _publish(consumer.app, message, target, changes)
    except Exception:
        logger.exception("A GPU task could not be forwarded to %s, and goes back to its queue.", target)
        message.reject_log_error(logger, consumer.connection_errors, True)
        return False
    ack(logger, consumer.connection_errors)
    return True


def _publish(app: Any, message: Any, target: str, changes: dict[str, Any]) -> None:
    given = {headers.SENT_AT: time.time()} | message.headers | changes
    kept = {name: value for name, value in given.items() if value is not None or name not in changes}
    # kombu has undone the compression, unless that failed.
    compression = None if message.errors else kept.pop("compression", None)
    properties = {name: message.properties[name] for name in _PROPERTIES if name in message.properties}
    for number in ("priority", "delivery_mode"):
        if type(properties.get(number)) is not int:
            properties.pop(number, None)
    body = message.body
    with app.producer_or_acquire() as producer:
        if producer.connection.transport.driver_name == "py-amqp":
            kept = sendable(kept)
        for_sending(producer, plugin_for(app).settings).publish(
            body if isinstance(body, bytes) else str(body).encode(errors="replace"),
            content_type=message.content_type or "application/data",
            content_encoding=message.content_encoding or "utf-8",
            compression=compression,
            headers=kept,
            exchange="",
            routing_key=target,
            declare=[app.amqp.queues.for_gpu(target)],
            retry=True,
            retry_policy=app.conf.task_publish_retry_policy,
            **properties,
        )
