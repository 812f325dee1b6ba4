"""A file as rows of cells, and what a study looks for in it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_TABLE_BYTES, MAX_ROWS, MAX_CELLS = 200 * 2**20, 200_000, 25_000_000
MAX_WORKBOOK_BYTES, MAX_UNPACKED_BYTES = 20 * 2**20, 400 * 2**20


class Row(NamedTuple):
    """A row that is not empty, with its number in the file."""

    number: int
    cells: list[str]


class Merge(NamedTuple):
    """A range of merged cells, from the row numbered `top` to `bottom`."""

    top: int
    bottom: int
    columns: range


@dataclass(eq=False)
class Grid:
    """One way to see a file as rows: a workbook's sheet, or text split at one separator.

    What follows is filled in as the rows are read.

    Attributes:
        named_rows: Rows whose first cell is set off from the others, as a row name is.
        hidden_rows: Rows that a spreadsheet program does not show.
        merged: The merged ranges, whose cells each repeat the first.
        totals: Cells whose formula sums up a range of their own column, by row number and column.
    """

    file: str
    sheet: str | None = None
    separator: str = ""
    hidden: bool = False
    rows: Iterator[Row] = field(default_factory=lambda: iter(()))
    named_rows: set[int] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)
    merged: list[Merge] = field(default_factory=list)
    totals: set[tuple[int, int]] = field(default_factory=set)

    @property
    def label(self) -> str:
        """The file and the sheet, for a message."""
        return f"{self.file}, sheet {self.sheet!r}" if self.sheet else self.file


class Request(NamedTuple):
    """What a study looks for in a table, and what its user has said about the table.

    Attributes:
        role: As in `Reading`.
        section: Where in the study file the table's options go, as in `"[field]"`.
        names: Every name that a column may have.
        inputs: The names that a whole table has.
        outputs: Names of which a whole table has at least one, if any are known.
        ranges: The values that each input is expected to lie between.
        missing: Codes for a missing value; `None` if the user has not said.
        not_missing: Values that look like codes, and are data.
        decimal: The decimal mark.
    """

    role: str
    section: str
    names: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    ranges: Mapping[str, tuple[float, float]] = {}
    missing: Collection[float | str] | None = None
    not_missing: Collection[float] = ()
    decimal: str | None = None
