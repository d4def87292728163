"""What the commands share: options, and laying out text that can't steer the terminal."""

import contextlib
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import click
lazy from rich.cells import cell_len

from ..broker import Admin, open_admin
from ..client.plugin import Plugin, plugin_for
from ..errors import ConfigurationError
from ..units import format_duration, parse_duration

NO_WORKERS = "No GPU worker is running."
_GAP = "  "
_IN_FIGURE = re.compile(r"(?<=\d) (?=([KMG]iB|ms|min|[Bshd])\b)|(?<=GPU) (?=\d)")  # no break there
_NARROWEST = 30  # for a last column; with less room, it gets lines of its own


class Seconds(click.ParamType):  # type: ignore[type-arg]
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds = parse_duration(value, "It")
        except ConfigurationError as error:
            self.fail(str(error), param, ctx)
        if not 0 < seconds <= 86400 * 365:
            self.fail(f"It is {value!r}. Give a time above zero and within a year.", param, ctx)
        return seconds


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", "-t", type=Seconds(), default=2.0, help="How long to wait for workers to answer (2s)."
)


def current_plugin() -> Plugin:
    return plugin_for(click.get_current_context().obj.app)


def current_store() -> Admin:
    """One for the whole command."""
    context, plugin = click.get_current_context(), current_plugin()
    if __name__ not in context.meta:
        context.meta[__name__] = context.with_resource(
            contextlib.closing(open_admin(plugin.app, plugin.settings))
        )
    admin: Admin = context.meta[__name__]
    return admin


def printable(text: str) -> str:
    """Control characters spelt out, so that a task's text can't steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_json(value: object) -> None:
    """Indenting is many times slower, so it is only for people."""
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None, default=repr))


def show(lines: Iterable[str], *, err: bool = False) -> None:
    color = False if click.get_current_context().obj.no_color else None
    click.echo("\n".join(lines), color=color, err=err)


def seconds(value: float | None) -> str:
    return "-" if value is None else format_duration(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class Cell(NamedTuple):
    text: str
    style: str = ""  # bold, dim or a colour


def paint(text: str, style: str = "") -> str:
    if not style or not text:
        return printable(text)
    options: dict[str, Any] = {style: True} if style in ("bold", "dim") else {"fg": style}
    return click.style(printable(text), **options)


def width() -> int:
    """Output to a pipe is not wrapped, so that grep finds whole sentences."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _wrap(text: str, room: int) -> list[str]:
    lines = []
    for line in map(printable, text.split("\n")):
        if len(line) <= room:
            lines.append(line)
        else:
            parts = textwrap.wrap(_IN_FIGURE.sub("\0", line), max(room, 10), break_on_hyphens=False)
            lines += [part.replace("\0", " ") for part in parts]
    return lines


def paragraph(text: str, style: str = "", indent: int = 0) -> list[str]:
    return [" " * indent + paint(line, style) for line in _wrap(text, width() - indent)]


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    return cell_len(text)


def table(
    rows: Sequence[Sequence[str | Cell]],
    header: Sequence[str] = (),
    *,
    right: Sequence[int] = (),
    indent: int = 0,
) -> list[str]:
    """The last column wraps. Not rich's table, which takes seconds for a thousand rows."""
    given = [[Cell(title, "bold") for title in header], *rows] if header else rows
    grid = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in given]
    sizes = [[_cells(printable(cell.text)) for cell in row[:-1]] for row in grid]
    widths = [max(column) for column in zip(*sizes, strict=True)]
    start, screen = indent + sum(widths) + len(_GAP) * len(widths), width()
    lines = []
    for row, own in zip(grid, sizes, strict=True):
        line = " " * indent
        for index, (cell, size) in enumerate(zip(row, own, strict=False)):
            text, padding = paint(*cell), " " * (widths[index] - size)
            line += (padding + text if index in right else text + padding) + _GAP
        last = row[-1]
        if screen - start >= min(_NARROWEST, len(last.text)):
            first, *rest = _wrap(last.text, screen - start) or [""]
            lines += [(line + paint(first, last.style)).rstrip()]
            lines += [" " * start + paint(part, last.style) for part in rest]
        else:
            lines += [line.rstrip(), *(paragraph(*last, indent + 4) if last.text else ())]
    return lines
