"""Find the table in a CSV file or a workbook, however it was saved, and read it by column name."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from jaxcalib.tables.numerals import decimal_marks, is_missing, is_number, parse
from jaxcalib.tables.text_files import check_size, read_text
from jaxcalib.text import suggestion

MAX_BYTES, MAX_ROWS = 200 * 2**20, 200_000
# The header must lie within so many rows that are not empty.
_HEAD = 100
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)

Row = tuple[int, list[str]]


def _exact(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lstrip("#'").strip()


def _loose(name: str) -> str:
    return " ".join(_exact(name).casefold().replace("_", " ").split())


def bare(name: str) -> str:
    """A column's name without its letter case, or a unit in brackets."""
    return _loose(re.sub(r"(?<=\S)\s*(\([^()]*\)|\[[^\[\]\d][^\[\]]*\])\s*$", "", name))


@dataclass(eq=False)
class Sheet:
    """A header, and rows with their numbers in the file. `names` are all that the study uses."""

    label: str
    header: list[str]
    rows: list[Row]
    separator: str
    names: Collection[str]

    @cached_property
    def _spellings(self) -> list[dict[str, list[int]]]:
        """The columns by exact name; then by looser ones, except those that a name has exactly."""
        taken, found = {_exact(name) for name in self.names}, [{}, {}, {}]  # type: ignore[var-annotated]
        for index, cell in enumerate(self.header):
            for level, spell in enumerate(
                [_exact] if _exact(cell) in taken else [_exact, _loose, bare]
            ):
                found[level].setdefault(spell(cell), []).append(index)
        return found

    def find(self, name: str) -> int | None:
        """The index of the column of this name."""
        for columns, spelling in zip(
            self._spellings, (_exact(name), _loose(name), _loose(name)), strict=True
        ):
            if len(indices := columns.get(spelling, [])) > 1:
                raise ValueError(f"{self.label} has several columns for {name!r}; keep one.")
            if indices:
                return indices[0]
        return None

    def has(self, name: str) -> bool:
        """Whether there is a column of this name."""
        return self.find(name) is not None

    def lacks(self, name: str) -> ValueError:
        """The error for a column that is not there."""
        mend = suggestion(name, filter(None, self.header))
        return ValueError(f"{self.label} has no column {name!r}; {mend}")

    def cells(self, name: str) -> list[str]:
        """The column's text."""
        if (index := self.find(name)) is None:
            raise self.lacks(name)
        return [cells[index] for _, cells in self.rows]

    @cached_property
    def _marks(self) -> set[str]:
        known = [index for index in map(self.find, self.names) if index is not None]
        columns = known or range(len(self.header))
        marks = decimal_marks(cells[i] for _, cells in self.rows[:2000] for i in columns)
        commas = any("," in cells[i] for _, cells in self.rows[:2000] for i in columns)
        return marks or ({","} if commas and self.separator == ";" else set())

    def where(self, row: int, name: str) -> str:
        """The place of a cell, for a message."""
        return f"{self.label}, row {self.rows[row][0]}, column {name!r}"

    def number(self, row: int, name: str, cell: str) -> float:
        """The value of one cell; NaN if it is blank."""
        try:
            return parse(cell, self._marks)
        except ValueError as error:
            raise ValueError(f"{self.where(row, name)}: {error}.") from None

    def numbers(self, name: str, gaps: bool = False) -> np.ndarray:
        """The column's values. Blank cells are NaN if there may be `gaps`, and else an error."""
        values = np.array(
            [self.number(row, name, cell) for row, cell in enumerate(self.cells(name))]
        )
        for row in np.flatnonzero(np.isnan(values) & (not gaps))[:1]:
            raise ValueError(
                f"{self.where(int(row), name)} has no value. Fill it in, or delete the row."
            )
        return values


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    return ((number, cells) for number, cells in stripped if any(cells))


