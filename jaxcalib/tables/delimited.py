"""Split a text file into rows of cells, at each separator that it might have."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from jaxcalib.tables.grids import MAX_TABLE_BYTES, Grid, Row
from jaxcalib.tables.numerals import is_number
from jaxcalib.tables.text_files import read_text

# Where two separators fit equally well, the earlier is taken.
_SEPARATORS = ",\t;| "


def _swallows_rows(cell: str, separator: str) -> bool:
    """Whether a quoted cell of several lines holds what look like rows of the table."""
    lines = (line.split(separator) for line in cell.splitlines())
    several = "\n" in cell or "\r" in cell
    return several and any(len(parts) > 1 and any(map(is_number, parts)) for parts in lines)


def _has_row_name(line: str, count: int, indented: str) -> bool:
    """Whether a line of `count` cells begins with a row name, as R and pandas set those off.

    The name is in quotes while other cells are not; or it is printed to the left of an `indented`
    header, which ends where the line does.
    """
    if line.startswith('"'):
        return line.count('"') < 2 * count
    return not line.startswith(" ") and len(line) == len(indented)


def _rows(grid: Grid, data: bytes) -> Iterator[Row]:
    separator, taken, indented = grid.separator, list[str](), ""

    def lines() -> Iterator[str]:
        for line in io.TextIOWrapper(io.BytesIO(data), "utf-8"):
            taken.append(line)
            yield line.replace("\t", " ").strip() + "\n" if separator == " " else line

    # Strict mode would refuse a note such as `"big" sample`, and still let two lone quotes
    # swallow the rows between them. So the cells of several lines are checked instead.
    number = 1
    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1 and any(_swallows_rows(cell, separator) for cell in cells):
                raise csv.Error("it takes in the rows below")
            if separator == " " and taken[0].startswith(" "):
                indented = taken[0]
            if _has_row_name(taken[0], len(cells), indented):
                grid.named_rows.add(number)
            if any(cells := list(map(str.strip, cells))):
                yield Row(number, cells)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise ValueError(
            f'{grid.label}, row {number} has a quote (") that is not closed, or a very long cell '
            f"({error}). Delete the quote, or close it."
        ) from None


def split_text(path: Path, file: str) -> list[Grid]:
    """The file split at each separator in turn. `file` is its name in messages."""
    # Files that were joined end to end each bring a byte-order mark.
    text = read_text(path, MAX_TABLE_BYTES).replace("\ufeff", "")
    # The empty line makes a quote that is left open in the last row span two lines, like others.
    data = text.encode(errors="replace") + b"\n\n"
    grids = [Grid(file, separator=separator) for separator in _SEPARATORS]
    for grid in grids:
        grid.rows = _rows(grid, data)
    return grids
