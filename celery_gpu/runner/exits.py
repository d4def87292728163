"""What the interpreter would do at its exit, for a runner, which ends without tearing it down."""

import atexit
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ..compat.processes import run_exit_handlers
from .children import flush_streams

logger = logging.getLogger(__name__)

_SEND_SECONDS = 2.0  # the next load may be waiting for this runner's memory
_PROVIDERS = {
    "opentelemetry.trace": "get_tracer_provider",
    "opentelemetry.metrics": "get_meter_provider",
    "opentelemetry._logs": "get_logger_provider",
}


def finish() -> None:
    for shutdown in _opentelemetry():
        atexit.unregister(shutdown)  # it can wait half a minute for a collector that is away
    run_exit_handlers()
    send_telemetry()
    logging.shutdown()
    flush_streams()


def send_telemetry() -> None:
    """For the last time."""
    senders = [("OpenTelemetry", shutdown) for shutdown in _opentelemetry()]
    if flush := getattr(sys.modules.get("sentry_sdk"), "flush", None):
        senders.append(("Sentry", flush))
    threads = [threading.Thread(target=send, name=name, daemon=True) for name, send in senders]
    deadline = time.monotonic() + _SEND_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    for name in {thread.name for thread in threads if thread.is_alive()}:
        logger.warning("%s had not sent everything %g s after its runner's end.", name, _SEND_SECONDS)


def _opentelemetry() -> Iterator[Callable[[], object]]:
    for module, getter in _PROVIDERS.items():
        if (get := getattr(sys.modules.get(module), getter, None)) and hasattr(provider := get(), "shutdown"):
            yield provider.shutdown
