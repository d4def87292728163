"""Reading the lanes' queues, the workers' notices and the dead letters."""

import base64
import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from celery import Celery

from ...core import headers
from ...core.settings import Settings
from ..base import Admin, Claim
from ..dead_letter import DEAD_LETTER_FORMAT, DeadLetter, read_letter
from ..shapes import read_json
from .connection import Connection, Server
from .messages import with_turn
from .peek import RedisPeek
from .removal import Removal

_PAGE = 200


class RedisAdmin(Admin):
    def __init__(self, app: Celery, settings: Settings) -> None:
        self.server = Server(app, settings.lanes)
        self._link: Connection | None = None
        self.peek = RedisPeek(self, settings.lease, settings.projects)

    @property
    def link(self) -> Connection:
        if self._link is None:
            self.server.open()
            link = Connection(self.server)
            if b"cluster" in (link.attempt("HELLO", 2) or ()):
                link.close()
                raise self.server.is_a_cluster()
            self._link = link
        return self._link

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self.server.close()

    def key(self, *parts: str) -> str:
        return self.link.server.key(*parts)

    def depths(self, queues: Iterable[str]) -> dict[str, int]:
        link, names = self.link, list(queues)
        keys = [self.server.prefix + name for name in names]
        return dict(zip(names, link.script("depths", keys, *self.server.suffixes), strict=True))

    def project_depths(self, queues: Iterable[str]) -> dict[str, dict[str, int]]:
        found = defaultdict[str, Counter[str]](Counter)
        filled = [queue for queue, depth in self.depths(queues).items() if depth]
        for key, depths in self.link.waiting(filled).items():
            found[self.server.without_priority(key.encode())].update(depths)
        return dict(found)

    def purge(self, queues: Iterable[str]) -> None:
        for queue in queues:
            self.link.script("purge", self.server.lists(queue))

    def remove(
        self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]
    ) -> Generator[list[Claim]]:
        return Removal(self.link, wanted, keep=False).pages(queues, projects)

    def count(self, queues: Sequence[str], projects: Collection[str], wanted: Callable[[Claim], bool]) -> int:
        return sum(map(len, Removal(self.link, wanted, keep=True).pages(queues, projects)))

    def find_queues(self) -> set[str]:
        cursor, found = self.scan(b"0")
        while cursor != b"0":
            cursor, more = self.scan(cursor)
            found |= more
        return found

    def scan(self, cursor: bytes) -> tuple[bytes, set[str]]:
        """One step through the database. A server that refuses SCAN has only the queues that workers made."""
        reply = self.link.attempt("SCAN", cursor, "COUNT", 5000, "TYPE", "list")
        cursor, keys = reply or (b"0", self.link.call("SMEMBERS", self.key("moved_to")))
        prefix = self.server.prefix.encode()
        return cursor, {
            queue for key in keys if key.startswith(prefix) and (queue := self.server.queue_of(key))
        }

    def workers(self) -> list[str]:
        return [worker.decode() for worker in self.link.call("ZRANGE", self.key("leases"), 0, -1)]

    def lease_ends(self) -> dict[bytes, bytes]:
        flat = self.link.call("ZRANGE", self.key("leases"), 0, -1, "WITHSCORES")
        return dict(zip(flat[::2], flat[1::2], strict=True))

    def read_notices(self, names: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Any]:
        texts = self.link.call("MGET", *(self.key("notice", *name) for name in names)) if names else ()
        return {name: text and read_json(text) for name, text in zip(names, texts, strict=True)}

    def notices(self, topic: str) -> dict[str, Any]:
        found = self.read_notices([(worker, topic) for worker in self.workers()])
        return {worker: notice for (worker, _), notice in found.items() if notice}

    def delayed(self) -> int:
        return int(self.link.call("ZCARD", self.key("parked")))

    @property
    def dead_keys(self) -> list[str]:
        return [self.key("dead"), self.key("dead_index")]

    def count_dead_letters(self) -> int:
        return int(self.link.call("ZCOUNT", self.dead_keys[1], self.now(), "+inf"))

    def dead_letters(self) -> Iterator[DeadLetter]:
        letters, index = self.dead_keys
        ids = self.link.call("ZRANGEBYSCORE", index, self.now(), "+inf")
        for start in range(0, len(ids), _PAGE):
            texts = self.link.call("HMGET", letters, *ids[start : start + _PAGE])
            yield from filter(None, map(read_letter, texts))

    def retry(self, letter: DeadLetter) -> bool:
        if not (text := self.link.call("HGET", self.dead_keys[0], letter.id)):
            return False
        # Read anew, since a letter that was only looked at comes without its message.
        message, priority = base64.b64decode(json.loads(text)["letter"]["message"]), 0
        with contextlib.suppress(Exception):  # an undecodable one goes back as it is
            envelope = json.loads(message)
            envelope["headers"] = {
                k: v for k, v in dict(envelope["headers"]).items() if k not in headers.MARKS
            }
            message, priority = (
                json.dumps(with_turn(envelope)).encode(),
                int(envelope["properties"]["priority"]),
            )
        keys = self.dead_keys
        queue = self.server.prefix + self.server.channel._q_for_pri(letter.queue, min(max(priority, 0), 9))
        return bool(self.link.script("revive", [*keys, queue], letter.id, message))

    def discard(self, letters: Sequence[DeadLetter]) -> int:
        if not letters:
            return 0
        ids = [letter.id for letter in letters]
        count = int(self.link.call("HDEL", self.dead_keys[0], *ids))
        self.link.call("ZREM", self.dead_keys[1], *ids)
        return count

    def now(self) -> float:
        seconds, microseconds = self.link.call("TIME")
        return int(seconds) + int(microseconds) / 1e6

    def can_drop_queues(self) -> str | None:
        """The eviction policy, if it lets the server delete keys that have no expiry."""
        lines = (self.link.attempt("INFO", "memory") or b"").decode().split()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        policy = str(info.get("maxmemory_policy", ""))
        return policy if policy.startswith("allkeys") else None


def encode_letter(letter: DeadLetter, message: bytes) -> str:
    fields = asdict(letter) | {"message": base64.b64encode(message).decode()}
    return json.dumps({"format": DEAD_LETTER_FORMAT, "letter": fields})
