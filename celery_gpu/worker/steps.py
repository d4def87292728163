"""The bootsteps that run the GPU thread beside Celery's own pool."""

import contextlib
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from celery import bootsteps
from celery.worker import state
from kombu.common import ignore_errors

from ..devices import discover
from ..errors import BrokerUnavailable
from ..intake import open_intake, open_store
from ..lanes import queue_name
from ..model import models
from ..plugin import plainly, plugin_for
from ..routing import own_queue
from ..runner.locate import AppLocation
from ..runner.protocol import Boot
from ..snapshot import read_profiles, read_queues, unserved
from . import banner, commands, startup  # noqa: F401 (importing the commands registers them)
from .engine import Engine
from .job import Job

logger = logging.getLogger(__name__)


class GpuWorker(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    def __init__(self, parent: Any, **options: Any) -> None:
        parent.gpu = None
        self._idle_reason = ""
        with plainly():
            parent.gpu = self._prepare(parent, options)

    def _prepare(self, worker: Any, options: dict[str, Any]) -> Engine | None:
        app = worker.app
        plugin = plugin_for(app)
        plugin.apply_flags(options)
        settings = plugin.settings
        selection, named = startup.take_lanes(app, settings.lanes)
        banner.warn_of_near_misses(app.amqp.queues.consume_from, settings.lanes)
        if not selection.include or not (named or models):
            self._idle_reason = "-Q names no lane, so this worker takes ordinary tasks only" if named else ""
            return None
        devices = discover(settings.devices, lanes_named=named)
        if not devices:
            self._idle_reason = (
                "there is no GPU, so this worker takes ordinary tasks only; "
                "to run GPU tasks on the CPU, name their lanes in -Q or pass --gpu-devices cpu"
            )
            return None
        startup.check_tasks(app, settings.lanes)
        startup.check_worker(worker, settings)
        intake = open_intake(app, settings)
        for lane in (
            selection.include & settings.lanes.keys()
        ):  # where a sender without the task's code puts it
            app.amqp.queues.select_add(app.amqp.queues.for_gpu(lane))
        state.active_requests.__class__, state.reserved_requests.__class__ = _SharedWeakSet, _Reserved
        startup.warn_of_worker_only_handlers()
        gpus = tuple(device for device in devices if device.is_gpu)
        return Engine(
            worker,
            Boot(AppLocation.of(app), worker.hostname, settings, tuple(devices), gpus),
            selection,
            intake,
        )

    def start(self, parent: Any) -> None:
        if engine := parent.gpu:
            engine.start()
            parent.wait_for_soft_shutdown = _first(engine.stop, parent.wait_for_soft_shutdown)
            parent.reload = _first(lambda: engine.loop.post(engine.restart_runners), parent.reload)
        if not getattr(parent, "quiet", True) and (parent.gpu or self._idle_reason):
            text = banner.banner(parent.gpu) if parent.gpu else banner.section([self._idle_reason])
            print(text, file=sys.__stdout__, flush=True)

    def close(self, parent: Any) -> None:
        if parent.gpu:
            parent.gpu.stop()

    def stop(self, parent: Any) -> None:
        if parent.gpu:
            try:
                parent.gpu.join()
            except BaseException:  # a further Ctrl-C
                self.terminate(parent)
                raise

    def terminate(self, parent: Any) -> None:
        if parent.gpu:
            parent.gpu.stop(abort=True)
            parent.gpu.join()


class GpuConsumer(bootsteps.StartStopStep):
    """Lets the engine claim once revokes are known, and passes `add_consumer` and `cancel_consumer` on."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    _second: Any = None

    def start(self, parent: Any) -> None:
        if not (engine := parent.controller.gpu):
            return
        self._read_lanes_apart(parent, engine)
        if not engine.consumer:
            parent.add_task_queue = self._also_for_lanes(engine, parent.add_task_queue, wanted=True)
            parent.cancel_task_queue = self._also_for_lanes(engine, parent.cancel_task_queue, wanted=False)
            _warn_of_unserved(engine)
            engine.warmed_up.wait()  # so that "ready" means that a task would start at once
            engine.consumer = parent
            engine.loop.post(lambda: None)

    def _read_lanes_apart(self, parent: Any, engine: Engine) -> None:
        """Or a task sent to a bare lane would wait for as long as ordinary ones fill the prefetch window."""
        queues, own = parent.task_consumer.queues, startup.own_queues(parent.app)
        lanes = [queue for queue in queues if queue.name in engine.settings.lanes and queue.name not in own]
        if lanes and len(lanes) < len(queues):
            self._second = parent.app.amqp.TaskConsumer(parent.connection.channel(), queues=lanes)
            self._second.qos(prefetch_count=1)
            self._second.on_message = parent.create_task_handler()
            self._second.consume()

    def stop(self, parent: Any) -> None:
        if self._second:
            ignore_errors(parent, self._second.cancel)

    def _also_for_lanes(
        self, engine: Engine, stock: Callable[..., None], *, wanted: bool
    ) -> Callable[..., None]:
        def change(queue: str, *args: Any, **kwargs: Any) -> None:
            if parts := own_queue(engine.settings.lanes, queue):
                name = queue_name(*parts)
                engine.loop.post(lambda: engine.queues.select(name, wanted))
                if self._second and not wanted:
                    self._second.cancel_by_queue(name)
            if not parts or not parts[1]:
                stock(parts[0] if parts else queue, *args, **kwargs)

        return change


def _warn_of_unserved(engine: Engine) -> None:
    with (
        contextlib.suppress(BrokerUnavailable),
        contextlib.closing(open_store(engine.app, engine.settings)) as store,
    ):
        profile = engine.fleet.profile()
        queues = read_queues(store, engine.settings.lanes, [profile, *read_profiles(store)])
        for line in unserved(queues):
            logger.warning("%s", line)


def _first(action: Callable[[], Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        action()
        return stock(*args, **kwargs)

    return both


class _SharedWeakSet(weakref.WeakSet[Any]):
    """Celery's thread lists the requests while the GPU thread changes them."""

    def __iter__(self) -> Iterator[Any]:
        return (item for reference in list(self.data) if (item := reference()) is not None)  # type: ignore[attr-defined]


class _Reserved(_SharedWeakSet):
    """--disable-prefetch and --autoscale take its length for the load on Celery's own pool."""

    def __len__(self) -> int:
        return sum(not isinstance(request, Job) for request in self)

    def __bool__(self) -> bool:
        return any(True for _ in self)  # `inspect reserved` asks
