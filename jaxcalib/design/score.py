"""Score designs on fresh draws, with a budget that adapts and an honest standard error."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, warn
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_SAMPLES
from jaxcalib.data import Observations
from jaxcalib.design.budget import LOCAL, SHARED, Budget
from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.criteria.posterior import KL
from jaxcalib.design.estimators import TRUSTED, Estimate
from jaxcalib.design.objective import Question, evaluate, named_budget
from jaxcalib.design.scored import Comparison, Score, standard_error
from jaxcalib.design.undefined import explain_undefined
from jaxcalib.problem.problem import Problem

# Replicates are added, eight at a time, until the standard error is this small.
_AIM = 0.004
_BATCH, _MOST_REPLICATES = 8, 32
# Evenly spread nodes keep the bias to about this share of the strain, on cases with known answers:
# in one dimension, and in more.
_BIAS_PER_STRAIN = 0.03, 0.15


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
    most = _BATCH if budget.held or budget.many_fits else _MOST_REPLICATES
    for count in range(1, most + 1 if criterion.random else 2):
        rounds.append(estimates(jax.random.fold_in(key, count), question, budget, designs))
        values, strains = np.array([[(e.value, e.strain) for e in each] for each in rounds]).T
        sizes = np.ones(len(values)) if criterion.logarithmic else np.abs(values.mean(axis=1))
        strain = float(strains.mean(axis=1).max())
        if strain > limit * (1.5 if count < _BATCH else 1):
            break
        if count % _BATCH == 0 and all(
            standard_error(v) <= _AIM * s for v, s in zip(values, sizes, strict=True)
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
    largest, load = max(designs, key=len), 0.0
    ladder = question.experiment(largest).those_that_fit(
        _ladder(question, len(largest), estimator, sizes)
    )
    for budget in ladder:
        if not budget.starts and load > TRUSTED * budget.nodes:
            continue
        dear = budget.nodes > 100_000 or budget.many_fits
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
    x = question.problem.points(x, name, question.given)
    question.size(x).check(question.criterion, f"The number of points in {name}")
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
    return scores(as_key(key), question, [_checked(question, x, "x")], estimator, **counts)[0]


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
        dict(zip(designs, scores(as_key(key), question, points), strict=True)), criterion.maximize
    )
