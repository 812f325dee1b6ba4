"""A study's measurements as arrays: a row for each setting of the controls, a column an output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcalib._util.limits import MAX_MEASUREMENTS, MAX_RUN_NUMBERS
from jaxcalib.study.measurements import sides
from jaxcalib.tables.joins import Columns


class Output(NamedTuple):
    """A single value of a run, or the value of a series `at` a place on its axis.

    The outputs of one `group` share their unknown errors. Without one, their names decide.
    """

    name: str
    at: float | None = None
    group: str = ""


class Records(NamedTuple):
    """One entry a measurement. `at` is NaN for a single value, and `side` as in `Table.sides`."""

    x: np.ndarray
    name: np.ndarray
    group: np.ndarray
    at: np.ndarray
    y: np.ndarray
    sd: np.ndarray
    side: np.ndarray
    trials: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Records]) -> Records:
        """One after another."""
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def only(self, kept: np.ndarray) -> Records:
        """Some of them."""
        return Records._make(part[kept] for part in self)


def _earlier_repeats(keys: np.ndarray) -> np.ndarray:
    """For each key, how many times it has occurred before."""
    order = np.argsort(keys, stable=True)
    repeats = np.empty(len(keys), int)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return repeats


class FieldData(NamedTuple):
    """`x` is `[rows, controls]`. The other arrays are `[rows, outputs]`, with NaN in gaps."""

    outputs: list[Output]
    x: np.ndarray
    y: np.ndarray
    sd: np.ndarray
    side: np.ndarray
    trials: np.ndarray

    @classmethod
    def of_columns(cls, columns: Columns, controls: list[str], names: list[str]) -> FieldData:
        """The outputs of these `names` in a wide table, in the rows that measure any of them."""
        rows: Any = np.isfinite(np.array([columns[name] for name in names])).any(axis=0)

        def table(keys: list[str]) -> np.ndarray:
            return np.array([columns[key] for key in keys]).reshape(len(keys), len(rows)).T[rows]

        forms = "{}".format, "{}_sd".format, sides, "{}_trials".format
        parts = (table([form(name) for name in names]) for form in forms)
        return cls(list(map(Output, names)), table(controls), *parts)

    @classmethod
    def of_records(cls, records: Records, order: Sequence[str]) -> FieldData:
        """With the outputs in the `order` of their names. A replicate takes a further row."""
        places = {name: index for index, name in enumerate(order)}
        keys = np.column_stack([[places[name] for name in records.name], np.nan_to_num(records.at)])
        _, firsts, column = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        points, point = np.unique(records.x, axis=0, return_inverse=True)
        repeat = _earlier_repeats(point.ravel() * len(firsts) + column.ravel())
        rows, row = np.unique(repeat * len(points) + point.ravel(), return_inverse=True)
        if len(firsts) > MAX_MEASUREMENTS or len(rows) * len(firsts) > MAX_RUN_NUMBERS:
            raise ValueError(
                f"[field] has {len(firsts):,} distinct outputs and times in {len(rows):,} "
                f"experiment(s), above the limit of {MAX_MEASUREMENTS:,}, or for their product "
                f"{MAX_RUN_NUMBERS:,}. Average neighbouring ones, or shorten the calibrate window."
            )

        def table(values: np.ndarray, gap: float = np.nan) -> np.ndarray:
            filled = np.full((len(rows), len(firsts)), gap)
            filled[row, column.ravel()] = values
            return filled

        parts = (part[firsts].tolist() for part in (records.name, records.at, records.group))
        outputs = [
            Output(n, None if np.isnan(at) else at, g) for n, at, g in zip(*parts, strict=True)
        ]
        y, sd, trials = map(table, (records.y, records.sd, records.trials))
        return cls(outputs, points[rows % len(points)], y, sd, table(records.side, 0), trials)

    @property
    def records(self) -> Records:
        """The measurements, one an entry."""
        row, column = np.nonzero(np.isfinite(self.y))
        names, places, groups = zip(*self.outputs, strict=True)
        labels = np.array(names, object), np.array(groups, object), np.array(places, float)
        numbers = (part[row, column] for part in (self.y, self.sd, self.side, self.trials))
        return Records(self.x[row], *(part[column] for part in labels), *numbers)
