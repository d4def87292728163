"""The GPUs tab. Like Flower's Workers page, it updates through a page of its own, not the API."""

import time
from pathlib import Path
from typing import Any

from tornado.web import authenticated

from ..monitoring import why
from ..units import format_duration
from .base import Handler, Refusal
from .feed import PATIENCE

_ASSETS = {"gpu.css": "text/css", "gpu.js": "text/javascript"}
_TEXTS = {name: (Path(__file__).with_name("static") / name).read_bytes() for name in _ASSETS}


class Tab(Handler):
    template = "gpu.html"

    @authenticated
    async def get(self) -> None:
        feed = self.feed
        feed.want()
        snapshot, problem, updating = feed.snapshot, feed.problem, feed.age >= PATIENCE
        board = await feed.formatted(self.settings["gpu_board"], snapshot)
        age = format_duration(max(1, round(time.time() - snapshot["at"]))) if snapshot else ""
        self.set_header("Cache-Control", "no-cache")
        self.render(self.template, board=board, problem=problem, updating=updating, age=age)  # type: ignore[no-untyped-call]


class Live(Tab):
    template = "gpu-live.html"


class Why(Handler):
    @authenticated
    async def get(self) -> None:
        task_id = self.get_argument("task", "", escape=False)  # type: ignore[no-untyped-call]
        found: Any = None
        problem = ""
        try:
            found = await self.ask(why, task_id) if task_id else None
        except Refusal as refusal:
            self.set_status(refusal.status_code)
            problem = refusal.text
        seen = found and found["id"] in self.application.events.state.tasks
        self.render("gpu-why.html", task_id=task_id, why=found, problem=problem, seen=seen)  # type: ignore[no-untyped-call]


class Asset(Handler):
    @authenticated
    def get(self, name: str) -> None:
        self.set_header("Content-Type", f"{_ASSETS[name]}; charset=UTF-8")
        self.set_header("Cache-Control", "no-cache")
        self.write(_TEXTS[name])
