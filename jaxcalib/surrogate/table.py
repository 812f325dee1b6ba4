"""Runs padded to one of a few sizes, so that a growing table rarely recompiles."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, leaf
from jaxcalib.data import Runs


def capacity_for(count: int) -> int:
    """The padded size for `count` runs: steps of 32, growing to an eighth or so of the count."""
    step = max(32, 2 ** (count.bit_length() - 3))
    return -(-max(count, 1) // step) * step


class Table(NamedTuple):
    """Runs, where `mask` is 1, then padding: finite repeats of a real row."""

    x: Float[Array, "M d"]
    theta: Float[Array, "M p"]
    y: Float[Array, "M q"]
    mask: Float[Array, " M"]

    @classmethod
    def of(cls, runs: Runs, capacity: int = 0) -> "Table":
        """The finished `runs`, with room for `capacity` in all."""
        xp: Any = jnp if is_traced(runs) else np
        x, theta, y = floats(runs.x), floats(runs.theta), floats(runs.y).reshape(len(runs), -1)
        finished = xp.isfinite(y).all(axis=1)
        mask = xp.arange(max(capacity, capacity_for(len(runs)))) < finished.sum()
        order = xp.argsort(~finished, stable=True)
        rows = order[xp.where(mask, xp.arange(len(mask)), 0)]
        x, theta, y = (leaf(xp.asarray(part)[rows]) for part in (x, theta, y))
        return cls(x, theta, y, leaf(mask))

    @property
    def size(self) -> int:
        """The number of runs."""
        return int(np.asarray(self.mask).sum())

    def runs(self, scalar: bool) -> Runs:
        """The runs without the padding; `y` is `[M]` if `scalar`."""
        x, theta, y = (np.asarray(part)[: self.size] for part in (self.x, self.theta, self.y))
        return Runs(x, theta, y[:, 0] if scalar else y)
