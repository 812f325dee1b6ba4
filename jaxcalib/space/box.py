"""Named ranges, and the map between them and the unit cube."""

import math
from collections.abc import Iterable, Mapping
from itertools import compress, product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, leaf, namespace, table, warn
from jaxcalib._util.names import Names, columns_of

# A point outside a range by this share of its width is a rounded end, not extrapolation.
_SLACK = 1e-3

# The integers that a variable takes, or the names of its levels.
Choices = range | Names


def check_range(name: Any, pair: Any) -> Any:
    """`pair` as the array `[low, high]`."""
    try:
        ends = floats(pair)
    except TypeError, ValueError:
        ends = None
    if ends is None or ends.shape != (2,):
        raise ValueError(f"The range of {name!r} must be a pair (low, high); got {pair!r}.")
    if not is_traced(ends) and not (0 < float(ends[1]) - float(ends[0]) < np.inf):
        raise ValueError(f"The range of {name!r} is {pair!r}; it needs finite ends, low < high.")
    return ends


def _choices(name: str, entry: Any) -> Choices | None:
    """The values of a variable that is discrete."""
    named = isinstance(entry, list | tuple) and any(isinstance(level, str) for level in entry)
    if not (named or isinstance(entry, range)):
        return None
    if len(entry) < 2 or (named and len({e for e in entry if isinstance(e, str)}) < len(entry)):
        raise ValueError(f"{name!r} needs two or more integers, or names that differ; got {entry}.")
    return tuple(entry) if named else entry[:: 1 if entry.step > 0 else -1]


def _numbers(choices: Choices) -> range:
    """What a model receives for each of the `choices`."""
    return choices if isinstance(choices, range) else range(len(choices))


