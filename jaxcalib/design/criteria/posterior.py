"""Criteria that judge a design by the posteriors that it would lead to."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.callables import Carried
from jaxcalib.design.criteria.base import ParameterCriterion, Temperature
from jaxcalib.design.criteria.psi import Psi
from jaxcalib.design.estimators import CriterionValue, expected_utility
from jaxcalib.design.experiment import Experiment, SimulatedData
from jaxcalib.design.importance import WeightedPosterior, marginal_log_likelihood
from jaxcalib.design.samples import CRITERION, Samples, SampleSizes, stream
from jaxcalib.design.target_gain import coordinates, log_density_ratio
from jaxcalib.problem.problem import Problem

# Gives the parameters of interest at latent coordinates.
Quantity = Callable[[Array], Array]


class KL(ParameterCriterion):
    """The expected information gain (EIG), `E KL[posterior ‖ prior]`, in nats. Higher is better.

    >>> round(jc.score_design(key, problem, [1.0], jc.criteria.KL()).value, 1)
    1.7
    >>> is_large = jc.criteria.KL(target=lambda theta: theta[0] > 2)
    >>> round(jc.score_design(key, problem, [1.0], is_large).value, 1)
    0.6
    """

    simulates: ClassVar[bool] = True
    maximize = True
    logarithmic = True

    def needs_local_nodes(self, problem: Problem) -> bool:
        # Unknowns that are not of interest must be integrated out for each draw by itself.
        return self.target is None and len(self.of_interest(problem)) < len(problem.names)

    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        problem = experiment.problem
        if self.target is not None:
            return self._of_target(experiment, samples, sizes)
        if not self.needs_local_nodes(problem):
            return expected_utility(
                lambda posterior, _: (posterior.information(sizes.nested), 1.0),
                experiment,
                samples,
                sizes,
            )
        # Each of these nodes costs a model evaluation for every draw, so they are far fewer.
        count = min(max(sizes.nodes // 32, 16), sizes.nodes, 256)

        def gain(posterior: WeightedPosterior, data: SimulatedData) -> tuple[Array, float]:
            # Fresh nodes for each draw, so that their errors average out.
            key = stream(samples.seed, CRITERION + data.draw)
            nodes, names = problem.unknowns.latent_sample(key, count), self.of_interest(problem)
            marginal = marginal_log_likelihood(data, posterior.truth, names, nodes, sizes)
            return marginal - posterior.log_evidence, 1.0

        footprint = (count + sizes.local_nodes) * experiment.footprint
        return expected_utility(gain, experiment, samples, sizes, footprint)

    def _of_target(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes
    ) -> CriterionValue:
        problem, nodes = experiment.problem, samples.nodes
        whitened, injective = coordinates(self.quantity(problem), nodes, problem.prior.dimension)
        in_columns = jax.vmap(whitened, out_axes=1)
        shared = in_columns(nodes)
        # A prediction that fixes every unknown gains what they gain.
        injective &= problem.unknowns.dimension == problem.prior.dimension

        def gain(posterior: WeightedPosterior, _: SimulatedData) -> tuple[Array, float]:
            points = [shared, *map(in_columns, posterior.nodes[1:])]
            change = log_density_ratio(posterior, points, whitened(posterior.truth))
            return jnp.where(injective, posterior.information(sizes.nested), change), 1.0

        return expected_utility(gain, experiment, samples, sizes, 2 * len(nodes))


class PosteriorCriterion(ParameterCriterion):
    """The mean, over simulated experiments, of some `utility` of the posterior."""

    simulates: ClassVar[bool] = True

    @property
    def maximize(self) -> bool:
        return False

    @abstractmethod
    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Float[Array, ""]:
        """The value of one simulated experiment."""

    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        quantity = self.quantity(experiment.problem)

        def utility(posterior: WeightedPosterior, _: SimulatedData) -> tuple[Array, Array | float]:
            # A few wide posteriors can dominate the mean, so their degeneracy counts for more.
            error, variance = _moments(posterior, quantity, jnp.vdot)
            importance = 1.0 if self.logarithmic else error @ error + variance
            return self.utility(posterior, quantity), importance

        return expected_utility(utility, experiment, samples, sizes)


def _moments(
    posterior: WeightedPosterior, quantity: Quantity, product: Callable
) -> tuple[Array, Array]:
    """The posterior mean's error, and the covariance (`jnp.outer`) or its trace (`jnp.vdot`)."""
    # Moments about any one node lose fewer digits than moments about zero.
    centre = quantity(posterior.nodes[0][0])

    def powers(z: Array) -> Array:
        offset = quantity(z) - centre
        return jnp.concatenate([offset, product(offset, offset).ravel()])

    mean, second = jnp.split(posterior.expect(powers), [len(centre)])
    square = product(mean, mean)
    return mean + centre - quantity(posterior.truth), second.reshape(square.shape) - square


