"""A table whose columns are read by name, and which keeps account of what was read."""

import re
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from jaxcalib._util.text import suggestion
from jaxcalib.tables import numerals
from jaxcalib.tables.body import Body
from jaxcalib.tables.codes import suspects
from jaxcalib.tables.decimals import Decimals
from jaxcalib.tables.headings import are_units, heading, match, units_differ
from jaxcalib.tables.reading import Reading
from jaxcalib.tables.summaries import find_summary

# A code that was stored in single precision comes back with other late digits.
_SAME_CODE = 1e-7


def _among(values: np.ndarray, codes: Iterable[float]) -> np.ndarray:
    with np.errstate(over="ignore"):
        close = (np.abs(values - code) <= _SAME_CODE * abs(code) for code in codes)
        return reduce(np.logical_or, close, np.zeros(len(values), bool))


class Table:
    """Columns of text under their headings. `rows` are the indices of those in use, in order."""

    def __init__(self, body: Body) -> None:
        self.grid, self.request, self.label = body.grid, body.request, body.grid.label
        self.header, self.left_out = body.header, body.left_out
        self.units = [heading(a).unit or b for a, b in zip(body.header, body.units, strict=True)]
        self.names = {heading(cell).name for cell in self.header}
        cells = zip(*(row.cells for row in body.rows), strict=True)
        self.columns: list[Sequence[str]] = [*cells] or [()] * len(self.header)
        self.row_numbers = np.array([row.number for row in body.rows], int)
        self.rows = np.arange(len(body.rows))
        self.notes: list[str] = []
        self.used: dict[str, int] = {}
        self._unit_columns = {
            index: found[1].strip()
            for index, cell in enumerate(self.header)
            if (found := re.fullmatch("(.* |)units?", heading(cell).loose))
        }
        self._decimals = Decimals(self.columns, self.grid.separator, self.request.decimal)
        self.look_for(self.request.names)
        self._refuse_summary(body.columns)

    def _refuse_summary(self, data: list[int]) -> None:
        totals = {number for number, column in self.grid.totals if column in data}
        numbers = sorted(totals.intersection(self.row_numbers.tolist()))
        if (row := find_summary(self.columns, data)) is not None:
            numbers.append(self.row_numbers[row])
        if numbers:
            raise ValueError(
                f"{self.label}, row {min(numbers)} sums up the others. Delete it; or if it is "
                "data, give it a label like theirs and plain values."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def look_for(self, names: Iterable[str]) -> None:
        """Match the headings with these names, in place of those of the request."""
        self.matches = match(self.header, set(names))
        self._owners: dict[int, str] = {}

    def has(self, name: str) -> bool:
        """Whether there is a column of this name."""
        return name in self.matches

    def lacks(self, name: str) -> ValueError:
        """The error for a column that is not there."""
        mend = suggestion(name, filter(None, self.header))
        return ValueError(f"{self.label} has no column {name!r}; {mend}")

    def index(self, name: str) -> int:
        """The one column of this name."""
        if not self.has(name):
            raise self.lacks(name)
        index, *others = self.matches[name]
        if others:
            headings = " and ".join(repr(self.header[own]) for own in (index, others[0]))
            raise ValueError(
                f"{self.label} has several columns for {name!r}: {headings}. Rename all but one."
            )
        if (owner := self._owners.setdefault(index, name)) != name:
            raise ValueError(
                f"{self.label}: column {self.header[index]!r} could be {name!r} or {owner!r}. "
                "Spell it as the study does."
            )
        return index

    def unit(self, name: str) -> str:
        """The unit in the column's heading, in the row below it, or in a column of units."""
        index = self.index(name)
        units = sorted(self._listed_units(index))
        if others := [own for own in units if units_differ(own, units[0])]:
            raise ValueError(
                f"{self.label} has {name!r} in both {units[0]!r} and {others[0]!r}. Units are not "
                "converted: convert its rows to one unit."
            )
        return self.units[index] or next(iter(units), "")

    def _listed_units(self, index: int) -> set[str]:
        """The units in a column `<name>_unit`, or in a column `unit` right after this one."""
        own = heading(self.header[index]).loose
        for place, owner in self._unit_columns.items():
            units = set(self.cells_at(place)) - {""}
            if owner == own or (not owner and place == index + 1 and are_units(units)):
                return units
        return set()

    def where(self, row: int, name: str | None = None) -> str:
        """The place of a row or a cell, for a message."""
        place = f"{self.label}, row {self.row_numbers[self.rows[row]]}"
        return f"{place}, column {self.header[self.index(name)]!r}" if name else place

    def cells(self, name: str) -> list[str]:
        """The column's text."""
        self.used[name] = self.index(name)
        return self.cells_at(self.used[name])

    def cells_at(self, index: int) -> list[str]:
        """The text of the column at this index."""
        return list(map(self.columns[index].__getitem__, self.rows.tolist()))

    def numbers(self, name: str, failures: bool = False) -> np.ndarray:
        """The column's values, with NaN where it has none. Words for `failures` may be NaN too."""
        cells = self.cells(name)
        if units_differ(heading(name).unit, self.unit(name)):
            raise ValueError(
                f"{self.label} has {name!r} in {self.unit(name)!r}. Units are not converted: "
                "convert the column, or if the unit is the same, spell it alike."
            )
        codes, decimal = self.request.missing or (), self._decimals.mark(cells)
        words = {code.casefold() for code in codes if isinstance(code, str)}
        values = numerals.parse_simple(cells) if decimal == "." and not words else None
        if values is None:
            values = np.full(len(cells), np.nan)
            for row, cell in enumerate(cells):
                try:
                    if cell.casefold() not in words:
                        values[row] = numerals.parse(cell, decimal)
                except ValueError as error:
                    if not (failures and numerals.is_failure(cell)):
                        raise ValueError(f"{self.where(row, name)}: {error}.") from None
        numeric = [code for code in codes if not isinstance(code, str)]
        return np.where(_among(values, numeric) & ~self._in_range(name, values), np.nan, values)

    def _in_range(self, name: str, values: np.ndarray) -> np.ndarray:
        """An input's value inside its range is never a code."""
        low, high = self.request.ranges.get(name, (np.inf, -np.inf))
        return (low <= values) & (values <= high)

    def refuse_codes(self, name: str, values: np.ndarray, context: np.ndarray) -> None:
        """Refuse a value that looks like a code, unless the user has said that it is none.

        `values` begin with the column's own; any after them are earlier values of that name.
        """
        request, own = self.request, values[: len(self)]
        if request.missing is not None and not request.missing:
            return
        data = self._in_range(name, own) | _among(own, request.not_missing)
        for code in suspects(values, context):
            if len(rows := np.flatnonzero((own == code) & ~data)):
                codes = ", ".join(map(repr, [*(request.missing or ()), code]))
                raise ValueError(
                    f"{self.where(rows[0], name)}: {code:.10g} looks like a code for a missing "
                    f"value, in {len(rows):,} row(s). If it is one, set missing = [{codes}] in "
                    f"{request.section}; if it is data, set not_missing = [{code!r}], or "
                    "missing = [] if the table has no codes."
                )

    def refuse_namesake(self, name: str, values: np.ndarray) -> None:
        """Refuse `T` for the input `t`, if none of its values is in that input's range."""
        own, wanted = heading(self.header[self.index(name)]).name, heading(name).name
        other_case = own != wanted and name in self.request.ranges
        if other_case and len(values) and not self._in_range(name, values).any():
            raise ValueError(
                f"{self.label} has no column {name!r}. {own!r} is spelt otherwise and lies outside "
                f"the range of {name!r}; if it is meant, spell it as the study does."
            )

    def refuse_merged(self, name: str, values: np.ndarray) -> None:
        """Refuse a result in a merged cell, which would count once for each row that it spans."""
        index, numbers = self.index(name), self.row_numbers[self.rows]
        for top, bottom, columns in (own for own in self.grid.merged if index in own.columns):
            first = top + 1 if index == columns.start else top
            repeats = (first <= numbers) & (numbers <= bottom) & ~np.isnan(values)
            if len(rows := np.flatnonzero(repeats)):
                raise ValueError(
                    f"{self.where(rows[0], name)} is part of a merged cell, so its value may be of "
                    "one cell or of several. Unmerge it, and fill in the cells that it is of."
                )

    def leave_out(self, unused: np.ndarray, reason: str) -> None:
        """Take the rows that are marked `unused` out of use."""
        if unused.any():
            numbers = self.row_numbers[self.rows[unused]].tolist()
            self.left_out.setdefault(reason, []).extend(numbers)
            self.rows = self.rows[~unused]

    @property
    def reading(self) -> Reading:
        """The account of what was read."""
        hidden = self.grid.hidden_rows.intersection(self.row_numbers[self.rows].tolist())
        read = set(self.used.values())
        return Reading(
            self.request.role,
            self.grid.file,
            self.grid.sheet,
            len(self),
            {name: self.header[index] for name, index in self.used.items()},
            [cell for index, cell in enumerate(self.header) if cell and index not in read],
            {reason: sorted(rows) for reason, rows in self.left_out.items()},
            self.notes + ([f"{len(hidden):,} of the rows used are hidden"] if hidden else []),
        )
