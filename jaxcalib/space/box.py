"""Named ranges, and the map between them and the unit cube."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, leaf, namespace, table, warn

# A point outside a range by this share of its width is a rounded end, not extrapolation.
_SLACK = 1e-3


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


class Box(eqx.Module):
    """A range for each named variable, such as the controls that a measurement is made at.

    Variables named in `log` are spread and scaled by their logarithm.

    >>> jc.Box({"load": (3.8, 5.5), "time": (1, 100)}, log=["time"])
    Box(load: 3.8 to 5.5, time: 1 to 100 (log))
    """

    names: tuple[str, ...] = eqx.field(static=True)
    log: tuple[bool, ...] = eqx.field(static=True)
    low: Float[Array, " d"]
    high: Float[Array, " d"]

    def __init__(self, ranges: Mapping[str, Any], log: Iterable[str] = ()) -> None:
        if not isinstance(ranges, Mapping):
            raise TypeError(
                f'A Box takes named ranges, as in Box({{"x": (0, 1)}}); got {ranges!r}.'
            )
        ends = {name: check_range(name, pair) for name, pair in ranges.items()}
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
        ranges = (f"{n}: {a:g} to {b:g}{' (log)' if log else ''}" for n, a, b, log in rows)
        return f"Box({', '.join(ranges)})"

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
        return inside if xp is np else points + jax.lax.stop_gradient(inside - points)

    def per_unit(self, points: Float[np.ndarray, "rows d"]) -> Float[Any, "rows d"]:
        """The slope of `from_unit` at these points of the box."""
        low, high = (self._where_log(np.log, end) for end in self._ends(np, points.shape))
        return (high - low) * np.where(self.log, points, 1.0)

    def rows(self, points: Any, name: str = "x") -> Float[Array, "rows d"]:
        """`points` as rows with this box's columns, with a warning if some lie outside it."""
        points = table(points, name, self.names)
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
