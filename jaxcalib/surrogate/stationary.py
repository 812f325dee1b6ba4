"""The global surrogate: stationary Gaussian processes over the whole domain and prior."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, leaf, warn
from jaxcalib._util.limits import MAX_POINTS
from jaxcalib._util.mapping import blocked
from jaxcalib.data import Runs
from jaxcalib.gaussian import Gaussian
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.outputs import Outputs
from jaxcalib.surrogate.process import Process, sites_of
from jaxcalib.surrogate.search import STARTS, Settings, search
from jaxcalib.surrogate.surrogate import Surrogate, predicted_rows
from jaxcalib.surrogate.table import Table
from jaxcalib.surrogate.validation import Validation, leave_one_out

# Runs that widen an input's spread by more than this factor call for new length scales.
_WIDENING = 10.0
# Among more points than a dense covariance can hold, so many carry the error.
_KNOTS = 257
# The most numbers, points by runs, that a mean holds at once: 128 MB.
_MOST_AT_ONCE = 2**24


def each(fn: Callable[..., Any], *stacked: Any) -> Any:
    """Apply `fn` to each process in turn, and stack the results."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(fn)(*stacked)
    # XLA's batched products are slower than its plain ones, even for a batch of one.
    return jax.tree.map(lambda part: part[None], fn(*jax.tree.map(lambda a: a[0], stacked)))


def _covering(scaled: Float[Array, "n d"], x: Float[Array, "n d"]) -> Float[Array, "u d"]:
    """Rows of `x`, each the farthest from those before when `scaled`: `spread_first` for `jit`."""

    def farthest(gaps: Array, _: None) -> tuple[Array, Array]:
        row = gaps.argmax()
        return jnp.minimum(gaps, ((scaled - scaled[row][None]) ** 2).sum(axis=1)), row

    return x[jax.lax.scan(farthest, jnp.full(len(x), np.inf, float), length=_KNOTS)[1]]


