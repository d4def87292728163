"""The GPUs tab. Like Flower's Workers page, it updates through a page of its own, not the API."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from tornado.web import authenticated

from ..units import format_duration
from .base import Handler, Refusal
from .feed import PATIENCE
from .usage import PERIODS, History

_ASSETS = {"gpu.css": "text/css", "gpu.js": "text/javascript"}
_TEXTS = {name: (Path(__file__).with_name("static") / name).read_bytes() for name in _ASSETS}


class Tab(Handler):
    template = "gpu.html"

    @authenticated
    async def get(self) -> None:
        feed, opened = self.feed, frozenset(self.get_arguments("open", strip=False))
        feed.want(all_letters="dead" in opened)
        snapshot, problem, updating = feed.snapshot, feed.problem, feed.age >= PATIENCE
        board = await feed.formatted(replace(self.settings["gpu_board"], opened=opened), snapshot)
        age = format_duration(max(1, round(time.time() - snapshot["at"]))) if snapshot else ""
        self.set_header("Cache-Control", "no-cache")
        self.render(self.template, board=board, problem=problem, updating=updating, age=age)  # type: ignore[no-untyped-call]


class Live(Tab):
    template = "gpu-live.html"


class Usage(Handler):
    @authenticated
    async def get(self) -> None:
        history: History = self.settings["gpu_history"]
        period, opened = (
            self.get_query_argument("period", "hour").lower(),
            self.get_arguments("open", strip=False),
        )
        if period not in PERIODS:
            raise Refusal(400, f"The period must be one of: {', '.join(PERIODS)}.")
        names = {"periods": PERIODS, "period": period, "opened": opened}
        usage = await history.usage(period)
        self.set_header("Cache-Control", "no-cache")
        self.render("gpu-usage.html", usage=usage, source=history.source, **names)  # type: ignore[no-untyped-call]


class Why(Handler):
    @authenticated
    async def get(self) -> None:
        task_id = self.get_argument("task", "", escape=False)  # type: ignore[no-untyped-call]
        found: Any = None
        problem = ""
        try:
            found = await self.find(task_id) if task_id else None
        except Refusal as refusal:
            self.set_status(refusal.status_code)
            problem = refusal.text
        seen = found and found["id"] in self.application.events.state.tasks
        is_live = bool(task_id) and self.get_status() != 400
        self.set_header("Cache-Control", "no-cache")
        self.render("gpu-why.html", task_id=task_id, why=found, problem=problem, seen=seen, is_live=is_live)  # type: ignore[no-untyped-call]


class Asset(Handler):
    @authenticated
    def get(self, name: str) -> None:
        self.set_header("Content-Type", f"{_ASSETS[name]}; charset=UTF-8")
        self.set_header("Cache-Control", "no-cache")
        self.write(_TEXTS[name])
