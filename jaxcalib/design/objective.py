"""A criterion with its draws held fixed: a pure, differentiable function of the design."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, table
from jaxcalib._util.callables import Jittable, renewed
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_POINTS, MAX_SAMPLES
from jaxcalib.data import Observations
from jaxcalib.design.budget import MOST_OPERATIONS, PURE, Budget
from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.estimators import Estimate
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import Samples, Source, own_latent, source_for
from jaxcalib.design.sizes import DesignSize
from jaxcalib.gaussian import Gaussian
from jaxcalib.problem.model import AbstractModel
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled

ESTIMATORS = ("auto", "shared", "nested")
# The draws of an expensive estimate are cut, though not below these, until it takes this share of
# the arithmetic that is allowed.
FEWEST_DRAWS, _CUT_TO = 32, 1 / 8


class Question(eqx.Module):
    """What a design is for: the problem, the criterion, and the observations already made."""

    problem: Problem
    criterion: Criterion
    given: Observations | None

    @classmethod
    def checked(
        cls, problem: Problem, criterion: Criterion, given: Observations | None
    ) -> "Question":
        """The question, or an error that says what is wrong with it."""
        if not isinstance(criterion, Criterion):
            raise TypeError(f"Expected a criterion such as jc.criteria.KL(); got {criterion!r}.")
        if problem.noise is None:
            raise ValueError("Planned measurements need an error: give Problem(..., noise_sd=...).")
        if given is not None:
            given = pooled(problem.check(given), problem.noise)
        return cls(problem, renewed(criterion), given)

    def experiment(self, x: Array, weight: Array | None = None) -> Experiment:
        """The measurements planned at `x`."""
        return Experiment(self.problem, x, weight, self.given)

    def source(self, key: PRNGKeyArray, budget: Budget) -> Source:
        """Where the draws and nodes come from."""
        return source_for(key, self.problem, self.given, budget)

    def estimate(
        self,
        samples: Samples,
        budget: Budget,
        x: Array,
        weight: Array | None = None,
        softness: Array | None = None,
    ) -> Estimate:
        """The criterion at `x`, on fixed `samples`."""
        return self.criterion.estimate(self.experiment(x, weight), samples, budget, softness)

    @property
    def _given_points(self) -> int:
        return 0 if self.given is None else len(set(self.given.originals or range(len(self.given))))

    def size(self, x: Array) -> DesignSize:
        """The size of the design `x`."""
        problem = self.problem
        correlated = not problem.model.exact, problem.discrepancy is not None
        return DesignSize(len(x), problem.size(x) // len(x), self._given_points, *correlated)

    def _operations(self, n: int) -> float:
        """About the arithmetic of one covariance, with `n` planned points."""
        problem, rows = self.problem, n + self._given_points
        if problem.independent:
            return 0.0
        if problem.model.exact or problem.domain is None:
            return rows**3 / 3
        x = jax.ShapeDtypeStruct((rows, len(problem.domain)), float)
        theta = jax.ShapeDtypeStruct((len(problem.prior),), float)
        factorising = _model_gaussian.eval_shape(problem.model, x, theta).operations / 3
        return rows * problem.model.covariance_operations + factorising

    def _affordable(self, budget: Budget, n: int, share: float) -> bool:
        gaussians = budget.gaussians(self.problem.unknowns.dimension)
        return self._operations(n) * gaussians <= share * MOST_OPERATIONS

    def with_fewer_draws(self, budget: Budget, n: int, share: float) -> Budget:
        """The `budget`, with its draws cut if it would take much of that `share`."""
        while budget.draws > FEWEST_DRAWS and not self._affordable(budget, n, share * _CUT_TO):
            budget = budget._replace(draws=budget.draws // 2)
        return budget

    def may_share(self, budget: Budget, n: int, share: float = 1.0) -> bool:
        """Whether shared nodes alone are worth trying, within that `share` of the usual effort."""
        return self._affordable(budget, n, share) and not self.criterion.needs_local_nodes(
            self.problem
        )

    def must_hold(self, budget: Budget, n: int, share: float = 1.0) -> bool:
        """Whether a local `budget` is too dear unless it holds the surrogate's covariance."""
        return not (self.problem.model.exact or self._affordable(budget, n, share))

    def within_means(self, budgets: Sequence[Budget], n: int, share: float = 1.0) -> list[Budget]:
        """Local `budgets`, cheapest first, cut down to what a large surrogate allows."""
        if self.problem.unknowns.dimension > 4:
            # Prior nodes no longer land in a narrow posterior, and each costs more to weigh.
            budgets = [budget._replace(nodes=min(budget.nodes, 512)) for budget in budgets]
        budgets = [budget._replace(held=self.must_hold(budget, n, share)) for budget in budgets]
        first = budgets[0]
        if first.held or self.problem.discrepancy is not None:
            first = self.with_fewer_draws(first, n, share)
        return [first] if first != budgets[0] else budgets[:2] if first.held else budgets


