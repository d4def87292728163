"""Models for direct and eager calls, which run in the caller's own process."""

import atexit
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ..core import headers
from ..core.settings import Settings
from ..core.torch_memory import free_cached_memory
from ..devices.base import Device
from ..errors import ConfigurationError, DeviceError
from ..hosting import Hosted, Placement, set_placement
from ..ledger import Ledger, Reservation
from ..ledger.nesting import enclosing, holding, on_this_thread
from ..ledger.wait import Wait
from ..models.model import GpuModel
from ..models.registry import get_model, resolve_model
from ..models.sets import Several, combine, for_task
from ..models.switching import Switcher
from ..scheduling import give_way
from .needs import Need, need_of
from .reserve import rank_of, runner_devices, settings_of
from .task import GpuTask

logger = logging.getLogger(__name__)

_WATCH_EVERY = 0.1
_MARGIN = 1.2  # on what a model of unknown size holds after its load
_IN_DEMAND = 1.0  # a model that was used this lately is not given up to a lower lane


@dataclass
class _Loaded:
    declared: GpuModel[Any]
    value: Any = None
    reservations: list[Reservation] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)
    loader: int | None = None  # the thread that is loading it
    users: int = 1
    rank: int = 0  # of its last call
    used_at: float = 0.0
    ready_at: float = 0.0
    load_seconds: float = 0.0
    wanted: bool = False  # by a waiter, so it takes no new calls and leaves after its last

    @property
    def ids(self) -> set[str]:
        return {each.entry.id for each in self.reservations}

    def mark(self, **changes: Any) -> None:
        for reservation in self.reservations:
            reservation.update(**changes)


_loaded: dict[str, _Loaded] = {}  # least recently used first
_changed = threading.Condition()  # guards all of this, and is never held through a load or a wait
_waits: dict[Wait, str] = {}  # and the model that each is for
_contexts: set[str] = set()  # the devices on which this process has a CUDA context, which it keeps
_watcher: threading.Thread | None = None
_adopted: dict[GpuModel[Any], Switcher] = {}  # a runner's own models
_switching = threading.Lock()  # calls that run together are all for one variant
_threaded = False


def adopt(name: str, value: Any, *devices: Device) -> None:
    """In a runner: calls reuse its models, and load any other beside them."""
    global _threaded
    runner_devices[:], declared = devices, get_model(name)
    _threaded = declared.concurrency > 1
    for (part, member), each in zip(declared.parts(name).items(), _each_of(value), strict=True):
        _loaded[part], _adopted[member] = _Loaded(member, each), Switcher(part, member, each)
    _contexts.update(device.uuid for device in devices if not isinstance(value, Hosted))


def disown() -> bool:
    """Forget the adopted models. Whether no other is loaded beside them."""
    with _changed:
        while _adopted:
            _loaded.pop(_adopted.popitem()[1].loaded_as, None)
        return not _loaded


def is_spoilt() -> bool:
    """Whether a runner's own models can no longer be trusted."""
    return any(each.spoilt for each in _adopted.values())


def beside() -> dict[str, float]:
    """The models that a runner's tasks have loaded beside its own, and when each load began."""
    if len(_loaded) == len(_adopted):
        return {}
    with _changed:
        others = [each for each in _loaded.values() if each.ready_at]
    return {it.name: each.ready_at - each.load_seconds for each in others for it in each.declared.members}


def for_queue(name: str, value: Any) -> Any:
    """What a task from this model's queue gets of the runner's `value`, switched to its variant."""
    if type(value) is not Several and not any(each.switch for each in _adopted):
        return value
    with _switching:
        parts = get_model(name).parts(name)
        for part, member in parts.items():
            _adopted[member].select(part)
    return _as_one([_adopted[member].value for member in parts.values()])


def _each_of(value: Any) -> Sequence[Any]:
    return value if type(value) is Several else [value]


