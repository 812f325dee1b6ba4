"""Simulated annealing, one row at a time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.design.search.landscape import UNDEFINED, Landscape, rank
from jaxcalib.design.search.region import Region

# A typical worsening is first accepted with this probability; the temperature then falls this far.
_FIRST_ACCEPTANCE, _COOLING = 0.2, 1e-3


class _Chain(NamedTuple):
    x: Array
    cost: Array
    best_x: Array
    best_cost: Array
    worsening: Array
    counted: Array


@partial(jax.jit, static_argnames="steps")
def anneal(
    key: PRNGKeyArray, landscape: Landscape, region: Region, x: Array, steps: int
) -> tuple[Float[Array, "n d"], Float[Array, " steps"]]:
    """The best design seen in `steps` moves from the feasible `x`, and the best cost after each."""
    n, d = x.shape
    # The first moves only go downhill, and measure the typical worsening.
    measuring = min(100, steps // 5)

    def move(chain: _Chain, index: Array) -> tuple[_Chain, Array]:
        chance = jax.random.uniform(jax.random.fold_in(key, index), (3 + d,), minval=1e-12)
        row, stride = (chance[0] * n).astype(int), 0.5 * 0.01 ** chance[1]
        point = region.place(
            (region.domain.to_unit(chain.x[row]) + stride * ndtri(chance[3:]))[None]
        )
        trial = jnp.where(index == 0, chain.x, chain.x.at[row].set(point[0]))
        cost = rank(landscape.cost(trial), region.violation(trial))
        worse = cost - chain.cost
        counts = (index < measuring) & (worse > 0) & (cost < UNDEFINED)
        worsening, counted = chain.worsening + jnp.where(counts, worse, 0.0), chain.counted + counts
        first = -worsening / jnp.maximum(counted, 1) / np.log(_FIRST_ACCEPTANCE)
        temperature = jnp.where(index < measuring, 0.0, first * _COOLING ** (index / steps))
        now = optax.tree.where(worse <= -temperature * jnp.log(chance[2]), (trial, cost), chain[:2])
        best = optax.tree.where(cost < chain.best_cost, (trial, cost), chain[2:4])
        return _Chain(now[0], now[1], best[0], best[1], worsening, counted), best[1]

    unknown, zero = jnp.array(jnp.inf, float), jnp.zeros(())
    chain, history = jax.lax.scan(
        move, _Chain(x, unknown, x, unknown, zero, zero), jnp.arange(steps + 1)
    )
    return chain.best_x, history[1:]
