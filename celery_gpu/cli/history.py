"""`celery gpu history`: what ran, and what it cost."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from datetime import time as clock
from typing import Any

import click

from ..errors import ConfigurationError, suggest
from ..history.location import Location, locate
from ..history.rows import STATES
from ..units import format_duration, format_size, parse_duration
from .output import counted, current_plugin, json_option, print_json, show, table
lazy from ..history.database import Database
lazy from ..history.queries import Question, ask, count_before

_GROUPS = ("project", "model", "lane", "state", "task", "worker", "device")
_STATE_WORDS = {
    "SUCCEEDED": "SUCCESS", "SUCCESSFUL": "SUCCESS", "OK": "SUCCESS", "FAILED": "FAILURE", "FAIL": "FAILURE",
    "ERROR": "FAILURE", "RETRIED": "RETRY", "CRASH": "CRASHED", "CRASHES": "CRASHED",
}  # fmt: skip
_MOST_GROUPS = 50  # on a terminal; JSON has all


@click.group(invoke_without_command=True)
@click.option("--project", multiple=True, help="Only this project; '' for none. Filters may be repeated.")
@click.option("--model", multiple=True, help="Only this model, with its variants.")
@click.option("--lane", multiple=True, help="Only this lane.")
@click.option("--state", multiple=True, help=f"Only this state: {', '.join(STATES).lower()}.")
@click.option("--task", multiple=True, help="Only this task: its full name, or the part after the last dot.")
@click.option("--id", "task_id", multiple=True, help="Only the task whose id starts like this.")
@click.option("--worker", multiple=True, help="Only this worker.")
@click.option("--since", help="Ended at or after: 12h, yesterday, 22:00 or 2027-01-31 22:00, in local time.")
@click.option("--until", help="Ended before this time.")
@click.option("--by", multiple=True, help=f"Total by {', '.join(_GROUPS)}. The default is project.")
@click.option("--limit", "-n", type=click.IntRange(0), default=20, help="Rows to list. Totals cover all.")
@click.option("--loads", is_flag=True, help="Show loads, not attempts.")
@json_option
@click.pass_context
def history(
    context: click.Context, /, since: str | None, until: str | None, by: Sequence[str], limit: int,
    loads: bool, as_json: bool, **filters: Sequence[str],
) -> None:  # fmt: skip
    """List the latest attempts, with totals of GPU seconds."""
    if context.invoked_subcommand:
        if any((since, until, by, loads, as_json, *filters.values())):
            raise click.UsageError("prune goes by age alone, and its own options come after it.")
        return
    wanted = {name: [value.strip() for value in values] for name, values in filters.items()}
    wanted["state"] = [_state(word) for word in _words(filters["state"])]
    wanted["lane"] = _words(filters["lane"]) or wanted["lane"]
    groups = list(dict.fromkeys(_choice("--by", word.lower(), _GROUPS) for word in _words(by))) or ["project"]
    if loads and (wanted["task"] or wanted["task_id"] or "task" in groups):
        raise click.UsageError("A load belongs to no task, so --loads takes no --task, --id or --by task.")
    start = None if since is None else parse_moment(since, "--since")
    end = None if until is None else parse_moment(until, "--until")
    if start is not None and end is not None and start >= end:
        raise click.UsageError(f"--since ({_when(start)}) must be earlier than --until ({_when(end)}).")
    location, database = _open()
    answer = ask(database, Question(loads, wanted, start, end, groups, limit))
    noun = "load" if loads else "attempt"
    if as_json:
        rows = {f"{noun}s": answer.pop("rows")}
        print_json({"database": location.name, **rows, **answer})
    elif answer["groups"]:
        if answer["rows"]:
            _print([(_load if loads else _attempt)(row) for row in reversed(answer["rows"])])
            click.echo()
        _print_totals(answer, groups, noun)
    elif database.exists():
        click.echo(f"No {noun} in {location.name} matches.")
    else:
        click.echo(_nothing(location))


@history.command()
@click.option(
    "--older-than", "--before", "before", help="Such as 7d or 2027-01-31. Default: gpu_history_ttl."
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@json_option
def prune(before: str | None, dry_run: bool, as_json: bool) -> None:
    """Delete old rows now, as workers do by themselves."""
    ttl = current_plugin().settings.history_ttl
    moment = max(0.0, time.time() - ttl) if before is None else parse_moment(before, "--older-than")
    location, database = _open()
    deleted = Counter(attempts=0, loads=0)
    if (exists := database.exists()) and dry_run:
        deleted.update(count_before(database, moment))
    elif exists:
        while any((step := database.prune_some(moment)).values()):
            deleted.update(step)
    if as_json:
        print_json({"before": moment, "dry_run": dry_run, **deleted})
    elif exists:
        counts = " and ".join(counted(number, name[:-1]) for name, number in deleted.items())
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {counts} from before {_when(moment)}.")
    else:
        click.echo(_nothing(location))


def parse_moment(text: str, what: str) -> float:
    """Unix seconds, from an age or a local time. A time of day alone means its latest occurrence."""
    word, now = " ".join(text.lower().split()), datetime.now()
    if re.fullmatch(r"[\d.]+", word) and word.strip("0"):
        raise ConfigurationError(
            f"{what} is {text!r}, which has no unit. Write it as '{word}h' or '{word}d'."
        )
    if word == "now":
        return time.time()
    with contextlib.suppress(ConfigurationError):
        return max(0.0, time.time() - parse_duration(word.removesuffix(" ago")))
    word = re.sub(r"(?<![\d:+-])(?=\d:\d\d)", "0", word)
    for name, days in (("today", 0), ("yesterday", 1)):
        word = word.replace(name, str(date.today() - timedelta(days)))
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if re.match(r"\d\d:", word):
            moment = datetime.combine(now, clock.fromisoformat(word))
            return (moment - timedelta(moment.timestamp() > now.timestamp())).timestamp()
        return datetime.fromisoformat(re.sub(r" ?(z|utc)$", "+00:00", word)).timestamp()
    raise ConfigurationError(
        f"{what} is {text!r}, which is not a time. Write an age such as '90m' or '7d', "
        "or a time such as '22:00', 'yesterday 22:00' or '2027-01-31 22:00'."
    )


def _open() -> tuple[Location, Database]:
    plugin = current_plugin()
    location = locate(plugin.settings.database_url, plugin.app.main)
    return location, click.get_current_context().with_resource(contextlib.closing(Database(location)))


def _nothing(location: Location) -> str:
    if not current_plugin().settings.history:
        return "There is no history, since gpu_history is off."
    hint = " For workers on other hosts or in containers, set gpu_database_url." if location.file else ""
    return f"No worker has written history to {location.name} yet.{hint}"


def _words(values: Sequence[str]) -> list[str]:
    return ",".join(values).replace(",", " ").split()


def _state(word: str) -> str:
    return _choice("--state", _STATE_WORDS.get(word.upper(), word.upper()), STATES)


def _choice(option: str, word: str, choices: Sequence[str]) -> str:
    if word not in choices:
        raise ConfigurationError(f"{option} can't be {word!r}. {suggest(word, choices)}")
    return word


def _when(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(" ", "seconds")


def _between(start: float | None, end: float | None) -> str:
    return "" if start is None or end is None else format_duration(max(0.0, end - start))


def _attempt(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "Ended": _when(row["ended_at"]),
        "Id": (row["task_id"] or "")[:8],
        **_named(row, "task", "project", "model", "lane", "worker", "device"),
        "Batch": row["batch_size"] if (row["batch_size"] or 1) > 1 else "",
        "Wait": _between(row["queued_at"], row["started_at"]),
        "Run": _between(row["started_at"], row["ended_at"]),
        **_named(row, "state", "error"),
    }


def _load(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "Ended": _when(row["ended_at"]),
        **_named(row, "model", "project", "lane", "worker", "device"),
        "Reserved": format_size(row["reserved"]),
        "Took": format_duration(row["seconds"]),
        **_named(row, "state", "error"),
    }


def _named(row: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name.title(): row[name] for name in names}


def _print_totals(answer: dict[str, Any], by: Sequence[str], noun: str) -> None:
    groups, total = answer["groups"], dict.fromkeys(by, "") | {by[0]: "Total"} | answer["total"]
    lines = [
        {
            **{name.title(): "(none)" if group[name] is None else group[name] for name in by},
            f"{noun.title()}s": f"{group['count']:,}",
            "Failures": f"{group['failures']:,}",
            "Crashed": f"{group['crashed']:,}",
            "Seconds": f"{group['seconds']:,.2f}",
            "GPU seconds": f"{group['gpu_seconds']:,.2f}",
        }
        for group in (*groups[:_MOST_GROUPS], total)
    ]
    _print([line | {"": ""} for line in lines], right=range(len(by), len(lines[0])))
    if len(groups) > _MOST_GROUPS:
        click.echo(f"The total includes {len(groups) - _MOST_GROUPS:,} smaller groups, which --json lists.")


def _print(lines: Sequence[dict[str, Any]], right: Sequence[int] = ()) -> None:
    """Empty columns are left out. The nameless one stays, since a table's last column is never aligned."""
    names = [name for name in lines[0] if not name or any(line[name] for line in lines)]
    show(table([[str(line[name] or "") for name in names] for line in lines], names, right=right))
