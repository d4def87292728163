"""One model's stay in a runner: its load, and its calls."""

import functools
import gc
import logging
import os
import select
import signal
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import psutil

from ..client import direct
from ..core.torch_memory import free_cached_memory, torch_memory
from ..hosting import Hosted, Placement, set_placement
from ..models.model import GpuModel
from ..models.registry import get_model
from ..models.sets import Several
from . import exits, imports, ram_copy, torch_settings
from .calls import Executor
from .channel import Channel
from .faults import corrupts_context, describe, is_out_of_memory
from .leftovers import Leftovers
from .outbox import Outbox
from .protocol import (
    TICKET,
    Boot,
    Call,
    Failure,
    Loaded,
    LoadFailed,
    LoadModel,
    NotKept,
    Sleep,
)
from .threads import Threads

logger = logging.getLogger(__name__)

_kept: list[Any] = []  # to the end, since an exit frees a model sooner than its destructors would


def host(
    app: Any, order: LoadModel, boot: Boot, channel: Channel, tickets: int, outbox: Outbox,
    new_executor: Callable[[Any], Executor], cleanup: ExitStack,
) -> Leftovers | None:  # fmt: skip
    """Returns what to check, if it ends by being told to drop the model."""
    try:
        set_placement(Placement(boot.devices, order.size, boot.gpus, boot.settings))
        model, learnt, settings, bad_copies = _load(order, boot.devices[0].target, cleanup)
        direct.adopt(order.name, model, *boot.devices)
    except BaseException as error:
        fail_load(channel, error)
        return None
    hosted = isinstance(model, Hosted)
    threaded = hosted or get_model(order.name).concurrency > 1
    reusable = all(order.in_ram) and not (bad_copies or threaded)
    used = psutil.Process().memory_info()
    host_memory = used.rss - getattr(used, "shared", 0)
    loaded = Loaded(
        os.getpid(), host_memory, torch_memory(order.size), learnt, threaded, hosted, reusable, bad_copies
    )
    channel.send(loaded)
    channel.imports.tell()
    if threaded:
        threads = Threads(functools.partial(new_executor, model), model, outbox, channel.send)
        threads.start(loaded)
        cleanup.callback(threads.close)
        channel.on_order = threads.obey
        _serve(channel, tickets, threads.run, outbox)
        return None
    leftovers = Leftovers(model, app, settings) if reusable else None
    executor = new_executor(model)
    executor.on_return = channel.exit_if_forked
    signal.signal(signal.SIGUSR1, executor.on_soft_time_limit)
    dropped = _serve(channel, tickets, executor.run, outbox)
    executor.close()
    return leftovers if dropped and direct.disown() else None


def fail_load(channel: Channel, error: BaseException) -> None:
    channel.exit_if_forked()
    exits.send_telemetry()  # now, since the worker kills a runner whose load has failed
    channel.send(LoadFailed(Failure.of(error)))


def _load(
    order: LoadModel, device: str, cleanup: ExitStack
) -> tuple[Any, list[str], dict[str, str], dict[int, NotKept]]:
    """The model or the set, what loaders imported, PyTorch's earlier settings, and the useless copies."""
    values, learnt, settings, bad_copies = [], [], dict[str, str](), dict[int, NotKept]()
    fds, parts = iter(order.fds), get_model(order.name).parts(order.name)
    for place, (name, declared) in enumerate(parts.items()):
        restored = _load_from_ram(declared, next(fds), device) if order.in_ram[place] else None
        if isinstance(restored, tuple):
            value, settings = restored[0], restored[1] | settings
        else:
            value, imported = _load_plainly(name, device, cleanup)
            learnt.append(imported)
            bad_copies |= {place: restored} if restored else {}
        values.append(value)
    imported = learnt[-1] if learnt and all(learnt) else []  # each list has the earlier ones in it
    return Several(values) if len(values) > 1 else values[0], imported, settings, bad_copies


def _load_from_ram(declared: GpuModel[Any], fd: int, device: str) -> tuple[Any, dict[str, str]] | NotKept:
    """The model, and PyTorch's settings before it was put on the device; or why the copy is of no use."""
    try:
        with ram_copy.restored(fd) as model:
            settings = torch_settings.current()
            return declared.moved(model, device), settings
    except Exception as error:
        if is_out_of_memory(error) or corrupts_context(error):
            raise
        bad_copy = NotKept(f"putting its copy on the device raised {type(error).__name__}", describe(error))
    finally:
        os.close(fd)
    model = None  # which may be partly on the device
    free_cached_memory()
    return bad_copy


def _load_plainly(name: str, device: str, cleanup: ExitStack) -> tuple[Any, list[str]]:
    """The model, and what its loader imported."""
    before = imports.import_settings()
    context = get_model(name).loaded(device, name.partition(":")[2])
    model = context.__enter__()

    @cleanup.callback
    def finish() -> None:
        try:
            context.__exit__(None, None, None)
        except Exception:
            logger.exception("The loader of %s raised after its yield.", name)

    _kept.extend((context, model))
    cleanup.callback(direct.unload_all)  # before the loader's clean-up: what its tasks loaded beside it
    gc.freeze()
    return model, imports.common_imports() if imports.import_settings() == before else []


def _serve(channel: Channel, tickets: int, run: Callable[[Call], None], outbox: Outbox) -> bool:
    """Whether it ends because the model is to be dropped."""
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
                if channel.inbox and isinstance(channel.inbox[-1], Sleep):
                    channel.inbox.clear()
                    return True
            continue
        if not data:
            return False
        run(_find(channel, TICKET.unpack(data)[0]))
        channel.exit_if_forked()
    while True:  # the worker ends this runner once it has read the report
        channel.fill()


def _find(channel: Channel, ticket: int) -> Call:
    """Earlier calls that are still here were taken back."""
    while True:
        calls: deque[Call] = channel.receive()
        while calls:
            if (call := calls.popleft()).ticket == ticket:
                if calls:
                    channel.inbox.appendleft(calls)
                return call
