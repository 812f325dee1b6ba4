"""A table whose columns are read by name, and the record of what was read from it."""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from jaxcalib._util.text import listed, suggestion
from jaxcalib.loop.series import Axis
from jaxcalib.tables.dates import DateError, is_date, is_time_of_day, read_dates, with_dashes
from jaxcalib.tables.headings import are_units, heading, match, units_differ
from jaxcalib.tables.numerals import (
    DecimalMarks,
    has_limits,
    is_failure,
    is_missing,
    is_undetected,
    parse,
    parse_floats,
    split_limit,
)
from jaxcalib.tables.rows import Body
from jaxcalib.tables.screening import find_summary_row, suspected_codes

# Codes match to this relative tolerance, since they may have been stored in single precision.
_CODE_RTOL = 1e-7
# This many rows show whether a column holds dates.
_SAMPLE_ROWS = 20


class Reading(NamedTuple):
    """What was read from one table. Every command reports this.

    Attributes:
        role: As in `Request`.
        columns: The heading of the column that was read for each of the study's names.
        other_columns: The headings of the columns that were not read.
        left_out: The file's numbers for the rows that were not used, by reason.
        notes: How it was joined, how many runs failed, and the like.
    """

    role: str
    file: str
    sheet: str | None
    rows_used: int
    columns: dict[str, str]
    other_columns: list[str]
    left_out: dict[str, list[int]]
    notes: list[str]

    @property
    def rows_left_out(self) -> int:
        """How many rows were not used, not counting empty ones and the header."""
        return sum(map(len, self.left_out.values()))

    @property
    def sentence(self) -> str:
        """The record as plain text."""
        place = f"{self.file}, sheet {self.sheet!r}" if self.sheet else self.file
        counts = f"{self.rows_used:,} row(s) used, {self.rows_left_out:,} left out"
        if reasons := [f"row {listed(rows)}: {why}" for why, rows in self.left_out.items()]:
            counts += f" ({'; '.join(reasons)})"
        columns = [
            repr(cell) if cell == name else f"{cell!r} as {name}"
            for name, cell in self.columns.items()
        ]
        parts = [counts, f"columns {listed(columns) or 'none'}"]
        if self.other_columns:
            parts.append(f"not read: {listed(list(map(repr, self.other_columns)))}")
        return f"Read {place} ({self.role}): {'; '.join(parts + self.notes)}."

    @property
    def figures(self) -> dict[str, Any]:
        """The record for `--json`."""
        left_out = [{"reason": why, "rows": rows} for why, rows in self.left_out.items()]
        return self._asdict() | {"rows_left_out": self.rows_left_out, "left_out": left_out}


