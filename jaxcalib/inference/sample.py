"""Draw from the posterior with a sampler that needs no tuning."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp

from jaxcalib._util.arrays import check_count, is_traced
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_DRAWS
from jaxcalib.data import Observations
from jaxcalib.inference.approximation import sample_cheaply
from jaxcalib.inference.density import Target
from jaxcalib.inference.moves import FORGOTTEN
from jaxcalib.inference.nuts import run_nuts
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.smc import PARTICLES, Particles, temper
from jaxcalib.inference.verdict import warn_of
from jaxcalib.problem.problem import Problem

SAMPLERS = ("auto", "blackjax", "numpyro", "smc")
# Multiples of SMC's usual moves: at first if likelihoods are dear, and on a second attempt.
_LIGHT_EFFORT, _GREAT_EFFORT = 0.4, 6.0
# A likelihood is dear if it holds more numbers than this.
_DEAR = 8000


class Sizes(NamedTuple):
    """The shape of a sample, and the steps in which NUTS tunes itself."""

    chains: int
    draws: int
    warmup: int


USUAL = Sizes(4, 1000, 200)


def populations(
    key: PRNGKeyArray, target: Target, power: float = 1.0, effort: float = 1.0
) -> Iterator[Particles]:
    """Independent sets of particles, one after another, each checked to have arrived."""
    for index in count():
        particles = temper(jax.random.fold_in(key, index), target, power, effort)
        if not is_traced(particles) and float(particles.power) < power:
            raise ValueError(
                "The likelihood is NaN or zero on the whole prior. Check that the model is finite "
                "at the observed x, and that the noise sd is positive."
                if float(particles.undefined) == 1
                else "The data are too far from every prediction for the posterior to be reached. "
                "Check the units of y and of noise_sd."
            )
        yield particles


@jax.jit
def _values(problem: Problem, z: Array) -> Array:
    return jax.vmap(jax.vmap(problem.unknowns.from_latent))(z)


def _posterior(
    target: Target, z: np.ndarray, sampler: str, divergences: int, used: list[Particles]
) -> Posterior:
    log_evidence = logsumexp([float(each.log_evidence) for each in used]) - np.log(len(used))
    undefined = np.mean([float(each.undefined) for each in used])
    values = _values(target.problem, z)
    return Posterior(
        target.problem,
        target.data,
        values,
        sampler,
        divergences,
        float(log_evidence),
        float(undefined),
    )


def _thinned(z: np.ndarray, size: int) -> np.ndarray:
    return z[..., np.linspace(0, z.shape[-2] - 1, size).astype(int), :]


def _by_smc(
    stream: Iterator[Particles], target: Target, sizes: Sizes
) -> tuple[Posterior, list[Particles]]:
    chains, draws, _ = sizes
    used = list(islice(stream, chains * -(-draws // PARTICLES)))
    z = np.stack([each.z for each in used]).reshape(chains, -1, target.problem.unknowns.dimension)
    return _posterior(target, _thinned(z, draws), "smc", 0, used), used


def _by_nuts(
    key: PRNGKeyArray, target: Target, first: Particles, library: str, sizes: Sizes
) -> Posterior:
    """Run NUTS, and once more with smaller steps and a better mass matrix if that went poorly."""
    guide = np.asarray(first.z)
    for attempt, acceptance in enumerate([0.85, 0.98]):
        own = jax.random.fold_in(key, attempt)
        chains = run_nuts(
            own, target, guide, np.float64(acceptance), library=library, **sizes._asdict()
        )
        z = np.asarray(chains.z)
        posterior = _posterior(target, z, library, int(chains.divergences), [first])
        if posterior.diagnostics.comfortable:
            break
        both = np.concatenate([guide, _thinned(z.reshape(-1, z.shape[2]), PARTICLES)])
        guide = _thinned(both, PARTICLES)
    return posterior


def _agree(posterior: Posterior, other: np.ndarray) -> bool:
    """Whether `other` draws put about the same mass in every tenth, and tail, of each value."""
    levels = np.array([0.02, *np.arange(1, 10) / 10, 0.98])
    below = (posterior.pooled[None] <= np.quantile(other, levels, axis=0)[:, None]).mean(1)
    return bool((np.abs(below.T - levels) < 0.25 * np.sqrt(levels * (1 - levels))).all())


def sample_posterior(
    key: PRNGKeyArray,
    problem: Problem,
    data: Observations,
    *,
    sampler: str = "auto",
    chains: int = USUAL.chains,
    draws: int = USUAL.draws,
    warmup: int = USUAL.warmup,
) -> Posterior:
    """Draw from the posterior of `problem.names`, given `data`.

    Every sampler starts with a tempered search of the whole prior. A result that is not `reliable`
    comes with a warning.

    Args:
        sampler: `"blackjax"` or `"numpyro"` for NUTS; `"smc"` for tempered SMC, where each chain is
            an independent population. The default uses SMC, which weighs separate modes rightly,
            and turns to NUTS where SMC's particles mix poorly.
        chains, draws: The shape of each array in `samples`.
        warmup: The steps in which NUTS tunes its step size.

    >>> posterior = jc.sample_posterior(key, problem, data)
    >>> posterior.samples["a"].shape, round(posterior.summary()["a"]["mean"], 1)
    ((4, 1000), 1.5)
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler= takes one of {SAMPLERS}; got {sampler!r}.")
    if is_traced((key, problem, data)):
        raise TypeError(
            "sample_posterior adapts on the host. Under jit, use jc.posterior_particles."
        )
    chains, draws = check_count(chains, "chains"), check_count(draws, "draws", 8)
    check_count(chains * draws, "chains × draws", most=MAX_DRAWS)
    data = problem.check(data)
    sizes = Sizes(chains, draws, check_count(warmup, "warmup", 10))
    return draw_posterior(as_key(key), Target(problem, data), sampler, sizes)


