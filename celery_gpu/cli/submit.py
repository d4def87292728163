"""`celery gpu submit`."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import click
from celery import states
from celery.backends.base import DisabledBackend
from celery.exceptions import TimeoutError as StillWaiting

from ..broker.queues import read_profiles
from ..client.choices import choose
from ..client.task import GpuTask
from ..core import headers
from ..core.lanes import queue_name
from ..core.to_builtin import plain
from ..errors import ConfigurationError, suggest
from ..monitoring.explain import stored_state
from ..units import format_duration
from . import output
from .arguments import read_arguments

_NOT_AN_OPTION = "\0"  # no command line can hold it
_BACKEND_WITHIN = 3.0


class _TakesNegatives(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts}
        return super().parse_args(
            ctx,
            [
                _NOT_AN_OPTION + word if re.match(r"-\.?\d", word) and before not in valued else word
                for before, word in zip(["", *args], args, strict=False)
            ],
        )


@click.command(cls=_TakesNegatives)
@click.argument("name", metavar="TASK")
@click.argument("words", metavar="[ARGS]...", nargs=-1)
@click.option("--lane", "-l", help="In place of the task's own lane.")
@click.option("--model", "-m", help="In place of the task's own model.")
@click.option("--project", "-p", help="The project that its GPU time counts for.")
@click.option("--wait", "-w", is_flag=True, help="Print its result, in place of its id.")
@click.option("--timeout", "-t", type=output.Seconds(), help="Wait for its result, but only for this long.")
@output.json_option
def submit(
    name: str, words: Sequence[str], wait: bool, timeout: float | None, as_json: bool, **choices: str | None
) -> None:
    """Send a task.

    TASK is its name, or the part after the last dot. Each of ARGS is JSON, or else text, and NAME=VALUE
    is a keyword argument:

    \b
      celery gpu submit embed "two words" top=5 tags='["a", "b"]' --wait
    """
    plugin, wait = output.current_plugin(), wait or timeout is not None
    plugin.app.loader.import_default_modules()
    task = _find_task(plugin.app, name)
    args, kwargs = read_arguments(task, [word.removeprefix(_NOT_AN_OPTION) for word in words])
    options = {key: value for key, value in choices.items() if value is not None}
    if options and not isinstance(task, GpuTask):
        raise ConfigurationError(f"{task.name} is not a GPU task, so --{next(iter(options))} doesn't apply.")
    if wait and (task.ignore_result or isinstance(task.backend, DisabledBackend)):
        cause = "has ignore_result" if task.ignore_result else "has no result_backend"
        raise ConfigurationError(f"{task.name} {cause}, so there is no result to wait for. Leave out --wait.")

    # Celery itself would retry either server for a long time.
    profiles, task_id = read_profiles(output.current_store()), str(uuid.uuid4())
    if not task.ignore_result:
        stored_state(plugin.app, task_id, _BACKEND_WITHIN)
    answer: dict[str, Any] = {"id": task_id, "task": task.name, "queue": None}
    stranded = False
    if isinstance(task, GpuTask):
        chosen = choose(plugin.settings.lanes, task.gpu, options, {}, getattr(task, "queue", None))
        lane, model = chosen[headers.LANE], chosen[headers.MODEL]
        answer["queue"] = queue_name(lane, model)
        stranded = not any(profile.takes(lane, model) for profile in profiles)
    result = task.apply_async(args, kwargs, task_id=task_id, **options)
    if stranded:
        output.show(
            output.paragraph(f"No running worker takes {answer['queue']}, so it waits.", "yellow"), err=True
        )
    if wait:
        _await(result, answer, timeout, as_json)
    elif as_json:
        output.print_json(answer)
    else:
        click.echo(task_id)


def _find_task(app: Any, given: str) -> Any:
    word, names = given.strip(), [name for name in app.tasks if not name.startswith("celery.")]
    found = (
        [name for name in names if name == word]
        or [name for name in names if name.lower() == word.lower()]
        or [name for name in names if name.lower().endswith(f".{word.lower()}")]
    )
    if not found:
        known = names if "." in word else {name.rpartition(".")[2] for name in names}
        raise ConfigurationError(f"There is no task {given!r}. {suggest(word, known)}")
    if len(found) > 1:
        raise ConfigurationError(f"{given!r} could be {' or '.join(sorted(found))}. Give the full name.")
    return app.tasks[found[0]]


def _await(result: Any, answer: dict[str, Any], timeout: float | None, as_json: bool) -> None:
    goes_on = f"It goes on: see `celery gpu why {result.id}`."
    try:
        value = plain(result.get(timeout, propagate=False))
    except StillWaiting:
        if as_json:
            output.print_json(answer | {"state": result.state, "result": None, "error": None})
        raise click.ClickException(
            f"It has not ended after {format_duration(timeout or 0)}. {goes_on}"
        ) from None
    except KeyboardInterrupt:
        raise click.ClickException(f"No longer waiting. {goes_on}") from None
    state = result.state
    error = None if state == states.SUCCESS else f"{type(value).__name__}: {value}"
    if as_json:
        output.print_json(answer | {"state": state, "result": None if error else value, "error": error})
    elif error:
        click.echo(output.printable_lines((result.traceback or error).rstrip()), err=True)
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
        click.echo(output.printable_lines(text))
    if error:
        raise click.exceptions.Exit(1)
