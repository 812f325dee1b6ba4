"""The global surrogate: stationary Gaussian processes over the whole domain and prior."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcalib.arrays import floats, leaf, warn
from jaxcalib.data import Runs
from jaxcalib.gaussian import Gaussian
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.outputs import Outputs
from jaxcalib.surrogate.process import Process, Sites
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.table import Table
from jaxcalib.surrogate.validation import Validation, leave_one_out


def sites_of(frame: Frame, table: Table) -> Sites:
    """The runs as the processes see them.

    A run that repeats an earlier one's inputs and outputs is masked. It says nothing new, but would
    pass for proof that the simulator is smooth and the process variance small.
    """
    unit, y = frame.unit(table.x, table.theta), table.y - table.y[:1]
    digest = (y / (jnp.abs(y).max(axis=0, keepdims=True) + 1e-300)) @ np.cos(np.arange(y.shape[1]))
    repeats = jnp.tri(len(y), k=-1, dtype=bool) & (jnp.abs(digest[:, None] - digest[None]) < 1e-6)
    for column in unit.T:
        repeats &= jnp.abs(column[:, None] - column[None]) < 1e-7
    mask = jnp.where(repeats.any(axis=1), 0.0, table.mask)
    return Sites(unit, frame.terms(table.x, table.theta), mask)


def each(fn: Callable[..., Any], *stacked: Any) -> Any:
    """Apply `fn` to each component in turn, and stack the results."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(fn)(*stacked)
    # XLA's batched products are slower than its plain ones, even for a batch of one.
    return jax.tree.map(lambda part: part[None], fn(*jax.tree.map(lambda a: a[0], stacked)))


class GlobalSurrogate(Surrogate):
    """A surrogate that gives every run the same weight; made by `fit_surrogate`."""

    outputs: Outputs
    process: Process

    @property
    def length_scales(self) -> dict[str, np.ndarray]:
        with np.errstate(divide="ignore"):
            scales = 1 / np.asarray(self.process.rates).T
        return dict(zip(self.domain.names + self.parameters.names, scales, strict=True))

    @property
    def nugget_sd(self) -> np.ndarray:
        variance = np.asarray(self.process.nugget) * np.asarray(self.process.solved.variance)
        return np.sqrt(np.asarray(self.outputs.loadings) ** 2 @ variance)

    @property
    def cost(self) -> int:
        return self.process.solved.weights.size

    @property
    def covariance_operations(self) -> int:
        return 2 * self.process.solved.whitener.size

    def _shaped(self, outputs: Array) -> Array:
        return outputs[:, 0] if self.scalar else outputs

    def mean(self, x: Array, theta: Array) -> Array:
        mean = each(lambda process: process.at_theta(self.frame, x, theta)[0].mean, self.process)
        return self._shaped(self.outputs.expand(mean))

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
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
        grown = Table.of(self.runs + runs, len(self.table.mask))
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
        means = [
            self.predict(*row).mean
            for row in zip(floats(x)[:, None], floats(theta)[:, None], strict=True)
        ]
        updated = self.update(Runs(x, theta, np.concatenate(means)))
        return eqx.tree_at(_sizes, updated, _sizes(self))

    def doubted(self, factor: float) -> "GlobalSurrogate":
        """The surrogate with its variance multiplied by `factor`."""
        variance = leaf(floats(self.process.solved.variance) * factor)
        return eqx.tree_at(lambda surrogate: surrogate.process.solved.variance, self, variance)


def _sizes(surrogate: GlobalSurrogate) -> tuple[Array, Outputs]:
    return surrogate.process.solved.variance, surrogate.outputs


@jax.jit(static_argnames="scalar")
def condition(
    frame: Frame, outputs: Outputs, table: Table, rates: Array, nugget: Array, scalar: bool
) -> GlobalSurrogate:
    """The surrogate of the runs in `table`, for given hyperparameters of each component."""
    sites, outputs = sites_of(frame, table), outputs.checked_on(table.y, table.mask)
    components = outputs.reduce(table.y)
    process = each(lambda *own: Process.condition(frame, sites, *own), components, rates, nugget)
    return GlobalSurrogate(frame, table, scalar, outputs, process)
