"""Find the best design."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, leaf, table
from jaxcalib._util.keys import as_key, numpy_generator
from jaxcalib._util.limits import MAX_POINTS, MAX_SEARCHED_POINTS
from jaxcalib._util.modules import with_fields
from jaxcalib.data import Observations
from jaxcalib.design.budget import Budget
from jaxcalib.design.criteria.base import Criterion, ParameterCriterion
from jaxcalib.design.criteria.posterior import KL
from jaxcalib.design.problem import DesignProblem, SampleAverage, evaluate
from jaxcalib.design.results import Design, GainCurve
from jaxcalib.design.samples import SampleSizes, independent_samples, new_seed
from jaxcalib.design.score import score_all
from jaxcalib.design.search.anneal import anneal
from jaxcalib.design.search.priced import priced_search
from jaxcalib.design.search.region import UNDEFINED, Region, region_for
from jaxcalib.design.search.rounds import SEARCH_DEGENERACY, is_accurate, run_rounds
from jaxcalib.design.sizes import FEWEST_DRAWS, DesignSize, pilot_sizes, search_sizes
from jaxcalib.design.tabulated import ACCURATE, tabulated
from jaxcalib.problem.matching import check_names
from jaxcalib.problem.model import Model
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.solvers import NO_DERIVATIVE
from jaxcalib.space.box import Box

METHODS = ("auto", "forward", "gradient", "anneal")
# An optimised design is about as informative as this many copies of a space-filling one.
OPTIMISED_GAIN = 2.0
# A round exchanges at most this many rows, and drops at most this many, which bounds its time.
_MAX_EXCHANGED, _MAX_DROPPED = 24, 8
# Beyond this many points, a criterion that simulates gets half as many rounds.
_MANY_POINTS = 30
# Prices such as 0.1 are rounded, which must not cost a point.
_ROUNDED_PRICE = 1e-13


def sample_averages(
    key: PRNGKeyArray, design_problem: DesignProblem, x: Array, weight: float
) -> Iterator[SampleAverage]:
    """Objectives on ever larger samples, for designs like `x` with rows counted `weight` times."""
    problem, _, given = design_problem

    def objective(sizes: SampleSizes) -> SampleAverage:
        samples = independent_samples(numpy_generator(key), problem, given, sizes, problem.size(x))
        return SampleAverage(design_problem, next(samples), sizes)

    ladder, nodes_needed = search_sizes(design_problem, x), 0.0
    if (pilot := pilot_sizes(problem, x, ladder)) is not None:
        estimate = jax.device_get(evaluate(objective(pilot), x, np.full(len(x), weight)))
        # If the criterion is undefined at `x`, the search may still find where it is not.
        if np.isfinite(estimate.value):
            nodes_needed = pilot.nodes * estimate.degeneracy / SEARCH_DEGENERACY
    for sizes in ladder:
        if sizes.fits or sizes.nodes >= nodes_needed or sizes == ladder[-1]:
            yield objective(sizes)


def _exchange_rounds(average: SampleAverage, region: Region, n: int) -> list[tuple[int, int]]:
    """Pairs of rounds: plain exchanges, then exchanges after dropping a third of the rows."""
    placed, dropped = min(n, _MAX_EXCHANGED), min(n, max(2, n // 3), _MAX_DROPPED)
    pairs = 6
    if average.sizes.nodes:
        pairs = 2 if n <= _MANY_POINTS else 1
    # Among candidates, more exchanges make up for having no gradients.
    return [(0, placed), (dropped, placed)] * pairs * (2 if region.discrete else 1)


def _has_gradient(average: SampleAverage, x: Any) -> bool:
    """Whether the criterion can be differentiated. Some solvers allow only one derivative."""
    problem = average.design_problem.problem
    if problem.model.solves(x, len(problem.prior)):
        try:
            jax.eval_shape(jax.grad(SampleAverage.loss, 1), average, x)
        except NO_DERIVATIVE:
            return False
    return problem.model.differentiable


def _for_search_and_score(
    key: PRNGKeyArray, design_problem: DesignProblem, domain: Box, x: Array
) -> tuple[DesignProblem, DesignProblem]:
    """An ODE of one time is searched on a table of its solutions, and scored on it if it can be."""
    problem, criterion, given = design_problem
    is_ode = isinstance(problem.model, Model) and problem.model.batched and len(domain) == 1
    if not (is_ode and problem.model.solves(x, len(problem.prior))):
        return design_problem, design_problem
    target = criterion.target if isinstance(criterion, ParameterCriterion) else None
    parts: Any = domain.low, domain.high, given and given.x, target and target.x
    times = np.concatenate([np.ravel(part) for part in parts if part is not None])
    if any(domain.choices) or np.ptp(times) > domain.high[0] - domain.low[0]:
        domain = Box({domain.names[0]: (times.min(), times.max())})
    if (solved := tabulated(key, problem, domain)) is None:
        return design_problem, design_problem
    searched = design_problem._replace(problem=solved.problem)
    return (
        searched,
        searched if criterion.simulates and solved.error <= ACCURATE else design_problem,
    )


def search(
    rng: np.random.Generator,
    averages: Iterable[SampleAverage],
    region: Region,
    start: Array,
    forward: bool = False,
    method: str = "auto",
    steps: int = 0,
) -> tuple[Array, np.ndarray]:
    """Improve a feasible `start`, on the first of the `averages` that is accurate at the result.

    If `forward`, the first round builds a design from nothing. Returns the design, sorted, and the
    history of the best loss.
    """
    x, n = np.asarray(start), len(start)
    for average in averages:
        gradients = method in ("auto", "gradient") and not region.discrete
        gradients = gradients and _has_gradient(average, x)
        # If the draws had to be cut to the fewest, there is time for one round. Among many points
        # even a forward pass takes too long, which leaves only the gradients.
        expensive = gradients and 1 < average.sizes.draws <= FEWEST_DRAWS
        rounds = [(n, n) if forward and not (expensive and n > _MAX_EXCHANGED) else (0, 0)]
        if method == "auto" and not expensive:
            rounds += _exchange_rounds(average, region, n)
        x, losses, degeneracy = run_rounds(rng, average, region, x, rounds, gradients)
        if is_accurate(average, degeneracy):
            break
        # On larger samples, only the methods with no other way to improve it rebuild the design.
        forward = forward and method in ("forward", "anneal")
    if method == "anneal":
        moves = np.arange(1, steps + 1)
        x, losses = jax.device_get(anneal(new_seed(rng), average, region, x, moves))
    return leaf(x[np.lexsort(x.T[::-1])]), np.where(losses < UNDEFINED, losses, np.nan)


def rows_for_budget(
    design_problem: DesignProblem, budget: Budget, region: Region, n: int | None
) -> tuple[Array, float]:
    """As many rows as could be bought, or `n`; and the share of them that typical prices buy."""
    if not isinstance(design_problem.criterion, ParameterCriterion):
        raise TypeError(f"{design_problem.criterion.label} cannot weigh more points against fewer.")
    prices = budget.checked_prices(region.pool)
    most = int(float(budget.spend) / prices.min() * (1 + _ROUNDED_PRICE))
    if n is None and most > MAX_SEARCHED_POINTS:
        raise ValueError(
            f"At {prices.min():g} each, {most:,} points could be bought, and the limit of a search "
            f"is {MAX_SEARCHED_POINTS}. Give n, the most points that you would measure."
        )
    n = most if n is None else min(check_count(n, "n", most=MAX_SEARCHED_POINTS), most)
    x = np.resize(np.asarray(region.pool), (n, len(region.domain)))
    return leaf(x), min(float(budget.spend) / np.median(prices) / n, 1.0)


def search_within(
    rng: np.random.Generator,
    averages: Iterable[SampleAverage],
    region: Region,
    budget: Budget,
    x: Array,
    count: int = 0,
) -> tuple[Array, np.ndarray]:
    """`search` within a `budget`, for at most the rows of `x`, and from its first `count`."""
    pairs = ((each, not region.discrete and _has_gradient(each, x)) for each in averages)
    bought, losses = priced_search(rng, pairs, replace(region, budget=budget), np.asarray(x), count)
    return leaf(bought), losses


def _repaired(region: Region, n: int, start: Any) -> Array | None:
    """The user's `start` made feasible, or `None` if that fails."""
    x = table(region.domain.numbered(start), "start", region.domain.names)
    if len(x) != n:
        raise ValueError(f"start has shape {x.shape}, but n = {n} needs {(n, x.shape[1])}.")
    x = region.repair(region.nearest(jnp.nan_to_num(region.domain.to_unit(x))))
    return None if region.violation(x) else x


