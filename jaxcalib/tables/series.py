"""Read the series that a simulator wrote: a table with an axis, or a function's arrays."""

import io
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcalib._util.text import suggestion
from jaxcalib.loop.series import Axis, SeriesTable, spell_places
from jaxcalib.tables.dates import DateOrder, read_dates, with_dashes
from jaxcalib.tables.files import read_table, table_in_text
from jaxcalib.tables.grids import MAX_TABLE_BYTES, Request
from jaxcalib.tables.headings import heading, match
from jaxcalib.tables.numerals import is_failure, is_missing, is_quantity
from jaxcalib.tables.table import Table
from jaxcalib.tables.text_files import is_workbook, read_text

# The layout of a longer table is taken from this many lines, and NumPy reads its numbers.
_HEAD_LINES = 50
# Solvers repeat a time at a jump. If more of the rows do, the table is not one series a column.
_MOST_REPEATED = 0.25
# One step of this share of the axis backwards is rounding.
_BACKWARDS = 1e-12


class SeriesSource(NamedTuple):
    """Where a run leaves series: in a `file`, or else in what it returns or prints."""

    file: str | None
    axis: str
    date_order: DateOrder | None = None
    missing: Sequence[float | str] | None = None


def _ordered(label: str, name: str, axis: Axis, columns: Mapping[str, np.ndarray]) -> SeriesTable:
    """The table, with its axis rising. One whose axis goes back and forth is refused."""
    steps, values = axis.values, np.array(list(columns.values()), float)
    if not columns or not len(steps):
        raise ValueError(f"{label} has no numbers beside {name!r}.")
    if not np.isfinite(steps).all():
        raise ValueError(f"{label} has a row without a finite {name!r}.")
    if steps[0] > steps[-1] and (np.diff(steps) <= 0).all():
        steps, values = steps[::-1], values[:, ::-1]
    if len(back := np.flatnonzero(np.diff(steps) < -_BACKWARDS * np.ptp(steps))):
        before, after = spell_places(steps[back[0] : back[0] + 2], axis.kind)
        raise ValueError(
            f"{label} has {name!r} going back from {before} to {after}. Have the simulator write "
            "one pass along it, with a column for each series."
        )
    if (np.diff(steps) == 0).sum() > max(_MOST_REPEATED * len(steps), 1):
        raise ValueError(
            f"{label} has several rows for each {name!r}. Have the simulator write a column for "
            "each series, and more digits if they are too few."
        )
    values = np.where(np.isfinite(values), values, np.nan)
    return SeriesTable(name, Axis(np.maximum.accumulate(steps), axis.kind), list(columns), values)


def _with_unit(table: Table, index: int) -> str:
    parsed, unit = heading(table.header[index]), table.units[index].strip("()[]")
    return f"{parsed.text} ({unit})" if unit and not parsed.unit else parsed.text


def _series_columns(table: Table, axis: str) -> dict[int, str]:
    """The names of the columns of numbers, other than the axis and labels, by their indices."""
    columns = {}
    for index, (cell, column) in enumerate(zip(table.header, table.columns, strict=True)):
        numeric = any(map(is_quantity, column)) or all(
            is_missing(c) or is_failure(c) for c in column
        )
        if numeric and index not in table.matches[axis] and not heading(cell).is_row_number:
            columns[index] = _with_unit(table, index)
    if repeated := [name for name, count in Counter(columns.values()).items() if count > 1]:
        raise ValueError(f"{table.label} has several columns {repeated[0]!r}. Rename all but one.")
    return columns


def _plain_numbers(head: Table, text: str) -> np.ndarray | None:
    """All the rows, `[columns, rows]`, if they are as plain as the `head` and hold only floats."""
    # Between semicolons a point may group digits, and 20200131 may be a date.
    compact = any(with_dashes(column) is not column for column in head.columns if any(column))
    if head.request.missing or head.grid.separator == ";" or compact:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = np.loadtxt(
                io.StringIO(text, newline=None),
                delimiter=head.grid.separator.strip(" ") or None,
                comments=None,
                skiprows=head.row_numbers[0] - 1,
                ndmin=2,
            )
    except ValueError:
        return None
    return rows.T if rows.shape[1] == len(head.header) else None