class SOV(PosteriorCriterion):
    """The expected sum of the posterior variances. Lower is better.

    >>> round(jc.score_design(key, problem, [1.0], jc.criteria.SOV()).value, 3)
    0.009
    """

    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Array:
        return _moments(posterior, quantity, jnp.vdot)[1]


class MSE(PosteriorCriterion):
    """The expected posterior mean of `‖θ − truth‖² / p`, which equals `2 SOV / p`. Lower is better.

    >>> round(jc.score_design(key, problem, [1.0], jc.criteria.MSE()).value, 3)
    0.018
    """

    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Array:
        error, variance = _moments(posterior, quantity, jnp.vdot)
        return (variance + error @ error) / len(error)


class MAE(PosteriorCriterion):
    """The expected posterior mean of `‖θ − truth‖₁ / p`. Lower is better.

    >>> round(jc.score_design(key, problem, [1.0], jc.criteria.MAE()).value, 1)
    0.1
    """

    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Array:
        truth = quantity(posterior.truth)
        # Summed term by term, the errors fuse with the weights into one pass over the nodes.
        return posterior.expect(
            lambda z: sum(map(jnp.abs, quantity(z) - truth), jnp.zeros(())) / len(truth)
        )


class PosteriorLoss(PosteriorCriterion):
    """The expected posterior mean of `loss(theta, truth)`. Lower is better.

    Both arguments hold the parameters of interest, or the target.

    >>> largest_error = jc.criteria.PosteriorLoss(lambda theta, truth: abs(theta - truth).max())
    >>> round(jc.score_design(key, problem, [1.0], largest_error).value, 1)
    0.1
    """

    loss: Carried

    def __init__(
        self,
        loss: Callable[[Array, Array], Any],
        *,
        parameters: Iterable[str] | None = None,
        scale: str | None = None,
        target: Any = None,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function of (theta, truth); got {loss!r}.")
        self.parameters, self.scale, self.target = parameters, scale, target
        self.loss = Carried(loss)

    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Array:
        truth = quantity(posterior.truth)
        return posterior.expect(
            lambda z: jnp.asarray(self.loss(quantity(z), truth), float).reshape(())
        )


class PosteriorCovariance(PosteriorCriterion):
    """The expected `psi` of the posterior covariance.

    `psi` is `"logdet"`, `"det"`, `"trace"`, `"trace_inverse"`, `"min_eigenvalue"`,
    `"max_eigenvalue"`, or a function of the matrix, with `maximize` stated.

    >>> criterion = jc.criteria.PosteriorCovariance("logdet")
    >>> round(jc.score_design(key, problem, [1.0], criterion).value, 1)
    -4.7
    """

    psi: Psi

    def __init__(
        self,
        psi: str | Callable[[Array], Any] = "logdet",
        *,
        maximize: bool | None = None,
        parameters: Iterable[str] | None = None,
        scale: str | None = None,
        target: Any = None,
    ) -> None:
        self.parameters, self.scale, self.target = parameters, scale, target
        self.psi = Psi(psi, maximize, larger_is_better=False)

    @property
    def maximize(self) -> bool:
        return self.psi.maximize

    @property
    def label(self) -> str:
        return f"{self.psi.name} of the covariance{self.subject}"

    @property
    def logarithmic(self) -> bool:
        return self.psi.is_one_of("logdet")

    def utility(self, posterior: WeightedPosterior, quantity: Quantity) -> Array:
        covariance = _moments(posterior, quantity, jnp.outer)[1]
        # If one node takes all the weight, only this bound on rounding keeps the matrix positive.
        nodes = jax.vmap(quantity)(posterior.nodes[0])
        rounding = 2e-15 * (nodes.var(axis=0) + (quantity(posterior.truth) - nodes[0]) ** 2)
        return self.psi(covariance + jnp.diag(len(covariance) * rounding))
