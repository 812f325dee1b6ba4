"""How far a robust figure may be off, through the sample of environments and the surrogate."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.robust.cost import Cost
from jaxcalib.robust.delta import covariance, joined, see
from jaxcalib.robust.environment import Environments
from jaxcalib.robust.objectives import Objective
from jaxcalib.robust.search import Point
from jaxcalib.surrogate.stationary import GlobalSurrogate

_REPLICATES, _ANCHORS, _MOST_ENVIRONMENTS = 200, 128, 4096


def _paths(
    key: PRNGKeyArray, surrogate: GlobalSurrogate, cost: Cost, point: Point, anchors: np.ndarray
) -> Float[Array, "replicates 2 N"]:
    """Joint draws of the surrogate's error at the point and at each environment's minimiser.

    They are drawn at some anchors, and carried to the others by the conditional mean.
    """
    thetas = cost.box.from_unit(point.unit), cost.box.from_unit(point.best_unit)
    every = joined(*(see(surrogate, point.u, theta) for theta in thetas))
    rows = np.concatenate([anchors, anchors + len(point.u)])
    cross = covariance(surrogate, every, every.take(rows))
    power, axes = jnp.linalg.eigh(cross[rows])
    # Rounding makes some eigenvalues negative, and shows how many of the small ones to drop.
    kept = power > jnp.maximum(-10 * power[0], 1e-8 * power[-1])
    factor = cross @ (axes * jnp.where(kept, jax.lax.rsqrt(jnp.abs(power)), 0.0)[None])
    errors = jax.random.normal(key, (_REPLICATES, len(rows))) @ factor.T
    return errors.reshape(_REPLICATES, 2, -1)


def interval(
    key: PRNGKeyArray,
    cost: Cost,
    environments: Environments,
    objective: Objective,
    point: Point,
    costs: Float[Array, " N"],
) -> Float[Array, " 2"]:
    """A 95% interval for the figure of the `point`, whose cost in each environment is `costs`."""
    weight_key, path_key = jax.random.split(key)
    losses = objective.losses(costs, point.least)
    value = objective.value(losses, jnp.full(len(losses), 1 / len(losses)))
    weights, gain = environments.resampled(weight_key, _REPLICATES)
    resampled = jax.vmap(lambda weight: objective.value(losses, weight / weight.sum()))(weights)
    replicates = value + gain * (resampled - value)

    if isinstance(cost.source, GlobalSurrogate):
        rows = environments.some(min(len(losses), _MOST_ENVIRONMENTS))
        part = Point(point.unit, *(each[rows] for each in point[1:]))
        anchors = np.arange(min(len(rows), _ANCHORS))
        errors = _paths(path_key, cost.source, cost, part, anchors)
        even = jnp.full(len(rows), 1 / len(rows))

        def figure(error: Array) -> Array:
            losses = objective.losses(costs[rows] + error[0], part.least + error[1])
            return objective.value(losses, even)

        replicates += jax.vmap(figure)(errors) - objective.value(losses[rows], even)
    ends = jnp.sort(jnp.nan_to_num(replicates, nan=jnp.inf, posinf=jnp.inf))[np.array([4, -5])]
    return jnp.stack([jnp.minimum(ends[0], value), jnp.maximum(ends[1], value)])
