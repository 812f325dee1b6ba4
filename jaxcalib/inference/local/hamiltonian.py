"""Sample a local process's posterior among many parameters, by Hamiltonian Monte Carlo.

SMC's moves take no gradients, and their number grows with the square of the dimension. Here a chain
starts at the end of each search. All take the same steps, so each gradient is one matrix product.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.compiling import host_jit
from jaxcalib._util.mapping import blocked
from jaxcalib.inference.from_mode import bridge_evidence
from jaxcalib.inference.local.sampler import POPULATION, STARTS, LocalTarget, Optima
from jaxcalib.inference.smc import Particles
from jaxcalib.surrogate.failures import FailureRegion

# Transitions that tune the step size, and bring the chains from the modes to typical draws.
_WARM_UP = 20
# The step size starts here, in posterior sds, and is tuned to have this share of moves accepted.
_FIRST_STEP, _ACCEPTANCE = 0.3, 0.8
# A trajectory is about this many sds long: a quarter turn gives independent draws of a normal.
_LENGTH = 1.8
# It takes at most this many steps, which bounds the time if the posterior is rough.
_MOST_STEPS = 48
# A search that ended more than this many nats an unknown below the best starts no chain.
_NATS_BELOW = 2.0
# At an effort of 1, one transition in this many is kept.
_THINNING = 4


@host_jit
def _chains(
    key: PRNGKeyArray,
    target: LocalTarget,
    starts: Float[Array, "S r"],
    spread: Float[Array, "r r"],
    failures: FailureRegion | None,
    power: Array,
    thinning: Array,
) -> tuple[Float[Array, "K r"], Float[Array, " K"], Float[Array, "K unknowns"]]:
    """Latent draws chain by chain, their log densities and their values.

    The chains move in coordinates that `spread` maps to the latent ones.
    """

    def log_density(white: Array) -> Array:
        return target.log_density(failures, power, white @ spread)

    kernel, ones = hmc.build_kernel(), jnp.ones(len(spread))

    def transition(index: Array, carry: tuple) -> tuple:
        states, log_step, kept = carry
        steps = jnp.minimum(jnp.ceil(_LENGTH / jnp.exp(log_step)), _MOST_STEPS).astype(int)

        def move(key: PRNGKeyArray, state: hmc.HMCState) -> tuple:
            # Steps of several sizes keep any chain from sticking, or from turning full circle.
            step = jnp.exp(log_step) * jax.random.uniform(key, minval=0.5, maxval=1.3)
            return kernel(key, state, log_density, step, ones, steps)

        keys = jax.random.split(jax.random.fold_in(key, index), STARTS)
        states, info = jax.vmap(move)(keys, states)
        surplus = jnp.nan_to_num(info.acceptance_rate).mean() - _ACCEPTANCE
        log_step += (index < _WARM_UP) * surplus * 2 / jnp.sqrt(1.0 + index)
        slot = jnp.maximum(index - _WARM_UP, 0) // thinning
        return states, log_step, kept.at[:, slot].set(jnp.column_stack(states[:2]))

    states = jax.vmap(partial(hmc.init, logdensity_fn=log_density))(starts)
    kept = jnp.zeros((STARTS, POPULATION // STARTS, len(spread) + 1))
    first = states, jnp.log(_FIRST_STEP), kept
    kept = jax.lax.fori_loop(0, _WARM_UP + kept.shape[1] * thinning, transition, first)[2]
    z = kept[:, :, :-1].reshape(POPULATION, -1) @ spread
    return z, kept[:, :, -1].ravel(), jax.vmap(target.problem.unknowns.from_latent)(z)


def hamiltonian_draws(
    key: PRNGKeyArray,
    target: LocalTarget,
    optima: Optima,
    failures: FailureRegion | None,
    power: float,
    effort: float,
) -> tuple[Particles, np.ndarray]:
    """A population from the prior times the likelihood to the `power`, and its values.

    It has no evidence, and its `power` is 0 if a chain found no mass.
    """
    r, log_density = optima.z.shape[1], optima.log_density
    if failures is not None:
        fails = failures.contains(np.asarray(jax.vmap(target.unit)(optima.values)))
        log_density = np.where(fails, -np.inf, log_density)
    good = np.flatnonzero(log_density >= log_density.max() - _NATS_BELOW * r / power)
    precision = power * optima.information[good].mean(axis=0) + np.eye(r)
    root = np.linalg.cholesky(precision * (1 + 1e-13 * np.eye(r)))
    starts, numbers = optima.z[np.resize(good, STARTS)] @ root, np.float64(power)
    thinning = np.int64(np.ceil(_THINNING * effort))
    drawn = _chains(key, target, starts, np.linalg.inv(root), failures, numbers, thinning)
    z, log_density, values = jax.device_get(drawn)
    reached = power * np.isfinite(log_density).all()
    return Particles._make(map(np.asarray, [z, log_density, reached, np.nan, 0.0, 0.0])), values


@host_jit
def _log_densities(target: LocalTarget, failures: FailureRegion | None, z: Array) -> Array:
    return blocked(partial(target.log_density, failures, jnp.ones(())), z, target.cost)


def log_evidence(
    key: PRNGKeyArray, target: LocalTarget, failures: FailureRegion | None, z: np.ndarray
) -> float:
    """By bridge sampling, from posterior draws `z`: half fit the normal, and half are weighed."""
    return bridge_evidence(key, partial(_log_densities, target, failures), *np.array_split(z, 2))
