"""Average a utility of the posterior over simulated experiments."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.design.budget import Budget
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.likelihoods import Likelihoods, node_likelihoods
from jaxcalib.design.local import with_local_nodes
from jaxcalib.design.outcome import Nodes, Outcome
from jaxcalib.design.samples import Samples
from jaxcalib.inference.laplace import Hill
from jaxcalib.inference.mixture import EXTRA_UNIFORMS, standard_student
from jaxcalib.space.sobol import unit_points


class Estimate(NamedTuple):
    """A criterion's value, each draw's effective number of nodes, and the strain on the nodes.

    The strain is about the largest bias, relative or in nats, that too few nodes could cause.
    For a Fisher criterion it is the share of singular matrices.

    >>> float(jc.criteria.Estimate(jnp.array(2.0)).strain)
    0.0
    """

    value: Float[Array, ""]
    ess: Float[Array, " N"] | np.ndarray = np.zeros(0)
    strain: Float[Array, ""] | np.ndarray = np.zeros(())


class Trial(NamedTuple):
    """What a utility may use beside the outcome: the experiment, its result, spare randomness."""

    experiment: Experiment
    y: Float[Array, " m"]
    student: Float[Array, "L latent"]
    number: Array


# An outcome's utility, and its stake: how much, in proportion, an error in its posterior matters.
Utility = Callable[[Outcome, Trial], tuple[Array, Array | float]]
# The strain up to which an estimate is good to about 0.005 nat, or half a percent.
TRUSTED = 0.015


def _spare(samples: Samples, budget: Budget) -> tuple[Array, Array]:
    """For each draw, its own standard Student points and its number."""
    count, r = samples.draws.shape
    if not budget.local:
        return jnp.zeros((count, 0, r)), jnp.arange(count)
    unit = unit_points(samples.key, count * budget.local, r + EXTRA_UNIFORMS)
    return standard_student(unit).reshape(count, budget.local, r), jnp.arange(count)


def _simulate(experiment: Experiment, z: Array, normal: Array) -> tuple[Array, Array]:
    """An outcome for the truth `z`, and its log likelihood there."""
    gaussian = experiment.forecast(z)[1]
    return gaussian.sample(normal), gaussian.log_prob_of_sample(normal)


def _judged(utility: Utility, outcome: Outcome, trial: Trial) -> tuple[Array, ...]:
    value, stake = utility(outcome, trial)
    return value, *jax.lax.stop_gradient((jnp.asarray(stake), outcome.ess, outcome.lost))


def _summed_up(rows: tuple[Array, ...]) -> Estimate:
    value, stake, ess, lost = rows
    strain = jnp.maximum(stake @ (1 / ess), stake @ lost) / (stake.sum() + 1e-300)
    return Estimate(value.mean(), ess, strain)


def _shifts(likelihoods: Likelihoods, y: Float[Array, "N m"]) -> Float[Array, " N"]:
    """For each outcome, a log likelihood near enough to its largest for `exp` to be safe.

    The best of a few nodes usually is, which saves a pass over all of them.
    """
    likelihoods, y = jax.lax.stop_gradient((likelihoods, y))
    few = min(64, len(likelihoods.log_given))
    guess = blocked(
        lambda y: likelihoods(y, few).max(), y, likelihoods.cost * few // len(likelihoods.log_given)
    )
    return jax.lax.cond(
        (likelihoods.ceiling - guess < 300).all(),
        lambda: guess,
        lambda: blocked(lambda y: likelihoods(y).max(), y, likelihoods.cost),
    )


def _shared(
    utility: Utility,
    experiment: Experiment,
    likelihoods: Likelihoods,
    samples: Samples,
    budget: Budget,
    width: int,
) -> Estimate:
    nodes = samples.nodes
    y, own = blocked(
        lambda draw: _simulate(experiment, *draw),
        (samples.draws, samples.normal),
        experiment.problem.cost(experiment.all_x),
    )

    def one(row: tuple[Array, ...]) -> tuple[Array, ...]:
        z, y, own, shift, *spare = row
        log_likelihood = likelihoods(y)
        group = Nodes(nodes, log_likelihood, log_likelihood - shift)
        outcome = Outcome(z, (group,), shift - np.log(len(nodes)), own, own - shift)
        return _judged(utility, outcome, Trial(experiment, y, *spare))

    rows = samples.draws, y, own, _shifts(likelihoods, y), *_spare(samples, budget)
    return _summed_up(blocked(one, rows, max(likelihoods.cost, width)))


def _local(
    utility: Utility,
    experiment: Experiment,
    likelihoods: Likelihoods | None,
    samples: Samples,
    budget: Budget,
    width: int,
) -> Estimate:
    unknowns, nodes = experiment.problem.unknowns, samples.nodes
    r, each = unknowns.dimension, experiment.problem.cost(experiment.all_x)
    # A held covariance differs from draw to draw, but the nodes' means serve them all.
    means = blocked(experiment.model_mean, nodes, each) if likelihoods is None else None

    def one(row: tuple[Array, ...]) -> tuple[Array, ...]:
        z, normal, student, number = row
        own = experiment.held_at(z) if budget.held else experiment
        y = _simulate(own, z, normal)[0]

        def log_base(z: Array, log_given: Array) -> Array:
            return unknowns.latent_log_prob(z) + log_given - samples.log_evidence

        def log_parts(z: Array, mean: Array | None = None) -> tuple[Array, Array]:
            log_given, gaussian = (own if mean is None else own.knowing(mean)).forecast(z)
            return log_base(z, log_given), gaussian.log_prob(y)

        if likelihoods is None:
            node_parts = jax.vmap(log_parts)(nodes, means)
        else:
            node_parts = jax.vmap(log_base)(nodes, likelihoods.log_given), likelihoods(y)
        hill = Hill(
            lambda z: own.joint(unknowns.from_latent(z)),
            own.all_y(y),
            unknowns.latent_log_prob,
            own.problem.constant_covariance,
        )
        outcome = with_local_nodes(hill, log_parts, z, nodes, node_parts, student, budget)
        return _judged(utility, outcome, Trial(own, y, student, number))

    points = budget.local + budget.starts * (r + 1)
    cost = (len(nodes) + budget.local) * budget.starts * (r if r > 4 else 1)
    cost += each + (points + len(nodes)) * experiment.size if budget.held else each * points
    rows = samples.draws, samples.normal, *_spare(samples, budget)
    return _summed_up(blocked(one, rows, max(cost, width)))


def expected_utility(
    utility: Utility, experiment: Experiment, samples: Samples, budget: Budget, width: int = 0
) -> Estimate:
    """The mean of `utility` over the draws. `width` is how many numbers one call of it holds."""
    if budget.held and not budget.on_demand:
        return _local(utility, experiment, None, samples, budget, width)
    likelihoods = node_likelihoods(experiment, samples.nodes)

    def local() -> Estimate:
        return _local(
            utility, experiment, None if budget.held else likelihoods, samples, budget, width
        )

    if budget.starts and not budget.on_demand:
        return local()
    shared = _shared(utility, experiment, likelihoods, samples, budget, width)
    return (
        jax.lax.cond(shared.strain > TRUSTED, local, lambda: shared) if budget.on_demand else shared
    )
