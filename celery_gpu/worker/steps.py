"""The bootsteps that run the GPU thread beside Celery's own pool."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

from celery import bootsteps
from kombu.common import ignore_errors

from ..broker import aside, open_admin, open_consumer
from ..broker.notices import tagged
from ..broker.queues import read_profiles, read_queues, unserved
from ..client.choices import own_queue
from ..client.plugin import plainly, plugin_for
from ..compat.amqp import survive_bad_properties
from ..compat.full_redis import let_work_through
from ..compat.worker import (
    answer_also_to,
    around_reload,
    call_first,
    catch_bad_envelopes,
    filter_queue_changes,
    own_command_queue,
    reconnect_when_refused,
    see_messages_first,
    share_requests,
)
from ..core.lanes import queue_name
from ..devices import discover
from ..errors import BrokerUnavailable
from ..models.registry import models, reloading
from ..runner.locate import AppLocation
from ..runner.protocol import Boot
from . import banner, commands, startup  # noqa: F401 (importing the commands registers them)
from .core.events import Select
from .engine import Engine
from .forward import keeps_unknown, keeps_unreadable
from .io.request import GpuRequest

logger = logging.getLogger(__name__)


class GpuWorker(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    def __init__(self, parent: Any, **options: Any) -> None:
        parent.gpu = None
        self._idle_reason = ""
        with plainly():
            parent.gpu = self._prepare(parent, options)
        if parent.gpu:
            own_command_queue(parent.app, parent.gpu.tag)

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
        broker = open_consumer(app, settings)
        if app.connection_for_read().transport.driver_type == "redis":
            with (
                contextlib.suppress(BrokerUnavailable),
                contextlib.closing(open_admin(app, settings)) as admin,
            ):
                admin.delayed()  # any question shows whether it is a kind of Redis that won't do
        let_work_through(app)
        lanes = settings.lanes.keys() - startup.own_queues(app)
        catch_bad_envelopes(
            lanes, lambda queue: aside.for_unreadable(queue if queue in lanes else settings.lanes.default)
        )
        survive_bad_properties()
        # A sender without the task's code puts it in the bare lane.
        for lane in selection.include & settings.lanes.keys():
            app.amqp.queues.select_add(app.amqp.queues.for_gpu(lane))
        share_requests(GpuRequest)
        startup.warn_of_worker_only_handlers()
        gpus = tuple(device for device in devices if device.is_gpu)
        return Engine(
            worker,
            Boot(AppLocation.of(app, options), worker.hostname, settings, tuple(devices), gpus),
            selection,
            broker,
        )

    def start(self, parent: Any) -> None:
        engine = parent.gpu
        if not getattr(parent, "quiet", True) and (engine or self._idle_reason):
            text = banner.banner(engine.core) if engine else banner.section([self._idle_reason])
            print(text, file=sys.__stdout__, flush=True)
        if engine:
            engine.start()
            call_first(parent, "wait_for_soft_shutdown", engine.stop)
            around_reload(parent, functools.partial(_restarting, engine))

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

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        see_messages_first(
            parent, functools.partial(keeps_unknown, parent), functools.partial(keeps_unreadable, parent)
        )
        if parent.controller.gpu:
            reconnect_when_refused(parent)

    def start(self, parent: Any) -> None:
        if not (engine := parent.controller.gpu):
            return
        self._read_lanes_apart(parent, engine)
        if not engine.celery_consumer:
            filter_queue_changes(parent, functools.partial(self._change_queue, engine))
            answer_also_to(parent, tagged(parent.hostname, engine.tag))
            _warn_of_unserved(parent.app, engine)
            engine.warmed_up.wait()  # so that "ready" means that a task would start at once
            engine.take_work(parent)

    def _read_lanes_apart(self, parent: Any, engine: Engine) -> None:
        """Or a task sent to a bare lane would wait for as long as ordinary ones fill the prefetch window."""
        queues, own = parent.task_consumer.queues, startup.own_queues(parent.app)
        lanes = [queue for queue in queues if queue.name in engine.settings.lanes and queue.name not in own]
        if lanes and len(lanes) < len(queues):
            self._second = parent.app.amqp.TaskConsumer(parent.connection.channel(), queues=lanes)
            self._second.qos(prefetch_count=1)
            self._second.on_message = parent.create_task_handler()
            self._second.on_decode_error = parent.on_decode_error
            self._second.consume()

    def stop(self, parent: Any) -> None:
        if self._second:
            ignore_errors(parent, self._second.cancel)

    def _change_queue(self, engine: Engine, queue: str, wanted: bool) -> str | None:
        """Celery's own consumer keeps only ordinary queues and bare lanes."""
        if not (parts := own_queue(engine.settings.lanes, queue)):
            return queue
        name = queue_name(*parts)
        engine.tell(Select(name, wanted))
        if self._second and not wanted:
            self._second.cancel_by_queue(name)
        return None if parts[1] else parts[0]


@contextlib.contextmanager
def _restarting(engine: Engine, reload: bool) -> Iterator[None]:
    with reloading.set(reload):
        yield
    engine.restart(reload=reload)


def _warn_of_unserved(app: Any, engine: Engine) -> None:
    with (
        contextlib.suppress(BrokerUnavailable, TimeoutError),
        contextlib.closing(open_admin(app, engine.settings)) as admin,
    ):
        profile = engine.ask(lambda core: core.peers.profile()).result(1.0)
        queues = read_queues(admin, engine.settings.lanes, [profile, *read_profiles(admin)])
        for line in unserved(queues):
            logger.warning("%s", line)