def with_domain(problem: Problem, domain: Box) -> Problem:
    """The `problem`, with the `domain` if it has none; else checked to agree with the `domain`."""
    if not isinstance(domain, Box) or not len(domain):
        raise ValueError(f"A design needs a jc.Box with at least one control; got {domain!r}.")
    if problem.domain is None:
        return with_fields(problem, domain=domain, model=problem.model.for_domain(domain))
    check_names("controls", problem.domain.names, domain.names)
    problem.domain.rows(np.stack([domain.low, domain.high]), "The corner")
    return problem


def optimize_design(
    key: PRNGKeyArray,
    problem: Problem,
    domain: Box,
    n: int | None,
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
    cost: Any = None,
    spend: float | None = None,
    candidates: Any = None,
    min_distance: float | None = None,
    constraint: Callable[[Array], Any] | None = None,
    method: str = "auto",
    start: Any = None,
    steps: int = 10_000,
) -> Design:
    """The `n` points of `domain` that are best by the `criterion`. Points may repeat.

    Args:
        given: Observations already made; the design then adds to them.
        cost: The price of a point: a JAX function of `x[d]`, a number, or one for each candidate.
        spend: The most that the points may cost together. `n` is then the most points, or `None`.
        candidates: The only points allowed, `[C, d]`.
        min_distance: The least Euclidean distance between the design's points, in your units.
        constraint: A JAX function of one point `x[d]`, at most 0 wherever the point is allowed.
        method: `"forward"` adds the best point `n` times; `"gradient"` and `"anneal"` go on from
            there. The default alternates gradients with row exchanges.
        start: A design to improve instead of the forward one. It need not be feasible.
        steps: The length of an annealing run.

    >>> jc.optimize_design(key, problem, domain, n=2).x.tolist()
    [[1.0], [1.0]]
    >>> jc.optimize_design(key, problem, domain, None, cost=lambda x: 1 + x[0], spend=6.1).x.shape
    (3, 1)
    """
    if method not in METHODS:
        raise ValueError(f"method= takes one of {METHODS}; got {method!r}.")
    if is_traced((key, problem, domain, given)):
        raise TypeError("optimize_design adapts on the host. Under jit, use jc.design_objective.")
    if method == "gradient":
        problem.need_gradients('method="gradient"')
        if candidates is not None:
            raise ValueError("Gradients cannot move between candidates; see jc.relax_design.")
    design_problem = DesignProblem.checked(with_domain(problem, domain), criterion, given)
    steps = check_count(steps, "steps", most=10**7)
    region = region_for(key := as_key(key), domain, candidates, min_distance, constraint)
    listed = None if candidates is None or cost is None else domain.rows(candidates, "candidates")
    if (budget := Budget.of(cost, spend, listed)) is None:
        n = check_count(n, "n", most=MAX_POINTS)
        repaired = None if start is None else _repaired(region, n, start)
        x = region.feasible_design(key, n) if repaired is None else repaired
    elif method != "auto" or start is not None:
        raise ValueError("A search under a budget takes no method= and no start=.")
    else:
        x, weight = rows_for_budget(design_problem, budget, region, n)
    design_problem.problem.prepare(x)
    DesignSize.of(design_problem, x).check_search(criterion)
    search_rng, score_rng = numpy_generator(key).spawn(2)
    searched, scored = _for_search_and_score(key, design_problem, domain, x)
    if budget is None:
        averages = sample_averages(key, searched, x, OPTIMISED_GAIN)
        x, losses = search(search_rng, averages, region, x, repaired is None, method, steps)
    else:
        averages = sample_averages(key, searched, x, OPTIMISED_GAIN * weight)
        x, losses = search_within(search_rng, averages, region, budget, x)
    score = score_all(score_rng, scored, [x])[0]
    if scored is not design_problem:
        score = replace(score, method=f"{score.method}, on a table of the solutions")
    spent = None if budget is None else float(budget.prices(x).sum())
    return Design(domain.names, x, score, design_problem.sign * losses, spent, domain.levels)


