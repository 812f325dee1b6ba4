"""The Metropolis kernel of our SMC, which moves a whole population without gradients.

A particle either steps along the difference of two others (differential evolution), or jumps to an
independent draw from a mixture. Steps follow ridges that are straight in the latent coordinates, in
the values (only a sum is identified) or in their logs (only a product is). The mixture holds
Laplace fits, which find narrow modes and weigh separate ones, and fits to patches of the
population, which follow curved ridges. Each half of the population takes its proposals from the
other half, so the moves leave the distribution exactly invariant.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.gaussian import cholesky
from jaxcalib.inference.density import Tempered
from jaxcalib.inference.mixture import EXTRA_UNIFORMS, Mixture
from jaxcalib.space.prior import Prior

_LATENT, _VALUES, _LOGS, _JUMP = range(4)
# The least chance of each kind of move. The rest goes to those that lately moved particles most.
_LEAST_CHANCES = np.array([0.05, 0.05, 0.05, 0.25])
# A step is up to this multiple of a difference over √r, near the optimum for a normal posterior.
# Some are as much shorter as the second number, for curved ones.
_LONGEST_STEP, _SHORTEST_SHARE = 1.5, 0.03
# The patches of each half that get a component of the mixture.
_PATCHES = 32
# Below this correlation with their start, particles count as independent draws. Before the last
# stage the second number is enough, since more moves follow.
INDEPENDENT, _ROUGHLY_INDEPENDENT = 0.12, 0.4
# The population's mean has settled once a sweep moves it by fewer standard errors than this.
_MAX_DRIFT = 3
# The jumps estimate the evidence only if their ESS is this large, and this share of their number.
_MIN_ESS, _MIN_ESS_SHARE = 200, 0.05

# Latent positions `[K, r]`, and the logs of the two factors of the density there, `[K, 2]`.
Population = tuple[Array, Array]


class MoveInfo(NamedTuple):
    """The particles' correlation with their start, a key for the next stage, and the log evidence.

    The evidence treats the proposed jumps as an importance sample; it is NaN if that is degenerate.
    """

    autocorrelation: Float[Array, ""]
    key: PRNGKeyArray
    log_evidence: Float[Array, ""]


class _Sweeps(NamedTuple):
    """The state after some `sweeps`, each of which offers every particle one move.

    Attributes:
        drift: The squared change of the mean in the last sweep, in standard errors.
        merit: For each kind of move, the square of its recent mean squared jump distance.
        log_moments: The logs of the jumps' number, importance weights and squared weights.
    """

    sweeps: Array
    population: Population
    autocorrelation: Array
    drift: Array
    merit: Array
    log_moments: Array


def fit_normal(z: Float[Array, "K r"], weight: Float[Array, " K"]) -> tuple[Array, Array]:
    """The mean of the weighted points, and the Cholesky factor of their precision."""
    weight, identity = weight / weight.sum(), np.eye(z.shape[1])
    offsets = z - (weight @ z)[None]
    covariance = (weight[:, None] * offsets).T @ offsets * (1 + 1e-11 * identity) + 1e-30 * identity
    # In reverse order, the covariance's factor is the inverse transpose of the precision's.
    inverse_root = jnp.flip(cholesky(jnp.flip(covariance))).T
    root = solve_triangular(inverse_root, identity, lower=True)
    return weight @ z, jnp.where(jnp.isfinite(root).all(), root, identity)


def _jump_mixture(z: Float[Array, "K r"], whitener: Array, modes: Mixture) -> Mixture:
    """The `modes`, a fit to all of `z`, and fits to its patches, weighted as 2 : 1 : 2."""
    white = z @ whitener
    distances = ((white[:: len(z) // _PATCHES, None] - white[None]) ** 2).sum(axis=2)
    size = min(17 + 8 * z.shape[1], len(z))  # Enough points for a covariance.
    # In single precision, XLA selects the nearest far faster than it sorts.
    nearness = -distances.astype(jnp.float32)
    patches = nearness >= jax.lax.top_k(nearness, size)[0].min(axis=1, keepdims=True)
    weights = jnp.concatenate([jnp.ones((1, len(z))), patches])
    centres, roots = jax.vmap(fit_normal, (None, 0))(z, weights)
    log_weights = jnp.asarray(np.log([0.5] + [1 / len(patches)] * len(patches)))
    fits = Mixture(centres, roots, log_weights)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), modes, fits)


def _differential_step(
    prior: Prior, z: Array, pair: Float[Array, "2 r"], length: Array, kind: Array
) -> tuple[Array, Array]:
    """A step along the `pair`'s difference, and the log Jacobian that its acceptance needs."""
    in_latent = z + length * (pair[0] - pair[1])
    if prior.dimension != len(prior.free) or prior.dimension == 1:
        return in_latent, jnp.zeros(())
    old, a, b = jax.vmap(prior.from_latent)(jnp.concatenate([z[None], pair]))
    log_factors = length * jnp.log(jnp.abs(a / b))
    new = jnp.where(kind == _VALUES, old + length * (a - b), old * jnp.exp(log_factors))
    moved = jnp.nan_to_num(prior.to_latent(new))
    log_det = jax.vmap(lambda z, values: prior.log_prob(values) - prior.latent_log_prob(z))
    before, after = log_det(jnp.stack([z, moved]), jnp.stack([old, new]))
    log_ratio = after - before + jnp.where(kind == _VALUES, 0.0, log_factors.sum())
    return jnp.where(kind == _LATENT, in_latent, moved), jnp.where(kind == _LATENT, 0.0, log_ratio)


