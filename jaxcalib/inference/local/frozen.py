"""The likelihood of a surrogate whose covariance is frozen at its average over the posterior.

`N(y; μ(θ), S(θ) + noise)` is highest where the surrogate is least sure, if the model is imperfect.
With one covariance `S̄` for every θ, the surrogate's error widens the posterior and attracts no
mass. `S̄` is held as a few directions among the whitened residuals, so that it costs one small
product whatever the noise and the discrepancy are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import padded
from jaxcalib._util.compiling import host_jit
from jaxcalib.data import Observations
from jaxcalib.gaussian import Diagonal
from jaxcalib.problem.model import AbstractModel
from jaxcalib.problem.problem import Problem
from jaxcalib.surrogate.local.fit import ERROR_RANK
from jaxcalib.surrogate.local.process import principal

# The host has so many rows evaluated at once, so that one compilation serves every need.
_BLOCK = 32
# Errors are whitened by a difference over this many noise sds, where the noise is near constant.
_PROBE = 0.01


class _Outputs(AbstractModel):
    """A model whose outputs at the field points are given."""

    outputs: Float[Array, "n *q"]
    originals: tuple[int, ...] | None = eqx.field(static=True)

    def mean(self, x: Array, theta: Array) -> Array:
        # Of replicated points, a problem asks only for the first.
        whole = len(x) == len(self.outputs)
        return self.outputs if whole else self.outputs[np.unique(self.originals or ())]


def stand_in(data: Observations) -> AbstractModel:
    """A model with the data's shape, for a problem whose outputs will be supplied."""
    return _Outputs(data.y, data.originals)


class Evaluated(NamedTuple):
    """For each set of outputs: the data's log density, and what it is made of.

    Attributes:
        residuals: Measured minus predicted, whitened by the measurement errors alone.
        widened: The same, whitened by the surrogate's error too.
        sd: Each measurement's error.
        log_sd: The mean log of the errors' scale.
        gradient: The slope of the log density in the outputs.
    """

    log_likelihood: Float[Any, " B"]
    residuals: Float[Any, "B m"]
    widened: Float[Any, "B m"]
    sd: Float[Any, "B m"]
    log_sd: Float[Any, " B"]
    gradient: Float[Any, "B m"]