def _second_attempt(
    key: PRNGKeyArray, target: Target, first: Particles, sizes: Sizes, nuts: bool
) -> Posterior:
    """After SMC mixed poorly: NUTS if it may be used and agrees, else SMC with more moves."""
    smc_key, nuts_key = jax.random.split(key)
    chains = _by_nuts(nuts_key, target, first, "blackjax", sizes) if nuts else None
    # Chains that agree among themselves may still have missed a mode that SMC holds.
    rough = np.asarray(_values(target.problem, first.z[None])[0])
    if chains and chains.diagnostics.comfortable and _agree(chains, rough):
        return chains
    particles = _by_smc(populations(smc_key, target, effort=_GREAT_EFFORT), target, sizes)[0]
    return chains if chains and chains.converged and not particles.converged else particles


def _draw(key: PRNGKeyArray, target: Target, sampler: str, sizes: Sizes) -> Posterior:
    smc_key, nuts_key = jax.random.split(key)
    # Where likelihoods are dear, it is enough that independent populations agree.
    if sampler in ("auto", "smc") and target.cost > _DEAR:
        posterior = _by_smc(populations(smc_key, target, effort=_LIGHT_EFFORT), target, sizes)[0]
        if posterior.diagnostics.comfortable:
            return posterior
    first = next(stream := populations(smc_key, target))
    if sampler in ("blackjax", "numpyro"):
        return _by_nuts(nuts_key, target, first, sampler, sizes)
    if first.memory <= 1.25 * FORGOTTEN:
        posterior, used = _by_smc(chain([first], stream), target, sizes)
        mixed = np.median([each.memory for each in used]) <= FORGOTTEN
        if mixed and posterior.diagnostics.comfortable:
            return posterior
    nuts = sampler == "auto" and target.problem.model.differentiable
    return _second_attempt(key, target, first, sizes, nuts)


def draw_posterior(
    key: PRNGKeyArray, target: Target, sampler: str = "auto", sizes: Sizes = USUAL
) -> Posterior:
    """`sample_posterior` on checked input."""
    if sampler in ("blackjax", "numpyro"):
        target.problem.need_gradients(f"sampler={sampler!r}")
    posterior = sample_cheaply(key, target, lambda own: _draw(key, own, sampler, sizes))
    warn_of(posterior)
    return posterior


def posterior_particles(
    key: PRNGKeyArray, problem: Problem, data: Observations, count: int = PARTICLES
) -> tuple[Array, Array]:
    """`count` posterior draws `[count, values]` and the log evidence, by one tempered SMC run.

    Pure: it works under `jit` and `vmap`. It checks nothing; both results are NaN if it failed.

    >>> values, log_evidence = jax.jit(jc.posterior_particles)(key, problem, data)
    >>> values.shape
    (1024, 1)
    """
    data = problem.check(data)
    count = check_count(count, "count", 256)
    particles = temper(as_key(key), Target(problem, data), 1.0, 1.0, count + count % 2)
    failure = jax.numpy.where(particles.power < 1, np.nan, 0.0)
    values = _values(problem, particles.z[None, :count])[0]
    return values + failure, particles.log_evidence + failure
