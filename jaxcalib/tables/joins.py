"""Put a study's tables together: files side by side, or one below another."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from jaxcalib.tables.headings import heading
from jaxcalib.tables.numerals import is_number, parse
from jaxcalib.tables.table import Table

Columns = dict[str, np.ndarray]
Keys = list[str | float]
# Two files may round one value differently, by this share of it.
SAME_VALUE = 1e-5
# A float cannot tell apart whole numbers with more digits.
_EXACT_DIGITS = 15
# So many whole numbers, all different, may be labels under any heading.
_LEAST_LABELS = 3


def differs(values: np.ndarray, fixed: float) -> np.ndarray:
    """Where a value is given, and is not the `fixed` one."""
    return np.abs(values - fixed) > SAME_VALUE * abs(fixed)


def keys(table: Table, index: int) -> Keys:
    """A column's cells as labels, in which `7` and `7.0` are the same."""
    found: Keys = [*table.cells_at(index)]
    for row, cell in enumerate(found):
        with suppress(ValueError):
            if len(str(cell)) <= _EXACT_DIGITS or not str(cell).isdecimal():
                found[row] = "" if np.isnan(value := parse(str(cell), ".")) else value
    return found


def are_labels(table: Table, index: int) -> bool:
    """Whether a column has the heading of labels, and no fractions, as a quantity would."""
    return heading(table.header[index]).is_label and all(
        isinstance(key, str) or key.is_integer() for key in keys(table, index)
    )


def _indices(table: Table) -> dict[str, int]:
    """The columns by their names in the study, or else by their own. Row numbers have `""`.

    Of several columns of row numbers, the last is kept: each export puts a new one in front.
    """
    own = {}
    for index, cell in enumerate(table.header):
        if cell or not index:
            own["" if heading(cell).is_row_number else heading(cell).loose] = index
    known = {indices[0]: name for name, indices in table.matches.items()}
    return {known.get(index, name): index for name, index in own.items()}


def _unshared_labels(table: Table, shared: Collection[str]) -> dict[str, list[str]]:
    """The columns that tell the rows apart. A label such as `run_07.out` becomes `7`."""
    found = {}
    for name, index in _indices(table).items():
        cells = table.cells_at(index)
        if name in shared or table.has(name) or len(set(cells)) < max(len(cells), 2):
            continue
        whole = len(cells) >= _LEAST_LABELS and all(map(str.isdecimal, cells))
        if whole or not any(map(is_number, cells)) or are_labels(table, index):
            digits = [re.findall(r"0*(\d{1,18})", cell.removesuffix(".0")) for cell in cells]
            found[name] = [own[0] for own in digits] if set(map(len, digits)) == {1} else cells
    return found


def _is_shuffled(labels: list[str]) -> bool:
    """Whether the labels are consecutive numbers, out of their order."""
    if not all(map(str.isdecimal, labels)):
        return False
    numbers = [float(label) for label in labels]
    return max(numbers) - min(numbers) == len(set(numbers)) - 1 and numbers != sorted(numbers)


def _check_same_order(first: Table, other: Table, shared: Collection[str]) -> None:
    """Refuse to join by row if labels that the tables do not share show another order."""
    labels = {table: _unshared_labels(table, shared) for table in (first, other)}
    for table, partner in (first, other), (other, first):
        for name, column in labels[table].items():
            rivals = [own for own in labels[partner].values() if set(own) == set(column)]
            if column not in rivals and (rivals or _is_shuffled(column)):
                raise ValueError(
                    f"{first.label} and {other.label} cannot be joined by row, as the labels in "
                    f"column {name!r} of {table.label} are in another order. Give both files the "
                    "same column of labels."
                )


def _shared_keys(
    first: Table, other: Table, outputs: Collection[str]
) -> dict[str, tuple[Keys, Keys]]:
    """The columns that hold the same cells in both tables, in whatever order."""
    both = f"{first.label} and {other.label}"
    mine, theirs = _indices(first), _indices(other)
    shared: dict[str, tuple[Keys, Keys]] = {}
    for name in sorted(mine.keys() & theirs.keys() - set(outputs)):
        a, b = keys(first, mine[name]), keys(other, theirs[name])
        overlap = len(set(a)) == len(a) and 2 * len(set(a) & set(b)) > len(a)
        if sorted(map(str, a)) == sorted(map(str, b)):
            shared[name] = a, b
        elif name and not first.has(name) and (overlap or are_labels(first, mine[name])):
            raise ValueError(
                f"Column {first.header[mine[name]]!r} must hold the same labels in {both}. If it "
                "does not pair their rows, rename it in one of them."
            )
    return shared


