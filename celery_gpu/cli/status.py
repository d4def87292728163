"""`celery gpu status`."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
lazy from rich.console import Console
lazy from rich.text import Text

from ..broker.queues import SILENCE
from ..errors import BrokerUnavailable, ConfigurationError
from ..monitoring.activity import describe_crashes
from ..monitoring.snapshot import (
    DeviceStatus,
    ModelStatus,
    RamStatus,
    ReloadStatus,
    Snapshot,
    WorkerStatus,
    take_snapshot,
)
from ..units import format_duration, format_size
from . import output
from .output import Cell, counted, paint, paragraph, table
from .queues import queue_notes, queue_table

_BAR = 20
_MOST_QUEUES = 20


@click.command()
@output.json_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--interval", "-n", type=output.Seconds(), default=1.0, help="Between updates (1s).")
@click.option(
    "--output",
    "-o",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the JSON snapshot in this file until stopped, replacing it whole each time.",
)
@click.option("--once", is_flag=True, help="With --output, write the file once and exit.")
@output.timeout_option
def status(
    as_json: bool, watch: bool, interval: float, path: Path | None, once: bool, timeout: float
) -> None:
    """Show devices, their models, and what is waiting."""
    if once and watch:
        raise click.UsageError("Give --watch or --once, not both.")
    plugin, full = output.current_plugin(), as_json or path is not None
    snapshot = take_snapshot(plugin, timeout, models=full)
    if path:
        _write(path, snapshot)
    if once or not (watch or path):
        if as_json:
            output.print_json(snapshot)
        elif not path:
            output.show(_lines(snapshot))
        return
    trouble = ""
    with contextlib.suppress(KeyboardInterrupt), _screen(watch and not as_json) as draw:
        while True:
            if trouble and (as_json or not watch):
                output.show(paragraph(trouble), err=True)
            elif as_json:
                click.echo(json.dumps(snapshot))
            elif watch:
                clock = time.strftime("%H:%M:%S", time.localtime(snapshot["at"]))
                heading = paragraph(
                    f"As of {clock}. {trouble or 'Ctrl-C ends.'}", "red" if trouble else "dim"
                )
                draw([*heading, "", *_lines(snapshot)])
            time.sleep(interval)
            try:
                snapshot, trouble = take_snapshot(plugin, timeout, snapshot, models=full), ""
                if path:
                    _write(path, snapshot)
            except (BrokerUnavailable, ConfigurationError) as error:
                trouble = str(error)


def _write(path: Path, snapshot: Snapshot) -> None:
    if path.exists() and not path.is_file():
        raise ConfigurationError(f"{path} is not a plain file, so it can't be replaced. Use --json to print.")
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("x") as file:
            file.write(json.dumps(snapshot) + "\n")
        draft.replace(target)
    except OSError as error:
        raise ConfigurationError(f"{path} can't be written: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _screen(wanted: bool) -> Iterator[Callable[[list[str]], None]]:
    if not (wanted and sys.stdout.isatty()):
        yield lambda lines: output.show([*lines, ""])
        return
    console = Console(no_color=click.get_current_context().obj.no_color or None)

    def draw(lines: list[str]) -> None:
        if (hidden := len(lines) - console.height + 1) > 1:
            lines = [*lines[:-hidden], paint(f"{hidden} more lines need a taller window.", "dim")]
        screen.update(Text.from_ansi("\n".join(lines), no_wrap=True))

    with console.screen() as screen:
        yield draw


def _lines(snapshot: Snapshot) -> list[str]:
    lines = [line for worker in snapshot["workers"] for line in (*_worker(worker, snapshot["at"]), "")]
    lines = lines or [output.NO_WORKERS, ""]
    queues = snapshot["queues"]
    lines += queue_table(queues[:_MOST_QUEUES], most_reasons=2)
    if len(queues) > _MOST_QUEUES:
        lines += paragraph(
            f"{counted(len(queues) - _MOST_QUEUES, 'more queue')}: see `celery gpu queues`.", "dim"
        )
    return lines + queue_notes(snapshot)


def _worker(worker: WorkerStatus, now: float) -> list[str]:
    facts = ["-Q " + ",".join(worker["queues"]), *worker["labels"]]
    lines = table([[Cell(worker["hostname"], "bold"), Cell("  ".join(facts), "dim")]])
    if condition := _condition(worker, now):
        lines += paragraph(condition, "red" if worker["state"] == "offline" else "yellow", 2)
    for each in _not_superseded(worker.get("reloads", [])):
        if each["state"] == "running":
            lines += paragraph(f"Reloading {each['model']}: {each['detail']}.", "dim", 2)
        elif each["state"] == "failed":
            lines += paragraph(each["detail"], "yellow", 2)
    for device in worker["devices"]:
        lines += _device(device, worker["drained"], now)
    if (ram := worker.get("ram")) and (ram["copies"] or ram["not_kept"]):
        lines += _ram(ram)
    return lines


def _ram(ram: RamStatus) -> list[str]:
    copies = sorted(ram["copies"], key=lambda each: (each["state"] == "kept", -each["size"]))
    used = format_size(sum(each["size"] for each in copies))
    rows: list[list[str | Cell]] = [
        [each["model"], format_size(each["size"]) if each["size"] else "-", Cell(each["state"], "dim")]
        for each in copies[:_MOST_QUEUES]
    ]
    lines = [f"  {paint('RAM')}  {used} of {format_size(ram['budget'])}", *table(rows, right=[1], indent=4)]
    if len(copies) > len(rows):
        lines += paragraph(
            f"{counted(len(copies) - len(rows), 'more model')}: see `celery gpu models`.", "dim", 4
        )
    for name, reason in list(ram["not_kept"].items())[:_MOST_QUEUES]:
        lines += paragraph(f"{name} is not kept in RAM: {reason}.", "yellow", 4)
    return lines


def _not_superseded(reloads: list[ReloadStatus]) -> list[ReloadStatus]:
    """Those with a model that no later reload had, alone or in a set."""
    kept, later = [], set[str]()
    for each in reversed(reloads):
        family, _, variant = each["model"].partition(":")
        if each["model"] not in later and not later.issuperset(family.split("+")):
            kept.append(each)
        later.update([each["model"]] if variant else family.split("+"))
    return kept[::-1]


def _condition(worker: WorkerStatus, now: float) -> str:
    silence = now - worker["last_heard"]
    if worker["state"] != "online":
        return f"{worker['state'].capitalize()}: last heard {format_duration(silence)} ago."
    if not worker["answering"] and silence > SILENCE:
        return f"Not answering, and last heard {format_duration(silence)} ago."
    if not worker["answering"]:
        return "Not answering: it is busy, as with an ordinary task under -P solo, or it is stopping."
    if outdated := worker.get("outdated"):  # which an older worker leaves out
        return outdated
    if worker["drained"]:
        busy = any(device["models"] for device in worker["devices"])
        return f"{'Draining' if busy else 'Drained'}: it takes no GPU tasks until `celery gpu resume`."
    return ""


def _device(device: DeviceStatus, drained: bool, now: float) -> list[str]:
    budget, others = max(device["budget"], 1), device["reserved_by_others"] + device["foreign"]
    mine = min(_BAR, -(-device["reserved"] * _BAR // budget))
    theirs = min(_BAR - mine, round(others * _BAR / budget))
    bar = (
        paint("█" * mine, "green")
        + paint("▒" * theirs, "yellow")
        + paint("░" * (_BAR - mine - theirs), "dim")
    )
    figures = f"{format_size(device['reserved'] + others)} of {format_size(device['budget'])}"
    figures += "" if device["utilization"] is None else f", {device['utilization']}% busy"
    room = output.width() - len(f"  {device['label']}  {' ' * _BAR}  {figures}  ")
    name = device["name"] if len(device["name"]) <= room else device["name"][: max(0, room - 1)] + "…"
    lines = [f"  {paint(device['label'])}  {bar}  {figures}  {paint(name, 'dim')}"]

    rows: list[list[str | Cell]] = [
        [model["name"], format_size(model["reserved"]), _doing(model)] for model in device["models"]
    ]
    for each in device["reservations"]:
        holder = f"process {each['pid']}" if each["pid"] else "another process"
        rows.append([each["label"], format_size(each["size"]), Cell(f"reserved by {holder}", "yellow")])
    if device["foreign"]:
        rows.append(["other programs", format_size(device["foreign"]), Cell("with no reservation", "yellow")])
    for waiter in device["waiters"]:
        waited = f"has waited {format_duration(waiter['seconds'])} for memory"
        rows.append([waiter["label"], format_size(waiter["size"]), Cell(waited, "dim")])
    lines += table(rows, right=[1], indent=4)
    if device.get("drained") and not drained:
        state = "Draining" if device["models"] else "Drained"
        lines += paragraph(f"{state}: it takes no tasks until `celery gpu resume`.", "yellow", 4)
    elif device["problem"] and not drained:
        lines += paragraph(f"It admits nothing: {device['problem'].rstrip('.')}.", "red", 4)
    for failing in device["failing"]:
        breaker = "" if failing["breaker"] == "closed" else f" (breaker {failing['breaker']})"
        text = f"{failing['model']} fails to load{breaker}: {failing['error']}"
        lines += paragraph(text, "red", 4)
    for crashes in device.get("crashes", ()):
        lines += paragraph(describe_crashes(crashes, now), "red", 4)
    return lines


def _doing(model: ModelStatus) -> Cell:
    text, tasks = model["state"], model["tasks"]
    if tasks:
        longest = max(tasks, key=lambda task: task["seconds"])
        count = f"{len(tasks)} x " if len(tasks) > 1 else ""
        text += f" {count}{longest['name']} for {format_duration(longest['seconds'])}"
    slow, unwell = any(task["slow"] for task in tasks), model["health"] in ("stale", "dead")
    text += " (slow)" * slow + ", pinned" * model["pinned"]
    if model["health"]:
        text += f", server {model['health']}" + (f": {model['health_detail']}" if unwell else "")
    return Cell(text, "yellow" if slow or unwell else "green" if tasks else "")
