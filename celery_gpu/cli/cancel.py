"""`celery gpu cancel`."""

import sys
import time
from collections.abc import Sequence

import click

from ..client.cancel import Cancellation
from . import output
from .output import counted, printable

_PROGRESS_EVERY = 1.0


@click.command()
@click.option("--project", "-p", multiple=True, help="Only this project's tasks.")
@click.option("--lane", multiple=True, help="Only those in this lane.")
@click.option(
    "--model", multiple=True, help="Only those for this model and its variants, or for one variant."
)
@click.option("--task", multiple=True, help="Only this task: its full name, or the part after the last dot.")
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
@output.json_option
def cancel(yes: bool, as_json: bool, **filters: Sequence[str]) -> None:
    """Remove waiting tasks, and mark them revoked. Repeat a filter for several values."""
    admin = output.current_store()
    chosen = Cancellation(output.current_plugin(), admin, **{k: v or None for k, v in filters.items()})
    if not yes:
        amount = "up to " * (not admin.peek.sees_messages) + counted(chosen.count(), "waiting task")
        click.confirm(printable(f"Cancel {amount} with {chosen}? (--yes skips this)"), abort=True, err=True)
    show_at = 0.0

    def progress(count: int) -> None:
        nonlocal show_at
        if time.monotonic() >= show_at:
            show_at = time.monotonic() + _PROGRESS_EVERY
            end = "\r" if sys.stderr.isatty() else "\n"
            click.echo(f"{count:,} so far...{end}", nl=False, err=True)

    count = chosen.run(progress)
    if as_json:
        output.print_json({"cancelled": count})
    else:
        click.echo(f"Cancelled {counted(count, 'task')}.")
