"""Alternate row exchanges, which jump between basins, with gradients, which finish the job."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcalib.design.search.exchange import exchange
from jaxcalib.design.search.gradient import polish
from jaxcalib.design.search.landscape import Landscape, rank
from jaxcalib.design.search.region import Region


@partial(jax.jit, static_argnames=("exchanges", "gradients"))
def run_rounds(
    key: PRNGKeyArray,
    landscape: Landscape,
    region: Region,
    start: Float[Array, "n d"],
    plan: Int[Array, "rounds 2"],
    *,
    exchanges: bool,
    gradients: bool,
) -> tuple[Float[Array, "n d"], Float[Array, " rounds+1"], Array]:
    """Improve a feasible `start`. Each row of `plan` says how many rows to drop and to visit.

    Returns the best design, the best cost at the start and after each round, and the strain on the
    estimator at that design.
    """

    def improved(index: Array, x: Array, cost: Array) -> Array:
        if exchanges:
            dropped, visits = plan[index]
            x, found = exchange(
                jax.random.fold_in(key, index), landscape, region, x, dropped, visits
            )
            cost = jnp.where(jnp.abs(found) < 1e280, jnp.where(visits > 0, found, cost), cost)
        return region.repair(polish(landscape, region, x, cost) if gradients else x)

    def turn(best: Any, index: Array) -> tuple[Any, Array]:
        x = jax.lax.cond(index < 0, lambda: start, lambda: improved(index, *best[:2]))
        estimate = landscape.question.estimate(landscape.samples, landscape.budget, x)
        sign = -1 if landscape.question.criterion.maximize else 1
        cost = rank(sign * estimate.value, region.violation(x))
        best = optax.tree.where(cost < best[1], (x, cost, estimate.strain), best)
        return best, best[1]

    first = start, jnp.array(jnp.inf, float), jnp.zeros(())
    (x, _, strain), history = jax.lax.scan(turn, first, jnp.arange(-1, len(plan)))
    return x, history, strain