def _propose(
    prior: Prior,
    z: Float[Array, "K r"],
    uniform: Array,
    kind: Array,
    others: Float[Array, "K r"],
    mixture: Mixture,
    spread: Array,
) -> tuple[Array, Array, Array]:
    """For one half: proposals, the mixture's log density there, and the log Hastings ratios."""
    pairs = others[(uniform[:, :2] * len(others)).astype(int)]
    length = _LONGEST_STEP / np.sqrt(z.shape[1]) * _SHORTEST_SHARE ** (uniform[:, 2] ** 3)
    stepped, log_ratio = jax.vmap(partial(_differential_step, prior))(z, pairs, length, kind)
    jumps = kind == _JUMP
    proposals = jnp.where(jumps[:, None], mixture.sample(uniform[:, 3:], spread), stepped)
    there, here = mixture.log_prob(jnp.concatenate([proposals, z])).reshape(2, -1)
    log_ratio = jnp.where(jumps, here - there, log_ratio)
    return proposals, there - logsumexp(mixture.log_weight), log_ratio


def move(
    target: Tempered,
    power: Array,
    modes: Mixture,
    effort: Array,
    keys: PRNGKeyArray,
    population: Population,
) -> tuple[Population, MoveInfo]:
    """Sweep until the particles are independent of their start and their mean has settled.

    Each sweep uses one of the `keys`. At power 1, `effort` scales the limit on their number.
    """
    start, prior = population[0], target.problem.unknowns
    size, r = start.shape
    whitener, other_halves = fit_normal(start, jnp.ones(size))[1], start.reshape(2, -1, r)[::-1]
    mixtures = jax.vmap(_jump_mixture, (0, None, None))(other_halves, whitener, modes)
    spreads = jax.vmap(lambda mixture: mixture.spread)(mixtures)

    def sweep(state: _Sweeps) -> _Sweeps:
        z, log_parts = state.population
        uniform = jax.random.uniform(
            keys[state.sweeps], (size, 6 + r + EXTRA_UNIFORMS), minval=1e-16
        )
        chances = _LEAST_CHANCES + (1 - _LEAST_CHANCES.sum()) * state.merit / state.merit.sum()
        kind = (uniform[:, :1] > jnp.cumsum(chances)[None, :-1]).sum(axis=1)

        halves = (part.reshape(2, -1, *part.shape[1:]) for part in (z, uniform[:, 2:], kind))
        propose: Any = jax.vmap(partial(_propose, prior))
        proposed = propose(*halves, other_halves, mixtures, spreads)
        proposals, log_proposal, log_ratio = (p.reshape(size, *p.shape[2:]) for p in proposed)
        proposed_parts = target.log_parts(proposals)
        new, old = (parts[:, 0] + power * parts[:, 1] for parts in (proposed_parts, log_parts))
        accepted = (jnp.log(uniform[:, 1]) < new - old + log_ratio)[:, None]
        moved = jnp.where(accepted, proposals, z)

        steps, is_kind = (moved - z) @ whitener, jax.nn.one_hot(kind, len(chances), dtype=float)
        jump_distance = (steps**2).sum(axis=1) @ is_kind / (1 + is_kind.sum(axis=0))
        log_weight = new - log_proposal
        moments = jnp.stack([jnp.zeros(size), log_weight, 2 * log_weight])
        moments = logsumexp(jnp.where(kind[None] == _JUMP, moments, -jnp.inf), axis=1)
        return _Sweeps(
            sweeps=state.sweeps + 1,
            population=(moved, jnp.where(accepted, proposed_parts, log_parts)),
            autocorrelation=1 - 0.5 * (((moved - start) @ whitener) ** 2).mean(axis=0).min(),
            drift=(steps.sum(axis=0) ** 2 / ((steps**2).sum(axis=0) + 1e-300)).max(),
            merit=state.merit / 2 + jump_distance**2 + 1e-100,
            log_moments=jnp.logaddexp(state.log_moments, moments),
        )

    # Random walks decorrelate in a time proportional to r. The last stage is held to more.
    is_last = power >= 1
    fewest, most = jnp.where(is_last, 4, 1), jnp.where(is_last, effort * (40 + 10 * r), 6 + 3 * r)
    most, goal = jnp.minimum(most, size - 1), jnp.where(is_last, INDEPENDENT, _ROUGHLY_INDEPENDENT)

    def unfinished(state: _Sweeps) -> Array:
        unsettled = (state.autocorrelation > goal) | (state.drift > _MAX_DRIFT**2)
        return (state.sweeps < most) & ((state.sweeps < fewest) | unsettled)

    one, jumps_first, empty = jnp.ones(()), 1e-6 * jnp.eye(4)[_JUMP], jnp.full(3, -jnp.inf, float)
    first = _Sweeps(jnp.zeros((), int), population, one, one, jumps_first, empty)
    end = jax.lax.while_loop(unfinished, sweep, first)
    log_count, log_total, log_squares = end.log_moments
    needed = jnp.maximum(np.log(_MIN_ESS), log_count + np.log(_MIN_ESS_SHARE))
    log_evidence = jnp.where(2 * log_total - log_squares > needed, log_total - log_count, jnp.nan)
    return end.population, MoveInfo(end.autocorrelation, keys[-1], log_evidence)