def _split(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = re.sub(r"(?m)^[ \t]*#[ \t]+|[ \t]+(?=\r?$)", lambda m: "#" * ("#" in m[0]), text)
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return _filled((reader.line_num, cells) for cells in reader)


def _worksheets(path: Path) -> Iterator[tuple[str, str, Iterator[Row]]]:
    import openpyxl  # Slow to import, and most studies have no workbook.

    check_size(path, MAX_BYTES // 10)
    # A formula that no spreadsheet program has worked out has no value, but is no blank either.
    books = [
        openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=values)
        for values in (True, False)
    ]

    def rows(index: int) -> Iterator[Row]:
        for book in books:
            book.worksheets[index].reset_dimensions()
        pairs = zip(*(book.worksheets[index].values for book in books), strict=True)
        for number, pair in enumerate(pairs, 1):
            cells = (
                b if a is None and '""' not in str(b) else a for a, b in zip(*pair, strict=True)
            )
            yield number, ["" if cell is None else str(cell) for cell in cells]

    for index, sheet in enumerate(books[0].worksheets):
        yield f"{path.name}, sheet {sheet.title!r}", "", _filled(rows(index))


def _readings(path: Path) -> Iterator[tuple[str, str, Iterator[Row]]]:
    """The ways to see the file as rows, each with a label and its separator."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _worksheets(path)
    if path.suffix.lower() in (".xls", ".ods"):
        raise ValueError(f"{path} is in a format that is not read. Save it as .xlsx or as CSV.")
    text = read_text(path, MAX_BYTES)
    return ((path.name, separator, _split(text, separator)) for separator in ",;\t| ")


def _likeness(head: list[Row], index: int, names: set[str]) -> tuple[int, ...]:
    """How much like a header a row is: by its known names, the numbers below it, and its width."""
    cells = [cell for cell in head[index][1] if cell]
    below = [row for _, row in head[index + 1 : index + 3] if not _is_comment(row)]
    numbers = [any(map(is_number, row)) and len(row) <= len(head[index][1]) + 1 for row in below]
    known = len({spell(cell) for cell in cells for spell in (_loose, bare)} & names)
    wordy = not all(map(is_number, cells))
    return known, wordy and any(numbers), len(cells), wordy and any(numbers[:1]), -index


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not re.fullmatch(r"#[A-Z/0]+[!?A]", cells[0])


def _body(sheet: Sheet, rows: list[Row]) -> list[Row]:
    """The rows of data, as wide as the header."""
    width, header = len(sheet.header), list(map(_loose, sheet.header))
    rows = [row for row in rows if not _is_comment(row[1]) and list(map(_loose, row[1])) != header]

    def wordy(row: Row) -> bool:
        return not any(map(is_number, row[1])) and not all(map(is_missing, row[1]))

    # A row of units may follow the header, and notes the data.
    rows = rows[1:] if width > 1 and rows and wordy(rows[0]) else rows
    while width > 1 and rows and wordy(rows[-1]) and sum(map(bool, rows[-1][1])) == 1:
        rows.pop()
    for number, cells in rows:
        if any(cells[width:]) or (sheet.separator == " " and len(cells) < width):
            raise ValueError(
                f"{sheet.label}, row {number} has {len(cells)} cells under {width} names. Give "
                "every column a name, write NA in gaps between spaces, and quote decimal commas."
            )
        if _SUMMARY.fullmatch(next(filter(None, cells))):
            raise ValueError(f"{sheet.label}, row {number} sums up the others. Delete it.")
    return [(number, cells[:width] + [""] * (width - len(cells))) for number, cells in rows]


def read_sheet(path: Path, names: Collection[str]) -> Sheet:
    """The table in the file whose header holds most of the `names`."""
    wanted, found = set(map(_loose, names)), []
    try:
        for label, separator, rows in _readings(path):
            if head := list(islice(rows, _HEAD)):
                score = max(_likeness(head, index, wanted) for index in range(len(head)))
                found.append((score, label, separator, head[-score[-1] :], rows))
        if not found:
            raise ValueError(f"{path} is empty.")
        score, label, separator, head, rest = max(found, key=lambda each: each[0])
        body = head[1:] + list(islice(rest, MAX_ROWS + 1))
    except (csv.Error, zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} cannot be read as a table ({error}). Save it again.") from error
    if len(rivals := [each[1] for each in found if not separator and each[0][:2] == score[:2]]) > 1:
        raise ValueError(f"{' and '.join(rivals)} could each be the table. Keep one in the file.")
    if len(body) > MAX_ROWS:
        raise ValueError(f"{label} has more rows than the limit of {MAX_ROWS:,}.")
    if not (score[0] or score[1]):
        raise ValueError(
            f"{label} needs a row of column names, such as {', '.join(list(names)[:8])}."
        )
    sheet = Sheet(label, head[0][1], [], separator, names)
    sheet.rows = _body(sheet, body)
    return sheet
