"""Reading a trace: a CSV file with one row per task."""

import csv
import io
import math
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..core.lanes import Lanes
from ..errors import ConfigurationError, suggest
from ..scheduling import ModelSpec
from ..units import parse_duration, parse_size
from .dates import is_date, read_dates
from .replay import Request, SimulatedModel

REQUIRED = ("at_s", "model", "run_s")
OPTIONAL = ("lane", "vram", "load_s", "upload_s")
MAX_TASKS = 1_000_000
HEADER_WITHIN = 20  # rows

_COLUMNS = {name.replace("_", ""): name for name in (*REQUIRED, *OPTIONAL)}
_DAY_NUMBERS = (40_000, 60_000)  # as spreadsheets count the days from 2009 to 2064
_TIMES = ("at_s", "run_s", "load_s", "upload_s")
_DECIMAL_COMMA = re.compile(r"\d+,(\d{1,2}|\d{4,})|(0|\d{4,}|\d+(\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"\d+\.(\d{1,2}|\d{4,})|(0|\d{4,}|\d+(,\d{3})+)\.\d+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,. '\u2019]\d{3})+([.,]\d+)?")


@dataclass(frozen=True)
class Trace:
    requests: list[Request]  # in order of arrival, the first at 0 s
    models: list[SimulatedModel]
    warning: str = field(default="", compare=False)


@dataclass(frozen=True)
class Given:
    """A figure for each model, from the command line: for some by name, and for all the rest."""

    named: dict[str, float]
    rest: float | None = None


_NONE = Given({})


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]

    def read[T](self, column: str, parse: Callable[[str, str], T]) -> T:
        where = f"{column} on line {self.line}"
        if not self.cells.get(column):
            raise ConfigurationError(f"{where} is empty. Fill it in, or remove the row.")
        return parse(self.cells[column], where)


def read_trace(text: str, lanes: Lanes, vram: Given, load: Given, upload: Given = _NONE) -> Trace:
    rows = list(_rows(text))
    if not rows:
        raise ConfigurationError("The trace has a header but no tasks. Add one row per task.")
    seconds = _seconds_reader(rows)
    if is_date(rows[0].cells.get("at_s", "")):
        arrivals = read_dates([row.read("at_s", lambda cell, where: (cell, where)) for row in rows])
    else:
        arrivals = [row.read("at_s", seconds) for row in rows]
    names: set[str] = set()
    spellings: dict[str, str] = {}
    sizes: defaultdict[str, list[float]] = defaultdict(list)
    loads: defaultdict[str, list[float]] = defaultdict(list)
    uploads: defaultdict[str, list[float]] = defaultdict(list)
    tasks = []
    for at, row in zip(arrivals, rows, strict=True):
        name = row.read("model", lambda cell, where: _model(cell, where, spellings))
        names.add(name)
        lane = row.cells.get("lane", "").lower() or lanes.default
        if lane not in lanes:
            raise ConfigurationError(
                f"lane on line {row.line} is {lane!r}, which is not a lane. {suggest(lane, lanes)} "
                "Name your own lanes with --lanes."
            )
        tasks.append((at, name, lane, row.read("run_s", seconds)))
        if row.cells.get("vram"):
            sizes[name].append(row.read("vram", parse_size))
        for column, times in (("load_s", loads), ("upload_s", uploads)):
            if row.cells.get(column):
                times[name].append(row.read(column, seconds))
    for flag, given in (("--vram", vram), ("--load-time", load), ("--upload-time", upload)):
        for name in given.named.keys() - names:
            raise ConfigurationError(
                f"{flag} names {name!r}, which is not in the trace. {suggest(name, names)}"
            )
    models = []
    for name in sorted(names):
        size = vram.named.get(name, max(sizes[name], default=vram.rest))
        took, from_ram = (
            given.named.get(name, statistics.fmean(times[name]) if times[name] else given.rest)
            for given, times in ((load, loads), (upload, uploads))
        )
        if size is None:
            raise ConfigurationError(
                f"The size of {name!r} is unknown. Add a vram column, or pass --vram 8GB."
            )
        if took is None:
            raise ConfigurationError(
                f"The load time of {name!r} is unknown. Add a load_s column, or pass --load-time 20s."
            )
        if from_ram is not None and from_ram > took:
            raise ConfigurationError(
                f"The upload time of {name!r} is longer than its load time, which includes it."
            )
        models.append(SimulatedModel(ModelSpec(name, int(size)), took, from_ram))
    first, last = min(arrivals), max(arrivals)
    requests = [Request(at - first, name, lane, run) for at, name, lane, run in sorted(tasks)]
    return Trace(requests, models, _doubt(first, last))


