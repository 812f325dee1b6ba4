"""Tempered sequential Monte Carlo from the prior to the posterior, without gradients.

The tempering rule and the resampling are BlackJAX's; the moves are in `moves.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.ess import log_ess
from blackjax.smc.resampling import systematic
from blackjax.smc.solver import dichotomy
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.inference.density import Target, Tempered
from jaxcalib.inference.mixture import Mixture
from jaxcalib.inference.modes import find_modes
from jaxcalib.inference.moves import move

PARTICLES = 1024
_MAX_STAGES = 300


class Particles(NamedTuple):
    """Equally weighted latent draws, with their log prior and log likelihood in `log_parts`.

    They follow the prior times the likelihood to the `power`, whose integral is the evidence.
    `undefined` is the share of the prior where the likelihood could not be computed. `memory` is
    the correlation between the draws before and after their last moves.
    """

    z: Float[Array, "K r"]
    log_parts: Float[Array, "K 2"]
    power: Float[Array, ""]
    log_evidence: Float[Array, ""]
    undefined: Float[Array, ""]
    memory: Float[Array, ""]

    @property
    def log_likelihood(self) -> Float[Array, " K"]:
        """The log likelihood of each draw."""
        return self.log_parts[:, 1]


def _reweigh(key: PRNGKeyArray, state: Particles, goal: Array) -> Particles:
    """Raise the power as far as keeps half the sample effective, and resample."""
    possible = jnp.isfinite(state.log_likelihood)
    relative = jnp.where(possible, state.log_likelihood - state.log_likelihood.max(), 0.0)

    def log_weights(log_step: Array) -> Array:
        return jnp.where(possible, jnp.exp(log_step) * relative, -jnp.inf)

    # In logs, since the first step can be 1e-30; and counting only particles that are possible.
    most = jnp.log(jnp.maximum(goal - state.power, 1e-200))
    log_step = dichotomy(
        lambda s: log_ess(log_weights(s)) - jnp.log(possible.sum() / 2), -690.0, most, eps=0.02
    )
    weights = log_weights(log_step)
    gain = (
        logsumexp(weights) - np.log(len(weights)) + jnp.exp(log_step) * state.log_likelihood.max()
    )
    rows = systematic(key, jax.nn.softmax(weights), len(weights))
    power = jnp.where(log_step >= most, goal, state.power + jnp.exp(log_step))
    state = state._replace(z=state.z[rows], log_parts=state.log_parts[rows])
    return state._replace(power=power, log_evidence=state.log_evidence + gain)


@partial(jax.jit, static_argnames="count")
def temper(
    key: PRNGKeyArray, target: Target, power: float, effort: float, count: int = PARTICLES
) -> Particles:
    """Draw `count` particles from the prior times the likelihood to the `power`. Pure.

    Each stage repeats its moves `effort` times; an effort below 1 shortens the last stage. If the
    result's own `power` is lower than was asked, the tempering failed to arrive.
    """
    z = target.problem.unknowns.latent_sample(key, count)
    log_parts = target.log_parts(z)
    modes = find_modes(target, z, log_parts.sum(axis=1))
    return anneal(key, target, z, log_parts, modes.mixture, power, effort)


def anneal(
    key: PRNGKeyArray,
    target: Tempered,
    z: Float[Array, "K r"],
    log_parts: Float[Array, "K 2"],
    proposal: Callable[[Array], Mixture],
    power: float,
    effort: float,
) -> Particles:
    """Take draws `z` from the target's first factor to that times its second to the `power`.

    `proposal` gives, for each power on the way, a mixture for the particles to jump to.
    """
    goal, patience = jnp.asarray(power, float), jnp.minimum(effort, 1.0)

    def moved(key: PRNGKeyArray, state: Particles) -> Particles:
        jumps = proposal(state.power)
        end = move(key, target, state.z, state.log_parts, state.power, jumps, patience)
        # Importance sampling, where it works, is far more precise than the product over stages.
        evidence = jnp.where(jnp.isnan(end.log_evidence), state.log_evidence, end.log_evidence)
        return Particles(end.z, end.log_parts, state.power, evidence, state.undefined, end.memory)

    def stage(carry: tuple[Array, Particles]) -> tuple[Array, Particles]:
        index, state = carry
        own = jax.random.fold_in(key, index + 1000)
        state = _reweigh(own, state, goal)
        state = jax.lax.fori_loop(
            0,
            jnp.ceil(effort).astype(int),
            lambda i, s: moved(jax.random.fold_in(own, i), s),
            state,
        )
        return index + 1, state

    def going(carry: tuple[Array, Particles]) -> Array:
        return (carry[0] < _MAX_STAGES) & (carry[1].power < goal) & (carry[1].undefined < 1)

    zero = jnp.zeros(())
    first = Particles(z, log_parts, zero, zero, jnp.isinf(log_parts[:, 1]).mean(dtype=float), zero)
    return jax.lax.while_loop(going, stage, (jnp.zeros((), int), first))[1]
