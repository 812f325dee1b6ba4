"""What a surrogate of the cost knows of the margin `Δ = Y(θ, u) − a·Y(θ*(u), u) − b`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from jaxcalib.acquisition.failures import Rows
from jaxcalib.surrogate.process import Process, Projection
from jaxcalib.surrogate.stationary import GlobalSurrogate


class Seen(NamedTuple):
    """The process at rows `(u, theta)`: its mean and variance, in the cost's units."""

    rows: Rows
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    projection: Projection

    def take(self, index: Any) -> "Seen":
        """Some of the rows."""
        return jax.tree.map(lambda part: part[index], self)


def _process(surrogate: GlobalSurrogate) -> Process:
    return jax.tree.map(lambda part: part[0], surrogate.process)


def see(surrogate: GlobalSurrogate, u: Float[Array, "n d"], theta: Float[Array, "*n p"]) -> Seen:
    """The process at each environment, for one `theta` or a row of it each."""
    rows = u, jnp.broadcast_to(theta, (len(u), theta.shape[-1]))
    projection, variance = _process(surrogate).at_rows(surrogate.inputs, *rows)
    centre, scale = surrogate.outputs.centre[0], surrogate.outputs.scale[0]
    return Seen(rows, centre + scale * projection.mean, scale**2 * variance, projection)


def joined(*parts: Seen) -> Seen:
    """The rows of all the parts."""
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)


def covariance(surrogate: GlobalSurrogate, a: Seen, b: Seen) -> Float[Array, "n m"]:
    """The covariance of every row of `a` with every row of `b`."""
    between = _process(surrogate).between
    scale = surrogate.outputs.scale[0]
    return scale**2 * between(surrogate.inputs, a.rows, a.projection, b.rows, b.projection)


class Delta(NamedTuple):
    """The margin at each row of `here`, whose environment is best served by that row of `best`."""

    here: Seen
    best: Seen
    a: Array
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]

    @classmethod
    def of(cls, surrogate: GlobalSurrogate, here: Seen, best: Seen, a: Any, b: Any) -> "Delta":
        """The margin, of mean `m − a·m* − b` and variance `s² + a²s*² − 2a·cov`."""

        def paired(*pair: Seen) -> Array:
            return covariance(surrogate, *(seen.take(None) for seen in pair))[0, 0]

        variance = here.variance + a**2 * best.variance - 2 * a * jax.vmap(paired)(here, best)
        variance = jnp.maximum(variance, 1e-6 * (here.variance + a**2 * best.variance) + 1e-300)
        return cls(here, best, jnp.asarray(a, float), here.mean - a * best.mean - b, variance)

    @property
    def score(self) -> Float[Array, " n"]:
        """The mean in sds."""
        return self.mean / jnp.sqrt(self.variance)

    @property
    def probability(self) -> Float[Array, " n"]:
        """The chance that each row is acceptable."""
        return ndtr(-self.score)

    def take(self, index: Array) -> "Delta":
        """Some of the rows."""
        here, best = self.here.take(index), self.best.take(index)
        return Delta(here, best, self.a, self.mean[index], self.variance[index])

    def removed(self, surrogate: GlobalSurrogate, runs: Seen) -> Float[Array, "n C"]:
        """The share of each row's variance that each of the `runs` would remove."""
        shared = covariance(surrogate, self.here, runs)
        shared -= self.a * covariance(surrogate, self.best, runs)
        return jnp.minimum(shared**2 / jnp.outer(self.variance, runs.variance), 1.0)