@jax.jit
def _model_gaussian(model: AbstractModel, x: Array, theta: Array) -> Gaussian:
    return model.gaussian(x, theta)


@jax.jit(static_argnames="budget")
def evaluate(
    question: Question, source: Source, budget: Budget, x: Array, weight: Array | None = None
) -> Estimate:
    """One estimate of the criterion at `x`, with its diagnostics."""
    return question.estimate(source.samples(question.experiment(x), budget), budget, x, weight)


@jax.jit(static_argnames="budget")
def _value(question: Question, source: Source, budget: Budget, x: Array) -> Array:
    question.size(x).check(question.criterion)
    question.experiment(x).check(budget)
    return evaluate(question, source, budget, x).value


class Objective(Jittable):
    """A callable pytree from a design `x[n, d]` to its criterion; made by `design_objective`."""

    question: Question
    source: Source
    budget: Budget = eqx.field(static=True)
    n: int = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Objective({self.question.criterion.label} of {self.n} points; {self.budget})"

    def __call__(self, x: Any) -> Float[Array, ""]:
        x = self.question.problem.points(x, data=self.question.given)
        if len(x) != self.n:
            raise ValueError(f"x has shape {x.shape}, but this objective takes n = {self.n} rows.")
        return _value(self.question, self.source, self.budget, x)


def named_budget(estimator: str, budget: Budget) -> Budget:
    """`budget` as the `estimator` uses it."""
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator= takes one of {ESTIMATORS}; got {estimator!r}.")
    return budget if estimator == "auto" else Budget(*budget[:2], nested=estimator == "nested")


def design_objective(
    key: PRNGKeyArray,
    problem: Problem,
    criterion: Criterion,
    n: int,
    *,
    draws: Any = PURE.draws,
    nodes: Any = PURE.nodes,
    estimator: str = "auto",
    given: Observations | None = None,
) -> Objective:
    """The criterion as a function of a design `x[n, d]`, with its own value and sign.

    Pure: this and its result work under `jit`, `vmap` and `grad`. The budget is fixed, so check a
    final design with `score_design`, which adapts its own.

    Args:
        draws: How many truths to simulate; or the truths `[N, values]`; or a pair of those and
            their standardised errors `[N, n·q]`.
        nodes: How many nodes the posteriors share, or the nodes `[K, values]`.
        estimator: `"auto"` adds local nodes when the shared ones are too few. `"shared"` (weighted
            nodes alone) and `"nested"` (nested Monte Carlo) are wrong for informative designs.
        given: Observations already made, whose posterior replaces the prior.

    >>> objective = jc.design_objective(key, problem, jc.criteria.KL(), n=2)
    >>> jax.grad(objective)(jnp.array([[0.5], [0.8]])).shape
    (2, 1)
    """
    question, n = Question.checked(problem, criterion, given), check_count(n, "n", most=MAX_POINTS)
    own: dict[str, Array] = {}
    if isinstance(draws, tuple):
        draws, own["normal"] = draws[0], table(draws[1], "draws[1]")
    counts = {}
    for name, value in ("draws", draws), ("nodes", nodes):
        if not np.isscalar(value):
            own[name] = own_latent(problem, value, name)
        counts[name] = check_count(len(own[name]) if name in own else value, name, most=MAX_SAMPLES)
    budget = named_budget(estimator, PURE._replace(**counts))  # type: ignore[arg-type]
    if not criterion.simulates:
        budget = Budget(budget.draws if criterion.random else 1)
    elif budget.starts:
        shared_first = question.may_share(Budget(*budget[:2]), n)
        budget = budget._replace(held=question.must_hold(budget, n), on_demand=shared_first)
    return Objective(question, question.source(as_key(key), budget)._replace(**own), budget, n)
