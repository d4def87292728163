"""The worker's connection to the broker, through outages and lost leases."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...broker import Claim, Consumer, LeaseLost
from ...core.settings import Settings
from ...errors import BrokerUnavailable
from ..core.events import Answer, Connected, Disconnected, Reporter, Upkeep
from ..core.instructions import Publish, Question, RegisterLoad
from ..driver import Handlers
from .loop import Loop
from .revokes import Revokes

logger = logging.getLogger(__name__)

_RECONNECT_EVERY = 0.25


class Connection:
    def __init__(
        self,
        loop: Loop,
        consumer: Consumer,
        settings: Settings,
        queues: Callable[[], Iterable[str]],
        report: Reporter,
    ) -> None:
        self.consumer, self.revokes = consumer, Revokes(settings.dead_letter_ttl)
        self.handlers: Handlers = {Publish: self._publish, RegisterLoad: self._register_load}
        self._loop, self._lease, self._queues, self._report = loop, settings.lease, queues, report
        self._online = self._has_news = self._warned = False
        self._listening: int | None = None
        self._connect_at = self._upkeep_at = 0.0

    def poll(self) -> list[Claim]:
        """Report the broker's news. Returns the claims of workers found dead, which are now this one's."""
        now, orphans = time.monotonic(), []
        try:
            if not self._online:
                if now < self._connect_at:
                    return []
                self._connect()
            if now >= self._upkeep_at:
                self._upkeep_at = now + self._lease / 6
                orphans = self.consumer.upkeep()
                self._report(Upkeep())
            if self._has_news or now >= self.consumer.due_at():
                self._has_news = False
                changes = self.consumer.changes()
                if changes.revokes:
                    self.revokes.learn(changes.revokes)
                self._report(changes)
        except (BrokerUnavailable, LeaseLost) as error:
            self._lost(error)
        return orphans

    def flush(self) -> float:
        """Returns when to poll next."""
        try:
            if self._online:
                self.consumer.flush()
        except (BrokerUnavailable, LeaseLost) as error:
            self._lost(error)
            return 0.0
        return min(self._upkeep_at, self.consumer.due_at()) if self._online else self._connect_at

    def answer[T](self, question: Question[T], ask: Callable[[], T], offline: T) -> None:
        try:
            self._report(Answer(question, ask() if self._online else offline))
        except (BrokerUnavailable, LeaseLost) as error:
            self._report(Answer(question, offline))  # first, so that the core has finished its step
            self._lost(error)

    def mark_started(self, claims: Sequence[Claim]) -> bool:
        try:
            return self._online and self.consumer.mark_started(claims)
        except (BrokerUnavailable, LeaseLost) as error:
            self._lost(error)
            return False

    def reconnect(self, give_up: Callable[[], bool]) -> None:
        """At a shutdown. Unsent acks would make finished tasks run again, so it waits a little."""
        deadline = time.monotonic() + self._lease
        while not self._online:
            with contextlib.suppress(BrokerUnavailable, LeaseLost):
                self._connect()
            if self._online or time.monotonic() >= deadline or give_up():
                return
            time.sleep(_RECONNECT_EVERY)

    def close(self, *, give_back: bool) -> None:
        try:
            self.consumer.close() if give_back else self.consumer.flush()
        except BrokerUnavailable as error:
            logger.warning(
                "%s Tasks that this worker holds go back to their queues when its lease ends.", error
            )

    def _publish(self, instruction: Publish) -> None:
        try:
            self.consumer.publish(instruction.topic, instruction.notice)
        except (BrokerUnavailable, LeaseLost) as error:
            self._lost(error)

    def _register_load(self, question: RegisterLoad) -> None:
        self.answer(question, lambda: self.consumer.register_load(question.model), False)

    def _connect(self) -> None:
        self.consumer.connect(self._queues())
        self._online = self._has_news = True
        self._listening = self.consumer.fileno()
        if self._listening is not None:
            self._loop.watch(self._listening, self._on_news)
        if self._warned:
            logger.warning("The broker is back.")
            self._warned = False
        self._report(Connected())

    def _on_news(self, _: Any) -> None:
        self._has_news = True

    def _lost(self, error: Exception) -> None:
        if lease_lost := isinstance(error, LeaseLost):
            logger.warning("%s Its tasks have gone to other workers, so it is stopping them here.", error)
        else:
            if not self._warned:
                logger.warning("%s Running GPU tasks go on, and models stay loaded.", error)
            self._warned, self._connect_at = True, time.monotonic() + _RECONNECT_EVERY
        self._online = False
        if self._listening is not None:
            self._loop.unwatch(self._listening)
            self._listening = None
        self._report(Disconnected(lease_lost))
