"""`celery gpu load`, `unload`, `reload`, `pin`, `unpin`, `drain`, `resume` and `budget`."""

import functools
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import click

from ..broker.queues import read_profiles
from ..core.device_names import named
from ..errors import StillPinned
from ..models.registry import as_typed
from ..monitoring.snapshot import WorkerStatus, ask
from ..monitoring.steering import SILENT, Answer, choose, steer
from ..units import parse_budget
from . import output
from .output import Cell

# From a worker's status before and now; None until it is met.
type Goal = Callable[[WorkerStatus, WorkerStatus], Answer | None]

_POLL_EVERY = 0.1
_TELL_AFTER = 3.0
_ONLY_THIS_ONE = "it goes on, but no further worker begins"

_wait = click.option("--wait", is_flag=True, help="Return only once it is done.")


def _devices(context: click.Context, option: click.Parameter, names: Sequence[str]) -> str:
    if not all(map(str.strip, names)):  # as from an unset variable, which must not mean all of them
        raise click.BadParameter("It is empty. Name a device, or leave the option out for all of them.")
    return ",".join(names)


_device = click.option(
    "--device",
    multiple=True,
    callback=_devices,
    help="Only these devices, by index, label or the start of a UUID, with commas between.",
)


def _steering(function: Callable[..., None]) -> click.Command:
    destination = click.option(
        "--destination",
        "-d",
        multiple=True,
        metavar="NAMES",
        help="Only these workers, by full name or by either side of the @, with commas between.",
    )
    return click.command()(destination(output.json_option(output.timeout_option(function))))


@_steering
@click.argument("model")
@_wait
def load(model: str, wait: bool, **options: Any) -> None:
    """Load a model without sending a task."""
    _steer("load", {"model": model}, functools.partial(_loaded, model) if wait else None, **options)


@_steering
@click.argument("model")
@_wait
def unload(model: str, wait: bool, **options: Any) -> None:
    """Unload a model, once its running tasks have ended."""
    _steer("unload", {"model": model}, functools.partial(_unloaded, model) if wait else None, **options)


@_steering
@click.argument("model")
@click.option("--wait", is_flag=True, help="Return only once the last worker is done too.")
def reload(model: str, wait: bool, destination: Sequence[str], as_json: bool, timeout: float) -> None:
    """Load a model's new weights in place of the old, on one worker after another."""
    ticket, hostnames = secrets.token_hex(4), choose(_hostnames(), destination)
    answers: dict[str, Answer] = {}
    failed = ""
    for name in hostnames:
        if failed:
            answers[name] = {"error": f"It was left as it is, since {failed} has not finished its reload."}
            continue
        answer = steer(output.current_plugin().app, "reload", [name], timeout, model=model, ticket=ticket)
        refused = "error" in answer[name] and answer[name]["error"] != SILENT  # it may lack the model
        if wait or name != hostnames[-1]:
            _await(functools.partial(_reloaded, ticket), answer, {}, timeout, _ONLY_THIS_ONE)
        answers |= answer
        failed = name if "error" in answer[name] and not refused else ""
    _report(answers, as_json, all_must=bool(failed or destination))


@_steering
@click.argument("model")
@_wait
def pin(model: str, wait: bool, **options: Any) -> None:
    """Load a model, and never evict it."""
    _steer("pin", {"model": model}, functools.partial(_loaded, model) if wait else None, **options)


@_steering
@click.argument("model")
def unpin(model: str, **options: Any) -> None:
    """Let a model be evicted again."""
    _steer("unpin", {"model": model}, **options)


@_steering
@_device
@_wait
def drain(device: str, wait: bool, **options: Any) -> None:
    """Finish running GPU tasks, take no more, and free the devices."""
    goal = functools.partial(_drained, device) if wait else None
    _steer("drain", {"device": device} if device else {}, goal, **options)


@_steering
@_device
def resume(device: str, **options: Any) -> None:
    """Take GPU tasks again after a drain."""
    _steer("resume", {"device": device} if device else {}, **options)


@_steering
@click.argument("size", nargs=-1, required=True, metavar="SIZE")
@_device
def budget(size: Sequence[str], device: str, **options: Any) -> None:
    """Change the memory budget, to a SIZE such as 20GB or 80%."""
    parse_budget(text := " ".join(size), "The budget")
    _steer("budget", {"size": text, "device": device}, **options)


def _steer(
    command: str,
    arguments: dict[str, str],
    goal: Goal | None = None,
    *,
    destination: Sequence[str],
    as_json: bool,
    timeout: float,
) -> None:
    hostnames = choose(_hostnames(), destination)
    before = _statuses(hostnames, timeout) if goal else {}
    answers = steer(output.current_plugin().app, command, hostnames, timeout, **arguments)
    if goal:
        _await(goal, answers, before, timeout, "it is still done")
    still_loaded = any(each.get("type") == StillPinned.__name__ for each in answers.values())
    _report(answers, as_json, all_must=bool(destination or not arguments or still_loaded))


