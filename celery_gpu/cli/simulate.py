"""`celery gpu simulate`: replay a trace on imagined GPUs."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any, TextIO

import click
from rich.console import Console
from rich.table import Table

from .. import simulation
from ..core.lanes import Lanes, parse_lanes
from ..errors import ConfigurationError
from ..scheduling import LaneSpec
from ..simulation.report import waits_by_lane
from ..simulation.trace import Given, Trace, read_trace
from ..units import format_duration, format_size, parse_count, parse_duration, parse_size

MAX_CARDS = 64
_WORTH_A_PROCESS = 500  # tasks
_CARDS = re.compile(r"(?:(\d+)\s*(?:(?:-|\.\.)\s*(\d+)\s*)?[x*\u00d7])?(.*)", re.DOTALL)


@click.command()
@click.argument("trace", type=click.File(encoding="utf-8-sig"))
@click.option(
    "--gpus",
    multiple=True,
    required=True,
    metavar="GPUS",
    help="Such as 4x24GiB, 2x24GB+80GB, or 1-6x24GB for each count in turn. May be repeated.",
)
@click.option("--vram", multiple=True, metavar="[MODEL=]SIZE", help="For one model, or all without a figure.")
@click.option("--load-time", multiple=True, metavar="[MODEL=]TIME", help="Likewise.")
@click.option(
    "--upload-time",
    multiple=True,
    metavar="[MODEL=]TIME",
    help="Keep it in RAM: a load from there takes this.",
)
@click.option("--ram", metavar="SIZE", help="The budget for models in RAM (no limit).")
@click.option(
    "--max-wait",
    multiple=True,
    metavar="[LANE=]TIME",
    help="Name the smallest fleet on which 95% of a lane's tasks, or of each lane's, wait no longer.",
)
@click.option("--lanes", default="realtime,interactive,batch", envvar="CELERY_GPU_LANES", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def simulate(
    trace: TextIO,
    gpus: Sequence[str],
    vram: Sequence[str],
    load_time: Sequence[str],
    upload_time: Sequence[str],
    ram: str | None,
    max_wait: Sequence[str],
    lanes: str,
    as_json: bool,
) -> None:
    """Show how long the tasks in TRACE would wait on a set of GPUs.

    TRACE is a CSV file with a row per task, and the columns at_s (when it was sent), model and
    run_s, and optionally lane, vram, load_s and upload_s. No app or broker is needed.
    """
    known = parse_lanes(lanes, "--lanes")
    fleets = dict(fleet for text in gpus for fleet in _fleets(text))
    limits = _given(max_wait, parse_duration, "--max-wait")
    for lane in limits.named:
        known.resolve(lane)
    sizes, loads = _given(vram, parse_size, "--vram"), _given(load_time, parse_duration, "--load-time")
    try:
        text = trace.read()
    except UnicodeDecodeError:
        raise ConfigurationError(f"{trace.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    tasks = read_trace(text, known, sizes, loads, _given(upload_time, parse_duration, "--upload-time"))
    budget = simulation.Fleet.ram if ram is None else parse_size(ram, "--ram")
    if tasks.warning:
        click.echo(f"Warning: {tasks.warning}", err=True)

    replay = functools.partial(_replay, tasks, known)
    each = [simulation.Fleet(cards, one_worker=True, ram=budget) for cards in fleets.values()]
    if len(fleets) > 1 and len(tasks.requests) > _WORTH_A_PROCESS:
        with ProcessPoolExecutor() as pool:
            results = list(pool.map(replay, fleets, each))
    else:
        results = list(map(replay, fleets, each))
    report: dict[str, Any] = {"tasks": len(tasks.requests), "models": len(tasks.models), "fleets": results}
    if max_wait:
        enough = [result["gpus"] for result in results if _meets(result, limits)]
        report["smallest"] = min(enough, key=lambda name: sum(fleets[name]), default=None)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report)


def _fleets(text: str) -> Iterator[tuple[str, list[int]]]:
    """Each fleet that `text` names: what to call it, and its cards' sizes."""
    fleets: list[list[tuple[int, int]]] = [[]]
    for part in text.lower().split("+"):
        match = _CARDS.fullmatch(part.strip())
        assert match  # the pattern takes any text
        least = parse_count(match[1] or 1, "The number of GPUs in --gpus", most=MAX_CARDS)
        most = parse_count(match[2] or least, "The end of the range in --gpus", least, MAX_CARDS)
        try:
            size = parse_size(match[3].strip(), "a GPU's size")
        except ConfigurationError as error:
            raise ConfigurationError(f"--gpus {text!r} should look like 4x24GiB: {error}") from None
        if size <= simulation.Fleet.headroom:
            raise ConfigurationError(f"--gpus {text!r} leaves no memory for models. Give a larger size.")
        fleets = [[*fleet, (count, size)] for fleet in fleets for count in range(least, most + 1)]
        if len(fleets) > MAX_CARDS or sum(count for count, _ in fleets[-1]) > MAX_CARDS:
            raise ConfigurationError(f"--gpus {text!r} is over {MAX_CARDS} GPUs or fleets. Ask for fewer.")
    for fleet in fleets:
        name = "+".join(f"{count}x{format_size(size).replace(' ', '')}" for count, size in fleet)
        yield name, [size for count, size in fleet for _ in range(count)]