def _from_table(table: Table, axis: str, numbers: np.ndarray | None = None) -> SeriesTable:
    """`numbers` are the whole file's, if the `table` is only its head."""
    if not table.has(axis):
        raise table.lacks(axis)
    first, *copies = table.matches[axis]
    names = _series_columns(table, axis)
    # ngspice writes the axis again before each series.
    if all(table.columns[index] == table.columns[first] for index in copies):
        table.matches[axis] = [first]
    places = table.axis(axis)
    if numbers is not None:
        places, columns = Axis(numbers[first]), {names[i]: numbers[i] for i in names}
    else:
        table.matches |= {name: [index] for index, name in names.items()}
        columns = {name: table.numbers(name, failures=True) for name in names.values()}
    return _ordered(table.label, _with_unit(table, first), places, columns)


def read_series(path: Path, label: str, source: SeriesSource) -> SeriesTable:
    """The series in the table at `path`, which messages call `label`."""
    axis, options = source.axis, {"missing": source.missing, "date_order": source.date_order}
    request = Request("series", "[simulator] series", [axis], [axis], **options)  # type: ignore[arg-type]
    if is_workbook(path.name):
        return _from_table(read_table(path, label, request), axis)
    text = read_text(path, MAX_TABLE_BYTES)
    if len(lines := text.split("\n", _HEAD_LINES)) > _HEAD_LINES:
        try:
            head = table_in_text("\n".join(lines[:-1]), label, request)
        except ValueError:
            head = None  # The whole table gives the message, if it has the fault too.
        if head and (numbers := _plain_numbers(head, text)) is not None:
            return _from_table(head, axis, numbers)
    return _from_table(table_in_text(text, label, request), axis)


def returned_series(arrays: Mapping[str, np.ndarray], source: SeriesSource) -> SeriesTable:
    """The series among a function's `arrays`. A DataFrame's index without a name is under `""`."""
    label, arrays = "the function's result", dict(arrays)
    index = arrays.pop("", None)
    found = match(list(arrays), [source.axis]).get(source.axis)
    name = list(arrays)[found[0]] if found else source.axis
    if (steps := arrays.pop(name, index)) is None:
        raise ValueError(
            f"{label} has no array {source.axis!r}; {suggestion(source.axis, arrays)} Return a "
            "DataFrame or a dict of arrays, with the axis among them."
        )
    if steps.dtype.kind == "M":
        axis = Axis((steps - np.datetime64(0, "D")) / np.timedelta64(1, "D"), "dates")
    elif steps.dtype.kind == "U":
        axis = read_dates(steps.tolist(), source.date_order)
    elif steps.dtype.kind == "m":
        raise ValueError(f"{label} has durations as {name!r}. Return numbers or dates.")
    else:
        axis = Axis(steps.astype(float))
    columns = {key: values for key, values in arrays.items() if values.dtype.kind in "fiub"}
    for key, values in columns.items():
        if values.shape != steps.shape or steps.ndim != 1:
            raise ValueError(
                f"{label} has {key!r} of shape {values.shape} and {name!r} of shape {steps.shape}. "
                "Each series needs one value for each step."
            )
    return _ordered(label, name, axis, columns)


def told_apart(tables: Sequence[SeriesTable], files: Sequence[str]) -> list[SeriesTable]:
    """The tables, with a name that several have prefixed by its file's: `well1_head`."""
    counts = Counter(name for table in tables for name in table.names)
    stems = [Path(file).stem for file in files]
    if len(set(stems)) < len(stems):
        stems = [file.replace("/", "_") for file in files]
    return [
        table._replace(names=[f"{stem}_{n}" if counts[n] > 1 else n for n in table.names])
        for table, stem in zip(tables, stems, strict=True)
    ]