class FrozenLikelihood(eqx.Module):
    """The density of the data given the simulator's outputs, which have an error of their own.

    That error has `variances` along orthonormal `axes`, in units of the measurement errors when
    their scale is `log_sd`. Under a noise that is known, or known up to one factor, this is exactly
    `N(y; outputs, S̄ + noise)`.
    """

    problem: Problem
    data: Observations
    axes: Float[Any, "k m"]
    variances: Float[Any, " k"]
    log_sd: Float[Any, ""]

    @classmethod
    def exact(cls, problem: Problem, data: Observations) -> "FrozenLikelihood":
        """The likelihood of outputs that have no error. The problem's own model is not used."""
        problem = eqx.tree_at(lambda own: own.model, problem, stand_in(data))
        rank = min(ERROR_RANK, data.y.size)
        return cls(problem, data, np.zeros((rank, data.y.size)), np.zeros(rank), np.zeros(()))

    def _parts(self, outputs: Array, values: Array) -> tuple[Array, ...]:
        """The residuals, plain and widened; each error's sd; their mean log; `½ log det V`."""
        given = _Outputs(outputs.reshape(self.data.y.shape), self.data.originals)
        problem = eqx.tree_at(lambda own: own.model, self.problem, given)
        exact = problem.observed(self.data, values)
        residuals = exact.whiten(self.data.flat - exact.mean)
        log_sd = exact.half_log_det / self.data.seen.sum()
        growth = 1 + self.variances * jnp.exp(2 * (self.log_sd - log_sd))
        widened = residuals + (self.axes @ residuals * (jax.lax.rsqrt(growth) - 1)) @ self.axes
        half_log_det = exact.half_log_det + 0.5 * jnp.log(growth).sum()
        return residuals, widened, jnp.sqrt(exact.variance), log_sd, half_log_det

    def log_prob(self, outputs: Float[Array, " m"], values: Array) -> Float[Array, ""]:
        """The log density of the data, given the outputs and the `values` of the unknowns."""
        _, widened, _, _, half_log_det = self._parts(outputs, values)
        peak = self.data.log_likelihood(Diagonal(self.data.flat, jnp.ones(len(widened))))
        return peak - 0.5 * widened @ widened - half_log_det

    def residual_gaussian(self, outputs: Float[Array, " m"], values: Array) -> Diagonal:
        """A Gaussian whose log density at zero is `log_prob`, up to a constant."""
        _, widened, _, _, half_log_det = self._parts(outputs, values)
        sd = jnp.exp(half_log_det / len(widened))
        return Diagonal(sd * widened, jnp.full(len(widened), sd**2))

    def evaluate(self, outputs: Float[np.ndarray, "B m"], values: np.ndarray) -> Evaluated:
        """On the host, for rows of outputs and of values; one row of values serves all."""
        values = np.broadcast_to(values, (len(outputs), values.shape[-1]))
        starts = np.arange(0, len(outputs), _BLOCK)
        blocks = np.minimum(starts[:, None] + np.arange(_BLOCK), len(outputs) - 1)
        found = [_evaluate(self, outputs[rows], values[rows]) for rows in blocks]
        return Evaluated(*(np.concatenate(p)[: len(outputs)] for p in zip(*found, strict=True)))

    def misfits(self, outputs: Callable[[slice], np.ndarray], values: np.ndarray) -> np.ndarray:
        """Minus the log likelihood at each row of `values`, taking `outputs` for a few at once."""
        blocks = (slice(start, start + _BLOCK) for start in range(0, len(values), _BLOCK))
        found = [self.evaluate(outputs(rows), values[rows]).log_likelihood for rows in blocks]
        return -np.concatenate(found)

    def whitened(
        self, errors: Float[np.ndarray, "r m"], outputs: Float[np.ndarray, " m"], values: np.ndarray
    ) -> tuple[Float[np.ndarray, "r m"], np.ndarray]:
        """Rows of `errors`, whitened as residuals are at these outputs and values; and `log_sd`."""
        there = self.evaluate(outputs[None], values)
        steps = _PROBE / (np.abs(errors / there.sd).max(axis=1, keepdims=True) + 1e-100)
        moved = self.evaluate(outputs + steps * errors, values)
        return (there.residuals - moved.residuals) / steps, np.asarray(there.log_sd[0])

    def with_error(
        self, factor: Float[np.ndarray, "r m"], outputs: Float[np.ndarray, " m"], values: np.ndarray
    ) -> "FrozenLikelihood":
        """With `S̄ = factorᵀ factor`, whitened as the errors are at these outputs and values."""
        white, log_sd = self.whitened(factor, outputs, values)
        variances, mixes = principal(white, rank := len(self.axes))
        kept = variances > max(1e-13 * variances[0], 1e-30)
        axes = np.linalg.qr((mixes[kept] @ white).T)[0].T
        error = padded(axes, rank), padded(variances[kept], rank)
        return FrozenLikelihood(self.problem, self.data, *error, log_sd)


@host_jit
def _evaluate(likelihood: FrozenLikelihood, outputs: Array, values: Array) -> Evaluated:
    def one(outputs: Array, values: Array) -> Evaluated:
        log_prob, gradient = jax.value_and_grad(likelihood.log_prob)(outputs, values)
        log_prob = jnp.where(jnp.isfinite(log_prob), log_prob, -jnp.inf)
        residuals, widened, sd, log_sd, _ = likelihood._parts(outputs, values)
        return Evaluated(log_prob, residuals, widened, sd, log_sd, gradient)

    return jax.vmap(one)(outputs, values)
