"""What can be seen of RabbitMQ. It shows a message only by delivering it, so the lanes' are left alone."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...errors import BrokerUnavailable
from ..base import Admin
from ..dead_letter import DeadLetter
from ..peek import Peek, Waiting
from .connection import Connection

_LEFT = "celery_gpu.left."  # and a worker's id: an empty queue, which shows that it stopped cleanly
_LEFT_FOR_MS = 600_000
_MOST_LETTERS = 500  # the newest come last, so all must be taken to see them


def say_farewell(link: Connection | None, worker: str) -> None:
    if link:
        with contextlib.suppress(BrokerUnavailable), link.using():
            link.create(_LEFT + worker, {"x-queue-type": "classic", "x-expires": _LEFT_FOR_MS})


class AmqpPeek(Peek):
    sees_messages = False

    def __init__(
        self, admin: Admin, using: Callable[[], contextlib.AbstractContextManager[Connection]]
    ) -> None:
        self._admin, self._using = admin, using

    def first(self, queues: Sequence[str], limit: int) -> dict[str, list[Waiting]]:
        return {}

    def oldest(self, queues: Sequence[str]) -> dict[str, float]:
        return {}

    def find(self, task_id: str, queues: Sequence[str], timeout: float) -> Waiting | None:
        return None

    def newest_letters(self, limit: int) -> list[DeadLetter]:
        if not 0 < self._admin.count_dead_letters() <= _MOST_LETTERS:
            return []
        return [replace(each, message="") for each in list(self._admin.dead_letters())[::-1][:limit]]

    def letter(self, task_id: str) -> DeadLetter | None:
        return next((each for each in self._admin.dead_letters() if each.id == task_id), None)

    def risks(self) -> list[tuple[str, str]]:
        return []  # AMQP has no way to read the server's settings

    def silences(self) -> dict[str, float]:
        return {}

    def left_cleanly(self, worker: str) -> bool:
        with self._using() as link:
            return link.depth(_LEFT + worker) is not None
