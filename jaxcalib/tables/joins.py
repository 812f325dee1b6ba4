"""Combine a study's tables: side by side with their rows paired, or one below another."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from jaxcalib.tables.headings import heading
from jaxcalib.tables.numerals import is_number, parse
from jaxcalib.tables.table import Table

Columns = dict[str, np.ndarray]
Key = str | float
# Values are equal within this relative tolerance, since two files may round them differently.
SAME_VALUE = 1e-5
# Whole numbers with more digits are compared as text, since floats cannot tell them apart.
_FLOAT_DIGITS = 15
# This many distinct whole numbers may be row labels, whatever their heading.
_MIN_LABELS = 3
_ROW_NUMBERS = ""  # The name under which a column of row numbers is matched.


class Join:
    """Tables side by side. Creating one reorders the tables' rows so that they pair up."""

    def __init__(self, tables: Sequence[Table], outputs: Collection[str]) -> None:
        self.tables = tables
        for index, table in enumerate(tables[1:], 1):
            # Pair each table with the earlier one with which it shares most columns.
            names = _columns_by_name(table).keys()
            shared = [len(names & _columns_by_name(earlier)) for earlier in tables[:index]]
            _align(tables[int(np.argmax(shared))], table, outputs)

    def __len__(self) -> int:
        return len(self.tables[0])

    def has(self, name: str) -> bool:
        """Whether one of the tables has a column of this name."""
        return any(table.has(name) for table in self.tables)

    def holder(self, name: str) -> Table:
        """The first table with a column of this name."""
        for table in self.tables:
            if table.has(name):
                return table
        raise self.tables[-1].lacks(name)

    def numbers(self, name: str, failures: bool = False, limits: bool = False) -> np.ndarray:
        """The column's values, which must be the same in every table that has it."""
        first = self.holder(name)
        values = first.numbers(name, failures, limits)
        for table in self.tables:
            if table is not first and table.has(name):
                copy = table.numbers(name, failures, limits)
                same = np.isclose(values, copy, rtol=SAME_VALUE, atol=0, equal_nan=True)
                if len(rows := np.flatnonzero(~same)):
                    raise ValueError(
                        f"{table.where(rows[0], name)} differs from {first.where(rows[0])}, with "
                        "which it is joined. Correct it, or rename one of the columns."
                    )
        return values

    def matrix(
        self, names: Sequence[str], failures: bool = False, limits: bool = False
    ) -> np.ndarray:
        """The values of several columns, `[rows, names]`."""
        columns = [self.numbers(name, failures, limits) for name in names]
        return np.array(columns).reshape(len(names), len(self)).T

    def inputs(self, names: Sequence[str]) -> np.ndarray:
        """The values of input columns, `[rows, names]`. A missing value is refused."""
        values = self.matrix(names)
        for name, column in zip(names, values.T, strict=True):
            table = self.holder(name)
            if len(rows := np.flatnonzero(np.isnan(column))):
                place = table.where(rows[0], name)
                raise ValueError(f"{place} has no value. Fill it in, or delete the row.")
            table.refuse_codes(name, column, context=np.zeros(0))
            table.refuse_lookalike(name, column)
        return values

    def check_results(self, names: Sequence[str], values: np.ndarray) -> None:
        """Refuse codes and merged cells. Earlier results may be appended to `values` as rows."""
        for name, column in zip(names, values.T, strict=True):
            self.holder(name).refuse_merged(name, column[: len(self)])
            self.holder(name).refuse_codes(name, column, context=values[:1].ravel())

    def leave_out(self, unused: np.ndarray, reason: str) -> None:
        """Stop using the rows where `unused` is true, and record the reason."""
        for table in self.tables:
            table.leave_out(unused, reason)


def join(tables: Sequence[Table], inputs: Sequence[str], outputs: Sequence[str]) -> list[Join]:
    """Group consecutive tables until each group has every column. Callers stack the groups."""
    joins, absent = [], [*inputs, *outputs]
    group: list[Table] = []
    for table in tables:
        if group and all(map(table.has, [*inputs, *outputs])):
            break  # A complete table cannot be the partner of the incomplete ones before it.
        group.append(table)
        absent = [name for name in absent if not table.has(name)]
        if not absent:
            joins.append(Join(group, outputs))
            group, absent = [], [*inputs, *outputs]
    if group:
        raise group[-1].lacks(absent[0])
    return joins


def differs(values: np.ndarray, fixed: float) -> np.ndarray:
    """Where a value is given, and is not the `fixed` one."""
    return np.abs(values - fixed) > SAME_VALUE * abs(fixed)


def keys(table: Table, index: int) -> list[Key]:
    """A column's cells as join keys, in which `7` and `7.0` are equal."""
    return [_as_key(cell) for cell in table.cells_at(index)]


def _as_key(cell: str) -> Key:
    if len(cell) > _FLOAT_DIGITS and cell.isdecimal():
        return cell
    try:
        value = parse(cell, ".")
    except ValueError:
        return cell
    return "" if np.isnan(value) else value


