"""What the plugin's handlers share. Flower's base classes bring its login and cross-site rules."""

from collections.abc import Callable
from typing import Any

from flower.views import BaseHandler
from tornado.web import HTTPError

from ..errors import BrokerUnavailable, GpuError
from ..monitoring import why
from ..monitoring.explain import Why
from .feed import Feed

_SHORTEST_START = 4  # of an id


class Refusal(HTTPError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(status, "%s", text)  # Tornado takes the message for a format
        self.text = text


class Handler(BaseHandler):
    application: Any

    @property
    def feed(self) -> Feed:
        feed: Feed = self.settings["gpu_feed"]
        return feed

    async def ask[T](self, function: Callable[..., T], *arguments: object) -> T:
        """`function(app, *arguments)` on Flower's threads, within its limit on calls to the broker."""

        def call() -> T | GpuError:
            try:
                return function(self.capp, *arguments)
            except GpuError as error:  # Flower would hide its words
                return error

        answer: T | GpuError = await self.application.blocking_runner.run(function.__name__, arguments, call)
        if isinstance(answer, GpuError):
            raise Refusal(503 if isinstance(answer, BrokerUnavailable) else 400, str(answer))
        return answer

    async def find(self, task_id: str) -> Why:
        """The tab prints only the start of an id, so that will do for a task that Flower has seen."""
        found, start = await self.ask(why, task_id), task_id.strip().lower()
        if found["state"] != "unknown" or len(start) < _SHORTEST_START:
            return found
        seen = {*self.feed.ids, *self.application.events.state.tasks}
        whole = sorted(each for each in seen if str(each).lower().startswith(start))
        if not whole or found["id"] in whole:
            return found
        if whole[1:]:
            examples = f"such as {whole[0]!r} and {whole[1]!r}"
            raise Refusal(
                400, f"{len(whole):,} tasks' ids start with {start!r}, {examples}. Give more of the id."
            )
        return await self.ask(why, whole[0])
