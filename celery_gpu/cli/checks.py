"""What `celery gpu doctor` checks. It changes nothing but the ledger's folder, and loads no model."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from celery.backends.base import DisabledBackend
lazy import psutil

from ..broker import open_admin
from ..broker.queues import read_profiles, read_queues, resume_advice
from ..client.plugin import Plugin
from ..client.task import GpuTask
from ..core import fit
from ..core.settings import Settings
from ..devices import Device, discover
from ..errors import BrokerUnavailable, GpuError
from ..ledger import Ledger
from ..models.model import GpuModel
from ..models.registry import all_models, models
from ..monitoring.explain import stored_state
from ..units import Budget, format_size
from ..worker.startup import check_tasks, check_worker
from .output import counted
lazy from ..servers.backends import open_backend
lazy from ..servers.endpoints import Endpoints
lazy from ..servers.managed import find_program
lazy from ..sizing import locate

_BACKEND_WITHIN = 3.0
_NOT_LOCAL = ("nfs", "cifs", "smb", "9p", "fuse.sshfs", "lustre", "ceph", "gpfs")


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "problem"]
    text: str
    fix: str = ""  # empty where `text` says it already


def examine(plugin: Plugin, flags: dict[str, Any]) -> list[Finding]:
    try:
        plugin.apply_flags(flags)
    except GpuError as error:
        return [Finding("settings", "problem", str(error))]
    devices: list[Device] = []
    settings = plugin.settings
    return [
        *_run("app", lambda: _app(plugin)),
        *_run("driver", lambda: _driver(settings, devices)),
        *_run("ledger", lambda: _ledger(settings, devices)),
        *_run("broker", lambda: _broker(plugin)),
        *_run("backend", lambda: _backend(plugin.app)),
        *_for_each_model("servers", _server),
        *_run("models", lambda: _models(settings, devices)),
    ]


def _run(check: str, action: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """The plugin's own errors name their fix."""
    findings: list[Finding] = []
    try:
        findings.extend(action())
    except GpuError as error:
        findings.append(Finding(check, "problem", str(error)))
    return findings


def _for_each_model(check: str, action: Callable[[GpuModel[Any]], Iterable[Finding]]) -> list[Finding]:
    with ThreadPoolExecutor(16) as pool:  # a server that hangs takes seconds
        found = pool.map(lambda model: _run(check, functools.partial(action, model)), all_models())
        return [finding for findings in found for finding in findings]


def _app(plugin: Plugin) -> Iterator[Finding]:
    app = plugin.app
    try:
        app.loader.import_default_modules()
    except Exception as error:
        text = f"Its task modules can't be imported: {type(error).__name__}: {error}"
        yield Finding("app", "problem", text, "Install what is missing, or correct `imports` and `include`.")
        return
    check_tasks(app, plugin.settings.lanes)
    check_worker(SimpleNamespace(pool_cls=None), plugin.settings)
    if tasks := sum(isinstance(task, GpuTask) for task in app.tasks.values()):
        yield Finding("app", "ok", f"{counted(tasks, 'GPU task')} and {counted(len(models), 'model')}.")
    else:
        fix = "List the modules that use @gpu_task in the app's `imports` or `include`."
        yield Finding("app", "warning", "It has no GPU tasks.", fix)


def _driver(settings: Settings, devices: list[Device]) -> Iterator[Finding]:
    found = discover(settings.devices, lanes_named=True)
    if not any(device.is_gpu for device in found) and settings.devices.strip().lower() != "cpu":
        yield Finding(
            "driver",
            "warning",
            "There is no GPU here, so a worker whose -Q names lanes runs models on the CPU.",
            "If this host has one, install its driver, or start the container with `--gpus all`. "
            "If the CPU is what you want, set gpu_devices to cpu.",
        )
    for device in found:
        try:
            free = format_size(device.read().free)
        except GpuError as error:
            yield Finding("driver", "problem", str(error))
            continue
        devices.append(device)
        yield Finding(
            "driver", "ok", f"{device.label}: {device.name}, {free} of {format_size(device.total)} free."
        )


def _budget(settings: Settings, device: Device) -> Budget | None:
    return settings.vram_budget or (None if device.is_gpu else settings.ram_budget)


