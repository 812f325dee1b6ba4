"""The fitted surrogate, as users and problems see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.arrays import floats, is_traced, leaf, one_or_many, table, warn
from jaxcalib.callables import Jittable
from jaxcalib.data import Runs
from jaxcalib.gaussian import Gaussian
from jaxcalib.mapping import blocked
from jaxcalib.model import AbstractModel
from jaxcalib.space.box import Box
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.outputs import Outputs
from jaxcalib.surrogate.process import Process, Sites
from jaxcalib.surrogate.table import Table
from jaxcalib.surrogate.validation import Validation, leave_one_out


class Prediction(NamedTuple):
    """A mean and a variance for each row, and each output if there are several."""

    mean: Float[Array, "n *q"]
    variance: Float[Array, "n *q"]

    @property
    def sd(self) -> Float[Array, "n *q"]:
        """The square root of the variance."""
        return jnp.sqrt(self.variance)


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


class Surrogate(Jittable, AbstractModel):
    """A Gaussian process fitted to runs of a simulator; made by `fit_surrogate`.

    >>> surrogate.predict([0.3, 0.7], [1.5]).mean.round(2).tolist()
    [0.45, 1.05]
    """

    frame: Frame
    outputs: Outputs
    table: Table
    process: Process
    scalar: bool = eqx.field(static=True)

    def __repr__(self) -> str:
        names = ", ".join(self.domain.names + self.parameters.names)
        if is_traced(self):
            return f"Surrogate({names})"
        scales = ", ".join(f"{n} {np.median(s):.3g}" for n, s in self.length_scales.items())
        return (
            f"Surrogate of {self.table.size} runs and {len(self.outputs.scale)} output(s)\n"
            f"  length scales, as shares of each range: {scales}\n"
            f"  nugget sd: {np.median(self.nugget_sd):.3g}\n  {self.validate()}"
        )

    @property
    def domain(self) -> Box:
        """The ranges of the controls."""
        return self.frame.domain

    @property
    def parameters(self) -> Box:
        """The ranges that scale the parameters."""
        return self.frame.parameters

    @property
    def runs(self) -> Runs:
        """The finished runs that it was fitted to."""
        return self.table.runs(self.scalar)

    @property
    def length_scales(self) -> dict[str, np.ndarray]:
        """For each input, every component's length scale as a share of the input's range."""
        with np.errstate(divide="ignore"):
            scales = 1 / np.asarray(self.process.rates).T
        return dict(zip(self.domain.names + self.parameters.names, scales, strict=True))

    @property
    def nugget_sd(self) -> np.ndarray:
        """For each output, the sd of the roughness that the surrogate does not try to follow."""
        variance = np.asarray(self.process.nugget) * np.asarray(self.process.solved.variance)
        return np.sqrt(np.asarray(self.outputs.loadings) ** 2 @ variance)

    @property
    def exact(self) -> bool:
        return False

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

    def predict(self, x: Any, theta: Any) -> Prediction:
        """The mean and variance at each row `(x[i], theta[i])`.

        A single `x[d]` or `theta[p]` serves every row of the other; if both are single, so is the
        result. The variance includes the nugget.
        """
        x, single = one_or_many(np.zeros(0) if x is None else x, len(self.domain))
        theta, one_theta = one_or_many(theta, len(self.parameters))
        x, theta = self.domain.rows(x), table(theta, "theta", len(self.parameters))
        if len(x) != len(theta) and 1 not in (len(x), len(theta)):
            raise ValueError(
                f"x has shape {x.shape} and theta has shape {theta.shape}, but predict goes row "
                "by row. Give them the same number of rows, or a single row of one."
            )
        prediction = _predict(self, x, theta)
        return Prediction(*(a[0] for a in prediction)) if single and one_theta else prediction

    def mean_only(self) -> "SurrogateMean":
        """The surrogate's mean as an exact model, which ignores the surrogate's own error."""
        return SurrogateMean(self)

    def validate(self) -> Validation:
        """Predict each distinct run from the others: Q², residuals and band coverage."""
        mean, variance = leave_one_out(self.process, self.outputs, self.table)
        parts = np.asarray(self.table.y), np.asarray(mean), np.sqrt(np.asarray(variance))
        distinct = np.asarray(self.process.solved.whitener)[0].any(axis=0)
        rows = (distinct, 0 if self.scalar else slice(None))
        return Validation(*(part[rows] for part in parts))

    def update(self, runs: Runs) -> "Surrogate":
        """Add `runs`, holding the length scales and the nugget: one factorisation, no search."""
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

    def expecting(self, x: Any, theta: Any) -> "Surrogate":
        """The surrogate as certain as it will be once these runs are made, with the same mean."""
        means = [
            _predict(self, *row).mean
            for row in zip(floats(x)[:, None], floats(theta)[:, None], strict=True)
        ]
        updated = self.update(Runs(x, theta, np.concatenate(means)))
        return eqx.tree_at(_sizes, updated, _sizes(self))

    def doubted(self, factor: float) -> "Surrogate":
        """The surrogate with its variance multiplied by `factor`."""
        variance = leaf(floats(self.process.solved.variance) * factor)
        return eqx.tree_at(lambda surrogate: surrogate.process.solved.variance, self, variance)


def _sizes(surrogate: Surrogate) -> tuple[Array, Outputs]:
    return surrogate.process.solved.variance, surrogate.outputs


@jax.jit(static_argnames="scalar")
def condition(
    frame: Frame, outputs: Outputs, table: Table, rates: Array, nugget: Array, scalar: bool
) -> Surrogate:
    """The surrogate of the runs in `table`, for given hyperparameters of each component."""
    sites, outputs = sites_of(frame, table), outputs.checked_on(table.y, table.mask)
    components = outputs.reduce(table.y)
    process = each(lambda *own: Process.condition(frame, sites, *own), components, rates, nugget)
    return Surrogate(frame, outputs, table, process, scalar)


@jax.jit
def _predict(surrogate: Surrogate, x: Array, theta: Array) -> Prediction:
    count = len(theta) if len(x) == 1 else len(x)
    rows = tuple(jnp.broadcast_to(part, (count, part.shape[1])) for part in (x, theta))
    both = blocked(lambda row: surrogate.marginals(row[0][None], row[1]), rows, surrogate.cost)
    return Prediction(*(part[:, 0] for part in both))


class SurrogateMean(AbstractModel):
    """A surrogate's mean, treated as exact."""

    surrogate: Surrogate

    @property
    def cost(self) -> int:
        return self.surrogate.cost

    def mean(self, x: Array, theta: Array) -> Array:
        return self.surrogate.mean(x, theta)


def surrogate_of(model: Any) -> Surrogate | None:
    """The surrogate that `model` is, or is the mean of; `None` for any other model."""
    fitted = model.surrogate if isinstance(model, SurrogateMean) else model
    return fitted if isinstance(fitted, Surrogate) else None
