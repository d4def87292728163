"""`celery gpu queues`."""

import time
from collections.abc import Sequence
from typing import Any

import click

from ..broker.queues import QueueStatus
from ..errors import ConfigurationError
from ..monitoring.snapshot import Snapshot, take_snapshot
from . import output
from .output import Cell, counted, paragraph, table

_CANT_LIST = "RabbitMQ can't show a waiting message without delivering it, so its tasks can't be listed."


@click.command()
@click.argument("names", metavar="[LANE | QUEUE]...", nargs=-1)
@click.option("--tasks", "with_tasks", is_flag=True, help="List the tasks at the front of each queue.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=10, help="Tasks to list for each (10).")
@output.json_option
@output.timeout_option
def queues(names: Sequence[str], with_tasks: bool, limit: int, as_json: bool, timeout: float) -> None:
    """Show the queues that hold tasks, and why they wait."""
    plugin = output.current_plugin()
    wanted = {name.strip().lower() for each in names for name in each.split(",") if name.strip()}
    for name in wanted:
        try:
            plugin.settings.lanes.resolve(name.partition(".")[0])
        except ConfigurationError as error:
            raise ConfigurationError(f"{error} A queue is named LANE.MODEL.") from None
    snapshot = take_snapshot(plugin, timeout, models=False)
    chosen = [queue for queue in snapshot["queues"] if not wanted or wanted & _names(queue)]
    tasks = _first_tasks(chosen, limit) if with_tasks else {}
    if as_json:
        output.print_json([{**q, "tasks": tasks.get(q["name"])} if with_tasks else q for q in chosen])
        return
    lines = queue_table(chosen)
    for queue in chosen:
        if queue["projects"]:
            lines += ["", *_project_table(queue)]
        if first := tasks.get(queue["name"]):
            lines += ["", *_task_table(queue, first)]
    if with_tasks and chosen and not tasks:
        lines += ["", *paragraph(_CANT_LIST, "yellow")]
    output.show(lines + ([] if wanted else queue_notes(snapshot)))


def _names(queue: QueueStatus) -> set[str]:
    name = queue["name"].lower()
    return {queue["lane"], name, name.partition(":")[0]}


def _first_tasks(chosen: Sequence[QueueStatus], limit: int) -> dict[str, list[dict[str, Any]]]:
    found, now = output.current_store().peek.first([queue["name"] for queue in chosen], limit), time.time()
    return {
        queue: [
            {
                "id": each.id,
                "task": each.task,
                "project": each.project,
                "waited": None if each.queued_at is None else max(0.0, now - each.queued_at),
            }
            for each in waiting
        ]
        for queue, waiting in found.items()
    }


def _project_table(queue: QueueStatus) -> list[str]:
    rows = [[f"{depth:,}", name or "(no project)"] for name, depth in queue["projects"].items()]
    if more := queue["depth"] - sum(queue["projects"].values()):
        rows.append([f"{more:,}", "(other projects)"])
    return [output.paint(f"{queue['name']}, by project", "bold"), *table(rows, right=[0], indent=2)]


def _task_table(queue: QueueStatus, tasks: Sequence[dict[str, Any]]) -> list[str]:
    rows = [
        [
            task["id"] or "(no id)",
            output.seconds(task["waited"]),
            (task["task"] or "(not a task)") + (f" ({task['project']})" if task["project"] else ""),
        ]
        for task in tasks
    ]
    lines = [output.paint(queue["name"], "bold"), *table(rows, right=[1], indent=2)]
    if (more := queue["depth"] - len(tasks)) > 0:
        lines += paragraph(f"and {more:,} more", "dim", 2)
    return lines


def queue_table(chosen: Sequence[QueueStatus], most_reasons: int = 4) -> list[str]:
    if not chosen:
        return ["No task is waiting."]
    rows: list[list[str | Cell]] = [
        [each["name"], f"{each['depth']:,}", output.seconds(each["oldest_wait"]), _why(each, most_reasons)]
        for each in chosen
    ]
    return table(rows, ("Queue", "Waiting", "Oldest", "Why"), right=[1, 2])


def _why(queue: QueueStatus, most: int) -> Cell:
    reasons = queue["reasons"]
    if not reasons and not queue["workers"]:
        return Cell("No worker takes it.", "yellow")
    more = [f"And {counted(len(reasons) - most, 'other reason')}."] if len(reasons) > most else []
    return Cell("\n".join(reasons[:most] + more), "" if queue["workers"] else "yellow")


def queue_notes(snapshot: Snapshot) -> list[str]:
    lines = [line for warning in snapshot["warnings"] for line in paragraph(warning, "yellow")]
    if snapshot["scheduled"]:
        lines += paragraph(f"Waiting for an ETA or a rate limit: {snapshot['scheduled']:,}.")
    if snapshot["dead_letters"]:
        lines += paragraph(
            f"Dead letters: {snapshot['dead_letters']:,}. See `celery gpu dead list`.", "yellow"
        )
    return ["", *lines] if lines else []