class GlobalSurrogate(Surrogate):
    """A surrogate that gives every run the same weight; made by `fit_surrogate`.

    `process` stacks one process for each component, or holds the one that all outputs share. If
    there are `knots`, `gaussian` interpolates the error from those controls to the points.
    """

    outputs: Outputs
    process: Process
    knots: Float[Array, "u d"] | None = None

    @property
    def settings(self) -> Settings:
        """What its search settled."""
        return Settings(self.frame, self.outputs, self.process.rates, self.process.nugget)

    @property
    def length_scales(self) -> dict[str, np.ndarray]:
        with np.errstate(divide="ignore"):
            scales = 1 / np.asarray(self.process.rates).T
        return dict(zip(self.input_names, scales, strict=True))

    @property
    def nugget_sd(self) -> np.ndarray:
        variance = np.asarray(self.process.nugget) * np.asarray(self.process.solved.variance)
        return np.sqrt(np.asarray(_process_variance(self.outputs, variance[:, None])))[0]

    @property
    def cost(self) -> int:
        return max(len(self.process.nugget) * len(self.table.mask), self.table.y.shape[1])

    @property
    def covariance_operations(self) -> int:
        return 2 * self.process.solved.whitener.size

    def gaussian_cost(self, points: int, size: int) -> int:
        if self.knots is None:
            return super().gaussian_cost(points, size)
        rank = len(self.knots) * self.outputs.axes.shape[1]
        return len(self.knots) * self.cost + rank**2 + 8 * size * self.outputs.axes.shape[1]

    def in_length_scales(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Controls in units of their shortest length scales."""
        return self.domain.to_unit(x) * self.process.rates.max(axis=0)[None, : x.shape[1]]

    def _shaped(self, outputs: Array) -> Array:
        return outputs[:, 0] if self.scalar else outputs

    def process_means(self, x: Array, theta: Array) -> Float[Array, "G n *q"]:
        """Each process's mean at the rows `(x[i], theta)`."""

        def means(x: Array) -> Array:
            return each(lambda process: process.projected(self.frame, x, theta).mean, self.process)

        if len(x) * self.cost <= _MOST_AT_ONCE:
            return means(x)
        return blocked(lambda row: means(row[None])[:, 0], x, self.cost).swapaxes(0, 1)

    def mean(self, x: Array, theta: Array) -> Array:
        return self._shaped(self.outputs.expand(self.process_means(x, theta)))

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        knots = self.knots
        if knots is None and len(x) > MAX_POINTS:
            knots = _covering(self.in_length_scales(x), x)
        if knots is not None:
            parts = each(lambda p: p.at_knots(self.frame, x, knots, theta), self.process)
            return self.outputs.interpolated(self.process_means(x, theta), *parts)
        seen, covariance = each(lambda p: p.at_theta(self.frame, x, theta), self.process)
        return self.outputs.gaussian(seen.mean, covariance)

    def marginals(self, x: Array, theta: Array) -> tuple[Array, Array]:
        theta = jnp.broadcast_to(theta, (len(x), len(self.parameters)))
        seen, variance = each(lambda process: process.at_rows(self.frame, x, theta), self.process)
        mean, variance = self.outputs.expand(seen.mean), self.outputs.expand_variance(variance)
        return self._shaped(mean), self._shaped(variance)

    def validate(self) -> Validation:
        mean, variance = leave_one_out(self.process, self.outputs, self.table)
        parts = np.asarray(self.table.y), np.asarray(mean), np.sqrt(np.asarray(variance))
        distinct = np.asarray(self.process.solved.whitener)[0].any(axis=0)
        rows = (distinct, 0 if self.scalar else slice(None))
        return Validation(*(part[rows] for part in parts))

    def update(self, runs: Runs) -> "GlobalSurrogate":
        """Add `runs`, holding the length scales and the nugget: one factorisation, no search.

        Only if they take an input far beyond the earlier runs' spread, so that its length scale
        was never learned, is the search made again.
        """
        grown = Table.of(self.runs + runs, len(self.table.mask))
        if not (
            np.asarray(_spread(self.frame, grown)) > _WIDENING * np.asarray(self.frame.spread)
        ).any():
            return self._holding(grown).failing(self.failures)
        frame, outputs, rates, nugget = search(
            jax.random.key(0), self.frame, grown, STARTS, self.settings
        )
        return condition(frame, outputs, grown, rates, nugget, self.scalar).failing(self.failures)

    def _holding(self, grown: Table) -> "GlobalSurrogate":
        """The surrogate of the runs in `grown`, with these hyperparameters."""
        rates, nugget = self.process.rates, np.asarray(self.process.nugget)
        for factor in 100.0 ** np.arange(7):
            updated = condition(
                self.frame, self.outputs, grown, rates, nugget * factor, self.scalar
            )
            if np.isfinite(np.asarray(updated.process.solved.log_likelihood)).all():
                if factor > 1:
                    warn(f"The new runs needed a nugget {factor:g} times larger; fit afresh.")
                return updated
        raise ValueError("The kernel is not positive definite on these runs; use another kernel.")

    def expecting(self, x: Any, theta: Any) -> "GlobalSurrogate":
        """The surrogate as certain as it will be once these runs are made, with the same mean."""
        rows = zip(floats(x)[:, None], floats(theta)[:, None], strict=True)
        means = np.concatenate([predicted_rows(self, *row).mean for row in rows])
        updated = self._holding(Table.of(self.runs + Runs(x, theta, means), len(self.table.mask)))
        return eqx.tree_at(_sizes, updated, _sizes(self)).failing(self.failures)

    def doubted(self, factor: float) -> "GlobalSurrogate":
        """The surrogate with its variance multiplied by `factor`."""
        variance = leaf(floats(self.process.solved.variance) * factor)
        return eqx.tree_at(lambda surrogate: surrogate.process.solved.variance, self, variance)


@jax.jit
def _process_variance(outputs: Outputs, variance: Float[Array, "G n"]) -> Float[Array, "n q"]:
    return outputs.process_variance(variance)


@jax.jit
def _spread(frame: Frame, table: Table) -> Array | None:
    return frame.adapted(table.x, table.theta, table.mask).spread


def _sizes(surrogate: GlobalSurrogate) -> tuple[Array, Outputs]:
    return surrogate.process.solved.variance, surrogate.outputs


@jax.jit(static_argnames="scalar")
def condition(
    frame: Frame, outputs: Outputs, table: Table, rates: Array, nugget: Array, scalar: bool
) -> GlobalSurrogate:
    """The surrogate of the runs in `table`, for given hyperparameters of each process."""
    sites, values = sites_of(frame, table), outputs.reduce(table.y)
    process = each(lambda *own: Process.condition(frame, sites, *own), values, rates, nugget)
    outputs = outputs.checked_on(table.y, table.mask, process.solved)
    return GlobalSurrogate(frame, table, scalar, outputs, process)
