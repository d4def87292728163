"""Reading the lanes' queues, the workers' notices and the dead letters."""

import contextlib
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amqp.exceptions import NotFound
from celery import Celery

from ...core import headers
from ...core.settings import Settings
from ..base import Admin
from ..dead_letter import DeadLetter
from . import messages, names
from .connection import Connection, Server
from .peek import AmqpPeek

_ANSWER_WITHIN = 1.0
_ANSWERS_LAST = 0.05  # callers ask for one topic after another


class AmqpAdmin(Admin):
    def __init__(self, app: Celery, settings: Settings) -> None:
        self._app, self._lanes = app, settings.lanes
        self._server = Server(app)
        self._link: Connection | None = None
        self.peek = AmqpPeek(self, self._using)

    @contextlib.contextmanager
    def _using(self) -> Iterator[Connection]:
        if self._link is None or self._link.broken:
            self._inbox = names.INBOX + secrets.token_hex(8)
            self._queues: set[str] = set()
            self._answers: dict[str, Any] = {}
            self._asked_at = -_ANSWERS_LAST
            self._letters: dict[str, list[tuple[DeadLetter, Any]]] | None = None
            self._link = self._server.connect()
            with self._link.using() as link:
                link.open_inbox(self._inbox, [names.NEW_QUEUES], self._hear)
                self._queues |= link.catalogue()
        with self._link.using() as link:
            link.drain()
            yield link

    def _hear(self, news: dict[str, Any]) -> None:
        self._queues.update(news.get("queues", ()))
        if news.keys() >= {"notices", "from"}:
            self._answers[news["from"]] = news["notices"]

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _parts(self, queue: str) -> list[str]:
        return [name for name in (queue, names.FRONT + queue) if name in self._queues]

    def depths(self, queues: Iterable[str]) -> dict[str, int]:
        with self._using() as link:
            return {queue: sum(link.depth(part) or 0 for part in self._parts(queue)) for queue in queues}

    def find_queues(self) -> set[str]:
        with self._using():
            found = {queue for queue in map(names.lane_queue, self._queues) if self._lanes.split(queue)}
        return {queue for queue, depth in self.depths(found).items() if depth}

    def purge(self, queues: Iterable[str]) -> None:
        with self._using() as link:
            for part in [part for queue in queues for part in self._parts(queue)]:
                with contextlib.suppress(NotFound):
                    link.query_channel.queue_purge(part)

    def notices(self, topic: str) -> dict[str, Any]:
        with self._using() as link:
            if time.monotonic() - self._asked_at > _ANSWERS_LAST:
                self._answers, workers = {}, 0
                with contextlib.suppress(NotFound):
                    workers = link.query_channel.queue_declare(names.DUE, passive=True).consumer_count
                if workers:
                    link.tell({"hello": True, "reply": self._inbox})
                deadline = time.monotonic() + _ANSWER_WITHIN
                while len(self._answers) < workers and (left := deadline - time.monotonic()) > 0:
                    link.drain(left)
                self._asked_at = time.monotonic()
        return {worker: notices[topic] for worker, notices in self._answers.items() if notices.get(topic)}

    def delayed(self) -> int:
        with self._using() as link:
            waiting = [name for name in self._queues if name.startswith((names.DELAY, names.DUE))]
            return sum(link.depth(name) or 0 for name in waiting)

    # A queue can only be read by taking its messages. They go back when their channel closes.

    def _take_letters(self, link: Connection) -> dict[str, list[tuple[DeadLetter, Any]]]:
        if self._letters is None:
            self._letters, self._reading = {}, link.channel()
            for raw in (
                link.take(self._reading, names.DEAD, sys.maxsize)[0] if self._parts(names.DEAD) else ()
            ):
                if letter := messages.read_dead_letter(raw):
                    self._letters.setdefault(letter.id, []).append((letter, raw))
                else:
                    self._reading.basic_ack(raw.delivery_tag)
        return self._letters

    def _return_letters(self, link: Connection) -> None:
        if self._letters is not None:
            count, self._letters = sum(map(len, self._letters.values())), None
            self._reading.close()
            deadline = time.monotonic() + _ANSWER_WITHIN
            while count and (link.depth(names.DEAD) or 0) < count and time.monotonic() < deadline:
                time.sleep(0.002)

    def dead_letters(self) -> Iterator[DeadLetter]:
        with self._using() as link:
            self._return_letters(link)
            letters = [_latest(same)[0] for same in self._take_letters(link).values()]
            self._return_letters(link)
        return iter(sorted(letters, key=lambda letter: letter.died_at))

    def count_dead_letters(self) -> int:
        with self._using() as link:
            self._return_letters(link)
        return self.depths([names.DEAD])[names.DEAD]

    def retry(self, letter: DeadLetter) -> bool:
        with self._using() as link:
            if not (same := self._take_letters(link).get(letter.id)):
                return False
            link.declare(letter.queue, names.arguments(self._app, letter.queue))
            time.sleep(link.unsafe_for(letter.queue))
            message = messages.copy(_latest(same)[1], {names.COPY: messages.new_key()}, without=headers.MARKS)
            link.confirm(link.publish(message, letter.queue))
            link.tell({"ring": [letter.queue]})
        return bool(self.discard([letter]))

    def discard(self, letters: Sequence[DeadLetter]) -> int:
        with self._using() as link:
            taken = self._take_letters(link)
            found = [same for letter in letters if (same := taken.pop(letter.id, None))]
            for _, raw in [each for same in found for each in same]:
                self._reading.basic_ack(raw.delivery_tag)
        return len(found)


def _latest(same: list[tuple[DeadLetter, Any]]) -> tuple[DeadLetter, Any]:
    return max(same, key=lambda each: each[0].died_at)
