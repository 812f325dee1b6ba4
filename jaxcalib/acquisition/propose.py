"""Propose the next simulator runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, leaf
from jaxcalib._util.callables import notice_changes
from jaxcalib._util.keys import as_key, numpy_generator
from jaxcalib._util.limits import MAX_BATCH, MAX_OPERATIONS
from jaxcalib._util.text import columns
from jaxcalib.acquisition.failures import Inputs, failure_table, inputs_of
from jaxcalib.acquisition.outlook import Outlook
from jaxcalib.acquisition.rules import ParameterGain, PlausibleVariance, Rule
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target
from jaxcalib.inference.sample import populations
from jaxcalib.inference.sizes import check_field_points, check_likelihood
from jaxcalib.inference.smc import Particles
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled
from jaxcalib.surrogate.fit import as_global
from jaxcalib.surrogate.knots import choose_knots
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.training import TrainingSet

_CANDIDATES, _FIELD_POINTS, _NODES = 1800, 36, 512
# Nodes follow the likelihood to this power, so that they also cover where the posterior could be.
_POWER = 0.5
# A run that would reveal fewer nats than this all but repeats those under way.
_LEAST_GAIN = 1e-3
# So many of a proposal's populations take about as long as one posterior.
_POPULATIONS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Proposal:
    """Runs to make next. It unpacks as `x, theta`.

    Attributes:
        gain: For each run, the nats that it should reveal about the measured outputs.
        left: The nats that the simulator itself would reveal. Near 0, more runs change nothing.

    >>> x, theta = jc.propose_runs(key, jc.Problem(surrogate, prior, 0.1), data)
    """

    x: Float[Array, "count d"]
    theta: Float[Array, "count p"]
    gain: np.ndarray
    left: float
    names: tuple[str, ...]

    def __iter__(self) -> Iterator[Array]:
        return iter((self.x, self.theta))

    def __getitem__(self, index: int) -> Array:
        return (self.x, self.theta)[index]

    def __repr__(self) -> str:
        cells = np.column_stack([self.x, self.theta, self.gain])
        rows = [[str(i + 1), *(f"{v:.5g}" for v in row)] for i, row in enumerate(cells)]
        return columns([["", *self.names, "gain (nats)"], *rows])


def _outlook(
    problem: Problem,
    data: Observations,
    x: Array,
    theta: Array,
    particles: Particles,
    failed: TrainingSet,
) -> Outlook:
    every = len(particles.z) // _NODES
    log_drawn = particles.power * particles.log_likelihood[::every]
    return Outlook(problem, data, x, theta, particles.z[::every], log_drawn, failed)


@jax.jit
def _choose(
    key: PRNGKeyArray,
    rule: Rule,
    problem: Problem,
    data: Observations | None,
    x: Array,
    particles: Particles | None,
    failed: TrainingSet,
) -> tuple[Array, Array]:
    prior = problem.prior
    if data is None or particles is None:
        outlook = Outlook(problem, None, x, failed.theta[:0], failed.x[:0], failed.mask[:0], failed)
        return rule.choose(key, outlook)
    count = min(_CANDIDATES // len(x), len(particles.z))
    z = jax.random.permutation(key, particles.z)[: count - count // 8, : prior.dimension]
    theta = jax.vmap(prior.theta)(jnp.concatenate([z, prior.latent_sample(key, count // 8)]))
    return rule.choose(key, _outlook(problem, data, x, theta, particles, failed))


@jax.jit
def _worth(
    problem: Problem,
    data: Observations | None,
    run: tuple[Array, Array],
    particles: Particles | None,
    failed: TrainingSet,
) -> tuple[Array, Array]:
    """The nats that the `run` should reveal, and that the simulator itself would."""
    if data is None or particles is None:
        return jnp.array(jnp.nan), jnp.array(jnp.nan)
    rows = run[0][None], run[1][None]
    outlook = _outlook(problem, data, *rows, particles, failed)
    return outlook.information(rows)[0], outlook.information_left()


def propose_runs(
    key: PRNGKeyArray,
    problem: Problem,
    data: Observations | None,
    count: int = 1,
    *,
    rule: Rule = ParameterGain(),  # noqa: B008
    pending: Any = None,
    failed: Any = None,
) -> Proposal:
    """The `count` runs that should bring the posterior nearest to the simulator's own.

    Each run of a batch is chosen as if those before it were made. Once those leave nothing to
    learn at the posterior, the rest test the surrogate in the part of the prior that fits best.

    Args:
        problem: A problem over a surrogate.
        rule: One of `jc.rules`.
        pending: `(x, theta)` of runs that are under way.
        failed: `(x, theta)` of runs that failed. Places nearer to them than to finished runs are
            avoided.

    >>> x, theta = jc.propose_runs(key, jc.Problem(surrogate, prior, 0.1), data, count=2)
    >>> x.shape, theta.shape
    ((2, 1), (2, 1))
    """
    if not isinstance(problem.model, Surrogate):
        raise TypeError("Runs are chosen to improve a surrogate: use Problem(surrogate, ...).")
    if is_traced((key, problem, data)):
        raise TypeError("propose_runs adapts on the host, and cannot be called under jit.")
    check_rule(rule)
    if data is not None:
        data = problem.check(data)
    elif rule.needs_data:
        raise ValueError(f"{type(rule).__name__} needs observations; without, use MaxVariance().")
    count = check_count(count, "count", most=MAX_BATCH)
    pending, failed = (
        inputs_of(r, n, problem.model) for r, n in ((pending, "pending"), (failed, "failed"))
    )
    problem = eqx.tree_at(lambda own: own.model, problem, as_global(problem.model))
    if data is not None:
        _check_size(problem, data, count)
    return propose(as_key(key), problem, data, count, rule, pending, failed)


def _check_size(problem: Problem, data: Observations, count: int) -> None:
    """Refuse a proposal whose runs, a population of draws each, would take too long."""
    surrogate, data = problem.model, pooled(data, problem.noise)
    assert isinstance(surrogate, GlobalSurrogate)
    check_field_points(data, surrogate.training.size)
    model = replace(surrogate, knots=choose_knots(surrogate, problem, data)[0])
    operations = check_likelihood(
        eqx.tree_at(lambda p: p.model, problem, model), data, _POPULATIONS
    )
    most = _POPULATIONS * MAX_OPERATIONS // operations
    check_count(count, "With so many runs and measurements, count", most=most)


def check_rule(rule: Rule) -> None:
    """Refuse what is not a rule."""
    notice_changes(rule)
    if not isinstance(rule, Rule):
        raise TypeError(f"Expected a rule such as jc.rules.EIVAR(); got {rule!r}.")


def propose(
    key: PRNGKeyArray,
    problem: Problem,
    data: Observations | None,
    count: int,
    rule: Rule,
    pending: Inputs,
    failed: Inputs,
) -> Proposal:
    """`propose_runs` on checked input."""
    assert isinstance(problem.model, GlobalSurrogate)
    surrogate, data = problem.model, data and pooled(data, problem.noise)
    failures, chosen = failure_table(*failed, surrogate), []
    field = np.zeros((1, len(surrogate.domain)))
    if data is not None and field.size:
        measured = ~np.isnan(np.asarray(data.y)).reshape(len(data), -1).all(axis=1)
        field = np.unique(np.asarray(data.x)[measured], axis=0)
    knots = None if data is None else choose_knots(surrogate, problem, data)[0]

    def state(key: PRNGKeyArray, model: GlobalSurrogate) -> tuple[Problem, Particles | None]:
        own = eqx.tree_at(lambda p: p.model, problem, replace(model, knots=knots))
        return own, None if data is None else next(populations(key, Target(own, data), _POWER))

    for index in range(count):
        own = jax.random.fold_in(key, index)
        surrogate = surrogate.kriging_believer(*pending) if len(pending[0]) else surrogate
        doubt = rule.doubt(surrogate.training.size + len(failed[0]))
        current, particles = state(own, surrogate.inflated(doubt))
        x = numpy_generator(own).permutation(field)[:_FIELD_POINTS]
        run = _choose(own, rule, current, data, x, particles, failures)
        if doubt != 1:  # The inflated variance guides the choice, but is no part of the figures.
            current, particles = state(own, surrogate)
        gain, left = _worth(current, data, run, particles, failures)
        if rule.seeks_information and len(pending[0]) and doubt * float(gain) < _LEAST_GAIN:
            run = _choose(own, PlausibleVariance(), current, data, x, particles, failures)
            gain, left = _worth(current, data, run, particles, failures)
        chosen.append(jax.device_get((*run, gain, left)))
        pending = chosen[-1][0][None], chosen[-1][1][None]
    x, theta, gain, left = map(np.array, zip(*chosen, strict=True))
    return Proposal(leaf(x), leaf(theta), gain, float(left[0]), surrogate.input_names)
