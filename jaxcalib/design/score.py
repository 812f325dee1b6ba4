"""Score designs on fresh draws, with a budget that adapts and an honest standard error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.arrays import blocked, check_count, is_traced, warn
from jaxcalib.data import Observations
from jaxcalib.design.budget import LOCAL, SHARED, Budget
from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.criteria.posterior import KL
from jaxcalib.design.estimators import TRUSTED, Estimate
from jaxcalib.design.objective import MAX_POINTS, MAX_SAMPLES, Question, evaluate, named_budget
from jaxcalib.keys import quick, seeded
from jaxcalib.problem import Problem
from jaxcalib.text import columns, to_precision

# Replicates are added, eight at a time, until the standard error is this small.
_AIM = 0.004
_BATCH, _MOST_REPLICATES = 8, 32
# Evenly spread nodes keep the bias to about this share of the strain, on cases with known answers:
# in one dimension, and in more.
_BIAS_PER_STRAIN = 0.03, 0.15


def _stderr(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


@dataclass(frozen=True, repr=False, eq=False)
class Score:
    """A criterion's value for one design.

    Attributes:
        criterion: Its name.
        replicates: Independent estimates, whose mean is the `value`.
        bias: The likely size of the error that all replicates share, from having finite nodes.
        ess: The effective number of nodes for each draw of one replicate; empty if there are none.
        method: The sizes of one replicate.
    """

    criterion: str
    replicates: np.ndarray
    bias: float
    ess: np.ndarray
    method: str

    @property
    def value(self) -> float:
        """The estimate."""
        return float(self.replicates.mean())

    @property
    def stderr(self) -> float:
        """Its standard error: the replicates' scatter and the `bias` together."""
        return float(np.hypot(_stderr(self.replicates), self.bias))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        text = f"{self.criterion} = {to_precision(self.value, self.stderr)}"
        if len(self.replicates) == 1:
            return text
        ess = f"; median ESS {np.median(self.ess):.0f}" if self.ess.size else ""
        return f"{text} ± {self.stderr:.2g} ({len(self.replicates)} × {self.method}{ess})"


class Comparison(dict[Any, Score]):
    """Several designs' scores by name, on common draws, so that their differences are precise."""

    def __init__(self, scores: Mapping[Any, Score], maximize: bool) -> None:
        super().__init__(scores)
        self.maximize = maximize

    @property
    def best(self) -> Any:
        """The name of the best design."""
        return (max if self.maximize else min)(self, key=lambda name: self[name].value)

    def difference(self, first: Any, second: Any) -> tuple[float, float]:
        """The value of `first` less that of `second`, and the standard error of that."""
        differences = self[first].replicates - self[second].replicates
        bias = self[first].bias - self[second].bias
        return float(differences.mean()), float(np.hypot(_stderr(differences), bias))

    def __repr__(self) -> str:
        rows = [["design", self[self.best].criterion, "±", "from the best", "±"]]
        for name, score in self.items():
            gap, error = self.difference(name, self.best)
            behind = ["", ""] if name == self.best else [to_precision(gap, error), f"{error:.2g}"]
            rows.append(
                [str(name), to_precision(score.value, score.stderr), f"{score.stderr:.2g}", *behind]
            )
        return columns(rows)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def explain_undefined(question: Question, x: Array) -> ValueError:
    """The error for a criterion that is not finite at `x`, naming the cause."""
    problem = question.problem
    z = problem.unknowns.latent_sample(seeded(0), 16384)
    values = np.asarray(jax.vmap(problem.unknowns.from_latent)(z))
    mean, variance = (
        np.asarray(part).reshape(len(z), len(x), -1)
        for part in blocked(lambda v: _moments(problem, x, v), values, problem.cost(x))
    )
    for bad, cause, mend in (
        (~np.isfinite(mean), "The model is NaN or not finite", "mend the model there"),
        (~(variance > 0), "The noise sd is zero or NaN", "give the noise a floor"),
    ):
        if bad.any():
            draw, row, _ = np.argwhere(bad)[0]
            where = ", ".join(
                f"{n} = {v:.4g}" for n, v in zip(problem.names, values[draw], strict=True)
            )
            return ValueError(
                f"{cause} on {bad.any(axis=(1, 2)).mean():.1%} of the prior, such as {where} at "
                f"x = {np.asarray(x)[row]}. Narrow the prior or the domain, or {mend}."
            )
    return ValueError(
        f"The criterion is not finite at x = {np.asarray(x).tolist()}. The model may overflow far "
        "out in the prior, or its derivative or your own psi or loss may not be finite there."
    )


def _moments(problem: Problem, x: Array, values: Array) -> tuple[Array, Array]:
    gaussian = problem.gaussian(x, values)
    return gaussian.mean, gaussian.variance


def estimates(
    key: PRNGKeyArray,
    question: Question,
    budget: Budget,
    designs: Sequence[Array],
    weight: float = 1.0,
) -> list[Estimate]:
    """One estimate for each design, on common draws, with each row counted `weight` times."""
    source = question.source(key, budget)
    found = jax.device_get(
        [evaluate(question, source, budget, x, np.full(len(x), weight)) for x in designs]
    )
    for x, estimate in zip(designs, found, strict=True):
        if not np.isfinite(estimate.value):
            raise explain_undefined(question, x)
    return found


