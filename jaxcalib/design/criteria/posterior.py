"""Criteria that judge a design by the posteriors that it would lead to."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.callables import Carried
from jaxcalib.design.budget import Budget
from jaxcalib.design.criteria.base import ParameterCriterion
from jaxcalib.design.criteria.psi import Psi
from jaxcalib.design.estimators import Estimate, Trial, expected_utility
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.marginal import marginal_log_likelihood, marginal_nodes
from jaxcalib.design.outcome import Outcome
from jaxcalib.design.samples import Samples
from jaxcalib.problem.problem import Problem

Measure = Callable[[Array], Float[Array, " p"]]


class KL(ParameterCriterion):
    """The expected information gain `E KL[posterior ‖ prior]`, in nats. Higher is better.

    >>> round(jc.score_design(key, problem, [1.0], jc.criteria.KL()).value, 1)
    1.7
    """

    simulates: ClassVar[bool] = True

    @property
    def maximize(self) -> bool:
        return True

    @property
    def logarithmic(self) -> bool:
        return True

    def needs_local_nodes(self, problem: Problem) -> bool:
        # Unknowns that are not of interest must be integrated out for each draw by itself.
        return len(self.chosen(problem)) < len(problem.names)

    def estimate(
        self, experiment: Experiment, samples: Samples, budget: Budget, softness: Array | None
    ) -> Estimate:
        if not self.needs_local_nodes(experiment.problem):
            return expected_utility(
                lambda o, _: (o.information(budget.nested), 1.0), experiment, samples, budget
            )
        problem, count = experiment.problem, marginal_nodes(budget)
        held = self.chosen(problem)

        def gain(outcome: Outcome, trial: Trial) -> tuple[Array, float]:
            # Fresh nodes for each draw, so that their errors average out.
            key = jax.random.fold_in(samples.key, trial.number)
            nodes = problem.unknowns.latent_sample(key, count)
            marginal = marginal_log_likelihood(trial, outcome.truth, held, nodes, budget)
            return marginal - outcome.log_evidence, 1.0

        width = (count + budget.local) * problem.cost(experiment.all_x)
        return expected_utility(gain, experiment, samples, budget, width)


class PosteriorCriterion(ParameterCriterion):
    """The mean, over simulated experiments, of some `utility` of the posterior."""

    simulates: ClassVar[bool] = True

    @property
    def maximize(self) -> bool:
        return False

    @abstractmethod
    def utility(self, outcome: Outcome, measure: Measure) -> Float[Array, ""]:
        """The value of one outcome; `measure` gives the parameters at latent coordinates."""

    def estimate(
        self, experiment: Experiment, samples: Samples, budget: Budget, softness: Array | None
    ) -> Estimate:
        measure = self.measure(experiment.problem)

        def judge(outcome: Outcome, _: Trial) -> tuple[Array, Array | float]:
            # A few wide posteriors, far out in the prior where nodes are scarce, can dominate.
            error, variance = _moments(outcome, measure, jnp.vdot)
            stake = 1.0 if self.logarithmic else error @ error + variance
            return self.utility(outcome, measure), stake

        return expected_utility(judge, experiment, samples, budget)


def _moments(outcome: Outcome, measure: Measure, product: Callable) -> tuple[Array, Array]:
    """The posterior mean less the truth, and the mean `product` of deviations from the mean."""
    centre = measure(outcome.groups[0].z[0])

    def powers(z: Array) -> Array:
        offset = measure(z) - centre
        return jnp.concatenate([offset, product(offset, offset).ravel()])

    mean, second = jnp.split(outcome.expect(powers), [len(centre)])
    square = product(mean, mean)
    return mean + centre - measure(outcome.truth), second.reshape(square.shape) - square


class SOV(PosteriorCriterion):
    """The expected sum of the posterior variances. Lower is better.

    >>> jc.criteria.SOV(scale="prior").maximize
    False
    """

    def utility(self, outcome: Outcome, measure: Measure) -> Array:
        return _moments(outcome, measure, jnp.vdot)[1]


class MSE(PosteriorCriterion):
    """The expected posterior mean of `‖θ − truth‖² / p`, which equals `2 SOV / p`. Lower is better.

    >>> jc.criteria.MSE(parameters=["a"]).parameters
    ('a',)
    """

    def utility(self, outcome: Outcome, measure: Measure) -> Array:
        error, variance = _moments(outcome, measure, jnp.vdot)
        return (variance + error @ error) / len(error)


class MAE(PosteriorCriterion):
    """The expected posterior mean of `‖θ − truth‖₁ / p`. Lower is better.

    >>> jc.criteria.MAE().maximize
    False
    """

    def utility(self, outcome: Outcome, measure: Measure) -> Array:
        truth = measure(outcome.truth)
        return outcome.expect(
            lambda z: sum(map(jnp.abs, measure(z) - truth), jnp.zeros(())) / len(truth)
        )


class PosteriorLoss(PosteriorCriterion):
    """The expected posterior mean of `loss(theta, truth)`. Lower is better.

    Both arguments hold the parameters of interest.

    >>> largest_error = jc.criteria.PosteriorLoss(lambda theta, truth: abs(theta - truth).max())
    """

    loss: Carried

    def __init__(
        self,
        loss: Callable[[Array, Array], Any],
        *,
        parameters: Iterable[str] | None = None,
        scale: str | None = None,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function of (theta, truth); got {loss!r}.")
        self.parameters, self.scale = parameters, scale
        self.loss = Carried(loss)

    def utility(self, outcome: Outcome, measure: Measure) -> Array:
        truth = measure(outcome.truth)
        return outcome.expect(
            lambda z: jnp.asarray(self.loss(measure(z), truth), float).reshape(())
        )


class PosteriorCovariance(PosteriorCriterion):
    """The expected `psi` of the posterior covariance.

    `psi` is `"logdet"`, `"det"`, `"trace"`, `"trace_inverse"`, `"min_eigenvalue"`,
    `"max_eigenvalue"`, or a function of the matrix, with `maximize` stated.

    >>> jc.criteria.PosteriorCovariance("logdet").maximize
    False
    """

    psi: Psi

    def __init__(
        self,
        psi: str | Callable[[Array], Any] = "logdet",
        *,
        maximize: bool | None = None,
        parameters: Iterable[str] | None = None,
        scale: str | None = None,
    ) -> None:
        self.parameters, self.scale = parameters, scale
        self.psi = Psi(psi, maximize, larger=False)

    @property
    def maximize(self) -> bool:
        return self.psi.maximize

    @property
    def label(self) -> str:
        return f"{self.psi.name} of the covariance"

    @property
    def logarithmic(self) -> bool:
        return self.psi.is_one_of("logdet")

    def utility(self, outcome: Outcome, measure: Measure) -> Array:
        covariance = _moments(outcome, measure, jnp.outer)[1]
        # Where one node takes all the weight, the matrix is zero but for rounding.
        nodes = jax.vmap(measure)(outcome.groups[0].z)
        rounding = 2e-15 * (nodes.var(axis=0) + (measure(outcome.truth) - nodes[0]) ** 2)
        return self.psi(covariance + jnp.diag(len(covariance) * rounding))