def are_labels(table: Table, index: int) -> bool:
    """Whether a column is headed like row labels, and has no fractions, as a quantity would."""
    return heading(table.header[index]).is_label and all(
        isinstance(key, str) or key.is_integer() for key in keys(table, index)
    )


def _columns_by_name(table: Table) -> dict[str, int]:
    """The index of each column, by its name in the study or else by its heading.

    Of several columns of row numbers the last is kept, since each export adds a new one in front.
    """
    indices = {}
    for index, cell in enumerate(table.header):
        if cell or index == 0:
            indices[_ROW_NUMBERS if heading(cell).is_row_number else heading(cell).loose] = index
    study_names = {columns[0]: name for name, columns in table.matches.items()}
    return {study_names.get(index, name): index for name, index in indices.items()}


def _align(first: Table, second: Table, outputs: Collection[str]) -> None:
    """Put the rows of `second` in the order of `first`, by the columns that the two share."""
    if len(first) != len(second):
        raise ValueError(
            f"{first.label} has {len(first)} rows and {second.label} has {len(second)}, so they "
            "cannot be joined. Write NaN, not an empty row, where a run has no result."
        )
    shared = _shared_keys(first, second, outputs)
    # Each export numbers its rows afresh, so equal row numbers are no evidence of a pairing.
    used = {name: (a, b) for name, (a, b) in shared.items() if name != _ROW_NUMBERS or a != b}
    first_keys = list(zip(*(a for a, _ in used.values()), strict=True))
    second_keys = list(zip(*(b for _, b in used.values()), strict=True))
    names = ", ".join("row numbers" if name == _ROW_NUMBERS else repr(name) for name in used)
    if used and len(set(first_keys)) == len(first) and set(first_keys) == set(second_keys):
        row_of = {key: row for row, key in enumerate(second_keys)}
        second.rows = second.rows[[row_of[key] for key in first_keys]]
        second.notes.append(f"joined with {first.label} by {names}")
    elif first_keys == second_keys:
        _check_same_order(first, second, shared)
        second.notes.append(f"joined with {first.label} by row")
    else:
        raise ValueError(
            f"{first.label} and {second.label} have {names} in different orders, and that does not "
            "pair their rows. Give both a column `run`, and no other column in common."
        )


def _shared_keys(
    first: Table, second: Table, outputs: Collection[str]
) -> dict[str, tuple[list[Key], list[Key]]]:
    """The columns that hold the same keys in both tables, in any order."""
    first_columns, second_columns = _columns_by_name(first), _columns_by_name(second)
    shared = {}
    for name in sorted((first_columns.keys() & second_columns.keys()) - set(outputs)):
        index = first_columns[name]
        a, b = keys(first, index), keys(second, second_columns[name])
        if sorted(map(str, a)) == sorted(map(str, b)):
            shared[name] = a, b
        elif name != _ROW_NUMBERS and not first.has(name):
            unique_and_mostly_shared = len(set(a)) == len(a) and 2 * len(set(a) & set(b)) > len(a)
            if unique_and_mostly_shared or are_labels(first, index):
                raise ValueError(
                    f"Column {first.header[index]!r} must hold the same labels in {first.label} "
                    f"and {second.label}. If it does not pair their rows, rename it in one of them."
                )
    return shared


def _check_same_order(first: Table, second: Table, shared: Collection[str]) -> None:
    """Refuse to join by row if labels under different headings show that the orders differ."""
    labels = {table: _unshared_labels(table, shared) for table in (first, second)}
    for table, partner in (first, second), (second, first):
        for name, column in labels[table].items():
            counterparts = [
                other for other in labels[partner].values() if set(other) == set(column)
            ]
            if column not in counterparts and (counterparts or _is_shuffled(column)):
                raise ValueError(
                    f"{first.label} and {second.label} cannot be joined by row, as the labels in "
                    f"column {name!r} of {table.label} are in another order. Give both files the "
                    "same column of labels."
                )


def _unshared_labels(table: Table, shared: Collection[str]) -> dict[str, list[str]]:
    """The other columns that identify the rows. A label such as `run_07.out` becomes `7`."""
    labels = {}
    for name, index in _columns_by_name(table).items():
        cells = table.cells_at(index)
        if name in shared or table.has(name) or len(set(cells)) < max(len(cells), 2):
            continue
        integers = len(cells) >= _MIN_LABELS and all(map(str.isdecimal, cells))
        if integers or not any(map(is_number, cells)) or are_labels(table, index):
            numbers = [re.findall(r"0*(\d{1,18})", cell.removesuffix(".0")) for cell in cells]
            one_each = set(map(len, numbers)) == {1}
            labels[name] = [number for (number,) in numbers] if one_each else cells
    return labels


def _is_shuffled(labels: list[str]) -> bool:
    """Whether the labels are consecutive numbers, out of order."""
    if not all(map(str.isdecimal, labels)):
        return False
    numbers = [float(label) for label in labels]
    return max(numbers) - min(numbers) == len(set(numbers)) - 1 and numbers != sorted(numbers)
