"""Rows with more or fewer cells than the header has names."""

import re
from itertools import pairwise

from jaxcalib.tables.grids import Grid, Request, Row
from jaxcalib.tables.headings import heading, match
from jaxcalib.tables.numerals import is_number, is_quantity, parse

_AFTER_A_COMMA = re.compile(r"\d+([eE][+-]?\d+)?|\d{3}\.\d*")


def _inputs_in_range(header: list[str], rows: list[Row], request: Request, skipped: int) -> bool:
    """Whether every input lies in its range, if each row's first cells are `skipped`."""
    for name, (index, *_) in match(header, request.ranges).items():
        low, high = request.ranges[name]
        for cell in (row.cells[index + skipped] for row in rows):
            if not (is_number(cell) and low <= parse(cell, ".") <= high):
                return False
    return True


def has_row_names(grid: Grid, header: list[str], rows: list[Row], request: Request) -> bool:
    """Whether each row begins with a name that has no heading, as R and pandas write them."""
    rows = [row for row in rows if not row.cells[0].startswith("#")]
    names = [row.cells[0] for row in rows]
    if grid.sheet or {len(row.cells) for row in rows} != {len(header) + 1}:
        return False
    if len(set(names)) < len(names) or not any(row.cells[-1] for row in rows):
        return False
    if not any(map(is_quantity, names)):
        return bool(match(header[:1], request.names))
    if all(row.number in grid.named_rows for row in rows):
        return grid.separator != "," or not heading(header[0]).is_label
    if grid.separator == "," or not all(map(str.isdecimal, names)):
        return False
    # Bare row numbers could be the first column's values, unless the ranges tell them apart.
    return _inputs_in_range(header, rows, request, 1) and not _inputs_in_range(
        header, rows, request, 0
    )


def _has_split_number(cells: list[str]) -> bool:
    pairs = pairwise(cells)
    return any(a.lstrip("+-").isdecimal() and _AFTER_A_COMMA.fullmatch(b) for a, b in pairs)


def _safe_lengths(header: list[str], rows: list[Row], request: Request) -> set[int]:
    """The lengths at which a row may end early, and leave no doubt about which cells it lacks.

    It may lack the columns of notes and sds at the end, or have its inputs alone.
    """
    end = len(header)
    while end and (
        heading(header[end - 1]).loose.endswith(" sd")
        or not any(is_number(cells[end - 1]) for _, cells in rows if len(cells) >= end)
    ):
        end -= 1
    inputs = {own[0] for own in match(header, ["run", *request.ranges]).values()}
    only_inputs = {len(inputs)} if inputs == set(range(len(inputs))) else set()
    return set(range(end, len(header))) | only_inputs


def fit_widths(
    grid: Grid, header: list[str], rows: list[Row], data: list[int], request: Request
) -> None:
    """Make each row as wide as the header, or refuse it. `data` are the columns that are read."""
    width, separator = len(header), grid.separator
    named = max(index + 1 for index, cell in enumerate(header) if cell or not index)
    shortest = min((len(row.cells) for row in rows), default=width)
    safe = _safe_lengths(header, rows, request) if shortest < width else set()
    for number, cells in rows:
        if len(cells) == width == named:
            continue
        # A workbook may have a calculation beside the table, beyond an empty column.
        is_data = any(is_number(cells[index]) for index in data if index < len(cells))
        unnamed = any(map(is_number, cells[named : named + 1 if is_data else None]))
        if grid.sheet:
            misfit = False
        elif separator == " ":
            misfit = len(cells) != width
        elif len(cells) < width:
            misfit = len(cells) not in safe and any(map(is_number, cells))
        else:
            # An unquoted decimal comma pushes the row's last cell, perhaps empty, past the end.
            longer = separator == "," and len(cells) > max(width, shortest)
            misfit = any(cells[width:]) or (longer and _has_split_number(cells))
        if unnamed or misfit:
            mend = "Give it a cell for every column; write NA in gaps."
            if len(cells) > named:
                mend = "Give every column a name, that of row numbers too; quote decimal commas."
            raise ValueError(
                f"{grid.label}, row {number} has {len(cells)} cells under {named} names. {mend}"
            )
        cells[:] = cells[:width] + [""] * (width - len(cells))
