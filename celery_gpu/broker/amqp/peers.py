"""What workers tell each other. Each repeats its notices, which the others keep for a lease."""

import secrets
import time
from typing import Any

from .. import notices
from . import names
from .publisher import Publisher

_TOPICS = notices.FOR_WORKERS


class Peers:
    def __init__(self, publisher: Publisher, lease: float) -> None:
        self.name = secrets.token_hex(8)
        self.inbox = ""
        self.heard_at: dict[str, float] = {}
        self.losses = 0
        self.news: dict[tuple[str, str], Any] = {}
        self._publisher, self._lease = publisher, lease
        self._published: dict[str, Any] = {}
        self._repeat_at = 0.0
        self._left = False

    def tell(self, news: dict[str, Any], key: str = names.TO_WORKERS) -> None:
        if not self._left:
            self._publisher.tell({"from": self.name, "reply": self.inbox, **news}, key)

    def leave(self) -> None:
        self.tell({"leaving": True})
        self._left = True

    def new_inbox(self) -> str:
        """The last connection's may live on for a while."""
        self.inbox = names.INBOX + secrets.token_hex(8)
        return self.inbox

    def greet(self) -> None:
        # After an outage every peer looks silent. They get time to come back.
        self.heard_at = dict.fromkeys(self.heard_at, time.monotonic())
        self.tell({"hello": True, "notices": dict(self._published)})

    def publish(self, topic: str, notice: Any) -> None:
        if self._published.get(topic) != notice:
            self._published[topic] = notice
            self.tell({"notices": {topic: notice}})

    def hear(self, news: dict[str, Any]) -> None:
        if news.get("hello") and "reply" in news:
            self.tell({"notices": dict(self._published)}, news["reply"])
        if worker := news.get("from"):
            self.heard_at[worker] = time.monotonic()
            self.news |= {(worker, k): v for k, v in news.get("notices", {}).items() if k in _TOPICS}
            if news.get("leaving"):
                self.forget(worker)

    def lose(self, worker: str) -> None:
        self.losses += 1
        self.forget(worker)

    def forget(self, worker: str) -> None:
        self.heard_at.pop(worker, None)
        self.news |= {(worker, topic): None for topic in _TOPICS}

    def tend(self) -> bool:
        """True if a worker has been silent for a lease."""
        now = time.monotonic()
        if now >= self._repeat_at:
            self._repeat_at = now + self._lease / 6
            self.tell({"notices": dict(self._published)})
        silent = [worker for worker, at in self.heard_at.items() if now - at > self._lease]
        for worker in silent:
            self.lose(worker)
        return bool(silent)
