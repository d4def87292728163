"""Messages that were set aside and that no model's turn will reach: passing them on, or giving them up."""

import functools

from ...broker import aside
from ...core.lanes import queue_name
from ...scheduling import QueueKey
from .instructions import Claim
from .job import Job
from .outbox import Outbox
from .peers import Peers
from .queues import Queues
from .setup import Setup

_AT_ONCE = 1000


class UnknownTasks:
    def __init__(self, out: Outbox, setup: Setup, queues: Queues, peers: Peers) -> None:
        self._out, self._setup, self._queues, self._peers = out, setup, queues, peers
        self._since: dict[QueueKey, float] = {}  # when no worker was first seen to have its task

    def tend(self) -> None:
        """A claim is enough: a message that has no model yet is forwarded, and one with no task given up."""
        before, self._since, now = self._since, {}, self._out.now
        for source in list(self._queues.set_aside):
            task = aside.split(source.model)[0]
            if task in self._queues.tasks or task == aside.UNREADABLE:
                self._clear(source)
            elif not any(task in profile.tasks for profile in self._peers.profiles.values()):
                self._since[source] = before.get(source, now)
                if now - self._since[source] >= self._setup.unknown_task_wait:
                    self._clear(source)

    def _clear(self, source: QueueKey) -> None:
        self._out.ask(Claim(source, _AT_ONCE), functools.partial(self._claimed, source))

    def _claimed(self, source: QueueKey, answer: tuple[list[Job], int | None]) -> None:
        if (depth := answer[1]) is not None:
            self._queues.update({queue_name(*source): depth})
