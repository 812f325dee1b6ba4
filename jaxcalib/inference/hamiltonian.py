"""Many short chains of BlackJAX's Hamiltonian Monte Carlo, in whitened coordinates.

All the chains take the same number of steps, so each gradient is one batch, and they tune one step
size together, so a short warm-up is enough. That is several times quicker than NUTS's long chains.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc
from jaxtyping import Array, Float, PRNGKeyArray

# The step size starts here, in posterior sds.
_FIRST_STEP = 0.3
# Each chain's step is within these multiples of that, so that none sticks or turns full circle.
_JITTER = 0.5, 1.3
# A trajectory is about this many sds long: a quarter turn gives independent draws of a normal.
_LENGTH = 1.8
# It takes at most this many steps, which bounds the time if the posterior is rough.
_MOST_STEPS = 64
# A new whitening keeps this much of the old, which serves in directions that the draws miss.
_SHRINKAGE = 0.02


class Tuning(NamedTuple):
    """For `warmup` moves the step size aims at a mean `acceptance`; then come the `moves` to keep.

    They are thinned evenly. If they are fewer than the draws, the last draws stay zero.
    """

    warmup: Any
    moves: Any
    acceptance: Any
    length: Any = _LENGTH


class ShortChains(NamedTuple):
    """Each chain's latent draws, the log density and its gradient there, and the divergences."""

    z: Float[Any, "S K r"]
    log_density: Float[Any, "S K"]
    gradient: Float[Any, "S K r"]
    divergences: Any


def short_chains(
    key: PRNGKeyArray,
    log_density: Callable[[Array], Array],
    starts: Float[Array, "S r"],
    spread: Float[Array, "r r"],
    draws: int,
    tuning: Tuning,
) -> ShortChains:
    """A chain from each of the `starts`. A row times `spread` is a point in latent coordinates."""

    def whitened(white: Array) -> Array:
        return log_density(white @ spread)

    warmup, moves, acceptance, length = tuning
    kernel, ones = hmc.build_kernel(), jnp.ones(len(spread))

    def transition(index: Array, carry: tuple) -> tuple:
        states, log_step, kept, divergences = carry
        steps = jnp.minimum(jnp.ceil(length / jnp.exp(log_step)), _MOST_STEPS).astype(int)

        def move(key: PRNGKeyArray, state: hmc.HMCState) -> tuple:
            step = jnp.exp(log_step) * jax.random.uniform(key, (), float, *_JITTER)
            return kernel(jax.random.fold_in(key, 1), state, whitened, step, ones, steps)

        keys = jax.random.split(jax.random.fold_in(key, index), len(starts))
        states, info = jax.vmap(move)(keys, states)
        surplus, warming = jnp.nan_to_num(info.acceptance_rate).mean() - acceptance, index < warmup
        log_step += warming * surplus / jnp.sqrt((1.0 + index) * (1 - acceptance))
        slot = jnp.maximum(index - warmup, 0) * draws // jnp.maximum(moves, draws)
        kept = jax.tree.map(lambda every, new: every.at[:, slot].set(new), kept, states)
        return states, log_step, kept, divergences + ~warming * info.is_divergent.sum()

    states = jax.vmap(partial(hmc.init, logdensity_fn=whitened))(starts)
    empty = jax.tree.map(lambda part: jnp.zeros((len(part), draws, *part.shape[1:])), states)
    first = states, jnp.log(_FIRST_STEP), empty, 0
    *_, kept, divergences = jax.lax.fori_loop(0, warmup + moves, transition, first)
    gradient = kept.logdensity_grad @ jnp.linalg.inv(spread).T
    return ShortChains(kept.position @ spread, kept.logdensity, gradient, divergences)


def better_spread(
    spread: np.ndarray, z: Float[np.ndarray, "K r"], gradient: Float[np.ndarray, "K r"]
) -> tuple[np.ndarray, float]:
    """The next `spread`, from draws and their gradients; and the trajectory's length to go with it.

    It is the geometric mean of the draws' covariance and the inverse of the gradients', which
    brings the posterior nearest to a standard normal in Fisher divergence, as in nutpie.
    """
    identity, parts = np.eye(len(spread)), (np.linalg.solve(spread.T, z.T), spread @ gradient.T)
    covariance, information = (np.cov(part) + _SHRINKAGE * identity for part in parts)
    root = np.linalg.cholesky(covariance)
    curvatures, axes = np.linalg.eigh(root.T @ information @ root)
    # The widest direction sets the length. Sampling alone makes it seem wider by the divisor.
    widest = curvatures[-1] ** 0.25 / (1 + np.sqrt(2 * len(spread) / len(z)))
    return (root @ axes / curvatures**0.25).T @ spread, _LENGTH * max(float(widest), 1.0)
