"""Where a design's points may lie."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, floats, leaf
from jaxcalib._util.callables import Carried
from jaxcalib._util.keys import numpy_generator
from jaxcalib._util.limits import MAX_CANDIDATES
from jaxcalib.design.criteria.geometric import distances
from jaxcalib.optimize import minimize
from jaxcalib.space.box import Box
from jaxcalib.space.sobol import unit_points

_POOL = 2048
# Rounding is forgiven, so that a grid of spacing `min_distance` is feasible.
_ROUNDING = 1e-12


class Region(eqx.Module):
    """A domain or a set of candidates, with constraints.

    `pool` holds feasible points: the candidates if `discrete`, else a spread over the domain.
    `constraint_size` scales each constraint so that a tenth of its range counts as 1.
    """

    domain: Box
    pool: Float[Array, "Q d"]
    min_distance: Float[Array, ""] | None
    constraint: Carried | None
    constraint_size: Array
    discrete: bool = eqx.field(static=True)

    @property
    def constrained(self) -> bool:
        """Whether anything but the domain restricts the design."""
        return self.min_distance is not None or self.constraint is not None

    def point_excess(self, x: Float[Array, "n d"]) -> Float[Array, "n constraints"]:
        """How far each point breaks each constraint; negative where it holds."""
        if self.constraint is None:
            return jnp.zeros((len(x), 0))
        excess = jnp.asarray(jax.vmap(self.constraint)(x), float).reshape(len(x), -1)
        return jnp.where(jnp.isnan(excess), 1e6, excess / self.constraint_size.reshape(1, -1))

    def excess(self, x: Float[Array, "n d"]) -> Float[Array, " all"]:
        """How far the design breaks each constraint and each least distance."""
        excess = self.point_excess(x).ravel()
        if self.min_distance is None:
            return excess
        return jnp.append(
            excess, 1 - distances(x, x)[np.triu_indices(len(x), 1)] / self.min_distance
        )

    def violation(self, x: Float[Array, "n d"]) -> Float[Array, ""]:
        """Zero for a feasible design, else positive."""
        return jnp.maximum(self.excess(x) - _ROUNDING, 0.0).sum()

    def row_violation(
        self, points: Float[Array, "C d"], x: Array, others: Array
    ) -> Float[Array, " C"]:
        """The violation of each point, were it added to the rows of `x` that `others` marks."""
        excess = self.point_excess(points)
        if self.min_distance is not None:
            crowding = (1 - distances(points, x) / self.min_distance) * others[None]
            excess = jnp.concatenate([excess, crowding], axis=1)
        return jnp.maximum(excess - _ROUNDING, 0.0).sum(axis=1)

    def place(self, unit: Float[Array, "C d"]) -> Float[Array, "C d"]:
        """The nearest allowed points, ignoring the constraints, to rows of unit coordinates."""
        unit = jnp.clip(unit, 0.0, 1.0)
        if not self.discrete:
            return self.domain.from_unit(unit)
        return self.pool[distances(unit, self.domain.to_unit(self.pool)).argmin(axis=1)]

    @jax.jit
    def repair(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Move the points as little as makes the design feasible, if that can be found."""
        if self.discrete or not self.constrained:
            return x

        def breach(unit: Array) -> Array:
            return (jnp.maximum(self.excess(self.domain.from_unit(unit)) + 1e-9, 0.0) ** 2).sum()

        unit = self.domain.to_unit(x)
        moved = minimize(breach, unit, 0.0, 1.0, evaluations=400, tolerance=1e-30, first_step=1e-6)
        return jnp.where(self.violation(x) > 0, self.domain.from_unit(moved.x), x)

    def feasible_design(self, key: PRNGKeyArray, n: int) -> Array:
        """Some feasible design, well spread if possible."""
        pool = np.asarray(self.pool)
        rng = numpy_generator(key)
        spread = np.resize(rng.permutation(len(pool)) if self.discrete else np.arange(len(pool)), n)
        if self.min_distance is None:
            return leaf(pool[spread])
        # Taken in sorted order, points pack as tightly as they can on a line.
        orders = [
            np.arange(len(pool)),
            np.lexsort(pool.T),
            *(rng.permutation(len(pool)) for _ in range(20)),
        ]
        for order in orders[self.discrete :]:
            if len(x := _first_fit(pool[order], float(self.min_distance), n)) == n:
                return leaf(x)
        for order in () if self.discrete else orders[2:]:
            x = self.repair(pool[np.resize(order, n)])
            if not self.violation(x):
                return x
        raise ValueError(
            f"No feasible design was found: {n} points do not fit {float(self.min_distance):g} "
            "apart. Lower min_distance or n, or widen the domain."
        )


def _first_fit(points: np.ndarray, gap: float, n: int) -> np.ndarray:
    chosen: list[np.ndarray] = []
    while len(points) and len(chosen) < n:
        chosen.append(points[0])
        points = points[np.linalg.norm(points - points[0], axis=1) >= gap * (1 - _ROUNDING / 2)]
    return np.array(chosen)


@jax.jit
def _spread(key: PRNGKeyArray, domain: Box) -> Array:
    # Good designs often lie on the boundary, so a tenth of each range is mapped onto its ends.
    return domain.from_unit(jnp.clip(1.12 * unit_points(key, _POOL, len(domain)) - 0.06, 0.0, 1.0))


def region_for(
    key: PRNGKeyArray,
    domain: Box,
    candidates: Any = None,
    min_distance: float | None = None,
    constraint: Callable[[Array], Any] | None = None,
) -> Region:
    """Check the restrictions on a design, and find points that meet them."""
    if min_distance is not None and not 0 <= min_distance < np.inf:
        raise ValueError(f"min_distance must be a number, 0 or more; got {min_distance!r}.")
    if discrete := candidates is not None:
        pool = floats(domain.rows(candidates, "candidates"))
        check_count(len(pool), "The number of candidates", most=MAX_CANDIDATES)
    else:
        pool = floats(_spread(key, domain))
    gap, rule = (
        leaf(min_distance) if min_distance else None,
        None if constraint is None else Carried(constraint),
    )
    region = Region(domain, leaf(pool), gap, rule, leaf(1.0), discrete)
    if rule is None:
        return region
    try:
        excess = np.asarray(region.point_excess(leaf(pool)))
    except (IndexError, TypeError) as error:
        raise TypeError(
            f"constraint must take one point, of shape ({len(domain)},), and use jax.numpy. It "
            "returns a number or an array that is at most 0 where the point is allowed."
        ) from error
    size = np.subtract(*np.quantile(excess, [0.9, 0.1], axis=0)) / 10
    size = np.where(size > 0, size, 1.0)
    region = Region(domain, leaf(pool), None, rule, leaf(size), discrete)
    if not discrete and (excess <= 0).all(axis=1).sum() < 256:
        # A small or thin region: slide the points into it.
        pool = np.asarray(jax.vmap(region.repair)(pool[:, None]))[:, 0]
        excess = np.asarray(region.point_excess(leaf(pool))) * size
    pool = pool[(excess / size <= _ROUNDING).all(axis=1)]
    if not len(pool):
        where = "candidate" if discrete else "point of the domain"
        raise ValueError(f"The feasible set is empty: no {where} has constraint(x) <= 0.")
    pool = pool if discrete else np.resize(pool, (_POOL, len(domain)))
    return Region(domain, leaf(pool), gap, rule, leaf(size), discrete)
