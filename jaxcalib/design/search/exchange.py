"""Place rows one at a time. From no rows this is forward search; from a design, row exchange."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.design.search.landscape import Landscape, rank
from jaxcalib.design.search.region import Region

_SHORTLIST = 3


def _proposals(
    key: PRNGKeyArray, region: Region, x: Array, others: Array, best: Array, zoom: Array, count: int
) -> Float[Array, "count d"]:
    """Feasible points, if there are any: anywhere and beside other rows, or else near `best`."""
    (n, d), size = x.shape, count * (3 if region.constrained else 1)
    chance = jax.random.uniform(key, (size, 3 + d), minval=1e-9)
    index, normal = np.arange(size)[:, None], ndtri(chance[:, 3:])
    # Consecutive points of the pool are evenly spread; a user's candidates may be in any order.
    offsets = (chance[:, 0] * len(region.pool)).astype(int)
    anywhere = region.pool[
        offsets if region.discrete else (offsets[0] + index[:, 0]) % len(region.pool)
    ]
    beside = x[(offsets[0] + index[:, 0] // 4) % n]
    if region.min_distance is not None:
        beside += (
            1.001 * region.min_distance * normal / jnp.linalg.norm(normal, axis=1, keepdims=True)
        )
    anywhere, beside, best = map(region.domain.to_unit, (anywhere, beside, best[None]))
    near = best + 0.15 * 0.03 ** chance[:, 1:2] * normal
    one_coordinate = jnp.where(
        np.arange(d)[None] == (chance[:, 2:3] * d).astype(int), anywhere, best
    )
    wide = jnp.where(index % 4 == 0, jnp.nan_to_num(beside), anywhere)
    points = region.place(jnp.where(zoom, jnp.where(index % 2 == 0, near, one_coordinate), wide))
    if not region.constrained:
        return points
    return points[jnp.argsort(region.row_violation(points, x, others), stable=True)[:count]]


def _place_row(
    key: PRNGKeyArray,
    landscape: Landscape,
    rough: Landscape,
    region: Region,
    x: Array,
    used: Array,
    row: Array,
) -> tuple[Array, Array]:
    """Screen many points on the `rough` landscape, and try the best few on the true one."""
    weight, others = used.at[row].set(1.0), used.at[row].set(0.0)
    count = min(16 + 8 * x.shape[1], 64) if landscape.budget.nodes else 128

    def ranks(landscape: Landscape, points: Array) -> Array:
        return rank(
            landscape.costs(x, weight, row, points), region.row_violation(points, x, others)
        )

    def screen(best: Array, zoom: Array) -> tuple[Array, tuple[Array, Array]]:
        points = _proposals(jax.random.fold_in(key, zoom), region, x, others, best, zoom, count)
        order = ranks(rough, points)
        return points[order.argmin()], (points, order)

    if region.discrete and len(region.pool) <= 2 * count:
        points, order = region.pool, ranks(rough, region.pool)
    else:
        points, order = jax.lax.scan(screen, x[row], jnp.arange(2))[1]
    shortlist = points.reshape(-1, x.shape[1])[jnp.argsort(order.ravel())[:_SHORTLIST]]
    shortlist = jnp.concatenate([x[row][None], shortlist])
    order = ranks(landscape, shortlist)
    return x.at[row].set(shortlist[order.argmin()]), order.min()


def exchange(
    key: PRNGKeyArray, landscape: Landscape, region: Region, x: Array, dropped: Array, visits: Array
) -> tuple[Array, Array]:
    """Drop some rows at random, then place the first `visits` rows anew, the dropped ones first.

    Returns the design and its cost.
    """
    order = jax.random.permutation(key, len(x))
    used = jnp.zeros(len(x)).at[order].set(jnp.where(jnp.arange(len(x)) < dropped, 0.0, 1.0))
    rough = landscape.rough(order[0])

    def visit(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, used, _ = state
        own = jax.random.fold_in(key, turn)
        x, cost = _place_row(own, landscape, rough, region, x, used, order[turn])
        return x, used.at[order[turn]].set(1.0), cost

    x, _, cost = jax.lax.fori_loop(0, visits, visit, (x, used, jnp.zeros(())))
    return x, cost
