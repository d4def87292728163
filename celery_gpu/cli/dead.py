"""`celery gpu dead`: the tasks that workers gave up on."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click

from ..broker import Admin, DeadLetter
from ..monitoring.dead_letters import find_letter, retry_letter
from ..units import format_duration
from .output import counted, current_store, json_option, print_json, printable

_LONGEST_REASON = 120

_task = click.option("--task", help="Only this task: its full name, or the part after the last dot.")
_queue = click.option("--queue", "-Q", help="Only this queue, or all of this lane's queues.")


def _selection(command: Callable[..., None]) -> Callable[..., None]:
    everything = click.option("--all", "everything", is_flag=True, help="Every dead letter.")
    options = (click.argument("ids", nargs=-1), _task, _queue, everything, json_option)
    return functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


@click.group()
def dead() -> None:
    """List, show, retry and purge dead letters. An id may be shortened to a unique prefix."""


@dead.command("list")
@_task
@_queue
@json_option
def list_(task: str | None, queue: str | None, as_json: bool) -> None:
    """List dead letters, oldest first."""
    letters = _filter(list(current_store().dead_letters()), task, queue)
    if as_json:
        print_json([{k: v for k, v in asdict(each).items() if k != "message"} for each in letters])
        return
    if not letters:
        click.echo("There are no dead letters." if task is queue is None else "No dead letter matches.")
        return
    rows = [["Id", "Task", "Queue", "Age", "Reason"], *map(_row, letters)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@dead.command()
@click.argument("id_", metavar="ID")
@json_option
def show(id_: str, as_json: bool) -> None:
    """Show one dead letter, with its traceback."""
    letter = find_letter(list(current_store().dead_letters()), id_)
    if as_json:
        print_json(asdict(letter))
        return
    for label, value in {
        "Id": letter.id,
        "Task": letter.task or "unknown",
        "Arguments": letter.arguments,
        "Queue": letter.queue,
        "Worker": letter.worker,
        "Died": datetime.fromtimestamp(letter.died_at).astimezone().isoformat(" ", "seconds"),
        "Reason": letter.reason,
    }.items():
        click.echo(f"{label:<11}{printable(value)}".rstrip())
    if letter.traceback:
        click.echo("\n" + "\n".join(map(printable, letter.traceback.splitlines())))


@dead.command()
@_selection
@click.pass_obj
def retry(celery: Any, /, as_json: bool, **selection: Any) -> None:
    """Queue dead letters again. Each task keeps its id, so callers can wait for it again."""
    admin = current_store()
    letters = _select(admin, **selection)
    retried = [each.id for each in letters if retry_letter(celery.app, admin, each)]
    if as_json:
        print_json({"retried": retried})
    else:
        click.echo(f"Queued {_count(len(retried))} again.")


@dead.command()
@_selection
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
def purge(as_json: bool, yes: bool, **selection: Any) -> None:
    """Delete dead letters for good."""
    admin = current_store()
    letters = _select(admin, **selection)
    if letters and not yes:
        click.confirm(f"Delete {_count(len(letters))} for good? (--yes skips this)", abort=True, err=True)
    count = admin.discard(letters)
    if as_json:
        print_json({"purged": count})
    else:
        click.echo(f"Deleted {_count(count)}.")


def _select(
    admin: Admin, ids: Sequence[str], task: str | None, queue: str | None, everything: bool
) -> list[DeadLetter]:
    if ids and everything:
        raise click.UsageError("Give ids or --all, not both.")
    if not (ids or everything or task is not None or queue is not None):
        raise click.UsageError("Say which dead letters: give ids, --task, --queue or --all.")
    letters = list(admin.dead_letters())
    if ids:
        letters = list(
            {letter.id: letter for letter in (find_letter(letters, each) for each in ids)}.values()
        )
    return _filter(letters, task, queue)


def _filter(letters: list[DeadLetter], task: str | None, queue: str | None) -> list[DeadLetter]:
    def matches(wanted: str | None, *names: str) -> bool:
        return wanted is None or wanted.strip().lower() in map(str.lower, names)

    return [
        each
        for each in letters
        if matches(task, each.task, each.task.rpartition(".")[2])
        and matches(queue, each.queue, each.queue.partition(".")[0])
    ]


def _row(letter: DeadLetter) -> list[str]:
    reason = " ".join(letter.reason.split())
    if len(reason) > _LONGEST_REASON:
        reason = reason[: _LONGEST_REASON - 3] + "..."
    age = format_duration(max(1, time.time() - letter.died_at))
    return [printable(cell) for cell in (letter.id, letter.task or "unknown", letter.queue, age, reason)]


def _count(number: int) -> str:
    return counted(number, "dead letter")
