"""Looking into Redis in steps so short that workers and senders don't notice."""

import heapq
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from operator import itemgetter
from typing import Any, Protocol

from ...core import headers
from ...core.projects import Projects
from ..dead_letter import DeadLetter, read_letter
from ..peek import Peek, SearchTimeout, Waiting, has_id
from .connection import Connection, Server

_STEP_BYTES = 2_000_000
_MOST_IN_STEP = 4000
_KEYS_IN_STEP = 1000
_HEAD = 1000  # messages at the front of each list, which are searched first


def step_after(count: int, size: int) -> int:
    """How many messages to read next, after `count` of them took `size` bytes."""
    return max(1, min(4 * count, _MOST_IN_STEP, _STEP_BYTES * count // (size + 1)))


class _Keys(Protocol):
    """The connection, and where things are kept."""

    server: Server

    @property
    def link(self) -> Connection: ...
    @property
    def dead_keys(self) -> list[str]: ...
    def key(self, *parts: str) -> str: ...
    def workers(self) -> list[str]: ...
    def lease_ends(self) -> dict[bytes, bytes]: ...
    def now(self) -> float: ...
    def can_drop_queues(self) -> str | None: ...


class RedisPeek(Peek):
    sees_messages = True

    def __init__(self, admin: _Keys, lease: float, projects: Projects) -> None:
        self._admin, self._lease, self._projects = admin, lease, projects
        self._searched, self._deadline = 0, math.inf

    def _read(
        self, keys: list[str], first: int, last: int, task_id: str = ""
    ) -> tuple[list[Any], list[Waiting]]:
        """One step: the keys, messages and bytes that it covered, and what it found."""
        reply = self._admin.link.script("peek", keys, task_id, first, last)
        rows = zip(reply[3::3], reply[4::3], reply[5::3], strict=True)
        return reply[:3], [
            self._waiting(keys[index - 1].encode(), text, ahead) for index, ahead, text in rows
        ]

    def _waiting(self, key: bytes, text: bytes, ahead: int | None = None) -> Waiting:
        queue = self._admin.server.queue_of(key) or ""
        try:
            envelope = json.loads(text)
            fields = envelope["headers"] or {}
            eta = fields.get("eta") and datetime.fromisoformat(fields["eta"]).timestamp()
            queued_at = headers.queued_at(fields.get(headers.SENT_AT), eta)
            task_id = fields.get("id") or envelope["properties"].get("correlation_id") or ""
            project = fields.get(headers.PROJECT)
            return Waiting(
                str(task_id), str(fields.get("task") or ""), queue,
                None if project is None else str(project), queued_at, ahead,
            )  # fmt: skip
        except Exception:  # anything can be pushed to a list
            return Waiting("", "", queue, ahead=ahead)

    def _heads(self, keys: list[str]) -> Iterator[Waiting]:
        while keys:
            (done, _, _), found = self._read(keys[:_KEYS_IN_STEP], -1, -1)
            keys = keys[done:]
            yield from found

    def _walk(self, key: str, task_id: str = "", *, from_head: int = 0) -> Iterator[Waiting]:
        """The first `from_head` messages of a list, or else all. Steps are sized by the messages so far.

        All are read from the back: new messages then make it read some twice, but claims make it miss none.
        """
        at, count = 0, 4
        while count := min(count, from_head - at) if from_head else count:
            if time.monotonic() > self._deadline:
                raise SearchTimeout(self._searched)
            span = (-at - count, -at - 1) if from_head else (at, at + count - 1)
            (_, read, size), found = self._read([key], *span, task_id)
            yield from found
            if read < count:
                return
            self._searched += 0 if from_head else read
            at, count = at + count, step_after(count, size)

    def _ahead(self, found: Waiting, waiting: dict[str, dict[str, int]], key: str, project: str) -> Waiting:
        """Counting better priorities, and other projects' turns as if all tasks took equally long."""
        lists, own = self._admin.server.lists(found.queue), found.ahead or 0
        ahead = sum(sum(waiting.get(better, {}).values()) for better in lists[: lists.index(key)])
        rounds, is_earlier = own / self._projects.of(project).weight, True
        for other, depth in waiting[key].items():
            is_earlier &= other != project
            turns = rounds * self._projects.of(other).weight
            ahead += (
                own if other == project else min(depth, int(turns) + 1 if is_earlier else math.ceil(turns))
            )
        return replace(found, ahead=ahead)

    def first(self, queues: Sequence[str], limit: int) -> dict[str, list[Waiting]]:
        waiting, server = self._admin.link.waiting(queues), self._admin.server
        found: dict[str, list[Waiting]] = {queue: [] for queue in queues}
        for queue, own in found.items():
            for key in server.lists(queue):
                if key in waiting and (left := limit - len(own)):
                    lines = (self._in_turn(key, project, left) for project in list(waiting[key])[:left])
                    for _, each in islice(heapq.merge(*lines, key=itemgetter(0)), left):
                        own.append(replace(each, ahead=len(own)))
        return found

    def _in_turn(self, key: str, project: str, limit: int) -> Iterator[tuple[float, Waiting]]:
        for place, each in enumerate(self._walk(self._admin.server.list_of(key, project), from_head=limit)):
            yield place / self._projects.of(project).weight, each

    def oldest(self, queues: Sequence[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        waiting, list_of = self._admin.link.waiting(queues), self._admin.server.list_of
        for head in self._heads([list_of(key, project) for key in waiting for project in waiting[key]]):
            if head.queued_at is not None:
                found[head.queue] = min(head.queued_at, found.get(head.queue, math.inf))
        return found

    def find(self, task_id: str, queues: Sequence[str], timeout: float) -> Waiting | None:
        self._searched, self._deadline = 0, time.monotonic() + timeout
        try:
            # Claims come last too, since it may be claimed during the search.
            return (
                self._claimed(task_id)
                or self._queued(task_id, queues)
                or self._parked(task_id)
                or self._claimed(task_id)
            )
        finally:
            self._deadline = math.inf

    def _queued(self, task_id: str, queues: Sequence[str]) -> Waiting | None:
        waiting, spelt = self._admin.link.waiting(queues), json.dumps(task_id)[1:-1]
        lengths = {(key, project): depth for key in waiting for project, depth in waiting[key].items()}
        deep = sorted((where for where in lengths if lengths[where] > _HEAD), key=lengths.__getitem__)
        short = [where for where in lengths if lengths[where] <= _HEAD]
        for places, from_head in ((deep, _HEAD), (short + deep, 0)):
            for where in places:
                for each in self._walk(self._admin.server.list_of(*where), spelt, from_head=from_head):
                    if has_id(each.id, task_id):
                        return self._ahead(each, waiting, *where)
        return None

    def _scan(self, command: str, key: str, *options: Any) -> Iterator[tuple[bytes, bytes]]:
        cursor = None
        while cursor != b"0":
            if time.monotonic() > self._deadline:
                raise SearchTimeout(self._searched)
            cursor, flat = self._admin.link.call(command, key, cursor or 0, *options)
            yield from zip(flat[::2], flat[1::2], strict=True)

    def _parked(self, task_id: str) -> Waiting | None:
        pattern = "*" + re.sub(r"([\\*?\[\]])", r"\\\1", json.dumps(task_id)[1:-1]) + "*"
        for member, due_at in self._scan("ZSCAN", self._admin.key("parked"), "MATCH", pattern, "COUNT", 500):
            key, _, text = member.partition(b"\n")
            if has_id((found := self._waiting(key, text)).id, task_id):
                return replace(found, due_at=float(due_at))
        return None

    def _claimed(self, task_id: str) -> Waiting | None:
        spelt = json.dumps(task_id)[:-1].encode()
        for worker in self._admin.workers():
            for receipt, text in self._scan("HSCAN", self._admin.key("claims", worker), "COUNT", 50):
                found = self._waiting(receipt.partition(b" ")[2], text) if spelt in text else None
                if found and has_id(found.id, task_id):
                    return replace(found, worker=worker)
        return None

    def newest_letters(self, limit: int) -> list[DeadLetter]:
        index = self._admin.dead_keys[1]
        ids = self._admin.link.call("ZREVRANGEBYSCORE", index, "+inf", self._admin.now(), "LIMIT", 0, limit)
        return [letter for each in ids if (letter := self.letter(each.decode(errors="replace")))]

    def letter(self, task_id: str) -> DeadLetter | None:
        text = self._admin.link.script("letter", self._admin.dead_keys[:1], task_id)
        return read_letter(text) if text else None

    def risks(self) -> list[tuple[str, str]]:
        link, found = self._admin.link, []
        if policy := self._admin.can_drop_queues():
            text = f"Its maxmemory-policy is {policy}, so when its memory is full it may delete whole queues."
            found.append((text, "Set `maxmemory-policy noeviction` in its configuration."))
        if b"aof_enabled:0" in (link.attempt("INFO", "persistence") or b""):
            never_saves = (link.attempt("CONFIG", "GET", "save") or [None])[-1] == b""
            lost = "every waiting task" if never_saves else "the tasks sent since its last snapshot"
            found.append(
                (f"If it crashes, {lost} will be lost.", "Set `appendonly yes` in its configuration.")
            )
        return found

    def silences(self) -> dict[str, float]:
        ends, now = self._admin.lease_ends().items(), self._admin.now()
        return {worker.decode(): max(0.0, now - float(end) + self._lease) for worker, end in ends}

    def silence(self, worker: str) -> float | None:
        link, key = self._admin.link, self._admin.key
        end = link.call("ZSCORE", key("leases"), worker) or link.call("GET", key("swept", worker))
        return max(0.0, self._admin.now() - float(end) + self._lease) if end else None

    def left_cleanly(self, worker: str) -> bool:
        """A dead worker's lease stays until another sweeps it, which leaves a tombstone."""
        link, key = self._admin.link, self._admin.key
        return link.call("ZSCORE", key("leases"), worker) is None and not link.call(
            "EXISTS", key("swept", worker)
        )
