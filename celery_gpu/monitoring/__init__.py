"""What operators see: the state of everything, where one task is, and dead letters."""

from celery import Celery

from ..client.plugin import plugin_for, real_app
lazy from .explain import Why, explain_task
lazy from .snapshot import Snapshot, take_snapshot


def status(app: Celery, timeout: float = 2.0) -> Snapshot:
    """The workers, devices and queues of `app`: what `celery gpu status --json` prints."""
    return take_snapshot(plugin_for(real_app(app)), timeout)


def why(app: Celery, task_id: str, timeout: float = 2.0) -> Why:
    """Where a task is, and what it waits for: what `celery gpu why --json` prints."""
    return explain_task(plugin_for(real_app(app)), task_id, timeout)
