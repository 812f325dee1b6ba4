"""Read a column of dates as days since 1970. The order of day and month is never guessed."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Literal

import numpy as np

from jaxcalib.loop.series import Axis, AxisKind
from jaxcalib.tables.numerals import is_missing

DateOrder = Literal["dmy", "mdy", "ymd"]

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_CLOCK = r"""(?P<hour>\d\d?) : (?P<minute>[0-5]\d) (?: : (?P<second>[0-5]\d (?:[.,]\d+)?) )?
             [ ]? (?P<half>[ap]m)? [ ]? (?P<zone> z | utc | gmt | [+-]\d\d (?: :?\d\d )? )?"""
_NAME = rf"(?:{'|'.join(month[:3] for month in _MONTHS)})[a-z]*"
_DAY = rf"""(?P<day> \d{{1,4}} (?P<mark>[-/.]) \d\d? (?P=mark) \d{{1,4}}
                   | \d{{1,4}} [-/. ]* {_NAME} [-/., ]* \d{{1,4}}
                   | {_NAME} [-/. ]+ \d\d? [-/., ]+ \d{{2,4}}
                   | \d{{4}} - (?: 0[1-9] | 1[0-2] ) )"""
_DATE = re.compile(rf"'?{_DAY} (?: (?: t | _ | ,?[ ]+ ) {_CLOCK} )?", re.VERBOSE | re.IGNORECASE)
_TIME_OF_DAY = re.compile(_CLOCK, re.VERBOSE | re.IGNORECASE)
# A number such as 20200131.
_COMPACT = re.compile(r"((?:18|19|20|21)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
# POSIX reads a year of two digits from this one on as of the last century.
_PIVOT = 69
_EPOCH = date(1970, 1, 1).toordinal()


class DateError(ValueError):
    """The cell at the index `row` is no date, or may be either of two."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def is_date(cell: str) -> bool:
    """Whether the cell has the form of a date, with or without a time of day."""
    return bool(_DATE.fullmatch(cell))


def is_time_of_day(cell: str) -> bool:
    """Whether the cell has the form of `14:30` or `2:30:00 PM`."""
    return bool(_TIME_OF_DAY.fullmatch(cell))


def with_dashes(cells: Sequence[str]) -> Sequence[str]:
    """The cells with `20200131` as `2020-01-31`, if they all have that form."""
    if all(_COMPACT.fullmatch(cell) or is_missing(cell) for cell in cells):
        return [_COMPACT.sub(r"\1-\2-\3", cell) for cell in cells]
    return cells


def _day(text: str, order: str) -> float:
    """The day that the text names if its parts are in this `order`, or else NaN."""
    parts = re.findall(r"\d+|[a-z]+", text.lower())
    if len(parts) == 2:
        parts.append("1")
    # A year of four digits and a month's name show their own places.
    if len(parts[0]) == 4 and parts[0].isdecimal():
        order = "ymd"
    elif parts[0].isalpha():
        order = "mdy"
    elif parts[1].isalpha() and (order != "ymd" or len(parts[2]) == 4):
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    named = [index for index, name in enumerate(_MONTHS, 1) if name.startswith(month)]
    try:
        century = {4: 0, 2: 1900 if int(year) >= _PIVOT else 2000}[len(year)]
        when = date(century + int(year), named[0] if named else int(month), int(day))
    except KeyError, ValueError:
        return np.nan
    return when.toordinal() - _EPOCH


def _days(texts: list[str], order: DateOrder | None) -> np.ndarray:
    """The days, in the one order that the column allows. An empty text gives NaN."""
    distinct = set(texts) - {""}
    orders = [order] if order else ["dmy", "mdy"]
    if not order and any(re.fullmatch(r"\d\d-\d\d-\d\d", text) for text in distinct):
        orders.append("ymd")
    readings = []
    for each in orders:
        days = {text: _day(text, each) for text in distinct} | {"": np.inf}
        readings.append(np.array([days[text] for text in texts]))
    possible = [days for days in readings if not np.isnan(days).any()]
    if not possible:
        row = int(max(np.isnan(days).argmax() for days in readings))
        raise DateError(row, f"{texts[row]!r} is no date in the order of the others. Correct it")
    # Wherever dates are written with points, the day comes first.
    differing = np.flatnonzero(np.any([days != possible[0] for days in possible], axis=0))
    if len(differing) and "." not in texts[differing[0]]:
        raise DateError(
            int(differing[0]),
            f"{texts[differing[0]]!r} may have its day or its month first, and no other row shows "
            'which. Set date_order = "dmy" or "mdy", or write dates as 2020-01-31',
        )
    return np.where(np.isinf(possible[0]), np.nan, possible[0])


def _clock(row: int, found: re.Match[str]) -> tuple[float, float]:
    """The seconds since midnight, and those by which the time zone is ahead; NaN without one."""
    if not found["hour"]:
        return 0.0, np.nan
    hour, half, zone = int(found["hour"]), (found["half"] or "").lower(), found["zone"]
    second = float((found["second"] or "0").replace(",", "."))
    seconds = 3600 * (hour % 12 + 12 * (half == "pm") if half else hour)
    seconds += 60 * int(found["minute"]) + second  # type: ignore[assignment]
    if seconds > 86400 or (half and hour > 12):
        raise DateError(row, f"{found[0]!r} has no valid time of day. Correct it")
    if not zone or zone.isalpha():
        return seconds, 0.0 if zone else np.nan
    digits = zone[1:].replace(":", "")
    return seconds, int(f"{zone[0]}1") * (3600 * int(digits[:2]) + 60 * int(digits[2:] or 0))


def read_dates(cells: Sequence[str], order: DateOrder | None = None) -> Axis:
    """The dates in a column, in UTC if they state a time zone. A blank cell gives NaN."""
    matches = [_DATE.fullmatch(cell) for cell in cells]
    for row, (cell, found) in enumerate(zip(cells, matches, strict=True)):
        if not (found or is_missing(cell)):
            raise DateError(row, f"{cell!r:.40} is not a date. Write it as in 2020-01-31 14:30")
    days = _days([found["day"] if found else "" for found in matches], order)
    clocks = (_clock(row, found) if found else (0.0, np.nan) for row, found in enumerate(matches))
    seconds, zones = np.array(list(clocks)).reshape(-1, 2).T
    kind: AxisKind = "dates" if np.isnan(zones).all() else "UTC"
    if np.nan_to_num(zones).any():
        kind = "zoned dates"
        if len(rows := np.flatnonzero(np.isnan(zones) & ~np.isnan(days))):
            raise DateError(int(rows[0]), "it has no time zone, and other rows have. Add it")
    return Axis(days + (seconds - np.nan_to_num(zones)) / 86400, kind)
