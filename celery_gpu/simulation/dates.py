"""Reading a column of dates, as programs and spreadsheets write them."""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from ..errors import ConfigurationError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}}, )?(\d{{1,4}}|{_NAME})[-/. 年]+(\d{{1,2}}|{_NAME})[-/., 月]+(\d{{1,4}})[.日]?"
    r"(?:[t, ]+(?P<hour>\d{1,2})(?P<rest>[:.,\d]*) ?(?P<half>[ap]m)?)?"
    r" ?(?:z|utc|gmt)? ?(?P<offset>[+-][\d:]+)?"
)
# Where each has its year, month and day.
_ORDERS = {"year first": (0, 1, 2), "day first": (2, 1, 0), "month first": (2, 0, 1)}
_FIX = "Write all as 2027-01-31 09:30:00."


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(_tidy(cell)))


def read_dates(cells: Sequence[tuple[str, str]]) -> list[float]:
    """The seconds since the first, from each cell and where it is. The whole column tells day from month."""
    readings: dict[str, list[float]] = {order: [] for order in _ORDERS}
    for cell, where in cells:
        found = _DATE.fullmatch(_tidy(cell))
        for order in list(readings):
            if found and (moment := _moment(found, order)):
                readings[order].append(moment.timestamp())
            else:
                del readings[order]
        if not readings:
            raise ConfigurationError(f"{where} is {cell!r}, which is not a date in the column's form. {_FIX}")
    for (cell, where), *times in zip(cells, *readings.values(), strict=True):
        if len({round(time - each[0]) for time, each in zip(times, readings.values(), strict=True)}) > 1:
            raise ConfigurationError(f"{where} is {cell!r}, which could be {' or '.join(readings)}. {_FIX}")
    times = next(iter(readings.values()))
    return [time - times[0] for time in times]


def _tidy(cell: str) -> str:
    return " ".join(cell.lower().split())


def _moment(found: re.Match[str], order: str) -> datetime | None:
    year, month, day = (found[index + 1] for index in _ORDERS[order])
    # A name settles it: with one, nobody puts a short year first.
    if len(year) not in (2, 4) or (month.isalpha() and len(year) == 2 and order == "year first"):
        return None
    month = str(_MONTHS.index(month[:3]) + 1) if month.isalpha() else month
    hour = found["hour"] or "0"
    if found["half"]:
        hour = str(int(hour) % 12 + 12 * (found["half"] == "pm"))
    date = f"{'20' * (len(year) == 2)}{year}-{month:0>2}-{day:0>2}"
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(f"{date}T{hour:0>2}{found['rest'] or ''}{found['offset'] or ''}")
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None
