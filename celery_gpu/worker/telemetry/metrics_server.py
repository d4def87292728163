"""The worker's own /metrics, for deployments without Flower."""

import os
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from ...errors import ConfigurationError
from ...metrics import collector
from ...units import parse_count

_ANSWER_SECONDS = 5.0


def parse_address(text: str) -> tuple[str, int]:
    """A port, or address:port. Metrics have no login, so without an address only this host sees them."""
    host, _, port = text.lower().removeprefix("http://").removesuffix("/").rpartition(":")
    return host.strip("[] ") or "127.0.0.1", parse_count(port, "The port of gpu_metrics_port", most=65535)


def serve(address: str, ask: Callable[[], Future[Any]]) -> Callable[[], None]:
    """`ask` gives a snapshot. Returns what stops it."""

    def snapshot() -> Any:
        try:
            return ask().result(_ANSWER_SECONDS)
        except TimeoutError:
            return None

    host, port = parse_address(address)
    registry = CollectorRegistry()
    registry.register(collector(snapshot))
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
