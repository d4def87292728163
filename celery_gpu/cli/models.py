"""`celery gpu models`."""

from collections.abc import Sequence
from typing import TypedDict

import click

from ..errors import UnknownModel, suggest
from ..models.registry import find_model, get_model, known_names
from ..monitoring.snapshot import KnownModel, Snapshot, take_snapshot
from ..units import format_size
from . import output
from .output import Cell, counted, paragraph, table

_MOST_PLACES = 3


class Copy(TypedDict):
    worker: str
    device: str
    state: str
    pinned: bool


class ModelRow(TypedDict):
    """Where workers differ, each figure is the largest."""

    name: str
    declared: int | None
    estimated: int | None
    measured: int | None
    gpus: int
    load_seconds: float | None
    run_seconds: dict[str, float]
    waiting: int
    copies: list[Copy]
    in_ram: dict[str, int]  # the size of its copy in RAM, by worker
    workers: list[str]  # that could run it
    refusals: dict[str, str]  # by worker
    failures: dict[str, str]  # of its last loads, by worker


@click.command()
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@output.json_option
@output.timeout_option
def models(names: Sequence[str], as_json: bool, timeout: float) -> None:
    """Show each model's size and times, and where it is loaded."""
    plugin = output.current_plugin()
    snapshot = take_snapshot(plugin, timeout)
    if not (answered := any(worker["answering"] for worker in snapshot["workers"])):
        plugin.app.loader.import_default_modules()  # slow, so only when no worker can say
    rows = _choose(_gather(snapshot), names)
    if as_json:
        output.print_json(rows)
        return
    header = ("Model", "Declared", "Measured", "Load", "Run", "State")
    lines = (
        table([_row(row) for row in rows], header, right=[1, 2, 3, 4]) if rows else ["There are no models."]
    )
    notes = [note for row in rows for note in _notes(row, every=bool(names))]
    if not names and any(row["refusals"] and not row["workers"] and not row["waiting"] for row in rows):
        notes.append("`celery gpu models MODEL` says why a model can't run.")
    if any(row["declared"] is None and row["estimated"] for row in rows):
        notes.append("~ is an estimate from the model's files.")
    if not answered:
        notes.append("No GPU worker is answering." if snapshot["workers"] else output.NO_WORKERS)
    output.show([*lines, *([""] if notes else []), *(line for note in notes for line in paragraph(note))])


def _blank(name: str) -> ModelRow:
    return {
        "name": name, "declared": None, "estimated": None, "measured": None, "gpus": 1, "load_seconds": None,
        "run_seconds": {}, "waiting": 0, "copies": [], "in_ram": {}, "workers": [], "refusals": {},
        "failures": {},
    }  # fmt: skip


def _gather(snapshot: Snapshot) -> dict[str, ModelRow]:
    rows: dict[str, ModelRow] = {}
    for worker in snapshot["workers"]:
        hostname = worker["hostname"]
        for known in worker["models"]:
            if known["name"] not in rows:
                rows[known["name"]] = _blank(known["name"])
            _merge(rows[known["name"]], known, hostname)
        for kept in ram["copies"] if (ram := worker.get("ram")) else ():
            if kept["model"] in rows and kept["state"] == "kept":
                rows[kept["model"]]["in_ram"][hostname] = kept["size"]
        for device in worker["devices"]:
            held = ((name, each) for each in device["models"] for name in _with_parts(each["name"]))
            for name, each in (pair for pair in held if pair[0] in rows):
                rows[name]["copies"].append(
                    {
                        "worker": hostname,
                        "device": device["label"],
                        "state": each["state"],
                        "pinned": each["pinned"],
                    }
                )
            for failing in (each for each in device["failing"] if each["model"] in rows):
                rows[failing["model"]]["failures"][hostname] = failing["error"]
    for known_name in known_names():
        name = (model := get_model(known_name)).resident_name(known_name)
        if name not in rows and (":" in name) == model.takes_variant:
            rows[name] = _blank(name)
            rows[name]["declared"], rows[name]["gpus"] = None if model.auto else model.vram, model.gpus or 1
    for queue in snapshot["queues"]:
        declared = find_model(name := queue["model"])
        if row := rows.get(declared.resident_name(name) if declared else name) or rows.get(
            name.partition(":")[0]
        ):
            row["waiting"] += queue["depth"]
    return rows