class Box(eqx.Module):
    """A range for each named variable, such as the controls that a measurement is made at.

    Variables named in `log` are spread and scaled by their logarithm. A control may also be a
    `range` of integers, or a list of named levels. The model then receives a level's index.

    >>> jc.Box({"load": (3.8, 5.5), "time": (1, 100)}, log=["time"])
    Box(load: 3.8 to 5.5, time: 1 to 100 (log))
    >>> box = jc.Box({"solvent": ["water", "ethanol"], "cycles": range(1, 9)})
    >>> box.rows({"cycles": [3, 8], "solvent": ["ethanol", "water"]}).tolist()
    [[1.0, 3.0], [0.0, 8.0]]
    """

    names: tuple[str, ...] = eqx.field(static=True)
    log: tuple[bool, ...] = eqx.field(static=True)
    choices: tuple[Choices | None, ...] = eqx.field(static=True)
    low: Float[Array, " d"]
    high: Float[Array, " d"]

    def __init__(self, ranges: Mapping[str, Any], log: Iterable[str] = ()) -> None:
        if not isinstance(ranges, Mapping):
            raise TypeError(
                f'A Box takes named ranges, as in Box({{"x": (0, 1)}}); got {ranges!r}.'
            )
        self.choices = tuple(_choices(name, entry) for name, entry in ranges.items())
        pairs = [
            entry if own is None else (_numbers(own)[0], _numbers(own)[-1])
            for entry, own in zip(ranges.values(), self.choices, strict=True)
        ]
        ends = {name: check_range(name, pair) for name, pair in zip(ranges, pairs, strict=True)}
        log = {log} if isinstance(log, str) else set(log)
        for name in log:
            if name not in ends or (not is_traced(ends[name]) and ends[name][0] <= 0):
                raise ValueError(f"log= names {name!r}, which has no positive range in this box.")
        self.names = tuple(ends)
        self.log = tuple(name in log for name in ends)
        self.low = leaf([pair[0] for pair in ends.values()])
        self.high = leaf([pair[1] for pair in ends.values()])

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Box({', '.join(self.names)})"
        rows = zip(self.names, self.low.tolist(), self.high.tolist(), self.log, strict=True)
        ranges = (
            f"{n}: {own or f'{a:g} to {b:g}'}{' (log)' if log else ''}"
            for (n, a, b, log), own in zip(rows, self.choices, strict=True)
        )
        return f"Box({', '.join(ranges)})"

    @property
    def entries(self) -> dict[str, Any]:
        """The `ranges` from which `Box` would build this box again."""
        ends = np.column_stack([self.low, self.high])
        return {n: own or pair for n, own, pair in zip(self.names, self.choices, ends, strict=True)}

    @property
    def levels(self) -> dict[str, Names]:
        """The variables that have named levels."""
        pairs = zip(self.names, self.choices, strict=True)
        return {name: own for name, own in pairs if isinstance(own, tuple)}

    def grid(self, most: int) -> Float[np.ndarray, "C d"] | None:
        """Every point, if all the variables are discrete and there are at `most` this many."""
        if not all(self.choices) or math.prod(len(own or ()) for own in self.choices) > most:
            return None
        return np.array(list(product(*(_numbers(own or ()) for own in self.choices))), float)

    def refuse_choices(self, role: str) -> None:
        """Refuse integers and levels in a box that has this `role`."""
        for name in compress(self.names, self.choices):
            raise ValueError(
                f"{name!r} takes only integers or levels, which {role} cannot. Give it a range "
                "(low, high), or treat each of its values by itself."
            )

    def _snapped(self, xp: Any, unit: Array, points: Array) -> Array:
        """`points` with each discrete variable at a value; those share its unit range equally."""
        if not any(self.choices):
            return points
        numbers = [_numbers(own or range(2)) for own in self.choices]
        layout = [(own.start, own.step, len(own)) for own in numbers]
        start, step, count, log, discrete = (
            np.array(part, ndmin=unit.ndim)
            for part in (*zip(*layout, strict=True), self.log, list(map(bool, self.choices)))
        )
        index = xp.where(log, xp.round((points - start) / step), xp.floor(unit * count))
        return xp.where(discrete, start + step * xp.clip(index, 0, count - 1), points)

    def _where_log(self, fn: Any, points: Array) -> Array:
        """`points`, with `fn` applied to the variables that are on a log scale."""
        if not any(self.log):
            return points
        xp, log = namespace(points), np.array(self.log, ndmin=points.ndim)
        return xp.where(log, fn(xp.where(log, points, 1.0)), points)

    def _ends(self, xp: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The ranges' ends, with as many axes as points of this `shape` have."""
        axes = (1,) * (len(shape) - 1) + (len(self),)
        return xp.asarray(self.low).reshape(axes), xp.asarray(self.high).reshape(axes)

    def to_unit(self, points: Any) -> Any:
        """Scale `points[*rows, d]` so that the box becomes the unit cube. NumPy in, NumPy out."""
        xp = jnp if is_traced(self) else namespace(points)
        low, high = (self._where_log(xp.log, end) for end in self._ends(xp, points.shape))
        return (self._where_log(xp.log, points) - low) / (high - low)

    def from_unit(self, unit: Any) -> Any:
        """Map points of the unit cube into the box; rounding never takes one outside."""
        xp = jnp if is_traced(self) else namespace(unit)
        ends = self._ends(xp, unit.shape)
        low, high = (self._where_log(xp.log, end) for end in ends)
        points = self._where_log(xp.exp, low * (1 - unit) + high * unit)
        inside = xp.clip(points, *ends)
        inside = inside if xp is np else points + jax.lax.stop_gradient(inside - points)
        return self._snapped(xp, unit, inside)

    def per_unit(self, points: Float[np.ndarray, "rows d"]) -> Float[Any, "rows d"]:
        """The slope of `from_unit` at these points of the box."""
        low, high = (self._where_log(np.log, end) for end in self._ends(np, points.shape))
        return (high - low) * np.where(self.log, points, 1.0)

    def numbered(self, points: Any) -> Any:
        """`points` with the index of each level in place of its name."""
        if not self.levels or isinstance(points, jax.Array):
            return points
        if (named := columns_of(points)) and named[0]:
            columns = dict(zip(named[0], named[1], strict=True))
        elif isinstance(points, list) and np.shape(points)[1:] == (len(self),):
            columns = dict(zip(self.names, np.array(points, object).T, strict=True))
        else:
            return points
        for name in self.levels.keys() & columns.keys():
            indices = {level: index for index, level in enumerate(self.levels[name])}
            cells: Any = (
                [] if is_traced(columns[name]) else np.ravel(np.array(columns[name], object))
            )
            if unknown := [cell for cell in cells if isinstance(cell, str) and cell not in indices]:
                raise ValueError(f"{unknown[0]!r} is no level of {name}: {self.levels[name]}.")
            if len(cells):
                numbers = [indices.get(cell, cell) for cell in cells]
                columns[name] = np.reshape(numbers, np.shape(columns[name]))
        return columns

    def _check_choices(self, points: np.ndarray, what: str) -> None:
        for name, own, column in zip(self.names, self.choices, points.T, strict=True):
            if own is None:
                continue
            numbers, named = _numbers(own), isinstance(own, tuple)
            wrong = (column - numbers.start) % numbers.step != 0
            if (wrong := wrong | (named & ((column < 0) | (column >= len(own))))).any():
                row = wrong.argmax()
                raise ValueError(f"{what}[{row}] has {name} = {column[row]:g}; it takes {own}.")

    def rows(self, points: Any, name: str = "x") -> Float[Array, "rows d"]:
        """`points` as rows with this box's columns, with a warning if some lie outside it.

        A level may be given by its name or its index.
        """
        points = table(self.numbered(points), name, self.names)
        if any(self.choices) and not is_traced(points):
            self._check_choices(np.asarray(points), name)
        if not is_traced((points, self)):
            values, low, high = np.asarray(points), np.asarray(self.low), np.asarray(self.high)
            slack = _SLACK * (high - low)
            if len(outside := np.argwhere((values < low - slack) | (values > high + slack))):
                row, column = outside[0]
                warn(
                    f"{name}[{row}] has {self.names[column]} = {values[row, column]:g}, outside "
                    f"the domain's {low[column]:g} to {high[column]:g}: this is extrapolation. "
                    "Widen the domain, or leave that point out."
                )
        return points
