"""Reading the lanes' queues, the workers' notices and the dead letters."""

import contextlib
import secrets
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

from amqp.exceptions import NotFound
from celery import Celery

from ...core import headers
from ...core.projects import Projects, label_of
from ...core.settings import Settings
from ..base import Admin, Claim
from ..dead_letter import DeadLetter
from . import messages, names
from .connection import Connection, Server
from .peek import AmqpPeek
from .removal import Removal

_ANSWER_WITHIN = 1.0
_ANSWERS_LAST = 0.05  # callers ask for one topic after another


class AmqpAdmin(Admin):
    def __init__(self, app: Celery, settings: Settings) -> None:
        self._app, self._lanes, self._projects = app, settings.lanes, settings.projects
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

    def _parts(self, queues: Iterable[str]) -> list[str]:
        """RabbitMQ's queues for these: their projects', and the fronts of all."""
        wanted = set(queues)
        return [name for name in self._queues if names.shared_queue(name) in wanted]

    def depths(self, queues: Iterable[str]) -> dict[str, int]:
        found = self.project_depths(queues := list(queues))
        return {queue: sum(found.get(queue, {}).values()) for queue in queues}

    def project_depths(self, queues: Iterable[str]) -> dict[str, dict[str, int]]:
        found = defaultdict[str, Counter[str]](Counter)
        with self._using() as link:
            for part in self._parts(queues):
                if depth := link.depth(part):
                    queue, label = names.split_project(names.lane_queue(part))
                    found[queue][label] += depth
        return dict(found)

    def waits_as(self, project: str) -> str:
        return names.waits_as(project, self._projects)

    def find_queues(self) -> set[str]:
        with self._using():
            found = {queue for queue in map(names.shared_queue, self._queues) if self._lanes.split(queue)}
        return set(self.project_depths(found))

    def purge(self, queues: Iterable[str]) -> None:
        with self._using() as link:
            for part in self._parts(queues):
                with contextlib.suppress(NotFound):
                    link.query_channel.queue_purge(part)

    def _may_hold(self, label: str, projects: Collection[str]) -> bool:
        """A project's messages may be from before gpu_projects named it, or from an older release."""
        return not projects or label in ("", *projects, *(names.waits_as(p, Projects()) for p in projects))

    def remove(
        self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]
    ) -> Generator[list[Claim]]:
        with self._using() as link:
            parts = sorted(set(map(names.lane_queue, self._parts(queues))))
        parts = [part for part in parts if self._may_hold(names.split_project(part)[1], projects)]
        return Removal(self._app, link, wanted).pages(parts)

    def count(self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]) -> int:
        found = (each for depths in self.project_depths(queues).values() for each in depths.items())
        return self.delayed() + sum(depth for label, depth in found if self._may_hold(label, projects))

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
                link.take(self._reading, names.DEAD, sys.maxsize)[0] if names.DEAD in self._queues else ()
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
            message = messages.copy(_latest(same)[1], {names.COPY: messages.new_key()}, without=headers.MARKS)
            project = label_of(messages.headers_of(message).get(headers.PROJECT))
            queue = names.project_queue(letter.queue, project, self._projects)
            link.declare(queue, names.arguments(self._app, queue))
            time.sleep(link.unsafe_for(queue))
            link.confirm(link.publish(message, queue))
            link.tell({"ring": [queue]})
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
