"""The best parameters for each environment, found globally and in batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib.optimize import minimize
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.effort import Effort
from jaxcalib.robust.environment import Environments, to_the_ends


class Minima(NamedTuple):
    """For each environment, its minimiser `unit` and the `least` cost there.

    `table` is the cost of each point of the `pool` in each environment. All lie in the unit cube.
    """

    unit: Float[Array, "N p"]
    least: Float[Array, " N"]
    pool: Float[Array, "P p"]
    table: Float[Array, "N P"]


def distinct_best(
    points: Float[Array, "P p"], values: Float[Array, " P"], count: int
) -> Int[Array, " count"]:
    """The row of least value, then each time the best that is not near an earlier one."""
    chosen = []
    for _ in range(count):
        chosen.append(row := values.argmin())
        near = ((points - points[row][None]) ** 2).mean(axis=1) < 0.12**2
        values = jnp.where(near, jnp.inf, values)
    return jnp.stack(chosen)


def _descend(
    cost: Cost, effort: Effort, start: Array, row: Array, u: Array, wanted: Array
) -> tuple[Array, Array]:
    """A local search in the environment `u`, where the pool costs `row`; if it is `wanted`."""
    # Small against the cost, for ratios, and against its range, for differences.
    second = jnp.where(row > row.min(), row, jnp.inf).min()
    small = jnp.minimum(jnp.abs(row.min()), 1e3 * (second - row.min())) / effort.samples**2
    sloped, evaluations = cost.sloped(lambda unit: cost(unit, u)), wanted * (20 + 15 * len(start))
    return minimize(
        sloped, start, 0.0, 1.0, evaluations=evaluations, tolerance=small, first_step=0.02
    )[:2]


def _descents(
    cost: Cost, pool: Array, table: Array, u: Array, thorough: Array, effort: Effort
) -> tuple[Float[Array, "starts N p"], Float[Array, "starts N"]]:
    """Searches from each environment's best few distinct points of the `pool`.

    Unless `thorough`, a later one is skipped if it starts too high to win, going by the most that
    any of the first ones gained.
    """
    if not effort.starts:
        return pool[table.argmin(axis=1)][None], table.min(axis=1)[None]
    starts = jax.vmap(lambda row: distinct_best(pool, row, effort.starts), out_axes=1)(table)

    def turn(bar: Array, index: Array) -> tuple[Array, tuple[Array, Array]]:
        height = jnp.take_along_axis(table, index[:, None], axis=1)[:, 0]
        rows = pool[index], table, u, thorough | (height <= bar)
        width = (2 * len(cost.box) + 1) * cost.width
        ends, values = blocked(lambda own: _descend(cost, effort, *own), rows, width)
        gain = jnp.where(jnp.isfinite(height), height - values, 0.0).max()
        return jnp.where(jnp.isinf(bar), values + 4 * gain, bar), (ends, values)

    return jax.lax.scan(turn, jnp.full(len(u), jnp.inf), starts)[1]


@jax.jit(static_argnames="effort")
def find_minima(
    key: PRNGKeyArray, cost: Cost, environments: Environments, effort: Effort, thorough: bool
) -> Minima:
    """Scan the box in every environment, and descend from the best few distinct points.

    A first block of environments scouts: all its local minimisers join the scan of the others, who
    so start close to the bottom of every basin that any scout found. If `thorough`, as when one
    rare environment may decide, the others search as widely as the scouts.
    """
    size, count, p = effort.block, len(environments), len(cost.box)
    rows = np.append(environments.some(size), np.arange(-(-count // size) * size) % count)

    def block(state: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], tuple]:
        pool, scouting = state
        table = blocked(lambda u: jax.vmap(cost, (0, None))(pool, u), u, len(pool) * cost.width)
        ends, values = _descents(cost, pool, table, u, scouting | thorough, effort)
        each = np.arange(size)
        found = pool.at[effort.scan :].set(ends[each % len(ends), each])
        pool = jnp.where(scouting & (effort.starts > 0), found, pool)
        best = values.argmin(axis=0)
        return (pool, jnp.array(False)), (ends[best, each], values.min(axis=0), table)

    first = to_the_ends(key, effort.scan + size, p), jnp.array(True)
    (pool, _), parts = jax.lax.scan(block, first, environments.u[rows.reshape(-1, size)])
    unit, least, table = (part[1:].reshape(-1, *part.shape[2:])[:count] for part in parts)
    return jax.lax.stop_gradient(Minima(unit, least, pool, table))


@jax.jit
def lowest_cost(cost: Cost, environments: Environments, minima: Minima) -> tuple[Array, Array]:
    """The least cost over parameters and environments together, and where in the environment.

    It counts as 0 if a few millionths of a parameter's range change the cost by more than that.
    """
    p, row = len(cost.box), minima.least.argmin()
    start = jnp.concatenate([minima.unit[row], environments.to_unit(environments.u[row])])
    # A record has no environments between its own.
    held = (np.arange(len(start)) >= p) & environments.recorded

    def joint(point: Array) -> Array:
        return cost(point[:p], environments.from_unit(point[p:]))

    low, high = jnp.where(held, start, 0.0), jnp.where(held, start, 1.0)
    best = minimize(cost.sloped(joint), start, low, high, tolerance=0.0, first_step=0.01)
    steps = 3e-6 * np.concatenate([np.eye(p, len(start)), -np.eye(p, len(start))])
    nearby = jax.vmap(joint)(jnp.clip(best.x[None] + steps, 0.0, 1.0))
    change = jnp.where(jnp.isfinite(nearby), nearby - best.value, 0.0).max()
    lowest = jnp.where(jnp.abs(best.value) <= change, 0.0, best.value)
    return jax.lax.stop_gradient((lowest, environments.from_unit(best.x[p:])))
