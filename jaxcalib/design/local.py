"""Add nodes where one outcome's posterior is, and join them to nodes from the prior.

Laplace fits start at the truth and at the best prior nodes. The balance heuristic weighs every node
against every way that it could have been drawn, so a poor fit costs efficiency, not accuracy.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.design.budget import Budget
from jaxcalib.design.outcome import Nodes, Outcome
from jaxcalib.inference.density import or_impossible
from jaxcalib.inference.laplace import Hill, precision_root
from jaxcalib.inference.mixture import Mixture

# For a point: the log density that the prior nodes were drawn from, and the log likelihood.
LogParts = Callable[[Array], tuple[Array, Array]]


def _fits(hill: Hill, truth: Array, nodes: Array, log_likelihood: Array, budget: Budget) -> Mixture:
    # The best node of each of several groups: more varied than the best few, and needs no sorting.
    groups = min(budget.starts - 1, len(nodes))
    size = len(nodes) // groups
    best = log_likelihood[: groups * size].reshape(groups, size).argmax(axis=1)
    starts = jnp.concatenate([truth[None], nodes[best + size * np.arange(groups)]])
    ends = jax.vmap(lambda start: hill.climb(start, budget.steps))(starts)
    count = jnp.full(len(starts), np.log(budget.local // len(starts)))
    return Mixture(ends.z, jax.vmap(precision_root)(ends.information), count)


def with_local_nodes(
    hill: Hill,
    log_parts: LogParts,
    truth: Float[Array, " r"],
    nodes: Float[Array, "K r"],
    node_parts: tuple[Array, Array],
    student: Float[Array, "L r"],
    budget: Budget,
) -> Outcome:
    """The posterior on `hill`, from prior `nodes` and from `student` points placed by its fits."""
    fits = _fits(hill, truth, nodes, node_parts[1], budget)
    starts, r = fits.centre.shape
    student = student[: len(student) // starts * starts].reshape(starts, -1, r)
    local = (fits.centre[:, None] + student @ fits.spread).reshape(-1, r)
    log_base, log_likelihood = jax.vmap(log_parts)(jnp.concatenate([truth[None], local]))

    def weigh(mixture: Mixture, z: Array, log_base: Array, log_likelihood: Array) -> Array:
        crowding = jnp.logaddexp(np.log(len(nodes)), mixture.log_prob(z) - log_base)
        return log_likelihood - crowding

    # A local node may land where the model or the prior is not defined; a prior node may not.
    own = or_impossible(log_base[1:]), or_impossible(log_likelihood[1:])
    groups = [
        (nodes, node_parts[1], weigh(fits, nodes, *node_parts)),
        (local, own[1], weigh(fits, local, *own)),
    ]
    shift = jax.lax.stop_gradient(jnp.maximum(*(log_weight.max() for _, _, log_weight in groups)))
    others = jax.tree.map(lambda part: part[1:], fits)
    return Outcome(
        truth,
        tuple(Nodes(z, jnp.maximum(a, -1e100), b - shift) for z, a, b in groups),
        shift,
        log_likelihood[0],
        weigh(others, truth[None], log_base[:1], log_likelihood[:1])[0] - shift,
    )