def gain_curve(
    key: PRNGKeyArray,
    problem: Problem,
    domain: Box,
    sizes: Iterable[Any] | None,
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
    cost: Any = None,
    spend: Iterable[float] | None = None,
    candidates: Any = None,
    min_distance: float | None = None,
    constraint: Callable[[Array], Any] | None = None,
) -> GainCurve:
    """How many measurements are needed? The best design's score for each of the `sizes`.

    With a `cost`, the curve is over sums of money instead, given as `sizes` or as `spend`.

    >>> curve = jc.gain_curve(key, problem, domain, [1, 2], jc.criteria.Fisher("trace"))
    >>> [round(score.value) for score in curve.values()]
    [100, 200]
    """
    if (sizes is None) == (spend is None) or (spend is not None and cost is None):
        raise ValueError("Give the sizes to compare; or cost=, and the sums of money to compare.")
    options = {"candidates": candidates, "min_distance": min_distance, "constraint": constraint}

    def best(size: Any) -> Design:
        n, money = (size, None) if cost is None else (None, size)
        return optimize_design(
            key, problem, domain, n, criterion, given=given, cost=cost, spend=money, **options
        )

    # The largest comes first, so that one beyond a limit is refused before any work.
    wanted: Any = spend if sizes is None else sizes
    largest_first = {size: best(size) for size in sorted(set(wanted), reverse=True)}
    if not largest_first:
        raise ValueError("sizes is empty; give the numbers of points to compare, as in [2, 4, 8].")
    designs = dict(reversed(largest_first.items()))
    design_problem = DesignProblem.checked(with_domain(problem, domain), criterion, given)
    # The searches and their scores have used this generator and its first two children.
    rng = numpy_generator(as_key(key)).spawn(3)[2]
    scores = score_all(rng, design_problem, [design.x for design in designs.values()])
    return GainCurve(dict(zip(designs, scores, strict=True)), criterion.maximize, designs)
