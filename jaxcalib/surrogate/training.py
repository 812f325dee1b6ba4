"""The runs that a surrogate is fitted to, and checks that they cover what it is asked about."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, leaf, warn
from jaxcalib.data import Runs
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior

# Values that differ by less than this share of their size are one value, rounded.
_ROUNDING = 1e-7
# The runs should span these shares of each parameter's prior. A mean used as exact gives no sign
# that it extrapolates, so it needs what any Latin hypercube of 3 runs spans. A surrogate needs
# less, since its bands widen.
_LEAST_SPAN_OF_MEAN, _LEAST_SPAN = 1 / 3, 0.02


def capacity_for(count: int) -> int:
    """The padded size for `count` runs: steps of 32, growing to an eighth or so of the count."""
    step = max(32, 2 ** (count.bit_length() - 3))
    return -(-max(count, 1) // step) * step


class TrainingSet(NamedTuple):
    """Runs, padded to one of a few sizes so that adding one rarely recompiles.

    `mask` is 1 for a run. The padding repeats a real row, so it is finite.
    """

    x: Float[Array, "M d"]
    theta: Float[Array, "M p"]
    y: Float[Array, "M q"]
    mask: Float[Array, " M"]

    @classmethod
    def of(cls, runs: Runs, capacity: int = 0) -> "TrainingSet":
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


def scaled_runs(runs: Runs, domain: Box, parameters: Box) -> tuple[Any, ...]:
    """The inputs `[M, D]` in units of their ranges, the outputs `[M, q]`, and their slopes.

    Those are `[M, p, q]`, in the same units; or `None` if no run has a Jacobian.
    """
    x, theta, y, slopes = *map(np.asarray, (runs.x, runs.theta, runs.y)), None
    if runs.jacobian is not None:
        jacobian = np.asarray(runs.jacobian).reshape(len(y), runs.outputs, theta.shape[1])
        slopes = jacobian.swapaxes(1, 2) * parameters.per_unit(theta)[:, :, None]
    unit = np.column_stack([domain.to_unit(x), parameters.to_unit(theta)])
    return unit, y.reshape(len(y), runs.outputs), slopes


def constant_inputs(training: TrainingSet, names: tuple[str, ...]) -> dict[str, float]:
    """Each control or parameter, of the `names` given, that has one value in every run."""
    columns = np.hstack([training.x, training.theta]).T
    return {
        name: float(column[0])
        for name, column in zip(names, columns, strict=True)
        if np.ptp(column) <= _ROUNDING * np.abs(column).max()
    }


def refuse_constant(training: TrainingSet, names: tuple[str, ...], needed: tuple[str, ...]) -> None:
    """Refuse runs that never changed one of the `needed` inputs."""
    if is_traced(training):
        return
    for name, value in constant_inputs(training, names).items():
        if name in needed:
            raise ValueError(
                f"Every run has {name} = {value:g}, so the surrogate cannot tell what a change "
                "of it does. Add runs at other values, or fix it."
            )


def warn_of_other_values(
    training: TrainingSet, names: tuple[str, ...], columns: list[np.ndarray]
) -> None:
    """Warn if one of the `columns` of inputs departs from a value that every run has."""
    for name, value in constant_inputs(training, names).items():
        column = columns[names.index(name)]
        if (others := column[~np.isclose(column, value, rtol=10 * _ROUNDING, atol=0)]).size:
            warn(
                f"Every run has {name} = {value:g}, so a prediction at {others[0]:g} and its band "
                "are guesses. Add runs at other values."
            )


def warn_of_wide_prior(training: TrainingSet, prior: Prior, mean_only: bool) -> None:
    """Warn if the runs span little of a free parameter's prior."""
    if is_traced((training, prior)):
        return
    theta, least = np.asarray(training.theta), _LEAST_SPAN_OF_MEAN if mean_only else _LEAST_SPAN
    low, high = theta.min(axis=0), theta.max(axis=0)
    low, high = low[prior.free_columns], high[prior.free_columns]
    if prior.plain:
        ends = np.array([prior.entries[name] for name in prior.free]).reshape(-1, 2).T
        shares = (np.clip(high, *ends) - np.clip(low, *ends)) / (ends[1] - ends[0])
    else:
        if is_traced(draws := prior.spread()):  # Under a caller's `jit`, though the prior is known.
            return
        shares = ((low <= np.asarray(draws)) & (np.asarray(draws) <= high)).mean(axis=0)
    for name, share, *span in zip(prior.free, shares, low, high, strict=True):
        if share < least:
            warn(
                f"The runs have {name} from {span[0]:g} to {span[1]:g}, which is {share:.0%} of "
                "its prior: the rest is extrapolation. Narrow the prior, or make runs across it."
            )
