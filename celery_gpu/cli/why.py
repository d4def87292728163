"""`celery gpu why`."""

import click

from ..monitoring.explain import explain_task
from . import output
from .output import paint, paragraph

_COLOURS = {"running": "green", "finished": "green", "dead": "red", "unknown": "yellow"}


@click.command()
@click.argument("task_id")
@click.option("--thorough", is_flag=True, help="Search every queued task, however long that takes.")
@output.json_option
@output.timeout_option
def why(task_id: str, thorough: bool, as_json: bool, timeout: float) -> None:
    """Say where a task is, and what it waits for."""
    found = explain_task(output.current_plugin(), task_id, timeout, thorough=thorough)
    if as_json:
        output.print_json(found)
        return
    state = paint(found["state"], "red" if found["never"] else _COLOURS.get(found["state"], "cyan"))
    heading = "  ".join(filter(None, (paint(found["id"], "bold"), paint(found["task"] or ""), state)))
    lines = [heading, *paragraph(found["summary"])]
    by_reason: dict[tuple[str, bool], list[str]] = {}
    for each in found["workers"]:
        by_reason.setdefault((each["reason"], each["takes"]), []).append(each["hostname"])
    for (reason, takes), hostnames in sorted(by_reason.items(), key=lambda each: not each[0][1]):
        lines += ["", *paragraph(", ".join(hostnames), "bold"), *paragraph(reason, "" if takes else "dim", 2)]
    output.show(lines)
