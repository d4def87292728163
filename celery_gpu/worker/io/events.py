"""Task events from the GPU thread, which can't share Celery's connection."""

import contextlib
import logging
from typing import Any

from .loop import Loop

logger = logging.getLogger(__name__)


class Events:
    def __init__(self, app: Any, hostname: str, loop: Loop) -> None:
        self.enabled = False
        self._app, self._hostname, self._loop = app, hostname, loop
        self._dispatcher: Any = None

    def follow(self, consumer: Any) -> None:
        """-E and `enable_events` act on Celery's dispatcher."""
        if theirs := consumer.event_dispatcher:
            self.enabled = theirs.enabled and (not theirs.groups or "task" in theirs.groups)

    def send(self, type: str, **fields: Any) -> None:
        """From any thread."""
        self._loop.call(self._send, type, fields)

    def _send(self, type: str, fields: dict[str, Any]) -> None:
        try:
            self._dispatcher = self._dispatcher or self._app.events.Dispatcher(
                self._app.connection_for_write(),
                hostname=self._hostname,
                buffer_group=["task"],
                buffer_limit=1 << 30,
                buffer_while_offline=False,
            )
            self._dispatcher.send(type, **fields)
        except Exception as error:
            self._drop(error)

    def flush(self) -> None:
        if self._dispatcher:
            try:
                self._dispatcher.flush(errors=False)
            except Exception as error:
                self._drop(error)

    def _drop(self, error: Exception) -> None:
        logger.warning("Some task events could not be sent: %r", error)
        self.close()

    def close(self) -> None:
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher:
            with contextlib.suppress(Exception):
                dispatcher.connection.release()