def _report(answers: dict[str, Answer], as_json: bool, *, all_must: bool) -> None:
    if as_json:
        output.print_json(answers)
    elif answers:
        output.show(output.table([[Cell(name, "bold"), _cell(each)] for name, each in answers.items()]))
    else:
        output.show([f"{output.NO_WORKERS} Nothing has changed."])
    done = ["ok" in each for each in answers.values()]
    # Of a whole fleet, some workers may well lack a model or a device.
    if done and not (all(done) if all_must else any(done)):
        raise click.exceptions.Exit(1)


def _cell(answer: Answer) -> Cell:
    return Cell(answer["ok"]) if "ok" in answer else Cell(answer["error"], "red")


def _hostnames() -> list[str]:
    return sorted({profile.hostname for profile in read_profiles(output.current_store())})


def _statuses(hostnames: Sequence[str], timeout: float) -> dict[str, WorkerStatus]:
    replies = ask(output.current_plugin().app, "gpu_status", hostnames, timeout, models=False)
    return {name: status for name, status in replies.items() if "error" not in status}


def _await(
    goal: Goal, answers: dict[str, Answer], before: dict[str, WorkerStatus], timeout: float, if_stopped: str
) -> None:
    pending = {name for name, answer in answers.items() if "ok" in answer}
    tell_at = time.monotonic() + _TELL_AFTER
    while pending:
        if time.monotonic() > tell_at:
            tell_at, names = math.inf, ", ".join(sorted(pending))
            text = f"Waiting for {names}: `celery gpu status` says why. After Ctrl-C, {if_stopped}."
            output.show(output.paragraph(text, "dim"), err=True)
        statuses = _statuses(list(pending), timeout)
        for name, status in statuses.items():
            if answer := goal(before.setdefault(name, status), status):
                answers[name] = answer
                pending.remove(name)
        if silent := pending - statuses.keys():
            for name in silent - set(_hostnames()):
                answers[name] = {"error": "It has stopped."}
                pending.remove(name)
        time.sleep(_POLL_EVERY if pending else 0)


def _is(model: str, name: str) -> bool:
    """Whether `name` is `model` or a set with it. A name without a variant covers them all."""
    wanted, found = (
        (family.split("+"), variants.split(","))
        for family, _, variants in (as_typed(each).partition(":") for each in (model, name))
    )
    return set(wanted[0]) <= set(found[0]) and ("" in wanted[1] + found[1] or set(wanted[1]) <= set(found[1]))


def _count(status: WorkerStatus, model: str, *events: str) -> int:
    rows: list[Any] = status["activity"]["models"] if status["activity"] else []
    return sum(row[event] for row in rows if _is(model, row["model"]) for event in events)


def _copies(status: WorkerStatus, model: str) -> list[tuple[str, str, str]]:
    return [
        (each["name"], device["label"], each["state"])
        for device in status["devices"]
        for each in device["models"]
        if _is(model, each["name"])
    ]


def _loaded(model: str, before: WorkerStatus, now: WorkerStatus) -> Answer | None:
    if ready := [each for each in _copies(now, model) if each[2] in ("idle", "running")]:
        return {"ok": f"{ready[0][0]} is loaded on {', '.join(each[1] for each in ready)}"}
    if _count(now, model, "loads") > _count(before, model, "loads"):
        return {"ok": f"{model} was loaded, and has been evicted since"}
    if _count(now, model, "failed_loads") > _count(before, model, "failed_loads"):
        failing = (
            each for device in now["devices"] for each in device["failing"] if _is(model, each["model"])
        )
        cause = next((each["error"] for each in failing), "see the worker's log")
        return {"error": f"{model} failed to load: {cause}"}
    return {"error": "It has been drained meanwhile."} if now["drained"] else None


def _unloaded(model: str, before: WorkerStatus, now: WorkerStatus) -> Answer | None:
    copies = _copies(now, model)
    if not copies:
        return {"ok": f"{model} is not loaded"}
    old = {
        each["pid"] for device in before["devices"] for each in device["models"] if _is(model, each["name"])
    } - {None}
    pids = {each["pid"] for device in now["devices"] for each in device["models"] if _is(model, each["name"])}
    return None if pids & old else {"ok": f"{copies[0][0]} was unloaded, and is back because tasks want it"}


def _reloaded(ticket: str, before: WorkerStatus, now: WorkerStatus) -> Answer | None:
    if not (found := [each for each in now.get("reloads", ()) if each["ticket"] == ticket]):
        return {"error": "It knows nothing of this reload, so it has been restarted."}
    state, detail = found[0]["state"], found[0]["detail"]
    return None if state == "running" else {"ok" if state == "done" else "error": detail}


def _drained(device: str, before: WorkerStatus, now: WorkerStatus) -> Answer | None:
    devices = now["devices"]
    if device:
        devices = [
            devices[index] for index in named(device, [(each["label"], each["uuid"]) for each in devices])
        ]
    if not (all(each["drained"] for each in devices) if device else now["drained"]):
        return {"error": "It has been resumed meanwhile."}
    done = f"{', '.join(each['label'] for each in devices)} is drained" if device else "drained"
    return None if any(each["models"] for each in devices) else {"ok": done}
