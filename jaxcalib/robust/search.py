"""Search the box for the parameters that are best by an objective."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked, one_by_one
from jaxcalib.optimize import minimize
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.effort import Effort
from jaxcalib.robust.environment import Environments
from jaxcalib.robust.minimizers import Minima, distinct_best
from jaxcalib.robust.objectives import Objective

_CLIMBS = 8
# Finalists this close, as a share of each range, are one.
_SAME = 0.005


class Point(NamedTuple):
    """Parameters `unit`, with the environments `u` that they are judged in and each one's best."""

    unit: Float[Array, " p"]
    u: Float[Array, "N d"]
    best_unit: Float[Array, "N p"]
    least: Float[Array, " N"]


class _Finalist(NamedTuple):
    point: Point
    best: Point
    rank: Array
    going: Array


def losses_at(cost: Cost, objective: Objective, point: Point, sloped: bool = False) -> Array:
    """The loss of the `point` in each of its environments."""

    width = cost.width * (2 * len(point.unit) + 1 if sloped else 1)

    def costs(unit: Array) -> Array:
        return blocked(lambda u: cost(unit, u), point.u, width)

    return objective.losses((cost.sloped(costs) if sloped else costs)(point.unit), point.least)


def with_worst(
    cost: Cost, environments: Environments, objective: Objective, point: Point, slot: Array | int
) -> Point:
    """The point with some environments replaced by the worst that climbs from others lead to.

    A regret is climbed in the environment and in the rival parameters together.
    """
    if not objective.extreme or environments.recorded:
        return point
    size, d = len(point.u) // _CLIMBS, point.u.shape[1]
    losses = losses_at(cost, objective, point)
    firsts = size * jnp.arange(_CLIMBS)
    rows = firsts + losses[: size * _CLIMBS].reshape(_CLIMBS, size).argmax(axis=1)
    spread = jnp.where(jnp.isfinite(losses.max()), losses.max() - losses.min(), 1.0)

    def rival(joint: Array) -> Array:
        return cost(joint[d:], environments.from_unit(joint[:d]))

    def gain(joint: Array) -> Array:
        own = cost(point.unit, environments.from_unit(joint[:d]))
        return -objective.losses(own, rival(joint) if objective.needs_minimizers else own)

    def climb(row: Array) -> tuple[Array, Array, Array]:
        start = jnp.concatenate([environments.to_unit(point.u[row]), point.best_unit[row]])
        end = minimize(
            cost.sloped(gain), start, 0.0, 1.0, tolerance=1e-6 * spread, first_step=0.02
        ).x
        return environments.from_unit(end[:d]), end[d:], rival(end)

    places = firsts + slot % size
    parts = zip(point[1:], jax.vmap(climb)(rows), strict=True)
    return Point(point.unit, *(whole.at[places].set(new) for whole, new in parts))


@jax.jit(static_argnames="effort")
def search(
    cost: Cost, environments: Environments, minima: Minima, objective: Objective, effort: Effort
) -> Point:
    """Refine the pool's best few, through ever sharper versions of the objective."""
    rows = environments.some(min(len(environments), 512))
    ranks = jax.vmap(lambda column: objective.rank(objective.losses(column, minima.least[rows])))(
        minima.table[rows].T
    )
    stages = 1 if objective.smooth else effort.stages
    # A last stage only judges where the one before it ended.
    softness = np.append(np.geomspace(0.3, 0.003 if stages < 5 else 0.001, stages), 1.0)
    each = (30 if objective.smooth else 2 * stages - 2) * (1 + len(cost.box))
    evaluations = [each] * stages + [1]

    def refined(own: _Finalist, plan: tuple) -> _Finalist:
        slot, softness, evaluations = plan
        point = with_worst(cost, environments, objective, own.point, slot)
        losses = losses_at(cost, objective, point)
        rank, softened = objective.rank(losses), objective.softened(losses, softness)
        unit = minimize(
            lambda unit: softened(losses_at(cost, objective, point._replace(unit=unit), True)),
            point.unit,
            0.0,
            1.0,
            evaluations=evaluations,
            tolerance=1e-3 / len(losses) ** 1.5 if objective.smooth else 1 / len(losses),
            first_step=0.01,
        ).x
        best = optax.tree.where(rank <= own.rank, point, own.best)
        return _Finalist(point._replace(unit=unit), best, jnp.minimum(rank, own.rank), own.going)

    def stage(finalists: _Finalist, plan: tuple) -> tuple[_Finalist, None]:
        # One that has joined an earlier finalist would only repeat its work.
        units = finalists.point.unit
        near = (jnp.abs(units[:, None] - units[None]).max(axis=2) < _SAME) & finalists.going[None]
        finalists = finalists._replace(going=finalists.going & ~jnp.tril(near, -1).any(axis=1))
        return one_by_one(
            lambda own: jax.lax.cond(own.going, lambda: refined(own, plan), lambda: own), finalists
        ), None

    def finalist(start: Array) -> _Finalist:
        point = Point(start, environments.u, minima.unit, minima.least)
        return _Finalist(point, point, jnp.array(jnp.inf, float), jnp.array(True))

    first = jax.vmap(finalist)(minima.pool[distinct_best(minima.pool, ranks, effort.finalists)])
    last = jax.lax.scan(stage, first, (np.arange(stages + 1), softness, np.array(evaluations)))[0]
    return jax.lax.stop_gradient(jax.tree.map(lambda part: part[last.rank.argmin()], last.best))
