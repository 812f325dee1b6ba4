"""Metropolis moves for a population of particles, without gradients.

A particle either steps along the difference of two others (differential evolution) or jumps to a
draw from a mixture. Steps follow ridges that are straight in the latent coordinates, in the values
(only a sum is known) or in their logs (only a product is). The mixture holds Laplace fits of the
modes, which find needles and give separate modes their right mass, and fits to patches of the
population, which follow curved ridges. Each half of the population learns only from the other, so
the moves leave the distribution exactly as it is.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.gaussian import cholesky
from jaxcalib.inference.density import Tempered
from jaxcalib.inference.mixture import EXTRA_UNIFORMS, Mixture, standard_student
from jaxcalib.space.prior import Prior

# Below this correlation with where they began, particles count as independent draws.
FORGOTTEN = 0.12
_PATCHES = 32
_LATENT, _VALUES, _LOGS, _JUMP = range(4)


class _Sweep(NamedTuple):
    done: Array
    z: Array
    log_parts: Array
    memory: Array
    drift: Array
    reach: Array
    log_moments: Array


class Moved(NamedTuple):
    """Particles after their moves, with their correlation with where they began.

    The jumps tried are an importance sample too. `log_evidence` is its estimate, or NaN if its
    weights were too uneven to trust.
    """

    z: Float[Array, "K r"]
    log_parts: Float[Array, "K 2"]
    memory: Float[Array, ""]
    log_evidence: Float[Array, ""]


def _fit(z: Float[Array, "K r"], weight: Float[Array, " K"]) -> tuple[Array, Array]:
    """The centre of the weighted points, and the Cholesky factor of their precision."""
    weight = weight / weight.sum()
    offsets = z - (weight @ z)[None]
    covariance = (weight[:, None] * offsets).T @ offsets
    root = cholesky(jnp.linalg.inv(covariance + jnp.diag(1e-11 * jnp.diag(covariance) + 1e-30)))
    return weight @ z, jnp.where(jnp.isfinite(root).all(), root, jnp.eye(len(root)))


def _mixture(z: Float[Array, "K r"], whiten: Array, modes: Mixture) -> Mixture:
    """The modes' fits, a fit to all of `z`, and fits to the neighbours of some of its rows."""
    white = z @ whiten
    gaps = ((white[:: len(z) // _PATCHES, None] - white[None]) ** 2).sum(axis=2)
    neighbours = min(16 + 8 * z.shape[1], len(z) - 1)
    # In single precision XLA has a selection that is far faster than sorting.
    nearness = -gaps.astype(jnp.float32)
    near = jnp.where(
        nearness >= jax.lax.top_k(nearness, neighbours + 1)[0].min(1)[:, None], 1.0, 0.0
    )
    fits = jax.vmap(_fit, (None, 0))(z, jnp.concatenate([jnp.ones((1, len(z))), near]))
    own = Mixture(*fits, np.log([0.5] + [1 / len(near)] * len(near)))  # type: ignore[arg-type]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), modes, own)


def _step(
    prior: Prior, z: Array, pair: Float[Array, "2 r"], stride: Array, kind: Array
) -> tuple[Array, Array]:
    """A step along the `pair`'s difference, and the log ratio of volumes that it brings."""
    latent = z + stride * (pair[0] - pair[1])
    if prior.dimension != len(prior.free) or prior.dimension == 1:
        return latent, jnp.zeros(())
    old, a, b = jax.vmap(prior.from_latent)(jnp.concatenate([z[None], pair]))
    growth = stride * jnp.log(jnp.abs(a / b))
    new = jnp.where(kind == _VALUES, old + stride * (a - b), old * jnp.exp(growth))
    moved = jnp.nan_to_num(prior.to_latent(new))
    log_slopes = jax.vmap(lambda z, values: prior.log_prob(values) - prior.latent_log_prob(z))
    before, after = log_slopes(jnp.stack([z, moved]), jnp.stack([old, new]))
    log_ratio = after - before + jnp.where(kind == _VALUES, 0.0, growth.sum())
    return jnp.where(kind == _LATENT, latent, moved), jnp.where(kind == _LATENT, 0.0, log_ratio)


def move(
    key: PRNGKeyArray,
    target: Tempered,
    start: Float[Array, "K r"],
    log_parts: Float[Array, "K 2"],
    power: Array,
    modes: Mixture,
    patience: Array,
) -> Moved:
    """Move until the particles forget where they were and their mean has settled."""
    count, r = start.shape
    whiten, others = _fit(start, jnp.ones(count))[1], start.reshape(2, -1, r)[::-1]
    mixtures = jax.vmap(_mixture, (0, None, None))(others, whiten, modes)
    spreads = jax.vmap(lambda mixture: mixture.spread)(mixtures)
    shares = jnp.cumsum(jax.nn.softmax(mixtures.log_weight[0]))

    def propose(
        z: Array, unit: Array, kind: Array, others: Array, mixture: Mixture, spread: Array
    ) -> tuple[Array, Array, Array]:
        """For one half: trial points, the mixture's log density there, and the Hastings term."""
        pairs = others[(unit[:, :2] * len(others)).astype(int)]
        stride, jumps = 1.5 / np.sqrt(r) * 0.03 ** (unit[:, 2] ** 3), kind == _JUMP
        stepped, log_ratio = jax.vmap(partial(_step, target.problem.unknowns))(
            z, pairs, stride, kind
        )
        pick = jnp.minimum((unit[:, 3:4] > shares[None]).sum(axis=1), len(shares) - 1)
        offset = (standard_student(unit[:, 4:])[:, :, None] * spread[pick]).sum(axis=1)
        trial = jnp.where(jumps[:, None], mixture.centre[pick] + offset, stepped)
        there, here = mixture.log_prob(jnp.concatenate([trial, z])).reshape(2, -1)
        return (
            trial,
            there - logsumexp(mixture.log_weight),
            jnp.where(jumps, here - there, log_ratio),
        )

    def sweep(state: _Sweep) -> _Sweep:
        shape = count, 6 + r + EXTRA_UNIFORMS
        unit = jax.random.uniform(jax.random.fold_in(key, state.done), shape, minval=1e-16)
        # Each kind of move is tried more, the farther it has lately carried particles.
        chances = jnp.cumsum(
            np.array([0.05, 0.05, 0.05, 0.25]) + 0.6 * state.reach / state.reach.sum()
        )
        kind = (unit[:, :1] > chances[None, :-1]).sum(axis=1)
        jumps, kinds = kind == _JUMP, jax.nn.one_hot(kind, 4, dtype=float)
        rows, chance, own_kind = (
            part.reshape(2, -1, *part.shape[1:]) for part in (state.z, unit[:, 2:], kind)
        )
        proposed = jax.vmap(propose)(rows, chance, own_kind, others, mixtures, spreads)
        trial, there, log_ratio = (part.reshape(count, *part.shape[2:]) for part in proposed)
        trial_parts = target.log_parts(trial)
        new, old = (parts[:, 0] + power * parts[:, 1] for parts in (trial_parts, state.log_parts))
        accept = jnp.log(unit[:, 1]) < new - old + log_ratio
        moments = jnp.stack([jnp.zeros(count), new - there, 2 * (new - there)])
        moments = logsumexp(jnp.where(jumps[None], moments, -jnp.inf), axis=1)
        z = jnp.where(accept[:, None], trial, state.z)
        steps = (z - state.z) @ whiten
        return _Sweep(
            done=state.done + 1,
            z=z,
            log_parts=jnp.where(accept[:, None], trial_parts, state.log_parts),
            memory=1 - 0.5 * (((z - start) @ whiten) ** 2).mean(axis=0).min(),
            drift=(steps.sum(axis=0) ** 2 / ((steps**2).sum(axis=0) + 1e-300)).max(),
            reach=state.reach / 2
            + ((steps**2).sum(axis=1) @ kinds / (1 + kinds.sum(axis=0))) ** 2
            + 1e-100,
            log_moments=jnp.logaddexp(state.log_moments, moments),
        )

    def going(state: _Sweep) -> Array:
        last = power >= 1
        most = jnp.where(last, patience * (40 + 10 * r), 6 + 3 * r)
        unsettled = (state.memory > jnp.where(last, FORGOTTEN, 0.4)) | (state.drift > 9)
        return (state.done < most) & ((state.done < jnp.where(last, 4, 1)) | unsettled)

    one = jnp.ones(())
    first = _Sweep(
        jnp.zeros((), int),
        start,
        log_parts,
        one,
        one,
        jnp.eye(4)[_JUMP] * 1e-6,
        jnp.full(3, -jnp.inf, float),
    )
    end = jax.lax.while_loop(going, sweep, first)
    tried, total, squares = end.log_moments
    trusted = 2 * total - squares > jnp.maximum(np.log(200), tried - np.log(20))
    return Moved(end.z, end.log_parts, end.memory, jnp.where(trusted, total - tried, jnp.nan))
