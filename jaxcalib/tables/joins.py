"""Put a study's tables together: files side by side, or one below another."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxcalib.tables.numerals import is_number
from jaxcalib.tables.sheets import Sheet, bare

_LABELS = ("run", "id", "run id", "index", "case", "sample", "no")
Columns = dict[str, np.ndarray]


class Wanted(NamedTuple):
    """Columns that must be full, that may have gaps, and that may be absent, with their default."""

    full: Sequence[str]
    gaps: Sequence[str] = ()
    optional: Mapping[str, float] = {}


def _order(first: Sheet, other: Sheet, own: Collection[str]) -> list[int]:
    """The rows of `other` that match those of `first`: by a column of labels, else in order."""
    if len(first.rows) != len(other.rows):
        raise ValueError(
            f"{first.label} has {len(first.rows)} rows and {other.label} has {len(other.rows)}, so "
            "they cannot be joined. Write NaN, not an empty row, where a run has no result."
        )
    for label in _LABELS:
        if label not in own and first.has(label) and other.has(label):
            places = {cell: row for row, cell in enumerate(other.cells(label))}
            if sorted(places) != sorted(first.cells(label)):
                raise ValueError(
                    f"Column {label!r} must hold the same labels, once each, in {first.label} and "
                    f"in {other.label}."
                )
            return [places[cell] for cell in first.cells(label)]
    return list(range(len(first.rows)))


def _side_by_side(sheets: Sequence[Sheet], wanted: Wanted) -> Columns:
    names, found = [*wanted.full, *wanted.gaps, *wanted.optional], Columns()
    for sheet in sheets:
        order = _order(sheets[0], sheet, names) if sheet is not sheets[0] else slice(None)
        owners: dict[int | None, str] = {}
        for name in filter(sheet.has, names):
            if (other := owners.setdefault(sheet.find(name), name)) != name:
                raise ValueError(f"{sheet.label}: spell {name!r} and {other!r} as the study does.")
            values = sheet.numbers(name, name not in wanted.full)[order]
            same = np.isclose(found.setdefault(name, values), values, 1e-5, 0, equal_nan=True)
            for row in np.arange(len(values))[order][~same][:1]:
                raise ValueError(f"{sheet.where(row, name)} differs from the file before it.")
    count = len(sheets[0].rows)
    return {name: np.full(count, value) for name, value in wanted.optional.items()} | found


def gather(sheets: Sequence[Sheet], wanted: Wanted) -> Columns:
    """The wanted columns. A file that lacks some is joined with the next ones, row by row."""
    needed, parts, group = [*wanted.full, *wanted.gaps], [], list[Sheet]()
    for sheet in sheets:
        if group and all(map(sheet.has, needed)):
            break
        group.append(sheet)
        if all(any(each.has(name) for each in group) for name in needed):
            parts.append(_side_by_side(group, wanted))
            group = []
    for name in needed if group else ():
        if not any(each.has(name) for each in group):
            raise group[-1].lacks(name)
    names = [*needed, *wanted.optional]
    return {name: np.concatenate([[], *(part[name] for part in parts)]) for name in names}


def other_columns(sheets: Sequence[Sheet], known: Collection[str]) -> list[str]:
    """The columns of numbers that are neither `known`, nor labels, nor another column's sd."""
    found: dict[str, str] = {}
    for sheet in sheets:
        taken = set(map(sheet.find, known))
        for index, name in enumerate(sheet.header):
            numeric = any(is_number(cells[index]) for _, cells in sheet.rows)
            spelling = bare(name)
            if numeric and index not in taken and spelling and spelling not in _LABELS:
                found.setdefault(spelling, name.lstrip("#' "))
    return [
        name
        for key, name in found.items()
        if key.removesuffix(" sd") == key or key[:-3] not in found
    ]