def _doubt(first: float, last: float) -> str:
    if not _DAY_NUMBERS[0] <= first < last <= _DAY_NUMBERS[1]:
        return ""
    return (
        f"at_s runs from {first:.10g} to {last:.10g}, and is read as seconds. If those are a spreadsheet's "
        "day numbers, these waits are far too long: format the column as 2027-01-31 09:30:00, and save again."
    )


def _model(cell: str, where: str, spellings: dict[str, str]) -> str:
    """A stray mark would make a second model of one, and add loads that never happen."""
    name = unicodedata.normalize("NFKC", cell).lower()
    if not name.isprintable():
        raise ConfigurationError(f"{where} is {cell!r}, which has a control character. Remove it.")
    if (first := spellings.setdefault(re.sub(r"^\W+|\W+$", "", name), name)) != name:
        raise ConfigurationError(f"{where} is {cell!r}, but an earlier row has {first!r}. Spell them alike.")
    return name


def _column(cell: str) -> str:
    """A heading's proper name, however it is spaced or capitalised."""
    letters = re.sub(r"[\W_]+", "", cell.lower())
    return _COLUMNS.get(letters, letters)


def _rows(text: str) -> Iterator[_Row]:
    """The rows under the header, whichever separator makes one."""
    missing = list(REQUIRED)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            for _, cells in zip(range(HEADER_WITHIN), filter(any, reader), strict=False):
                header = [_column(cell) for cell in cells]
                missing = min(missing, [name for name in REQUIRED if name not in header], key=len)
                if not missing:
                    yield from _body(((reader.line_num, cells) for cells in reader), header)
                    return
        except csv.Error as error:
            raise ConfigurationError(
                f"Line {reader.line_num} is not CSV ({error}). Save it as CSV."
            ) from None
    raise ConfigurationError(
        f"The trace has no column named {' or '.join(missing)}. Its header needs {', '.join(REQUIRED)}, "
        f"and may have {', '.join(OPTIONAL)}."
    )


def _body(lines: Iterator[tuple[int, list[str]]], header: list[str]) -> Iterator[_Row]:
    for name in (*REQUIRED, *OPTIONAL):
        if header.count(name) > 1:
            raise ConfigurationError(f"The trace has two columns named {name}. Remove one.")
    for count, (line, raw) in enumerate(lines):
        cells = [cell.strip() for cell in raw]
        if not any(cells) or cells[0].startswith("# ") or [_column(cell) for cell in cells] == header:
            continue
        if count >= MAX_TASKS:
            raise ConfigurationError(f"The trace has over {MAX_TASKS:,} rows. Simulate a part of it.")
        if any(cells[len(header) :]):
            raise ConfigurationError(
                f"Line {line} has {len(cells)} values, but the header has {len(header)}. "
                "Put quotes around a value that holds the separator."
            )
        yield _Row(line, dict(zip(header, cells, strict=False)))


def _seconds_reader(rows: list[_Row]) -> Callable[[str, str], float]:
    """Reads times with the decimal mark that this file uses."""
    cells = [row.cells.get(column, "") for row in rows for column in _TIMES]
    comma = any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells)
    point = any(_DECIMAL_POINT.fullmatch(cell) for cell in cells)

    def seconds(cell: str, where: str) -> float:
        number = " ".join(cell.split())
        if _THOUSANDS.fullmatch(number):
            if comma == point and re.fullmatch(r"\d+(,\d{3})" if not comma else r"\d+[.,]\d{3}", number):
                raise ConfigurationError(
                    f"{where} is {cell!r}, where the mark could be for decimals or for thousands. "
                    "Write every time with a point for decimals and no separators."
                )
            number = re.sub(r"[ '\u2019]", "", number)
            if comma != point:
                number = number.replace("." if comma else ",", "")
        try:
            value = float(number.replace(",", "."))
        except ValueError:
            return parse_duration(cell, where)
        return parse_duration(value if math.isfinite(value) else cell, where)

    return seconds
