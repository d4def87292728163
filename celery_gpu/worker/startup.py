"""Checks before a worker starts, and what it makes of -Q and -X."""

import importlib.util
import logging
import weakref
from collections.abc import Mapping
from typing import Any

from celery import signals
from kombu.utils.compat import detect_environment

from ..client.choices import EACH, own_queue
from ..client.task import GpuTask
from ..core.lanes import Lanes, queue_name
from ..core.selection import Selection
from ..core.settings import Settings
from ..errors import ConfigurationError, UnknownModel
from ..models.registry import get_model, resolve_model

logger = logging.getLogger(__name__)


def check_tasks(app: Any, lanes: Lanes) -> None:
    for task in app.tasks.values():
        if isinstance(task, GpuTask) and task.name != EACH:
            try:
                for name, model in get_model(task.gpu.model).parts(task.gpu.model).items():
                    if ":" in name and not callable(model.variants):
                        resolve_model(name)
                lanes.resolve(task.gpu.lane or lanes.default)
            except ConfigurationError as error:
                raise type(error)(f"The task {task.name}: {error}") from None


def check_worker(worker: Any, settings: Settings) -> None:
    if getattr(worker.pool_cls, "is_green", False) or detect_environment() != "default":
        raise ConfigurationError(
            "GPU tasks can't run in a gevent or eventlet worker, whose patches break the thread that drives "
            "them. Use -P prefork, solo or threads, or leave the lanes out of -Q."
        )
    for name in settings.preload_imports:
        if not importlib.util.find_spec(name.partition(".")[0]):
            raise ConfigurationError(f"gpu_preload_imports names {name!r}, which is not installed.")


def warn_of_worker_only_handlers() -> None:
    """Celery's own pool inherits what these set up. Sending them again is unsafe: they may bind ports."""
    sent: tuple[Any, ...] = (signals.worker_init, signals.celeryd_init)
    for signal in sent:
        for _, receiver in signal.receivers:
            handler: Any = receiver() if isinstance(receiver, weakref.ref) else receiver
            if handler and not str(getattr(handler, "__module__", "")).startswith("celery."):
                logger.warning(
                    "%s handles %s, which is not sent in runners. If GPU tasks need what it sets up, "
                    "connect it to worker_process_init too.",
                    getattr(handler, "__qualname__", handler), signal.name,
                )  # fmt: skip


def take_lanes(app: Any, lanes: Lanes) -> tuple[Selection, bool]:
    """What -Q and -X select, and whether there was a -Q. Celery's consumer keeps only the bare lanes."""
    queues = app.amqp.queues
    named = queues._consume_from is not None
    selection = Selection(set() if named else set(lanes))
    for name in list(queues.consume_from):
        if parts := own_queue(lanes, name):
            selection.add(queue_name(*parts))
            if parts[1]:
                del queues.consume_from[name]
        elif named:
            _refuse_slip(app, lanes, "-Q", name)
    for name in queues.excluded:
        if parts := own_queue(lanes, name):
            selection.remove(queue_name(*parts))
        else:
            _refuse_slip(app, lanes, "-X", name)
    return selection, named


def _refuse_slip(app: Any, lanes: Lanes, flag: str, name: str) -> None:
    """`batch.sdxxl` is a slip, unless the app has such a queue of its own."""
    if (parts := lanes.split(name)) and name not in own_queues(app):
        try:
            get_model(parts[1])
        except UnknownModel as error:
            raise UnknownModel(
                f"{flag} {name}: {error} If this is a queue for ordinary tasks, list it in task_queues."
            ) from None


def own_queues(app: Any) -> set[str]:
    routes = [route for router in app.amqp.routes for route in _routes_of(router)]
    targets = [route.get("queue") if isinstance(route, Mapping) else route for route in routes]
    targets += [getattr(task, "queue", None) for task in app.tasks.values()]
    targets += [*(app.conf.task_queues or ()), app.conf.task_default_queue]
    return {str(getattr(target, "name", target)) for target in targets}


def _routes_of(router: Any) -> list[Any]:
    return [*getattr(router, "map", {}).values(), *getattr(router, "patterns", {}).values()]