def _ladder(question: Question, n: int, estimator: str, sizes: dict[str, Any]) -> list[Budget]:
    """The budgets worth trying, cheapest first."""
    fixed = named_budget(estimator, Budget(2048, 4096))
    if not question.criterion.simulates:
        return [Budget(sizes.get("draws", 1024) if question.criterion.random else 1)]
    if estimator != "auto":
        return [fixed._replace(**sizes)]
    shared = [b for b in SHARED[: 3 if question.given is None else 1] if question.may_share(b, n)]
    local = question.within_means(LOCAL, n)
    ladder = shared[:2] + local[:1] + shared[2:] + local[1:]
    return list(dict.fromkeys(budget._replace(**sizes) for budget in ladder))


def _replicate(
    key: PRNGKeyArray, question: Question, budget: Budget, designs: Sequence[Array], limit: float
) -> tuple[list[Score], float]:
    """Score until the errors are small, or until the strain is seen to exceed the `limit`."""
    criterion, rounds = question.criterion, []
    most = (
        1
        if not criterion.random
        else _BATCH
        if budget.held or budget.starts > 4
        else _MOST_REPLICATES
    )
    for count in range(1, most + 1):
        rounds.append(estimates(jax.random.fold_in(key, count), question, budget, designs))
        values, strains = np.array([[(e.value, e.strain) for e in each] for each in rounds]).T
        sizes = np.ones(len(values)) if criterion.logarithmic else np.abs(values.mean(axis=1))
        strain = float(strains.mean(axis=1).max())
        if strain > limit * (1.5 if count < _BATCH else 1):
            break
        if count % _BATCH == 0 and all(
            _stderr(v) <= _AIM * s for v, s in zip(values, sizes, strict=True)
        ):
            break
    biases = (
        _BIAS_PER_STRAIN[question.problem.unknowns.dimension > 1] * strains.mean(axis=1) * sizes
    )
    rows = zip(values, biases.tolist(), rounds[0], strict=True)
    return [
        Score(criterion.label, v, b, np.asarray(e.ess), str(budget)) for v, b, e in rows
    ], strain


def scores(
    key: PRNGKeyArray,
    question: Question,
    designs: Sequence[Array],
    estimator: str = "auto",
    **sizes: int,
) -> list[Score]:
    """Score checked designs on common, fresh draws."""
    ladder, load = _ladder(question, max(map(len, designs)), estimator, sizes), 0.0
    for budget in ladder:
        if not budget.starts and load > TRUSTED * budget.nodes:
            continue
        dear = budget.nodes > 100_000 or budget.starts > 4
        limit = np.inf if budget == ladder[-1] else TRUSTED * (3 if dear else 1)
        found, strain = _replicate(key, question, budget, designs, limit)
        if strain <= limit:
            break
        # Until the weights collapse, the strain on shared nodes falls as one over their number.
        if not budget.starts:
            load = strain * budget.nodes if strain < 0.3 else np.inf
    if strain > 6 * TRUSTED:
        warn(question.criterion.caveat(budget))
    return found


def _checked(question: Question, x: Any, name: str) -> Array:
    if is_traced((question, x)):
        raise TypeError(
            "Scoring adapts its budget on the host. Under jit, use jc.design_objective."
        )
    x = question.problem.points(getattr(x, "x", x), name)
    check_count(len(x), f"The number of points in {name}", most=MAX_POINTS)
    return x


def score_design(
    key: PRNGKeyArray,
    problem: Problem,
    x: Any,
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
    estimator: str = "auto",
    draws: int | None = None,
    nodes: int | None = None,
) -> Score:
    """The `criterion` of the design `x[n, d]`, with its standard error.

    The default estimator watches its weights, and adds shared and local nodes until they suffice.
    `draws` and `nodes` set the sizes of one replicate; `given` and `estimator` are as for
    `design_objective`.

    >>> score = jc.score_design(key, problem, [0.5, 1.0], jc.criteria.SOV())
    >>> round(score.value, 3), score.stderr < 1e-4
    (0.007, True)
    """
    question = Question.checked(problem, criterion, given)
    sizes = {"draws": draws, "nodes": nodes}
    counts = {k: check_count(v, k, most=MAX_SAMPLES) for k, v in sizes.items() if v is not None}
    return scores(quick(key), question, [_checked(question, x, "x")], estimator, **counts)[0]


def compare_designs(
    key: PRNGKeyArray,
    problem: Problem,
    designs: Mapping[Any, Any],
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
) -> Comparison:
    """Score named designs on common draws; prints with the standard error of each difference.

    >>> jc.compare_designs(key, problem, {"near": [0.2, 0.3], "far": [0.9, 1.0]}).best
    'far'
    """
    if not isinstance(designs, Mapping) or not designs:
        raise TypeError('designs takes named designs, as in {"ours": x, "theirs": other}.')
    question = Question.checked(problem, criterion, given)
    points = [_checked(question, x, f"designs[{name!r}]") for name, x in designs.items()]
    return Comparison(
        dict(zip(designs, scores(quick(key), question, points), strict=True)), criterion.maximize
    )
