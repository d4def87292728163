"""A runner's life: import the app, read or host models, clean up."""

import functools
import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, cast

import billiard
from celery import platforms
from celery.app import trace
from celery.concurrency import prefork

from .. import ledger
from ..client import direct
from ..client.batched_task import BatchedTask
from ..client.plugin import plugin_for
from ..client.task import GpuTask
from ..compat.crashes import send_stacks_to
from ..compat.full_redis import let_work_through
from ..compat.results import outlast_outages, watch_reads
from ..compat.tracer import SplitTracer
from ..devices import env_for
from ..errors import ConfigurationError
from ..hosting import Placement, set_placement
from ..models.registry import find_model
from . import exits, imports, ram_copy
from .calls import undeclared
from .channel import Channel
from .children import Orphans
from .chunks import stoppable
from .outbox import Outbox
from .protocol import (
    Boot,
    Failure,
    LoadFailed,
    LoadModel,
    ReadModel,
    Sleep,
)
from .release import ImportLog, redeclared
from .serving import fail_load, host

logger = logging.getLogger(__name__)

_TEND_EVERY = 1.0
_CLOCK_TICK = 0.01  # files' times lag by up to this


def main(connection: socket.socket, tickets: int, crashes: int) -> None:
    """Ends when the worker closes the socket. A native crash writes its stacks to `crashes`."""
    send_stacks_to(crashes)
    channel = Channel(connection)
    threading.Thread(target=_tend, args=[Orphans(), channel.imports], name="upkeep", daemon=True).start()
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        cleanup.callback(exits.finish)
        try:
            _live(channel, tickets, cleanup)
        finally:
            channel.exit_if_forked()
            channel.imports.tell()


def _tend(orphans: Orphans, imported: ImportLog) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must interrupt the task
    while True:
        time.sleep(_TEND_EVERY)
        with suppress(OSError):  # a task may have used up the file descriptors
            orphans.reap()
            imported.tell()


def _live(channel: Channel, tickets: int, cleanup: ExitStack) -> None:
    boot: Boot = channel.receive()
    if boot.server_known:
        channel.imports.skip()
    os.environ.update(env_for(boot.devices))
    imports.reseed()
    try:
        app = _open_app(boot)
    except BaseException as error:
        channel.exit_if_forked()
        explained = ConfigurationError(
            f"Importing the app failed in a runner: {error!r}. Each runner imports it again, so "
            "work that can only be done once belongs in a worker_ready handler."
        )
        channel.receive()
        channel.send(LoadFailed(Failure.of(explained, Failure.of(error).traceback)))
        return
    channel.exit_if_forked()
    if notice := redeclared(app, boot.app.declared):
        channel.send(notice)
    if not channel.is_wanted():  # or it would hold up the load
        channel.imports.tell()
    order: LoadModel | ReadModel = channel.receive()
    channel.imports.loading_since = time.time() - _CLOCK_TICK
    try:
        for path in order.reservations if isinstance(order, LoadModel) else ():
            ledger.keep_alive(path)
        _become(app, boot.hostname, order.name)
        cleanup.callback(prefork.process_destructor, os.getpid(), 0)
        batched = (task for task in app.tasks.values() if isinstance(task, BatchedTask))
        tracers = {task.name: SplitTracer(task, boot.hostname) for task in batched}
        _pin_again(env_for(boot.devices))
        if not (declared := find_model(order.name)):
            raise undeclared("model", order.name)
    except BaseException as error:
        fail_load(channel, error)
        return
    if isinstance(order, ReadModel):
        set_placement(Placement(boot.devices, 0, boot.gpus, boot.settings))
        ram_copy.read(declared, order.name.partition(":")[2], channel.send, channel.receive)
        return
    outbox = Outbox(channel.send)
    watch_reads(app.backend, outbox.tell_waiting)
    new_executor = functools.partial(stoppable, channel, app, outbox=outbox, tracers=tracers)
    cleanup.callback(direct.unload_all)  # what its tasks loaded by calling others directly
    gc.freeze()  # so that dropping a model need not look through the app
    while leftovers := host(app, order, boot, channel, tickets, outbox, new_executor, cleanup):
        if reason := leftovers.describe():
            logger.info("The runner of %s ends, since %s.", order.name, reason)
            return
        leftovers.reset()
        channel.send(Sleep())
        order = cast("LoadModel", channel.receive())
        _name_process(order.name)


def _open_app(boot: Boot) -> Any:
    app = boot.app.open(boot.hostname)
    plugin_for(app).settings = boot.settings
    trace.setup_worker_optimizations(app, boot.hostname)
    for fixup in app._fixups:  # Django's closes database connections around each task
        if hasattr(fixup, "worker_fixup"):
            fixup.worker_fixup.install()
    let_work_through(app)
    outlast_outages(app)
    return app


def _name_process(model: str) -> None:
    for process in (multiprocessing.current_process(), billiard.current_process()):
        process.name = f"Runner-{model}"


def _become(app: Any, hostname: str, model: str) -> None:
    _name_process(model)
    prefork.process_initializer(app, hostname)
    # Again, since a worker_process_init handler may have wrapped Celery's tracer, as Sentry's set-up does.
    for task in app.tasks.values():
        if isinstance(task, GpuTask):
            task.__trace__ = trace.build_tracer(task.name, task, app.loader, hostname, app=app)
    platforms.set_mp_process_title("celeryd", hostname=hostname)
    # Handled rather than ignored, which programs that a task starts would inherit.
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(each, signal.SIG_DFL) for each in numbers])


def _pin_again(pinned: dict[str, str]) -> None:
    """Many apps set CUDA_VISIBLE_DEVICES when they are imported."""
    changed = [
        name
        for name, value in pinned.items()
        if name.endswith("_VISIBLE_DEVICES") and os.environ.get(name) != value
    ]
    if changed and imports.cuda_has_started():
        raise ConfigurationError(
            f"Importing the app sets {changed[0]} and starts CUDA, so its runners can't be kept to their "
            "devices. Set it in the worker's environment instead, or use --gpu-devices."
        )
    os.environ.update({name: pinned[name] for name in changed})
