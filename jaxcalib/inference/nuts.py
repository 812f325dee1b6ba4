"""NUTS by BlackJAX or NumPyro, in coordinates whitened by an earlier sample."""

from functools import partial
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import optax
from blackjax.adaptation.step_size import dual_averaging_adaptation
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.infer.hmc import hmc

from jaxcalib._util.mapping import one_by_one
from jaxcalib.gaussian import cholesky
from jaxcalib.inference.density import Target


class Chains(NamedTuple):
    """Latent draws, and how many of the steps that made them diverged."""

    z: Float[Array, "chain draw r"]
    divergences: Array


def _spread_out(white: Array, count: int) -> Array:
    """Rows far from each other, so that chains disagree if the posterior has several modes."""

    def farthest(gap: Array, _: None) -> tuple[Array, Array]:
        row = white[jnp.argmax(gap)]
        return jnp.minimum(gap, ((white - row[None]) ** 2).sum(axis=1)), row

    return jax.lax.scan(farthest, jnp.full(len(white), jnp.inf), length=count)[1]


def _blackjax(
    key: PRNGKeyArray,
    density: jax.tree_util.Partial,
    start: Array,
    warmup: int,
    draws: int,
    acceptance: Array,
) -> tuple[Array, Array]:
    # The whitening is the dense mass matrix, so only the step size adapts, and warm-up and
    # sampling share one compiled loop.
    kernel, unit_mass = blackjax.nuts.build_kernel(), jnp.ones(len(start))
    begin, adapt, _ = dual_averaging_adaptation(acceptance)

    def step(carry: tuple, index: Array) -> tuple[tuple, tuple[Array, Array]]:
        state, tuning = carry
        warming = index < warmup
        size = jnp.exp(jnp.where(warming, tuning.log_step_size, tuning.log_step_size_avg))
        state, info = kernel(jax.random.fold_in(key, index), state, density, size, unit_mass)
        tuning = optax.tree.where(
            warming, adapt(tuning, jnp.nan_to_num(info.acceptance_rate)), tuning
        )
        return (state, tuning), (state.position, info.is_divergent)

    first = blackjax.nuts.init(start, density), begin(0.25)
    return jax.lax.scan(step, first, jnp.arange(warmup + draws))[1]


def _numpyro(
    key: PRNGKeyArray,
    density: jax.tree_util.Partial,
    start: Array,
    warmup: int,
    draws: int,
    acceptance: Array,
) -> tuple[Array, Array]:
    begin, advance = hmc(lambda white: -density(white), algo="NUTS")
    first = begin(
        start, warmup, adapt_mass_matrix=False, target_accept_prob=acceptance, rng_key=key
    )

    def step(state: tuple, _: None) -> tuple[tuple, tuple[Array, Array]]:
        after = advance(state)
        return after, (after.z, after.diverging)

    return jax.lax.scan(step, first, length=warmup + draws)[1]


@partial(jax.jit, static_argnames=("library", "chains", "warmup", "draws"))
def run_nuts(
    key: PRNGKeyArray,
    target: Target,
    guide: Float[Array, "K r"],
    acceptance: Array,
    *,
    library: str,
    chains: int,
    warmup: int,
    draws: int,
) -> Chains:
    """Run chains whose starts and dense mass matrix come from the rough sample `guide`. Pure."""
    centre, covariance = guide.mean(axis=0), jnp.atleast_2d(jnp.cov(guide.T))
    root = cholesky(covariance + jnp.diag(1e-13 * jnp.diag(covariance) + 1e-30))
    white = solve_triangular(root, (guide - centre[None]).T, lower=True).T
    density = jax.tree_util.Partial(lambda white: target.log_density(centre + root @ white))
    sampler = {"blackjax": _blackjax, "numpyro": _numpyro}[library]
    white, diverged = one_by_one(
        lambda own: sampler(own[0], density, own[1], warmup, draws, acceptance),
        (jax.random.split(key, chains), _spread_out(white[:: max(1, len(white) // 256)], chains)),
    )
    return Chains(centre[None, None] + white[:, warmup:] @ root.T, diverged[:, warmup:].sum())
