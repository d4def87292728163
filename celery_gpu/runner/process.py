"""A runner's life: import the app, load one model, run calls, clean up."""

import functools
import gc
import logging
import multiprocessing
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import billiard
import psutil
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
from ..core.torch_memory import torch_memory
from ..devices import env_for
from ..errors import ConfigurationError
from ..hosting import Hosted, Placement, set_placement
from ..models.model import find_model, get_model
from . import exits, imports
from .calls import Executor, undeclared
from .children import Orphans, exit_if_forked
from .outbox import Outbox
from .protocol import TICKET, Boot, Call, Failure, Frames, Loaded, LoadFailed, LoadModel, frame
from .release import ImportLog, redeclared
from .threads import Threads

logger = logging.getLogger(__name__)

_TEND_EVERY = 1.0
_CLOCK_TICK = 0.01  # files' times lag by up to this
_kept: list[Any] = []  # to the end, since an exit frees a model sooner than its destructors would


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: deque[Any] = deque()
        self.on_order: Callable[[Any], None] | None = None  # for whatever is not a call
        self.exit_if_forked = functools.partial(exit_if_forked, os.getpid())
        self.imports = ImportLog(self.send)
        self._frames = Frames()
        self._sending = threading.Lock()

    def fill(self) -> None:
        if not (data := self.socket.recv(1 << 18)):
            raise EOFError
        for message in self._frames.feed(data):
            if self.on_order and not isinstance(message, deque):
                self.on_order(message)
            else:
                self.inbox.append(message)

    def is_wanted(self) -> bool:
        """Whether a message is waiting."""
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        return bool(self.inbox or waiting.poll(0))

    def receive(self) -> Any:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def send(self, message: object) -> None:
        self.exit_if_forked()
        with self._sending:
            self.socket.sendall(frame(message))


def main(connection: socket.socket, tickets: int, crashes: int) -> None:
    """Ends when the worker closes the socket. A native crash writes its stacks to `crashes`."""
    send_stacks_to(crashes)
    channel = _Channel(connection)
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


def _live(channel: _Channel, tickets: int, cleanup: ExitStack) -> None:
    boot: Boot = channel.receive()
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
    order: LoadModel = channel.receive()
    channel.imports.loading_since = time.time() - _CLOCK_TICK
    try:
        for path in order.reservations:
            ledger.keep_alive(path)
        _become(app, boot.hostname, order.name)
        cleanup.callback(prefork.process_destructor, os.getpid(), 0)
        batched = (task for task in app.tasks.values() if isinstance(task, BatchedTask))
        tracers = {task.name: SplitTracer(task, boot.hostname) for task in batched}
        _pin_again(env_for(boot.devices))
        set_placement(Placement(boot.devices, order.size, boot.gpus, boot.settings))
        model, learnt = _load(order.name, boot, cleanup)
    except BaseException as error:
        channel.exit_if_forked()
        exits.send_telemetry()  # now, since the worker kills a runner whose load has failed
        channel.send(LoadFailed(Failure.of(error)))
        return
    outbox, hosted = Outbox(channel.send), isinstance(model, Hosted)
    watch_reads(app.backend, outbox.tell_waiting)
    threaded = hosted or get_model(order.name).concurrency > 1
    used = psutil.Process().memory_info()
    host_memory = used.rss - getattr(used, "shared", 0)
    loaded = Loaded(os.getpid(), host_memory, torch_memory(order.size), learnt, threaded, hosted)
    channel.send(loaded)
    channel.imports.tell()
    new_executor = functools.partial(Executor, app, model, outbox, tracers)
    if threaded:
        threads = Threads(new_executor, model, outbox, channel.send)
        threads.start(loaded)
        cleanup.callback(threads.close)
        channel.on_order = threads.obey
        _serve(channel, tickets, threads.run, outbox)
    else:
        executor = new_executor()
        executor.on_return = channel.exit_if_forked
        signal.signal(signal.SIGUSR1, executor.on_soft_time_limit)
        _serve(channel, tickets, executor.run, outbox)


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


def _become(app: Any, hostname: str, model: str) -> None:
    for process in (multiprocessing.current_process(), billiard.current_process()):
        process.name = f"Runner-{model}"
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


def _load(name: str, boot: Boot, cleanup: ExitStack) -> tuple[Any, list[str]]:
    if not (declared := find_model(name)):
        raise undeclared("model", name)
    before = imports.import_settings()
    context = declared.loaded(boot.devices[0].target, name.partition(":")[2])
    model = context.__enter__()

    @cleanup.callback
    def finish() -> None:
        try:
            context.__exit__(None, None, None)
        except Exception:
            logger.exception("The loader of %s raised after its yield.", name)

    _kept.extend((context, model))
    direct.adopt(name, model, *boot.devices)
    cleanup.callback(direct.unload_all)  # what its tasks loaded by calling others directly
    gc.freeze()
    return model, imports.common_imports() if imports.import_settings() == before else []


def _serve(channel: _Channel, tickets: int, run: Callable[[Call], None], outbox: Outbox) -> None:
    waiting = select.poll()
    for source in (tickets, channel.socket):
        waiting.register(source, select.POLLIN)
    while not outbox.context_corrupt:
        try:
            data = os.read(tickets, TICKET.size)
        except BlockingIOError:
            outbox.flush()
            if any(fd != tickets for fd, _ in waiting.poll()):
                channel.fill()
            continue
        if not data:
            return
        run(_find(channel, TICKET.unpack(data)[0]))
        channel.exit_if_forked()
    while True:  # the worker ends this runner once it has read the report
        channel.fill()


def _find(channel: _Channel, ticket: int) -> Call:
    """Earlier calls that are still here were taken back."""
    while True:
        calls: deque[Call] = channel.receive()
        while calls:
            if (call := calls.popleft()).ticket == ticket:
                if calls:
                    channel.inbox.appendleft(calls)
                return call