def _ledger(settings: Settings, devices: Sequence[Device]) -> Iterator[Finding]:
    if not (ledgers := [Ledger(settings.ledger_dir, each, _budget(settings, each)) for each in devices]):
        return
    usages, folder = [ledger.usage() for ledger in ledgers], ledgers[0].page.folder.parent
    held = sum(len(usage.entries) for usage in usages)
    yield Finding("ledger", "ok", f"{folder} holds {counted(held, 'reservation')}.")
    if (kind := _file_system(folder)).startswith(_NOT_LOCAL):
        text = f"{folder} is on {kind}, where a dead process's file locks may stay or a live one's go."
        yield Finding("ledger", "warning", text, "Set gpu_ledger_dir to a folder on a local disk.")
    if not settings.ledger_dir and any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        text = "This is a container, so other containers on the same GPUs don't see its reservations."
        yield Finding(
            "ledger", "warning", text, "If there are any, mount one folder in all, as gpu_ledger_dir."
        )
    for ledger, usage in zip(ledgers, usages, strict=True):
        if ledger.device.is_gpu and (foreign := usage.foreign - usage.doubt) > ledger.budget / 4:
            yield Finding(
                "ledger",
                "warning",
                f"Programs with no reservation hold {format_size(foreign)} of {ledger.device.label}, whose "
                f"budget is {format_size(ledger.budget)}. If they grow, models run out of memory.",
                "Stop them, or start them with `celery gpu run`.",
            )


def _file_system(folder: Path) -> str:
    mounts = [
        each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)
    ]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def _broker(plugin: Plugin) -> Iterator[Finding]:
    lanes = plugin.settings.lanes
    with contextlib.closing(open_admin(plugin.app, plugin.settings)) as admin:
        try:
            profiles, risks = read_profiles(admin), admin.peek.risks()
            queues, dead = read_queues(admin, lanes, profiles), admin.count_dead_letters()
        except BrokerUnavailable as error:
            fix = "Start it, or correct broker_url. `celery gpu local-redis` starts a Redis."
            yield Finding("broker", "problem", str(error), fix)
            return
    yield Finding("broker", "ok", f"{plugin.app.connection_for_read().as_uri()} answers.")
    yield from (Finding("broker", "warning", text, fix) for text, fix in risks)
    if dead:
        fix = "See why with `celery gpu dead list`, then retry or purge them."
        yield Finding("broker", "warning", f"It holds {counted(dead, 'dead letter')}.", fix)

    for lane in lanes:
        workers = {
            p.hostname for p in profiles for name in p.selection.include if name.partition(".")[0] == lane
        }
        stranded = [queue for queue in queues if queue["lane"] == lane and not queue["workers"]]
        if stranded:
            names = ", ".join(queue["name"] for queue in stranded[:5]) + ", ..." * (len(stranded) > 5)
            text = (
                f"No worker takes {names}, with {counted(sum(q['depth'] for q in stranded), 'task')} waiting."
            )
            fix = resume_advice(stranded) or f"Start one with -Q {lane}" + (
                " that has the model and the memory for it." if workers else "."
            )
            yield Finding("lanes", "problem", text, fix)
        elif workers:
            yield Finding("lanes", "ok", f"{lane} has {counted(len(workers), 'worker')}.")
        elif profiles:
            yield Finding("lanes", "warning", f"{lane} has no worker.", f"Add {lane} to a worker's -Q.")
    if not profiles:
        fix = f"Run `celery -A APP worker -Q {','.join(lanes)}`."
        yield Finding("lanes", "warning", "No GPU worker is running.", fix)


def _backend(app: Any) -> Iterator[Finding]:
    try:
        stored_state(app, str(uuid.uuid4()), _BACKEND_WITHIN)
    except GpuError as error:
        yield Finding("backend", "problem", str(error))
        return
    if isinstance(app.backend, DisabledBackend):
        text = "There is no result backend, so `.get()`, chords and `submit --wait` don't work."
        yield Finding("backend", "warning", text, "Set result_backend, for example to the broker's Redis.")
    else:
        yield Finding("backend", "ok", f"{app.backend.as_uri()} answers.")


