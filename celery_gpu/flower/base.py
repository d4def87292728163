"""What the plugin's handlers share. Flower's base classes bring its login and cross-site rules."""

from collections.abc import Callable
from typing import Any

from flower.views import BaseHandler
from tornado.web import HTTPError

from ..errors import BrokerUnavailable, GpuError
from .feed import Feed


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

    async def ask[T](self, function: Callable[..., T], *arguments: str) -> T:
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
