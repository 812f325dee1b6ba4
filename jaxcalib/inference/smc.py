"""Tempered sequential Monte Carlo from the prior to the posterior, without gradients.

Tempering and resampling are BlackJAX's. Particles move by differential evolution, which suits
ridges at any scale, and by jumps to Laplace fits of the modes, which finds needles and gives
separate modes their right mass.
"""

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

from jaxcalib.gaussian import cholesky
from jaxcalib.inference.density import Target
from jaxcalib.inference.mixture import EXTRA_UNIFORMS, Mixture, standard_student
from jaxcalib.inference.modes import Modes, find_modes

PARTICLES = 1024
# Below this `memory`, particles count as independent draws.
FORGOTTEN = 0.12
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


def _tempered(log_parts: Array, power: Array) -> Array:
    return log_parts[:, 0] + power * log_parts[:, 1]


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


def _proposal(state: Particles, modes: Modes) -> Mixture:
    """The modes' fits, and one component that covers all the particles."""
    covariance = jnp.atleast_2d(jnp.cov(state.z.T))
    root = cholesky(jnp.linalg.inv(covariance + jnp.diag(1e-11 * jnp.diag(covariance) + 1e-30)))
    root = jnp.where(jnp.isfinite(root).all(), root, jnp.eye(len(root)))
    whole = Mixture(state.z.mean(axis=0)[None], root[None], jnp.zeros(1))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), modes.mixture(state.power), whole)


def _move(
    key: PRNGKeyArray, target: Target, state: Particles, modes: Modes, last: Array
) -> Particles:
    """Take Metropolis steps until the particles forget where they were."""
    count, r = state.z.shape
    mixture, origin = _proposal(state, modes), state.z
    spread, shares = mixture.spread, jnp.cumsum(jax.nn.softmax(mixture.log_weight))
    whiten = mixture.root[-1]

    def sweep(carry: tuple) -> tuple:
        index, z, log_parts, _, jump_rate = carry
        unit = jax.random.uniform(
            jax.random.fold_in(key, index), (count, 6 + r + EXTRA_UNIFORMS), minval=1e-16
        )
        a, b = (unit[:, :2] * count).astype(int).T
        stride = 2.0 / np.sqrt(r) * 0.02 ** (unit[:, 2:3] ** 2)
        pick = jnp.minimum((unit[:, 3:4] > shares[None]).sum(axis=1), len(shares) - 1)
        offset = (standard_student(unit[:, 6:])[:, :, None] * spread[pick]).sum(axis=1)
        jumps = unit[:, 4] < jnp.clip(3 * jump_rate, 0.2, 0.9)
        trial = jnp.where(
            jumps[:, None], mixture.centre[pick] + offset, z + stride * (origin[a] - origin[b])
        )
        trial_parts = target.log_parts(trial)
        there, here = mixture.log_prob(jnp.concatenate([trial, z])).reshape(2, count)
        log_ratio = _tempered(trial_parts, state.power) - _tempered(log_parts, state.power)
        accept = jnp.log(unit[:, 5]) < log_ratio + jnp.where(jumps, here - there, 0.0)
        z = jnp.where(accept[:, None], trial, z)
        log_parts = jnp.where(accept[:, None], trial_parts, log_parts)
        memory = 1 - 0.5 * (((z - origin) @ whiten) ** 2).mean(axis=0).min()
        return index + 1, z, log_parts, memory, (accept & jumps).sum() / (jumps.sum() + 1.0)

    def going(carry: tuple) -> Array:
        index, memory = carry[0], carry[3]
        most, enough = jnp.where(last, 40 + 10 * r, 6 + 3 * r), jnp.where(last, FORGOTTEN, 0.45)
        return (index < jnp.where(last, 4, 1)) | ((index < most) & (memory > enough))

    first = jnp.zeros((), int), state.z, state.log_parts, jnp.ones(()), jnp.ones(())
    _, z, log_parts, memory, _ = jax.lax.while_loop(going, sweep, first)
    return state._replace(z=z, log_parts=log_parts, memory=memory)


@partial(jax.jit, static_argnames="count")
def temper(
    key: PRNGKeyArray, target: Target, power: float = 1.0, count: int = PARTICLES
) -> Particles:
    """Draw `count` particles from the prior times the likelihood to the `power`. Pure.

    If the result's own `power` is lower, the tempering failed to arrive.
    """
    goal = jnp.asarray(power, float)
    z = target.problem.unknowns.latent_sample(key, count)
    log_parts = target.log_parts(z)
    modes = find_modes(target, z, log_parts.sum(axis=1))

    def stage(carry: tuple[Array, Particles]) -> tuple[Array, Particles]:
        index, state = carry
        keys = jax.random.split(jax.random.fold_in(key, index + 1000))
        state = _reweigh(keys[0], state, goal)
        return index + 1, _move(keys[1], target, state, modes, state.power >= 1)

    def going(carry: tuple[Array, Particles]) -> Array:
        return (carry[0] < _MAX_STAGES) & (carry[1].power < goal) & (carry[1].undefined < 1)

    zero = jnp.zeros(())
    first = Particles(z, log_parts, zero, zero, jnp.isinf(log_parts[:, 1]).mean(dtype=float), zero)
    return jax.lax.while_loop(going, stage, (jnp.zeros((), int), first))[1]