def _as_one(values: Sequence[Any]) -> Any:
    return Several(values) if len(values) > 1 else values[0]


def invoke(task: GpuTask[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = task.request
    if request.is_eager:  # a worker's request has its headers as attributes
        given = request.headers or {}
        request.update({name: given.get(name) for name in (headers.LANE, headers.MODEL, headers.PROJECT)})
    for field_name in headers.PLACEMENT:
        vars(request).setdefault(field_name, None)
    name = for_task(task.gpu.model, (request.headers or {}).get(headers.MODEL) or task.gpu.model)
    parts = get_model(name).parts(name)
    own = {member: part for part, member in parts.items() if _is_adopted(part, member)}
    switches = [(_adopted[each], part) for each, part in own.items() if each.switch and ":" in part]
    values = {member: _adopted[member].value for member in own}
    with ExitStack() as using:
        reservations: list[Reservation] = []
        if others := {resolve_model(part): member for part, member in parts.items() if member not in own}:
            loaded = using.enter_context(_using(others, task))
            values |= zip(loaded.declared.members, _each_of(loaded.value), strict=True)
            reservations = loaded.reservations
        using.callback(values.clear)  # no name may keep a model past its unload
        with holding(reservations), ExitStack() as selected:
            for switcher, variant in switches:
                selected.enter_context(switcher.selected(variant))
            result = task.call(_as_one([values[member] for member in parts.values()]), args, kwargs)
        if isinstance(result, Generator):
            for switcher, variant in switches:
                result = switcher.stepping(variant, result)
            using.enter_context(on_this_thread(reservations))
            result = _keeping(result, using.pop_all())
            next(result)
    return task.portable(result, request) if request.is_eager else result


def _is_adopted(name: str, declared: GpuModel[Any]) -> bool:
    if not (own := _adopted.get(declared)):
        return False
    if ":" not in name or name in (own.loaded_as, own.name):
        return True
    # On threads, a switch would strike the other calls, so another variant is loaded beside it.
    return not _threaded if declared.switch else resolve_model(name) == own.loaded_as


def _keeping(chunks: Generator[Any, Any, Any], using: ExitStack) -> Generator[Any, Any, Any]:
    with using:
        yield  # once started, it cleans up even if nobody reads it
        return (yield from chunks)


@contextmanager
def _using(parts: dict[str, GpuModel[Any]], task: GpuTask[..., Any]) -> Iterator[_Loaded]:
    """Several models are loaded together, under one reservation. It may give a set that has further ones."""
    declared, settings = combine(*parts.values()), settings_of(task.app)
    name = declared.joined(list(parts))
    rank = rank_of((task.request.headers or {}).get(headers.LANE) or task.gpu.lane, settings)
    key = (
        f"{name} {secrets.token_hex(6)}" if declared.is_bare else name
    )  # memory alone is never shared between calls
    key, loaded, need = _acquire(key, name, declared, rank, settings)
    failed = True
    try:
        if need:
            _load(name, loaded, need, settings)
        yield loaded
        failed = False
    finally:
        dead = failed and isinstance(loaded.value, Hosted) and _is_dead(loaded.value)
        with _changed:
            loaded.users, loaded.used_at = loaded.users - 1, time.monotonic()
            loaded.wanted |= dead
            if not loaded.users:
                if loaded.wanted or loaded.loader or not loaded.declared.cache:
                    _unload(key, loaded)
                else:
                    loaded.mark(idle=not loaded.declared.pin)


def _is_dead(server: Hosted) -> bool:
    health = server.health()
    return health is not None and health.state == "dead"


def _acquire(
    key: str, name: str, declared: GpuModel[Any], rank: int, settings: Settings
) -> tuple[str, _Loaded, Need | None]:
    """The model's key, the model counted as in use, and what it has reserved if this call has to load it."""
    need: Need | None = None
    wait: Wait | None = None
    try:
        while True:
            if not need and _holder(key, declared) not in _loaded:  # an estimate can take seconds
                need = need_of(declared, name.partition(":")[2], settings, _contexts)
            with _changed:
                if loaded := _loaded.get(held := _holder(key, declared)):
                    if held == key and loaded.declared is not declared:
                        _unload(key, loaded)
                    elif _join(held, loaded, rank):
                        return held, loaded, None
                    else:
                        _changed.wait()
                    continue
                if not need:
                    continue
                _supersede(key, declared)
                if not need.ledgers[0].device.is_gpu or declared.traits.remote:
                    made = _reserve_ram(need.ledgers[0], need.size, name) if need.size else []
                    return key, _enter(key, declared, made, rank), need
                if not wait or wait not in _waits:
                    ahead = (each.waiter.place.rank <= rank for each, other in _waits.items() if other == key)
                    if any(ahead) and not enclosing():  # another thread is in line for it
                        _changed.wait()
                        continue
                    wait = Wait(
                        need.ledgers, need.size, label=name, rank=rank, count=need.count,
                        exclusive=need.whole, evictable=_leaves(declared),
                    )  # fmt: skip
                    _waits[wait] = key
                if served := wait.poll():
                    return key, _enter(key, declared, served, rank), need
                if not any(_give_way(ledger, wait.waiter.id) for ledger in need.ledgers):
                    wait.warn()
                    _changed.wait(wait.pause)
    finally:
        if wait:
            _leave_line(wait)


def _holder(key: str, declared: GpuModel[Any]) -> str:
    """The key of a loaded set that has all of its models, or else its own."""
    parts = declared.parts(key).items()
    with _changed:
        sets = (name for name, each in _loaded.items() if parts <= each.declared.parts(name).items())
        return key if key in _loaded else next(sets, key)


def _supersede(key: str, declared: GpuModel[Any]) -> None:
    """A set replaces the copies of its models."""
    for name, each in list(_loaded.items()):
        if each.declared.parts(name).items() <= declared.parts(key).items():
            each.wanted = True
            if not each.users:
                _unload(name, each)


def _leaves(model: GpuModel[Any]) -> bool:
    return not model.pin and not model.is_bare


def _leave_line(wait: Wait) -> None:
    with _changed:
        _waits.pop(wait, None)
        wait.waiter.cancel()
        _changed.notify_all()


def _join(name: str, loaded: _Loaded, rank: int) -> bool:
    if loaded.loader == threading.get_ident():
        raise ConfigurationError(f"The loader of {name} calls a task that needs {name}. Remove that call.")
    # A caller that holds memory may be what the model's last calls are waiting for.
    if loaded.loader or (loaded.wanted and not enclosing()):
        return False
    if not loaded.users:
        loaded.mark(idle=False)
    loaded.users, loaded.rank = loaded.users + 1, rank
    _loaded[name] = _loaded.pop(name)
    return True


def _reserve_ram(ledger: Ledger, size: int, name: str) -> list[Reservation]:
    """On the CPU a size is only a guide, and the loader may be a test's stand-in, so it never waits."""
    while not (reservation := ledger.reserve(size, name, rank=0)):
        idle = [(key, each) for key, each in _loaded.items() if not each.users and not each.declared.pin]
        if not idle:
            return []
        _unload(*idle[0])
    return [reservation]


def _enter(name: str, declared: GpuModel[Any], reservations: list[Reservation], rank: int) -> _Loaded:
    global _watcher
    loaded = _Loaded(declared, None, reservations, loader=threading.get_ident(), rank=rank)
    for reservation in reservations:
        loaded.cleanup.callback(reservation.release)
    loaded.cleanup.callback(free_cached_memory)
    loaded.mark(evictable=_leaves(declared), pinned=declared.pin)
    _loaded[name] = loaded
    for wait in [each for each, key in _waits.items() if key == name]:
        _leave_line(wait)  # or it would evict the very model that it waits for
    if reservations and not _watcher:
        _watcher = threading.Thread(target=_watch, name="celery_gpu ledger watcher", daemon=True)
        _watcher.start()
    return loaded


def _load(name: str, loaded: _Loaded, need: Need, settings: Settings) -> None:
    devices = tuple(ledger.device for ledger in need.ledgers)
    target = devices[0].target if _adopted else devices[0].target_in_process()
    gpus = tuple(device for device in devices if device.is_gpu)
    set_placement(Placement(devices, need.size, gpus, settings))
    started = time.monotonic()
    with holding(loaded.reservations):
        loaded.value = loaded.cleanup.enter_context(loaded.declared.loaded(target, name.partition(":")[2]))
    if isinstance(loaded.value, Hosted) or loaded.declared.is_bare:
        loaded.mark(children=True)
    else:
        _contexts.update(device.uuid for device in devices)
    for reservation in loaded.reservations:
        with suppress(DeviceError):  # all of it then counts as not held yet, which is safe
            held = reservation.settle()
            if need.whole and held and loaded.declared.auto:
                reservation.update(size=min(reservation.entry.size, int(held * _MARGIN)), exclusive=False)
    with _changed:
        loaded.loader, loaded.ready_at = None, time.monotonic()
        loaded.load_seconds = loaded.ready_at - started
        _changed.notify_all()


def _watch() -> None:
    """No worker can evict these models, so this process answers waiters itself."""
    global _watcher
    while True:
        time.sleep(_WATCH_EVERY)
        with _changed:
            ledgers = {r.ledger.page.folder: r.ledger for each in _loaded.values() for r in each.reservations}
            if not ledgers:
                _watcher = None
                return
            for ledger in filter(Ledger.has_waiters, ledgers.values()):
                try:
                    _give_way(ledger)
                except Exception:
                    logger.exception("A model's loader raised after its yield.")


def _give_way(ledger: Ledger, own_waiter: str = "") -> bool:
    """Whether a model was unloaded for a waiter. One that is in use leaves after its calls."""
    try:
        usage = ledger.usage()
    except DeviceError:
        return False
    waiter, lacking = usage.shortfall()
    if not waiter:
        return False
    now, holders = time.monotonic(), {}
    for name, each in _loaded.items():
        sizes = [r.entry.size for r in each.reservations if r.ledger.page.folder == ledger.page.folder]
        if sizes and _leaves(each.declared) and not each.loader:
            # It has no queue, so a recent call stands for waiting work.
            in_demand = each.users or (waiter.id != own_waiter and now - each.used_at <= _IN_DEMAND)
            holders[name] = give_way.Holder(
                sum(sizes), each.rank if in_demand else math.inf, each.ready_at, each.load_seconds,
                each.used_at, running_since=now if each.users else None, asked=each.wanted,
                blocked=not each.ids.isdisjoint(usage.blocked),
            )  # fmt: skip
    chosen = give_way.choose(holders, waiter.as_asker(now, usage.at), lacking, now)
    idle = [name for name in chosen if not _loaded[name].users]
    for name in chosen:
        _loaded[name].wanted = True
    for name in idle:
        _unload(name, _loaded[name])
    return bool(idle)


def _unload(name: str, loaded: _Loaded) -> None:
    if _loaded.get(name) is loaded:
        del _loaded[name]
    _changed.notify_all()
    loaded.value = None
    loaded.cleanup.close()


@atexit.register
def unload_all() -> None:
    with _changed:
        for name, loaded in list(_loaded.items()):
            _unload(name, loaded)


def _after_fork() -> None:
    """The parent's threads and reservations stay with the parent."""
    global _changed, _watcher
    _changed, _watcher = threading.Condition(), None
    _waits.clear()
    for name, loaded in list(_loaded.items()):
        loaded.reservations, loaded.wanted = [], False
        if loaded.loader:
            del _loaded[name]


os.register_at_fork(after_in_child=_after_fork)
