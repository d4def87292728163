"""Publishing a GPU task: confirmed, to a queue that workers know of, and with a notice to wake them."""

import contextlib
import time
from typing import Any

from amqp.exceptions import PreconditionFailed, RecoverableConnectionError
from kombu import Producer
from kombu.exceptions import OperationalError

from ...compat.amqp import fit_with_marks
from ...core.settings import Settings
from ...errors import BrokerUnavailable, MessageTooLarge
from ..contents import project_of
from . import messages, names
from .channels import Channels, QueueGone, channels_of

_CONFIRM_WITHIN = 60.0


class Sender:
    """Stands in for a producer. Other tasks keep to the producer's own channel, and are untouched."""

    def __init__(self, producer: Any, settings: Settings) -> None:
        self._producer, self._lanes, self._projects = producer, settings.lanes, settings.projects

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, retry: bool = False, retry_policy: Any = None, **options: Any) -> None:
        # RabbitMQ would drop an expired task in silence, where a worker revokes it and tells its caller.
        options.pop("expiration", None)
        options["headers"] = {**(options.get("headers") or {}), names.COPY: messages.new_key()}
        if not fit_with_marks(options["headers"]):
            raise MessageTooLarge(
                "RabbitMQ has room for 126 kB of headers, and this task has more. Use an argument."
            )
        connection = self._producer.connection
        try:
            if retry:
                connection.ensure(self._producer, self._publish, **retry_policy or {})(body, options)
            else:
                self._publish(body, options)
        except (PreconditionFailed, OperationalError) as error:
            if "larger than" not in str(error):
                raise
            raise MessageTooLarge(
                f"RabbitMQ refused the task ({error}). Store the data and pass a reference to it, such as "
                "a path or a URL, or raise the server's max_message_size."
            ) from None

    def _publish(self, body: Any, options: dict[str, Any]) -> None:
        connection = self._producer.channel.connection
        if connection is None:
            raise RecoverableConnectionError("the connection is closed")
        channels = channels_of(connection)
        with contextlib.suppress(QueueGone):
            return self._send(channels, body, dict(options))
        return self._send(channels, body, dict(options))

    def _send(self, channels: Channels, body: Any, options: dict[str, Any]) -> None:
        queue = options.get("routing_key") or ""
        ours = options.get("exchange") == "" and self._lanes.split(queue) and options.get("declare")
        if ours:
            project = project_of(queue, options["headers"])
            queue = options["routing_key"] = names.project_queue(queue, project, self._projects)
            channels.declare(queue, options.pop("declare")[0].queue_arguments or {})
            options["mandatory"] = True
            if seconds := channels.unsafe_for(queue):
                time.sleep(seconds)
        for entity in options.pop("declare", None) or ():
            self._producer.maybe_declare(entity)
        Producer(channels.confirm_channel, auto_declare=False).publish(body, **options)
        timeout = options.get("confirm_timeout") or options.get("timeout") or _CONFIRM_WITHIN
        try:
            channels.confirm(channels.expect_confirm(queue), timeout)
        except TimeoutError:
            # Not retried, since each try might yet arrive.
            raise BrokerUnavailable(
                f"RabbitMQ has not confirmed a task for {queue} in {timeout:g} s, so it may or may not run. "
                "Check the server for a memory or disk alarm, and that the queue has a leader."
            ) from None
        if ours:
            with contextlib.suppress(OSError):  # the task is safe, and must not be sent again
                channels.tell({"ring": [queue]})