def _given(values: Sequence[str], parse: Callable[[str, str], float], flag: str) -> Given:
    figures = {}
    for value in values:
        name, _, figure = value.rpartition("=")
        figures[name.strip().lower()] = parse(figure, flag)
    rest = figures.pop("", None)
    return Given(figures, rest)


def _replay(trace: Trace, lanes: Lanes, name: str, fleet: simulation.Fleet) -> dict[str, Any]:
    specs = [LaneSpec(lane.name, lane.starve_after) for lane in lanes.values()]
    outcome = simulation.simulate(trace.requests, trace.models, specs, fleet)
    waits = waits_by_lane(trace.requests, outcome, lanes)
    return {
        "gpus": name,
        "waits": {lane: {k: round(v, 4) for k, v in asdict(each).items()} for lane, each in waits.items()},
        "loads": outcome.loads,
        "busy": round(outcome.busy, 4),
        "makespan_s": round(outcome.makespan, 4),
        "never_ran": outcome.waits.count(None),
        "reasons": sorted(set(outcome.reasons.values())),
    }


def _meets(result: dict[str, Any], limits: Given) -> bool:
    for lane, waits in result["waits"].items():
        limit = limits.named.get(lane, limits.rest)
        if limit is not None and waits["p95_s"] > limit:
            return False
    return not result["never_ran"]


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table("GPUs", "Lane", box=None, pad_edge=False)
    for heading in ("Tasks", "Mean", "Median", "95%", "Longest", "Loads", "Busy"):
        table.add_column(heading, justify="right")
    for result in report["fleets"]:
        name, totals = result["gpus"], [str(result["loads"]), f"{result['busy']:.0%}"]
        for lane, waits in result["waits"].items():
            times = [format_duration(waits[key]) for key in ("mean_s", "p50_s", "p95_s", "max_s")]
            table.add_row(name, lane, str(waits["tasks"]), *times, *totals)
            name, totals = "", []
    console.print(f"Simulated waits (tasks: {report['tasks']}, models: {report['models']})\n")
    console.print(table)
    for result in report["fleets"]:
        if result["never_ran"]:
            console.print(f"\nOn {result['gpus']}, {result['never_ran']} of the tasks never ran:")
            for reason in result["reasons"]:
                console.print(f"  {reason}", soft_wrap=True)
    if report.get("smallest"):
        console.print(f"\nThe smallest of these that meets --max-wait is {report['smallest']}.")
    elif "smallest" in report:
        console.print("\nNone of these meets --max-wait. Try more GPUs, or larger ones.")
