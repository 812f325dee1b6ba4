"""The surrogate's distribution of the margin `Δ = Y(θ, u) − a·Y(θ*(u), u) − b`.

Parameters are acceptable in an environment where the margin is at most 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from jaxcalib.acquisition.base import Rows
from jaxcalib.surrogate.process import Process, Projection
from jaxcalib.surrogate.stationary import GlobalSurrogate

# Near a minimiser the margin's variance cancels to rounding error, so it keeps this share.
_LEAST_VARIANCE_SHARE = 1e-6


class PredictedCost(NamedTuple):
    """The surrogate's mean and variance at rows `(u, theta)`, in the cost's units."""

    rows: Rows
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    projection: Projection

    def take(self, index: Any) -> "PredictedCost":
        """Some of the rows."""
        return jax.tree.map(lambda part: part[index], self)


def _process(surrogate: GlobalSurrogate) -> Process:
    return jax.tree.map(lambda part: part[0], surrogate.process)


def predict_cost(
    surrogate: GlobalSurrogate, u: Float[Array, "n d"], theta: Float[Array, "*rows p"]
) -> PredictedCost:
    """The cost in each environment, for one `theta` or for a row of it each."""
    rows = u, jnp.broadcast_to(theta, (len(u), theta.shape[-1]))
    projection, variance = _process(surrogate).at_rows(surrogate.inputs, *rows)
    centre, scale = surrogate.outputs.centre[0], surrogate.outputs.scale[0]
    return PredictedCost(rows, centre + scale * projection.mean, scale**2 * variance, projection)


def joined(*parts: PredictedCost) -> PredictedCost:
    """The rows of all the parts."""
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)


def covariance(surrogate: GlobalSurrogate, a: PredictedCost, b: PredictedCost) -> Array:
    """The covariance of every row of `a` with every row of `b`."""
    between, scale = _process(surrogate).between, surrogate.outputs.scale[0]
    return scale**2 * between(surrogate.inputs, a.rows, a.projection, b.rows, b.projection)


class Margin(NamedTuple):
    """The margin at each row of `here`. That row of `best` is its environment's minimiser."""

    here: PredictedCost
    best: PredictedCost
    a: Array
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]

    @classmethod
    def of(
        cls, surrogate: GlobalSurrogate, here: PredictedCost, best: PredictedCost, a: Any, b: Any
    ) -> "Margin":
        """The margin, of mean `m − a·m* − b` and variance `s² + a²s*² − 2a·cov`."""

        def paired(first: PredictedCost, second: PredictedCost) -> Array:
            return covariance(surrogate, first.take(None), second.take(None))[0, 0]

        independent = here.variance + a**2 * best.variance
        variance = independent - 2 * a * jax.vmap(paired)(here, best)
        variance = jnp.maximum(variance, _LEAST_VARIANCE_SHARE * independent + 1e-300)
        return cls(here, best, jnp.asarray(a, float), here.mean - a * best.mean - b, variance)

    @property
    def score(self) -> Float[Array, " n"]:
        """The mean in sds."""
        return self.mean / jnp.sqrt(self.variance)

    @property
    def probability(self) -> Float[Array, " n"]:
        """The probability that each row is acceptable."""
        return ndtr(-self.score)

    def take(self, index: Array) -> "Margin":
        """Some of the rows."""
        here, best = self.here.take(index), self.best.take(index)
        return Margin(here, best, self.a, self.mean[index], self.variance[index])

    def removed(self, surrogate: GlobalSurrogate, runs: PredictedCost) -> Float[Array, "n C"]:
        """The share of each row's variance that each of the `runs` would remove."""
        shared = covariance(surrogate, self.here, runs)
        shared -= self.a * covariance(surrogate, self.best, runs)
        return jnp.minimum(shared**2 / jnp.outer(self.variance, runs.variance), 1.0)
