"""The trade between the cost's mean and its variance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.effort import Effort
from jaxcalib.robust.environment import Environments
from jaxcalib.robust.minimizers import Minima
from jaxcalib.robust.objectives import Losses, Mean
from jaxcalib.robust.results import Front
from jaxcalib.robust.search import losses_at, search


def _moments(losses: Losses) -> Float[Array, " 2"]:
    return jnp.stack([losses.mean(), losses.var()])


class _Compromise(Mean):
    """About the larger of the two moments' weighted distances from the `ideal`.

    Unlike a weighted sum, this reaches the hollow parts of a front. It rises with both moments, so
    its minimum lies on the front.
    """

    ideal: Float[Array, " 2"]
    weight: Float[Array, " 2"]

    def rank(self, losses: Losses) -> Array:
        distances = jnp.maximum(self.weight * (_moments(losses) - self.ideal), 0.0)
        value = jnp.linalg.norm(distances + 1e-9, 12)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def softened(self, anchor: Losses, softness: Array) -> Callable[[Losses], Array]:
        size = self.rank(anchor)
        return lambda losses: self.rank(losses) / size


@jax.jit(static_argnames=("effort", "points"))
def _sweep(
    cost: Cost, environments: Environments, minima: Minima, effort: Effort, points: int
) -> tuple[Array, Array]:
    pool = jax.vmap(_moments, 1)(minima.table)
    pool = jnp.where(jnp.isfinite(pool), pool, jnp.nan)
    spread = jnp.nanquantile(pool, 0.5, axis=0) - jnp.nanmin(pool, axis=0) + 1e-100

    def solve(ends: Float[Array, "2 2"], plan: tuple) -> tuple[Array, tuple]:
        """The first two steps find the front's ends, which scale the others."""
        index, share = plan
        span = jnp.where(index < 2, spread, jnp.abs(ends[0] - ends[1]) + 1e-9 * spread)
        ideal = jnp.where(index < 2, jnp.nanmin(pool, axis=0) - spread, ends.min(axis=0))
        objective = _Compromise(ideal, jnp.stack([1 - share, share]) / span)
        point = search(cost, environments, minima, objective, effort._replace(finalists=2))
        moments = _moments(losses_at(cost, objective, point))
        return ends.at[index].set(moments, mode="drop"), (point.unit, moments)

    shares = np.append([0.0, 1.0], np.linspace(0, 1, points)[1:-1])
    units, moments = jax.lax.scan(solve, jnp.zeros((2, 2)), (np.arange(points), shares))[1]
    order = jnp.argsort(moments[:, 0])
    return cost.box.from_unit(units[order]), moments[order]


def front(
    cost: Cost, environments: Environments, minima: Minima, effort: Effort, points: int
) -> Front:
    """Up to so many `points` of the front; under `jit`, repeats are left in."""
    theta, moments = _sweep(cost, environments, minima, effort, points)
    if is_traced(moments):
        return Front(cost.box.names, theta, moments[:, 0], moments[:, 1])
    theta, (mean, variance) = np.asarray(theta), np.asarray(moments).T
    if not np.isfinite(moments).all():
        raise ValueError(
            "No parameters have a finite cost in every environment; narrow the ranges."
        )
    kept = variance < np.append(np.inf, np.minimum.accumulate(variance)[:-1]) * (1 - 1e-7)
    return Front(cost.box.names, *(leaf(part[kept]) for part in (theta, mean, variance)))
