"""Move all the points at once by L-BFGS, with an augmented Lagrangian for any constraints."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcalib.design.search.landscape import Landscape
from jaxcalib.design.search.region import Region
from jaxcalib.optimize import minimize


def polish(landscape: Landscape, region: Region, x: Array, cost: Array) -> Array:
    """The nearby local optimum of a design whose `cost` is about known; it may need repair."""
    criterion, domain = landscape.question.criterion, region.domain
    # Each stage stiffens the constraints and sharpens the criterion's corners.
    stages = (
        1 if criterion.smooth and not region.constrained else 4 if landscape.budget.nodes else 6
    )
    evaluations, tolerance = (40 + len(x)) // min(stages, 2), 2e-4
    if not landscape.budget.nodes:
        evaluations, tolerance = (150, 1e-9) if criterion.smooth else (40, 1e-7)

    def stage(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        unit, multipliers = state
        stiffness, softness = 4.0 ** (index + 1), 0.03 / 4.0**index

        def forces(x: Array) -> Array:
            return jnp.maximum(multipliers + stiffness * region.excess(x), 0.0)

        def merit(unit: Array) -> Array:
            x = domain.from_unit(unit)
            scaled = landscape.cost(x, None, softness) / criterion.size(cost)
            return scaled + (forces(x) ** 2).sum() / (2 * stiffness)

        found = minimize(
            merit, unit, 0.0, 1.0, evaluations=evaluations, tolerance=tolerance, first_step=0.02
        )
        return found.x, forces(domain.from_unit(found.x))

    first = domain.to_unit(x), jnp.zeros_like(region.excess(x))
    return domain.from_unit(jax.lax.fori_loop(0, stages, stage, first)[0])
