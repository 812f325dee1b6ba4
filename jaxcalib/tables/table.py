"""A table whose columns are read by name, and which keeps account of what was read."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from jaxcalib.tables import numerals
from jaxcalib.tables.body import Body
from jaxcalib.tables.codes import suspects
from jaxcalib.tables.headings import heading, match, units_differ
from jaxcalib.tables.reading import Reading
from jaxcalib.tables.summaries import find_summary
from jaxcalib.text import suggestion

# A code that was stored in single precision comes back with other late digits.
_SAME_CODE = 1e-6
# The decimal mark of a file that does not show its own, by its separator. Others have points.
_USUAL_MARK = {";": ","}


def _among(values: np.ndarray, codes: Iterable[float]) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.isclose(values[:, None], list(codes), _SAME_CODE, 0).any(axis=1)


class Table:
    """Columns of text under their headings. `rows` are the indices of those in use, in order."""

    def __init__(self, body: Body) -> None:
        self.grid, self.request, self.label = body.grid, body.request, body.grid.label
        self.header, self.left_out = body.header, body.left_out
        self.units = [heading(a).unit or b for a, b in zip(body.header, body.units, strict=True)]
        cells = zip(*(row.cells for row in body.rows), strict=True)
        self.columns: list[Sequence[str]] = [*cells] or [()] * len(self.header)
        self.row_numbers = np.array([row.number for row in body.rows], int)
        self.rows = np.arange(len(body.rows))
        self.notes: list[str] = []
        self.used: dict[str, int] = {}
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

    def has_exactly(self, name: str) -> bool:
        """Whether a heading has this name, in the same letter case."""
        return any(heading(cell).name == name for cell in self.header)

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
        """The unit in the column's heading, or in the row below it."""
        return self.units[self.index(name)]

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

    @cached_property
    def _shown_marks(self) -> set[str]:
        texts = (column for column in self.columns if "," in "".join(column))
        commas = numerals.shown_marks(cell for own in texts for cell in own if "," in cell)
        dotted = (cell for cell in chain(*self.columns) if "." in cell)
        return commas | (
            {"."} if any(numerals.shown_marks([c]) == {"."} for c in dotted) else set()
        )

    def _decimal_mark(self, cells: Sequence[str]) -> str | None:
        """The mark by which to read cells such as `1.450`, if the column or the file shows it."""
        if self.request.decimal:
            return self.request.decimal
        shown = next(filter(None, (numerals.shown_marks([cell]) for cell in cells)), set())
        if shown == {"."} and "," not in "".join(cells):
            return "."
        doubtful = list(filter(numerals.is_ambiguous, cells))
        if not doubtful:
            return "."
        separator = self.grid.separator if len(self.header) > 1 else ""
        marks = numerals.shown_marks(cells) or self._shown_marks
        mark, *others = marks or {_USUAL_MARK.get(separator, ".")}
        if any(mark not in cell for cell in doubtful):
            grouped = numerals.grouping_marks(cells) - {mark}
            return mark if grouped & {".", ","} and not others else None
        # Whoever writes 950 without decimals does not write 1.450 with a needless zero.
        unsure = any(cell.endswith("0") for cell in doubtful) or not (marks or separator == ",")
        return None if others or (not shown and unsure and numerals.has_hundreds(cells)) else mark

    def numbers(self, name: str, failures: bool = False) -> np.ndarray:
        """The column's values, with NaN where it has none. Words for `failures` may be NaN too."""
        cells = self.cells(name)
        if units_differ(heading(name).unit, self.unit(name)):
            raise ValueError(
                f"{self.label} has {name!r} in {self.unit(name)!r}. Units are not converted: "
                "convert the column, or if the unit is the same, spell it alike."
            )
        codes, decimal = self.request.missing or (), self._decimal_mark(cells)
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

    def refuse_merged(self, name: str, values: np.ndarray) -> None:
        """Refuse a result in a merged cell, which would count once for each row that it spans."""
        if self.grid.merged:
            index, numbers = self.index(name), self.row_numbers[self.rows].tolist()
            merged = np.array([(number, index) in self.grid.merged for number in numbers], bool)
            if len(rows := np.flatnonzero(merged & ~np.isnan(values))):
                raise ValueError(
                    f"{self.where(rows[0], name)} is part of a merged cell, so its value may be of "
                    "one row or of several. Unmerge it, and fill in the rows that it is of."
                )

    def leave_out(self, unused: np.ndarray, reason: str) -> None:
        """Take the rows that are marked `unused` out of use."""
        if unused.any():
            self.left_out.setdefault(reason, []).extend(
                self.row_numbers[self.rows[unused]].tolist()
            )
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
