"""`celery gpu estimate`: a model's memory, and the GPUs it fits."""

import json
import os
from collections import Counter
from typing import Any, TypedDict

import click

from .. import sizing
from ..core.settings import Settings, read_settings
from ..devices import discover
from ..devices.nvidia import CONTEXT, HEADROOM
from ..errors import DeviceError, SizingError
from ..models.model import GpuModel
from ..models.registry import find_model, resolve_model
from ..sizing.result import WEIGHTS
from ..units import GIB, format_size

COMMON_CARDS = (8, 12, 16, 24, 32, 40, 48, 80, 96, 140)  # GiB
_COUNTS = (1, 2, 4, 8, 16)


class Fit(TypedDict):
    name: str
    memory: int
    here: int  # how many this host has
    needed: int | None  # None if even the largest count is too few
    layers: int | None  # of a GGUF model, on one card


@click.command()
@click.argument("model")
@click.option("--dtype", help="The type it is loaded in, such as float16 or int4. For GGUF, the KV cache's.")
@click.option("--context", metavar="TOKENS", help="The longest sequence.  [default: the model's, up to 4096]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@click.pass_obj
def estimate(celery: Any, model: str, dtype: str | None, context: Any, as_json: bool) -> None:
    """Estimate a model's memory without loading it.

    MODEL is a file, a folder, a Hugging Face repository, or the name of one of the app's models.
    """
    declared, variant = _declared(celery.app, model)
    settings = read_settings(celery.app)
    if declared and declared.traits.estimate:
        if dtype or context:
            raise click.UsageError(
                f"{declared.name} is sized as it is declared. For --dtype or --context, give its path or "
                "repository."
            )
        _print_total(declared, settings, as_json)
        return
    source = declared.files_of(variant) if declared else model
    result = sizing.estimate(source, dtype=dtype, context=context)
    cards = _cards(result, settings)
    if as_json:
        names = ("kind", "dtype", "parameters", "context", "total", "weights", "parts")
        fields = {name: getattr(result, name) for name in names}
        click.echo(json.dumps({"source": source, **fields, "cards": cards}, indent=2))
        return
    tokens = f", {result.context:,} tokens" if result.context else ""
    click.echo(f"{source}: {result.kind}, {_count(result.parameters)} parameters, {result.dtype}{tokens}\n")
    parts = {**result.parts, "total": result.total}
    _print([(name, f"{format_size(size):>9}") for name, size in parts.items()])
    _print_cards(cards, len(result.layers))


def _declared(app: Any, given: str) -> tuple[GpuModel[Any] | None, str]:
    """The model and variant of that name. One that can't be sized gives way to a path or a repository."""
    app.loader.import_default_modules()
    if not (model := find_model(given)):
        return None, ""
    if model.files or model.traits.estimate:
        return model, resolve_model(given).partition(":")[2]
    if "/" in given or os.path.exists(given):
        return None, ""
    fix = "Give" if model.traits.server else "Add files= to its @gpu_model, or give"
    raise SizingError(
        f"The model {model.name!r} is not sized from its weights. {fix} their path or repository here."
    )


def _print_total(model: GpuModel[Any], settings: Settings, as_json: bool) -> None:
    """A server or a Hugging Face helper works its own figure out, from its declaration."""
    total = model.estimate() or 0
    cards = _cards(sizing.Estimate("other", {WEIGHTS: total}, "", 0), settings)  # split evenly, as workers do
    if as_json:
        click.echo(json.dumps({"source": model.name, "total": total, "cards": cards}, indent=2))
    else:
        click.echo(f"{model.name}: {format_size(total)}, as declared")
        _print_cards(cards, 0)


def _print_cards(cards: list[Fit], layers: int) -> None:
    click.echo("\nWith a CUDA context and headroom on each GPU:")
    _print([(_name(card), _verdict(card, layers)) for card in cards])


def _cards(result: sizing.Estimate, settings: Settings) -> list[Fit]:
    return _own_cards(result, settings) + [
        _fit(result, f"{size} GiB", size * GIB, size * GIB - HEADROOM - CONTEXT) for size in COMMON_CARDS
    ]


def _own_cards(result: sizing.Estimate, settings: Settings) -> list[Fit]:
    try:
        devices = discover(settings.devices, lanes_named=False)
    except DeviceError as error:
        click.echo(f"This host's GPUs are left out: {error}", err=True)
        return []
    budget = settings.vram_budget
    alike = Counter(
        (each.name, each.total, (budget.of(each.total) if budget else each.default_budget) - each.context)
        for each in devices
        if each.is_gpu
    )
    return [_fit(result, *card, here=count) for card, count in alike.items()]


def _fit(result: sizing.Estimate, name: str, memory: int, room: int, here: int = 0) -> Fit:
    needed = next((count for count in _COUNTS if result.per_device(count) <= room), None)
    layers = result.layers_that_fit(room) if result.layers else None
    return {"name": name, "memory": memory, "here": here, "needed": needed, "layers": layers}


def _name(card: Fit) -> str:
    if not card["here"]:
        return card["name"]
    return f"{card['name']}, {format_size(card['memory'])} (this host has {card['here']})"


def _verdict(card: Fit, layers: int) -> str:
    if card["needed"] == 1:
        return "fits"
    text = f"needs {card['needed']} GPUs" if card["needed"] else "does not fit"
    return f"{text}; one holds {card['layers']} of {layers} layers" if card["layers"] else text


def _count(number: int) -> str:
    for unit, name in ((10**9, "B"), (10**6, "M")):
        if number >= unit:
            return f"{round(number / unit, 1):g}{name}"
    return f"{number:,}"


def _print(rows: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        click.echo(f"  {name:<{width}}  {text}")
