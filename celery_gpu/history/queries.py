"""Rows and totals, as plain data."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from . import tables
from .database import Database
from .rows import storable

_FIGURES = ("count", "failures", "crashed", "seconds", "gpu_seconds")


@dataclass(frozen=True)
class Question:
    loads: bool = False  # or else attempts
    wanted: Mapping[str, Sequence[str]] = field(default_factory=dict)  # any of these values, by column
    since: float | None = None  # by when it ended
    until: float | None = None
    by: Sequence[str] = ("project",)
    limit: int = 20


def ask(database: Database, question: Question) -> dict[str, Any]:
    """The latest `rows`, newest first; `groups`, largest first; and the `total` of all that match."""
    rows: list[dict[str, Any]] = []
    groups: list[dict[str, Any]] = []
    if database.exists():
        table = tables.loads if question.loads else tables.attempts
        columns = table.c
        keys = [columns[name] for name in question.by]
        totals = sa.select(
            *keys,
            sa.func.count().label("count"),
            sa.func.count(sa.case((columns.state == "FAILURE", 1))).label("failures"),
            sa.func.count(sa.case((_crashed(table), 1))).label("crashed"),
            sa.func.sum(columns.seconds).label("seconds"),
            sa.func.sum(columns.gpu_seconds).label("gpu_seconds"),
        )
        latest = sa.select(*(column for column in columns if column.name != "id"))
        latest = latest.order_by(columns.ended_at.desc(), columns.id.desc())
        with database.reading() as connection:
            tests = _tests(table, question, connection.dialect.name == "sqlite")
            groups = list(map(dict, connection.execute(totals.where(*tests).group_by(*keys)).mappings()))
            if limit := min(question.limit, sum(group["count"] for group in groups)):
                rows = list(map(dict, connection.execute(latest.where(*tests).limit(limit)).mappings()))
    groups.sort(key=lambda group: (-group["gpu_seconds"], -group["seconds"], -group["count"]))
    total = {name: sum(group[name] for group in groups) for name in _FIGURES}
    return {"rows": rows, "groups": groups, "total": total}


def gpu_time(database: Database, edges: Sequence[float]) -> list[list[tuple[str | None, str | None, float]]]:
    """Between each two edges, the GPU seconds of the attempts that ended then, by project and model."""
    columns, steps = tables.attempts.c, []
    totals = sa.select(columns.project, columns.model, sa.func.sum(columns.gpu_seconds))
    for since, until in itertools.pairwise(edges):
        query = totals.where(columns.ended_at >= since, columns.ended_at < until)
        with database.reading() as connection:  # for each step, since on SQLite a reader holds up the writers
            steps.append(list(connection.execute(query.group_by(columns.project, columns.model)).tuples()))
    return steps


def count_before(database: Database, before: float) -> dict[str, int]:
    with database.reading() as connection:
        return {
            name: connection.scalar(sa.select(sa.func.count()).where(table.c.ended_at < before)) or 0
            for name, table in (("attempts", tables.attempts), ("loads", tables.loads))
        }


def _crashed(table: sa.Table) -> sa.ColumnElement[bool]:
    """A crash that ends a task or a load has the state of that end, so only the worker's words tell."""
    state, error = table.c.state, table.c.error
    if table is tables.loads:  # a loader's own error is only its type
        return (state == "FAILURE") & error.like("The runner of % ended while loading it%")
    # By its own model, since in older rows a task that waited for another has that one's error.
    lost = "The runner of " + table.c.model + " ended during this task%"
    told = sa.or_(error.like(lost), error.like("WorkerLostError: " + lost), error.like("ServerLost%"))
    return (state == "CRASHED") | (state.in_(("FAILURE", "RETRY")) & told)


def _tests(table: sa.Table, question: Question, sqlite: bool) -> list[sa.ColumnElement[bool]]:
    tests = [
        sa.or_(*(_matches(table.c[name], value, sqlite) for value in values))
        for name, values in question.wanted.items()
        if values
    ]
    if question.since is not None:
        tests.append(table.c.ended_at >= question.since)
    if question.until is not None:
        tests.append(table.c.ended_at < question.until)
    return tests


def _matches(column: sa.Column[Any], value: str, sqlite: bool) -> sa.ColumnElement[bool]:
    """In any case. A model stands for its variants too, and a task or a worker for its short name."""
    if not (value := storable(value) or ""):
        return column.is_(None)
    if column.name == "state":
        return _crashed(column.table) if value == "CRASHED" else column == value
    text = value.replace("/", "//").replace("%", "/%").replace("_", "/_")
    others = {"model": [f"{text}:%"], "task": [f"%.{text}"], "worker": [f"{text}@%", f"%@{text}"]}
    patterns = [f"{text}%"] if column.name == "task_id" else [text, *others.get(column.name, [])]
    # SQLite's LIKE ignores case already, and lowering every row takes over twice as long.
    like = column.like if sqlite else column.ilike
    return sa.or_(*(like(pattern, escape="/") for pattern in patterns))
