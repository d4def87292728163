"""`celery gpu doctor`."""

from typing import Any

import click

from ..client.plugin import FLAGS
from . import output
from .checks import examine
from .output import Cell, counted

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def _worker_flags(command: Any) -> Any:
    for flag in ("--gpu-label", "--vram-budget", "--gpu-devices"):
        name, help_text = FLAGS[flag]
        command = click.option(flag, name, multiple=flag == "--gpu-label", help=help_text)(command)
    return command


@click.command()
@_worker_flags
@click.option("--strict", is_flag=True, help="Exit with status 1 if there is any problem.")
@output.json_option
def doctor(strict: bool, as_json: bool, **flags: Any) -> None:
    """Check the setup, and say how to fix what is wrong."""
    findings = examine(output.current_plugin(), flags)
    problems = [each for each in findings if each.level == "problem"]
    if as_json:
        output.print_json([each._asdict() for each in findings])
    else:
        rows = [
            [
                Cell(each.level, _COLOURS[each.level]),
                Cell(each.check, "bold"),
                Cell(each.text + (f"\nFix: {each.fix}" if each.fix else "")),
            ]
            for each in findings
        ]
        warnings = sum(each.level == "warning" for each in findings)
        verdict = f"{counted(len(problems), 'problem')}, {counted(warnings, 'warning')}."
        output.show([*output.table(rows), "", verdict if problems or warnings else "All is well."])
    if any(strict or each.check in ("settings", "broker") for each in problems):
        raise click.exceptions.Exit(1)
