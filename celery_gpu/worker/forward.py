"""GPU tasks that reach Celery's own consumer: from a bare lane, the default queue or a user's route."""

import logging
import time
from collections.abc import Callable
from typing import Any

from celery.worker.request import Request

from ..broker import for_sending
from ..client.choices import TaskOptions, choose, declared_for, with_inherited
from ..client.plugin import installed, plugin_for
from ..core import headers
from ..core.lanes import queue_name
from ..errors import ConfigurationError, NotInstalled
from .io.failures import exception_info
from .io.request import decode

logger = logging.getLogger(__name__)

_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")


def strategy(task: Any, app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    """Publishes the message to its `<lane>.<model>` queue, and only then acks it."""
    errors = consumer.connection_errors
    warned: set[str] = set()

    def forward(message: Any, _: Any, ack: Any, reject: Any, callbacks: Any) -> None:
        fields, body = decode(message)
        try:
            chosen = _choose(app, declared_for(task, body[0]), message)
        except ConfigurationError as error:
            request: Any = Request(
                message, on_ack=ack, on_reject=reject, app=app, task=task, hostname=consumer.hostname,
                eventer=consumer.event_dispatcher, connection_errors=errors,
                headers=fields, body=body, decoded=True,
            )  # fmt: skip
            request.on_failure(exception_info(error))
            request.acknowledge()
            return
        target = queue_name(chosen[headers.LANE], chosen[headers.MODEL])
        try:
            _publish(app, message, target, chosen)
        except Exception:
            logger.exception(
                "%s could not be forwarded to %s, and goes back to its queue.", task.name, target
            )
            reject(logger, errors, True)
            return
        ack(logger, errors)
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


def _choose(app: Any, task: TaskOptions, message: Any) -> dict[str, Any]:
    given, queue = message.headers, message.delivery_info.get("routing_key")
    inherited = {
        name: choice
        for name, choice in given.get(headers.INHERITED, {}).items()
        if f"gpu_{name}" not in given
    }
    options = with_inherited(app, task, {**message.properties, "queue": queue, headers.INHERITED: inherited})
    return choose(plugin_for(app).settings.lanes, task, options, given, queue)


def _publish(app: Any, message: Any, target: str, chosen: dict[str, Any]) -> None:
    kept = {
        name: value
        for name, value in message.headers.items()
        if name not in ("compression", headers.INHERITED)
    }
    with app.producer_or_acquire() as producer:
        for_sending(producer, plugin_for(app).settings).publish(
            message.body,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            compression=message.headers.get("compression"),
            headers={headers.SENT_AT: time.time()} | kept | chosen,
            exchange="",
            routing_key=target,
            declare=[app.amqp.queues.for_gpu(target)],
            retry=True,
            retry_policy=app.conf.task_publish_retry_policy,
            **{name: message.properties[name] for name in _PROPERTIES if name in message.properties},
        )