def _server(model: GpuModel[Any]) -> Iterator[Finding]:
    if not (spec := model.traits.server):
        return
    kind = open_backend(spec)
    if spec.mode == "managed":
        if spec.path and (found := locate(spec.path)).required and not found.present:
            text = f"{model.name} needs {spec.path}, which is not on this host."
            yield Finding("servers", "problem", text, "Copy it here, or correct its path.")
        yield Finding("servers", "ok", f"{model.name} is started with {find_program(kind)[0]}.")
        return
    endpoints = Endpoints(kind, [kind.connect(url) for url in spec.urls])
    endpoints.check_all()
    for each in endpoints.all:
        if trouble := each.silence or (each.probe.detail if each.probe.state == "dead" else ""):
            fix = "Start that server with this model, or correct url= and api_key=."
            yield Finding("servers", "problem", f"{model.name}: {trouble}", fix)
        else:
            yield Finding("servers", "ok", f"{model.name}: {each.api.label} answers.")


def _models(settings: Settings, devices: Sequence[Device]) -> Iterator[Finding]:
    rooms = [(device, _room(settings, device)) for device in devices]
    findings = _for_each_model("models", lambda model: _model(model, rooms, frozenset(settings.labels)))
    yield from findings
    pinned = [model for model in models.values() if model.pin]
    context = max((device.context for device in devices), default=0)
    needed, room = (
        sum((m.vram + context) * (m.gpus or 1) for m in pinned),
        sum(each + context for _, each in rooms),
    )
    if devices and needed > room:
        text = (
            f"The pinned models need {format_size(needed)}, and the budgets here come to {format_size(room)}."
        )
        yield Finding(
            "models", "warning", text, "Remove pin=True from some, or share them among workers with -Q."
        )
    elif devices and models and not findings:
        yield Finding("models", "ok", "Each fits this host, as far as is known before it is loaded.")


def _room(settings: Settings, device: Device) -> int:
    budget = _budget(settings, device)
    return (budget.of(device.total) if budget else device.default_budget) - device.context


def _model(
    model: GpuModel[Any], rooms: Sequence[tuple[Device, int]], labels: frozenset[str]
) -> Iterator[Finding]:
    if model.traits.remote or not rooms:
        return
    elsewhere = "Or leave it to a worker on another host."
    refusals = [next(filter(None, (each.refusal(d, labels) for each in model.where)), "") for d, _ in rooms]
    if all(refusals):
        yield Finding(
            "models",
            "warning",
            f"{model.name} can't run here: {refusals[0]}.",
            f"Change its where=. {elsewhere}",
        )
        return
    usable = [each for each, refusal in zip(rooms, refusals, strict=True) if not refusal]
    try:
        variants = sorted(model.list_variants()) if model.variants is not None else [""]
    except Exception as error:
        text = f"The variants of {model.name} can't be listed: {type(error).__name__}: {error}"
        yield Finding("models", "problem", text, "Correct its variants= function.")
        return
    size = model.vram
    for variant in variants:
        name = f"{model.name}:{variant}" if variant else model.name
        if (files := model.files_of(variant)) and not (found := locate(files)).present:
            if found.required:
                text = f"{name} needs {files}, which is not on this host."
                yield Finding("models", "warning", text, f"Copy it here, or correct its path. {elsewhere}")
            continue  # a repository is sized over the network, by the worker that downloads it
        if model.auto:
            try:
                size = max(size, (model.estimate(variant) or 0) // (model.gpus or 1))
            except GpuError as error:
                level: Any = "problem" if model.traits.estimate else "warning"  # a loader is measured
                yield Finding(
                    "models", level, f"{name} can't be sized. {error}", 'State its peak: vram="8GB".'
                )
    if model.cpu_fallback is None and not _fits(size, model.gpus, usable):
        each = f"{model.gpus} devices with {format_size(size)} each" if model.gpus > 1 else format_size(size)
        largest = format_size(max(0, *(room for _, room in usable)))
        here = f"{counted(len(usable), 'device')} with room for {largest} at most"
        text = f"{model.name} needs {each}, and this host has {here}."
        yield Finding(
            "models",
            "warning",
            text,
            f"Raise the budget, or lower its vram= or gpus= if they are too high. {elsewhere}",
        )


def _fits(size: int, gpus: int, usable: Sequence[tuple[Device, int]]) -> bool:
    """With `gpus` of 0, `size` is the total."""
    total = size * (gpus or 1)
    if not usable[0][0].is_gpu:
        return total <= usable[0][1]
    if gpus <= 1 and fit.fits(total, 1, [room for _, room in usable]):
        return True
    rooms = [room for device, room in usable if device.combinable]
    return fit.fits(total, fit.count_for(total, gpus, rooms), rooms)
