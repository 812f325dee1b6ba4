"""Read delimited text files as grids of cells, and write CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.tables.grids import Grid, Row
from jaxcalib.tables.numerals import is_number

# In order of preference, for when two fit a file equally well.
_SEPARATORS = ",\t;| "
_BYTE_ORDER_MARK = "\ufeff"


def is_workbook(file: str) -> bool:
    """Whether the file is an Excel workbook rather than text."""
    return Path(file).suffix.lower() in (".xlsx", ".xlsm")


def check_size(path: Path, max_bytes: int) -> None:
    """Refuse a file that is absent or too large."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Paths in a study start from the study's folder.")
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"{path} has {size:,} bytes, above the limit of {max_bytes >> 20} MB.")


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file in UTF-8, UTF-16 or the Windows encoding."""
    check_size(path, max_bytes)
    data = path.read_bytes() or b"\n"  # An empty file would be logged as undecodable.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as CSV in UTF-8, or as .xlsx.")
    return text


def text_grids(text: str, file: str) -> list[Grid]:
    """One grid for each separator that the text might use. `file` is its name in messages."""
    # Concatenated files have a byte-order mark at the start of each part.
    text = text.replace(_BYTE_ORDER_MARK, "")
    # With an extra line, an unclosed quote in the last row also gives a multi-line cell.
    data = text.encode(errors="replace") + b"\n\n"
    grids = [Grid(file, separator=separator) for separator in _SEPARATORS]
    for grid in grids:
        grid.rows = _split_rows(grid, data)
    return grids


def _split_rows(grid: Grid, data: bytes) -> Iterator[Row]:
    separator = grid.separator
    row_lines: list[str] = []  # The lines that the CSV reader has consumed for the current row.

    def lines() -> Iterator[str]:
        for line in io.TextIOWrapper(io.BytesIO(data), "utf-8"):
            row_lines.append(line)
            yield line.replace("\t", " ").strip() + "\n" if separator == " " else line

    # The reader's strict mode would refuse a note such as `"big" sample`, yet still let two stray
    # quotes enclose the rows between them. So multi-line cells are checked here instead.
    number, last_indented = 1, ""
    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if len(row_lines) > 1 and any(_encloses_rows(cell, separator) for cell in cells):
                raise csv.Error("it takes in the rows below")
            if separator == " " and row_lines[0].startswith(" "):
                last_indented = row_lines[0]
            if _starts_with_row_name(row_lines[0], len(cells), last_indented):
                grid.named_rows.add(number)
            cells = list(map(str.strip, cells))
            if any(cells):
                yield Row(number, cells)
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise ValueError(
            f'{grid.label}, row {number} has a quote (") that is not closed, or a very long cell '
            f"({error}). Delete the quote, or close it."
        ) from None


def _encloses_rows(cell: str, separator: str) -> bool:
    """Whether a quoted cell has several lines, and one of them looks like a row of data."""
    if "\n" not in cell and "\r" not in cell:
        return False
    rows = (line.split(separator) for line in cell.splitlines())
    return any(len(cells) > 1 and any(map(is_number, cells)) for cells in rows)


def _starts_with_row_name(line: str, cell_count: int, indented_header: str) -> bool:
    """Whether the line's first cell is formatted as a row name.

    R quotes the name but not the numbers. pandas prints it to the left of an indented header,
    and pads all lines to the same length.
    """
    if line.startswith('"'):
        return line.count('"') < 2 * cell_count
    return not line.startswith(" ") and len(line) == len(indented_header)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table with every digit of its numbers; `None` is a blank cell."""
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_escape_formula, header))
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    # Excel needs the byte-order mark to recognise UTF-8. Other readers are better off without it.
    text = buffer.getvalue()
    write_whole(path, text if text.isascii() else _BYTE_ORDER_MARK + text)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    like_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if like_formula else cell