def _align(first: Table, other: Table, outputs: Collection[str]) -> None:
    """Put the rows of `other` in the order of `first`, by the columns that the two share."""
    if len(first) != len(other):
        raise ValueError(
            f"{first.label} has {len(first)} rows and {other.label} has {len(other)}, so they "
            "cannot be joined. Write NaN, not an empty row, where a run has no result."
        )
    shared = _shared_keys(first, other, outputs)
    agreed = set(shared)
    # Each export numbers its rows afresh, so equal row numbers say nothing about the pairs.
    if "" in shared and shared[""][0] == shared[""][1]:
        del shared[""]
    a_rows, b_rows = (list(zip(*(own[i] for own in shared.values()), strict=True)) for i in (0, 1))
    names = ", ".join(repr(name) if name else "row numbers" for name in shared)
    if shared and len(set(a_rows)) == len(first) and set(a_rows) == set(b_rows):
        places = {key: row for row, key in enumerate(b_rows)}
        other.rows = other.rows[[places[key] for key in a_rows]]
        other.notes.append(f"joined with {first.label} by {names}")
    elif a_rows == b_rows:
        _check_same_order(first, other, agreed)
        other.notes.append(f"joined with {first.label} by row")
    else:
        raise ValueError(
            f"{first.label} and {other.label} have {names} in different orders, and that does not "
            "pair their rows. Give both a column `run`, and no other column in common."
        )


class Join:
    """Tables side by side, whose rows are paired."""

    def __init__(self, tables: Sequence[Table], outputs: Collection[str]) -> None:
        self.tables = tables
        for index, table in enumerate(tables[1:], 1):
            # A file may have its labels in common with a file other than the first.
            common = [len(_indices(own).keys() & _indices(table)) for own in tables[:index]]
            _align(tables[int(np.argmax(common))], table, outputs)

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

    def numbers(self, name: str, failures: bool = False) -> np.ndarray:
        """The column's values, which must be the same in every table that has it."""
        values = (first := self.holder(name)).numbers(name, failures)
        for table in self.tables:
            if table is not first and table.has(name):
                own = table.numbers(name, failures)
                same = np.isclose(values, own, SAME_VALUE, 0, equal_nan=True)
                if len(rows := np.flatnonzero(~same)):
                    raise ValueError(
                        f"{table.where(rows[0], name)} differs from {first.where(rows[0])}, with "
                        "which it is joined. Correct it, or rename one of the columns."
                    )
        return values

    def matrix(self, names: Sequence[str], failures: bool = False) -> np.ndarray:
        """The values of several columns, `[rows, names]`."""
        columns = [self.numbers(name, failures) for name in names]
        return np.array(columns).reshape(len(names), len(self)).T

    def inputs(self, names: Sequence[str]) -> np.ndarray:
        """The values of columns that may have no gap, `[rows, names]`."""
        values = self.matrix(names)
        for name, own in zip(names, values.T, strict=True):
            if len(rows := np.flatnonzero(np.isnan(own))):
                place = self.holder(name).where(rows[0], name)
                raise ValueError(f"{place} has no value. Fill it in, or delete the row.")
            self.holder(name).refuse_codes(name, own, np.zeros(0))
            self.holder(name).refuse_namesake(name, own)
        return values

    def check_results(self, names: Sequence[str], values: np.ndarray) -> None:
        """Refuse codes and merged cells in `values`, which may have earlier results below them."""
        for name, own in zip(names, values.T, strict=True):
            self.holder(name).refuse_merged(name, own[: len(self)])
            self.holder(name).refuse_codes(name, own, values[:1].ravel())

    def leave_out(self, unused: np.ndarray, reason: str) -> None:
        """Take the rows that are marked `unused` out of use."""
        for table in self.tables:
            table.leave_out(unused, reason)


def join(tables: Sequence[Table], inputs: Sequence[str], outputs: Sequence[str]) -> list[Join]:
    """The tables in sets that have every column. One that lacks some is joined with the next."""
    needed, joins, group = [*inputs, *outputs], [], list[Table]()
    for table in tables:
        if group and all(map(table.has, needed)):
            break
        group.append(table)
        if all(any(own.has(name) for own in group) for name in needed):
            joins.append(Join(group, outputs))
            group = []
    if group:
        raise group[-1].lacks(next(n for n in needed if not any(own.has(n) for own in group)))
    return joins
