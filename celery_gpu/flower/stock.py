"""Flower's own pages, with the lanes' queues and the plugin's metrics added."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from flower.api.tasks import GetQueueLengths
from flower.views import monitor
from flower.views.broker import BrokerView
from prometheus_client import generate_latest

from ..intake import open_store
from ..metrics import collector
from ..plugin import plugin_for
from ..snapshot import Snapshot, read_queues
from .base import Handler

if TYPE_CHECKING:
    from celery import Celery


class _WithLanes(Handler):
    """Flower knows only the queues that workers served when it started, and no RabbitMQ without its API."""

    def get_broker(self) -> Any:
        return self

    async def queues(self, names: Iterable[str]) -> list[dict[str, Any]]:
        depths = await self.ask(lane_depths)
        broker = super().get_broker()  # type: ignore[no-untyped-call]
        rows = {name: {"name": name, "messages": depth} for name, depth in depths.items()}
        rows |= {row["name"]: row for row in await broker.queues(sorted({*names, *depths}))}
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
    with contextlib.closing(open_store(app, settings)) as store:
        queues = read_queues(store, settings.lanes, [])
    return dict.fromkeys(settings.lanes, 0) | {queue["name"]: queue["depth"] for queue in queues}


def _as_metrics(snapshot: Snapshot | None) -> bytes:
    return generate_latest(collector(lambda: snapshot))