def _with_parts(name: str) -> set[str]:
    """A set's resident is a copy of each of its models too."""
    return {name, *(model.parts(name) if (model := find_model(name)) else ())}


def _merge(row: ModelRow, known: KnownModel, hostname: str) -> None:
    for key in ("declared", "estimated", "measured", "gpus", "load_seconds"):
        if (value := known[key]) is not None and value >= (row[key] or 0):
            row[key] = value
    for task, seconds in known["run_seconds"].items():
        row["run_seconds"][task] = max(seconds, row["run_seconds"].get(task, 0))
    if known["refusal"]:
        row["refusals"][hostname] = known["refusal"]
    else:
        row["workers"].append(hostname)


def _choose(rows: dict[str, ModelRow], names: Sequence[str]) -> list[ModelRow]:
    """Loaded models first, then those that tasks wait for."""
    chosen = {} if names else rows
    for given in names:
        word = given.strip().lower()
        found = {
            name: row for name, row in rows.items() if word in (name.lower(), name.lower().partition(":")[0])
        }
        if not found:
            raise UnknownModel(f"There is no model {given!r}. {suggest(word, rows)}")
        chosen |= found
    return sorted(
        chosen.values(), key=lambda row: (not row["copies"], not row["waiting"], row["name"].lower())
    )


def _row(row: ModelRow) -> list[str | Cell]:
    each = f"{row['gpus']} x " if row["gpus"] > 1 else ""
    declared = "auto"
    if row["declared"] is not None:
        declared = each + format_size(row["declared"]) if row["declared"] else "-"
    elif row["estimated"]:
        declared = f"{each}~{format_size(row['estimated'])}"
    return [
        row["name"],
        declared,
        each + format_size(row["measured"]) if row["measured"] else "-",
        output.seconds(row["load_seconds"]),
        output.seconds(max(row["run_seconds"].values(), default=None)),
        _state(row),
    ]


def _state(row: ModelRow) -> Cell:
    copies, parts, style = row["copies"], [], ""
    if len(copies) == 1:
        parts, style = [f"{copies[0]['state']} on {copies[0]['device']}"], "green"
    elif copies:
        parts, style = [f"on {counted(len(copies), 'device')}"], "green"
    elif row["failures"] or (row["refusals"] and not row["workers"]):
        parts, style = ["fails to load" if row["failures"] else "can't run"], "red"
    parts += ["in RAM"] * bool(row["in_ram"])
    parts += ["pinned"] * any(copy["pinned"] for copy in copies)
    parts += [f"{row['waiting']:,} waiting"] * bool(row["waiting"])
    return Cell(", ".join(parts), style)


def _notes(row: ModelRow, *, every: bool) -> list[str]:
    """Refusals are usual in a mixed fleet, so they are given on request, or where they strand tasks."""
    notes = []
    refusals = row["refusals"] if every or (row["waiting"] and not row["workers"]) else {}
    for verb, causes in (("can't run", refusals), ("fails to load", row["failures"])):
        for cause in dict.fromkeys(causes.values()):
            names = [name for name in causes if causes[name] == cause]
            where = ", ".join(names) if len(names) <= _MOST_PLACES else counted(len(names), "worker")
            notes.append(f"{row['name']} {verb} on {where}: {cause.rstrip('.')}.")
    if every:
        notes += [f"{row['name']} is {c['state']} on {c['device']} of {c['worker']}." for c in row["copies"]]
        notes += [
            f"{row['name']} takes {format_size(size)} of RAM on {on}." for on, size in row["in_ram"].items()
        ]
        notes += [
            f"{task} takes {output.seconds(each)} on {row['name']}."
            for task, each in row["run_seconds"].items()
        ]
    return notes
