"""Flower's own pages, with the lanes' queues and the plugin's metrics added."""

import contextlib
from collections.abc import Iterable
from typing import Any

from celery import Celery
from flower.api.tasks import GetQueueLengths
from flower.views import monitor
from flower.views.broker import BrokerView
from prometheus_client import generate_latest

from ..broker import open_admin
from ..broker.queues import read_queues
from ..client.plugin import plugin_for
from ..metrics import collector
from ..models.registry import find_model
from ..monitoring.snapshot import Snapshot
from .base import Handler


class _WithLanes(Handler):
    """Flower knows only the queues that workers served when it started, and no RabbitMQ without its API."""

    def get_broker(self) -> Any:
        return self

    async def queues(self, names: Iterable[str]) -> list[dict[str, Any]]:
        depths = await self.ask(lane_depths)
        broker = super().get_broker()  # type: ignore[no-untyped-call]
        # A worker serves a queue for each lane and model, and most are empty.
        split = self.feed.plugin.settings.lanes.split
        others = (name for name in names if not split(name) or not find_model(name.partition(".")[2]))
        rows = {row["name"]: row for row in await broker.queues(sorted({*others, *depths}))}
        for name, depth in depths.items():  # Flower's own count leaves out the projects' parts
            rows[name] = rows.get(name, {}) | {"name": name, "messages": depth}
        return [row for _, row in sorted(rows.items())]


class Broker(_WithLanes, BrokerView):
    pass


class QueueLengths(_WithLanes, GetQueueLengths):
    pass


class Metrics(Handler, monitor.Metrics):
    async def get(self) -> None:
        own = await self.feed.formatted(_as_metrics, await self.feed.present())
        await super().get()  # type: ignore[no-untyped-call]
        self.write(own)


def lane_depths(app: Celery) -> dict[str, int]:
    settings = plugin_for(app).settings
    with contextlib.closing(open_admin(app, settings)) as admin:
        queues = read_queues(admin, settings.lanes, [])
    return dict.fromkeys(settings.lanes, 0) | {queue["name"]: queue["depth"] for queue in queues}


def _as_metrics(snapshot: Snapshot | None) -> bytes:
    return generate_latest(collector(lambda: snapshot))