class Table:
    """Columns of text under their headings. Methods see only the rows in use, in their order.

    Attributes:
        columns: The cells of every row of data, whether in use or not.
        row_numbers: The file's number for each of those rows.
        rows: The indices of the rows in use. Leaving out rows and joining tables change it.
        matches: The columns that each of the study's names could refer to.
        used: The column that was read for each name so far.
    """

    def __init__(self, body: Body) -> None:
        self.grid, self.request, self.label = body.grid, body.request, body.grid.label
        self.header, self.left_out = body.header, body.left_out
        headings = [heading(cell) for cell in self.header]
        self.names = {parsed.name for parsed in headings}
        self.units = [a.unit or b for a, b in zip(headings, body.units, strict=True)]
        transposed = zip(*(row.cells for row in body.rows), strict=True)
        self.columns: list[Sequence[str]] = list(transposed) or [()] * len(self.header)
        self.row_numbers = np.array([row.number for row in body.rows], int)
        self.rows = np.arange(len(body.rows))
        self.notes: list[str] = []
        self.used: dict[str, int] = {}
        # For each column `<name>_unit` the name, and for a column `unit` an empty string.
        self._unit_columns = {
            index: unit_column[1].strip()
            for index, parsed in enumerate(headings)
            if (unit_column := re.fullmatch("(.* |)units?", parsed.loose))
        }
        self._decimal_marks = DecimalMarks(self.columns, self.grid.separator, self.request.decimal)
        self.look_for(self.request.names)
        self._refuse_summary(body.data_columns)

    def __len__(self) -> int:
        return len(self.rows)

    def look_for(self, names: Iterable[str]) -> None:
        """Match the headings with these names, in place of any earlier ones."""
        self.matches = match(self.header, set(names))
        self._name_of_column: dict[int, str] = {}

    def has(self, name: str) -> bool:
        """Whether there is a column of this name."""
        return name in self.matches

    def lacks(self, name: str) -> ValueError:
        """The error to raise for a column that is absent."""
        advice = suggestion(name, filter(None, self.header))
        return ValueError(f"{self.label} has no column {name!r}; {advice}")

    def index(self, name: str) -> int:
        """The index of this name's column. Names and columns must pair one to one."""
        if not self.has(name):
            raise self.lacks(name)
        index, *others = self.matches[name]
        if others:
            raise ValueError(
                f"{self.label} has several columns for {name!r}: {self.header[index]!r} and "
                f"{self.header[others[0]]!r}. Rename all but one."
            )
        if (other_name := self._name_of_column.setdefault(index, name)) != name:
            raise ValueError(
                f"{self.label}: column {self.header[index]!r} could be {name!r} or {other_name!r}. "
                "Spell it as the study does."
            )
        return index

    def where(self, row: int | np.integer, name: str | None = None) -> str:
        """The place of a row or a cell, for a message."""
        place = f"{self.label}, row {self.row_numbers[self.rows[row]]}"
        return f"{place}, column {self.header[self.index(name)]!r}" if name else place

    def unit(self, name: str) -> str:
        """The unit in the column's heading, in a row of units, or in a column of units."""
        index = self.index(name)
        units = sorted(self._units_by_row(index))
        if others := [unit for unit in units if units_differ(unit, units[0])]:
            raise ValueError(
                f"{self.label} has {name!r} in both {units[0]!r} and {others[0]!r}. Units are not "
                "converted: convert its rows to one unit."
            )
        return self.units[index] or (units[0] if units else "")

    def _units_by_row(self, index: int) -> set[str]:
        """The units in a column `<name>_unit`, or in a column `unit` right after this one."""
        name = heading(self.header[index]).loose
        for position, subject in self._unit_columns.items():
            units = set(self.cells_at(position)) - {""}
            if subject == name or (not subject and position == index + 1 and are_units(units)):
                return units
        return set()

    def cells(self, name: str) -> list[str]:
        """The column's text. This records the column as read."""
        self.used[name] = self.index(name)
        return self.cells_at(self.used[name])

    def cells_at(self, index: int) -> list[str]:
        """The text of the column at this index."""
        column = self.columns[index]
        return [column[row] for row in self.rows.tolist()]

    def axis(self, name: str) -> Axis:
        """The column's numbers or dates. A date goes with a time of day in the next column."""
        index, cells = self.index(name), with_dashes(self.cells(name))
        if self._holds(index, is_time_of_day) and self._holds(index - 1, is_date):
            index -= 1
            cells = self.cells_at(index)
            self.used[f"the date of {name}"] = index
        elif not any(map(is_date, cells[:_SAMPLE_ROWS])):
            return Axis(self.numbers(name))
        if self._holds(index + 1, is_time_of_day) and ":" not in "".join(cells):
            self.used[f"the time of {name}"] = index + 1
            pairs = zip(cells, self.cells_at(index + 1), strict=True)
            cells = [f"{day} {clock or '(no time)'}" if day else clock for day, clock in pairs]
        try:
            return read_dates(cells, self.request.date_order)
        except DateError as error:
            raise ValueError(f"{self.where(error.row, name)}: {error}.") from None

    def _holds(self, index: int, test: Callable[[str], bool]) -> bool:
        """Whether there is a column at this index, one of whose first cells passes the test."""
        return 0 <= index < len(self.columns) and any(map(test, self.columns[index][:_SAMPLE_ROWS]))

    def only(self, rows: np.ndarray) -> Table:
        """A view of some of the rows in use, which shares this table's record of what was read."""
        view = copy(self)
        view.rows = self.rows[rows]
        return view

    def _level_indices(self, name: str) -> np.ndarray:
        levels, cells = self.request.levels[name], self.cells(name)
        indices = {level.casefold(): float(index) for index, level in enumerate(levels)}
        for row, cell in enumerate(cells):
            if cell.casefold() not in indices and not is_missing(cell):
                raise ValueError(
                    f"{self.where(row, name)}: {cell!r:.40} is no level of {name!r}; "
                    f"{suggestion(cell, levels)}"
                )
        return np.array([indices.get(cell.casefold(), np.nan) for cell in cells])

    def sides(self, name: str) -> np.ndarray:
        """For each cell, 0; or for a limit such as `<0.01`, the side on which the value lies."""
        if not has_limits(cells := self.cells(name)):
            return np.zeros(len(cells), int)
        return np.array([split_limit(cell)[0] for cell in cells], int)

    def numbers(self, name: str, failures: bool = False, limits: bool = False) -> np.ndarray:
        """The column's values, NaN where missing. With `failures`, words like `failed` are NaN.

        With `limits`, a cell such as `<0.01` gives its limit.
        """
        if name in self.request.levels:
            return self._level_indices(name)
        cells = self.cells(name)
        if limits and has_limits(cells):
            declared = self.request.missing or ()
            cells = [cell if cell in declared else split_limit(cell)[1] for cell in cells]
        if units_differ(heading(name).unit, self.unit(name)):
            raise ValueError(
                f"{self.label} has {name!r} in {self.unit(name)!r}. Units are not converted: "
                "convert the column, or if the unit is the same, spell it alike."
            )
        codes, decimal = self.request.missing or (), self._decimal_marks.for_column(cells)
        word_codes = {code.casefold() for code in codes if isinstance(code, str)}
        values = parse_floats(cells) if decimal == "." and not word_codes else None
        if values is None:
            values = np.full(len(cells), np.nan)
            for row, cell in enumerate(cells):
                try:
                    if cell.casefold() not in word_codes:
                        values[row] = parse(cell, decimal)
                except ValueError as error:
                    if limits and is_undetected(cell):
                        raise ValueError(
                            f"{self.where(row, name)}: {cell!r:.40} does not say what the "
                            "detection limit is. Write it as a number, as in <0.01."
                        ) from None
                    if not (failures and is_failure(cell)):
                        raise ValueError(f"{self.where(row, name)}: {error}.") from None
        coded = _is_among(values, [code for code in codes if not isinstance(code, str)])
        return np.where(coded & ~self._in_range(name, values), np.nan, values)

    def _in_range(self, name: str, values: np.ndarray) -> np.ndarray:
        """Where the values are in an input's range, and so are never taken for codes."""
        low, high = self.request.ranges.get(name, (np.inf, -np.inf))
        return (low <= values) & (values <= high)

    def _refuse_summary(self, data_columns: list[int]) -> None:
        totals = {number for number, column in self.grid.totals if column in data_columns}
        numbers = sorted(totals.intersection(self.row_numbers.tolist()))
        # A probe or a level may well be called `mean` or `total`.
        names = [*self.request.labels, *self.request.levels]
        named = {index for name in names for index in self.matches.get(name, ())}
        columns = [[""] * len(c) if i in named else c for i, c in enumerate(self.columns)]
        if (row := find_summary_row(columns, data_columns)) is not None:
            numbers.append(self.row_numbers[row])
        if numbers:
            raise ValueError(
                f"{self.label}, row {min(numbers)} sums up the others. Delete it; or if it is "
                "data, give it a label like theirs and plain values."
            )

    def refuse_codes(self, name: str, values: np.ndarray, context: np.ndarray) -> None:
        """Refuse a value that looks like a code for a missing one, unless it is declared as data.

        `values` are the column's, followed by any earlier results of that name for comparison.
        """
        request, column = self.request, values[: len(self)]
        if request.missing is not None and len(request.missing) == 0:
            return
        is_data = self._in_range(name, column) | _is_among(column, request.not_missing)
        for code in suspected_codes(values, context):
            if len(rows := np.flatnonzero((column == code) & ~is_data)):
                codes = ", ".join(map(repr, [*(request.missing or ()), code]))
                raise ValueError(
                    f"{self.where(rows[0], name)}: {code:.10g} looks like a code for a missing "
                    f"value, in {len(rows):,} row(s). If it is one, set missing = [{codes}] in "
                    f"{request.section}; if it is data, set not_missing = [{code!r}], or "
                    "missing = [] if the table has no codes."
                )

    def refuse_lookalike(self, name: str, values: np.ndarray) -> None:
        """Refuse a column `T` for the input `t`, if none of its values is in that input's range."""
        spelling = heading(self.header[self.index(name)]).name
        inexact = spelling != heading(name).name and name in self.request.ranges
        if inexact and len(values) and not self._in_range(name, values).any():
            raise ValueError(
                f"{self.label} has no column {name!r}. {spelling!r} is spelt otherwise and lies "
                f"outside the range of {name!r}; if it is meant, spell it as the study does."
            )

    def refuse_merged(self, name: str, values: np.ndarray) -> None:
        """Refuse a result in a merged cell, which would count once for each row that it spans."""
        index, numbers = self.index(name), self.row_numbers[self.rows]
        for top, bottom, columns in self.grid.merged:
            if index not in columns:
                continue
            first_copy = top + 1 if index == columns.start else top
            copies = (first_copy <= numbers) & (numbers <= bottom) & ~np.isnan(values)
            if len(rows := np.flatnonzero(copies)):
                raise ValueError(
                    f"{self.where(rows[0], name)} is part of a merged cell, so its value may be of "
                    "one cell or of several. Unmerge it, and fill in the cells that it is of."
                )

    def leave_out(self, unused: np.ndarray, reason: str) -> None:
        """Stop using the rows where `unused` is true, and record the reason."""
        if unused.any():
            numbers = self.row_numbers[self.rows[unused]].tolist()
            self.left_out.setdefault(reason, []).extend(numbers)
            self.rows = self.rows[~unused]

    @property
    def reading(self) -> Reading:
        """The record of what has been read so far."""
        hidden = self.grid.hidden_rows.intersection(self.row_numbers[self.rows].tolist())
        read = set(self.used.values())
        return Reading(
            role=self.request.role,
            file=self.grid.file,
            sheet=self.grid.sheet,
            rows_used=len(self),
            columns={name: self.header[index] for name, index in self.used.items()},
            other_columns=[cell for i, cell in enumerate(self.header) if cell and i not in read],
            left_out={reason: sorted(rows) for reason, rows in self.left_out.items()},
            notes=self.notes + ([f"{len(hidden):,} of the rows used are hidden"] if hidden else []),
        )


@np.errstate(over="ignore")
def _is_among(values: np.ndarray, codes: Iterable[float]) -> np.ndarray:
    among = np.zeros(len(values), bool)
    for code in codes:
        among |= np.abs(values - code) <= _CODE_RTOL * abs(code)
    return among
