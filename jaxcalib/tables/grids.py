"""A file as rows of text cells, what a study looks for in it, and the limits on its size."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_TABLE_BYTES, MAX_ROWS, MAX_CELLS = 200 * 2**20, 200_000, 25_000_000
MAX_WORKBOOK_BYTES, MAX_UNPACKED_BYTES = 20 * 2**20, 400 * 2**20
# The header is sought in this many rows, since an instrument may write hundreds above it.
MAX_HEADER_ROW = 1000


class Row(NamedTuple):
    """A row that is not empty, with its number in the file."""

    number: int
    cells: list[str]


class MergedRange(NamedTuple):
    """A range of merged cells, from the row numbered `top` to `bottom`."""

    top: int
    bottom: int
    columns: range


@dataclass(eq=False)
class Grid:
    """One way to see a file as rows: a workbook's sheet, or text split at one separator.

    `rows` is lazy, and the attributes below are filled in as it is consumed.

    Attributes:
        named_rows: Rows whose first cell is formatted as R and pandas format a row name.
        hidden_rows: Rows that a spreadsheet program does not show.
        merged: The merged ranges. Each of their cells repeats the text of the first.
        totals: (row number, column) of each formula over a range of its own column.
    """

    file: str
    sheet: str | None = None
    separator: str = ""
    hidden: bool = False
    rows: Iterator[Row] = field(default_factory=lambda: iter(()))
    named_rows: set[int] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)
    merged: list[MergedRange] = field(default_factory=list)
    totals: set[tuple[int, int]] = field(default_factory=set)

    @property
    def label(self) -> str:
        """The file and the sheet, for a message."""
        return f"{self.file}, sheet {self.sheet!r}" if self.sheet else self.file


class Request(NamedTuple):
    """What a study looks for in a table, and the options that the user has set for it.

    Attributes:
        role: `"field"`, `"runs"`, `"environment"`, `"candidates"`, `"tell"` or `"series"`.
        section: The section of the study file that holds the options, such as `"[field]"`.
        names: Every name that a column may have.
        inputs: The columns that a complete table must have.
        outputs: A complete table has at least one of these. Empty if they are not declared.
        ranges: The expected (low, high) of each input.
        missing: Codes for a missing value; `None` if the option is not set.
        not_missing: Values that look like codes, but are data.
        decimal, date_order: The decimal mark and the order of a date's parts, if they are set.
        levels: The words that a control may be, each of which is read as its index.
        labels: The columns that hold names.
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
    date_order: Any = None
    levels: Mapping[str, Sequence[str]] = {}
    labels: Sequence[str] = ()
