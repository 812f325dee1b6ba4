"""Robust estimates from a cost that JAX can trace, or from its surrogate."""

from typing import Any

from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import check_count
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_ENVIRONMENTS
from jaxcalib.robust.cost import as_cost
from jaxcalib.robust.environment import Record, as_source, check_bounded
from jaxcalib.robust.minimizers import SearchSizes
from jaxcalib.robust.objectives import Objective, check_objective
from jaxcalib.robust.refusals import check_spread
from jaxcalib.robust.results import Estimate, Front
from jaxcalib.robust.surveying import Survey
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior


def checked_source(environment: Any, objective: Objective) -> Prior | Record:
    """The checked source of environments, which must suit the objective."""
    check_objective(objective)
    source = as_source(environment)
    if objective.extreme:
        check_bounded(source, repr(objective))
    return source


def survey_for(
    key: PRNGKeyArray,
    cost: Any,
    box: Box,
    source: Prior | Record,
    objective: Objective,
    samples: int | None = None,
) -> Survey:
    """The smallest survey that the `objective` needs."""
    return _survey(key, cost, box, source, samples, objective.needs_minimizers, objective.extreme)


def _survey(
    key: PRNGKeyArray,
    cost: Any,
    box: Box,
    environment: Any,
    samples: int | None,
    minimizers: bool = True,
    extreme: bool = False,
) -> Survey:
    key, source = as_key(key), as_source(environment, cost)
    cost = as_cost(cost, box, source)
    check_spread(cost, source)
    dimension = len(source.free) if isinstance(source, Prior) else 1
    sizes = SearchSizes.for_cost(cost, dimension)
    if samples is not None:
        sizes = sizes._replace(samples=check_count(samples, "samples", 16, MAX_ENVIRONMENTS))
    return Survey.of(key, cost, source, sizes if minimizers else sizes._replace(starts=0), extreme)


def survey(
    key: PRNGKeyArray, cost: Any, box: Box, environment: Any, *, samples: int | None = None
) -> Survey:
    """Find the best parameters for each of many environments. Arguments are as for `estimate`.

    The result gives estimates, Γ curves, the family over α, the Pareto front and a comparison.

    >>> survey = jc.robust.survey(key, *jc.examples.branin())
    >>> round(float(survey.gamma([1.75], alpha=1.5)), 2)
    0.82
    """
    return _survey(key, cost, box, environment, samples)


def estimate(
    key: PRNGKeyArray,
    cost: Any,
    box: Box,
    environment: Any,
    objective: Objective,
    *,
    samples: int | None = None,
) -> Estimate:
    """The parameters in the `box` that stay best, by the `objective`, as the environment varies.

    An estimate that is not `reliable` comes with a warning. It works under `jit`, where one that
    would have raised an error is NaN.

    Args:
        cost: A JAX function `(theta[p], u[d]) -> scalar`, such as `jc.robust.misfit(model, y)`, or
            a surrogate fitted to `jc.Runs(u, theta, cost)`.
        environment: A `jc.Prior`; or samples, as an array `[N, d]` or as columns by name.
        samples: How many environments to draw from a prior. By default 128 to 4,096, fewer
            the more work the cost takes.

    >>> objective = jc.robust.RelativeRegret(probability=0.9)
    >>> round(float(jc.robust.estimate(key, *jc.examples.branin(), objective).alpha), 2)
    1.65
    """
    source = checked_source(environment, objective)
    return survey_for(key, cost, box, source, objective, samples).estimate(objective)


def pareto_front(
    key: PRNGKeyArray,
    cost: Any,
    box: Box,
    environment: Any,
    *,
    points: int = 25,
    samples: int | None = None,
) -> Front:
    """Up to this many `points` where the mean cost cannot fall unless its variance rises.

    >>> front = jc.robust.pareto_front(key, *jc.examples.branin())
    >>> round(float(front.mean[0]), 2), round(float(front.variance[-1]), 2)
    (1.23, 0.1)
    """
    return _survey(key, cost, box, environment, samples, minimizers=False).pareto_front(points)
