"""The worker's own /metrics, for deployments without Flower."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, start_http_server

from ...errors import ConfigurationError
from ...metrics import collector
from ...units import parse_count
from .status import report

if TYPE_CHECKING:
    from ..engine import Engine

_ANSWER_SECONDS = 5.0


def parse_address(text: str) -> tuple[str, int]:
    """A port, or address:port. Metrics have no login, so without an address only this host sees them."""
    host, _, port = text.lower().removeprefix("http://").removesuffix("/").rpartition(":")
    return host.strip("[] ") or "127.0.0.1", parse_count(port, "The port of gpu_metrics_port", most=65535)


def serve(engine: Engine) -> Callable[[], None]:
    """Returns what stops it."""
    host, port = parse_address(engine.settings.metrics_port)
    registry = CollectorRegistry()
    registry.register(collector(lambda: _ask(engine)))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(
            f"Metrics can't be served on {host}:{port}: {error}. "
            "Give each worker on a host its own --gpu-metrics-port."
        ) from error
    os.register_at_fork(after_in_child=server.socket.close)  # or the pool would keep a dead worker's port

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop


def _ask(engine: Engine) -> Any:
    answer: Future[Any] = Future()

    def look() -> None:
        try:
            answer.set_result(_own_view(engine))
        except Exception as error:  # which would end the GPU thread
            answer.set_exception(error)

    engine.loop.post(look)
    try:
        return answer.result(_ANSWER_SECONDS)
    except TimeoutError:
        return None


def _own_view(engine: Engine) -> dict[str, Any]:
    """As much of a snapshot as is known without asking the broker."""
    return {
        "at": time.time(),
        "lanes": list(engine.settings.lanes),
        "workers": [report(engine)],
        "queues": [{**key._asdict(), "depth": depth} for key, depth in engine.queues.depths.items()],
    }
