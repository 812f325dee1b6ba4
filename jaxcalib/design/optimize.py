"""Find the best design."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, leaf, table
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_POINTS
from jaxcalib._util.result import saved
from jaxcalib._util.text import columns
from jaxcalib.data import Observations
from jaxcalib.design.budget import SEARCH, SHARED, Budget
from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.criteria.fisher import Fisher
from jaxcalib.design.criteria.posterior import KL
from jaxcalib.design.objective import FEWEST_DRAWS, Question
from jaxcalib.design.samples import Source
from jaxcalib.design.score import compare_designs, estimates, scores
from jaxcalib.design.scored import Comparison, Score
from jaxcalib.design.search.anneal import anneal
from jaxcalib.design.search.landscape import UNDEFINED, Landscape
from jaxcalib.design.search.region import Region, region_for
from jaxcalib.design.search.rounds import run_rounds
from jaxcalib.problem.matching import check_names
from jaxcalib.problem.problem import Problem
from jaxcalib.space.box import Box

METHODS = ("auto", "forward", "gradient", "anneal")
# A search can bear more strain than a score, since a smooth bias hardly moves the optimum.
BEARABLE = 0.08
# One step of a search gets this share of the arithmetic that one score's replicate may take.
_SHARE = 0.015


@saved("design", "names", "x", "score", "history")
@dataclass(frozen=True, repr=False, eq=False)
class Design:
    """Where to measure.

    Attributes:
        x: The points, `[n, d]`, in the order of `names`.
        score: The criterion, on draws that the search never saw.
        history: The best value so far, on the search's own draws, after each round or step.

    >>> design = jc.optimize_design(key, problem, domain, n=2)
    >>> design.x.shape, round(design.score.value, 1)
    ((2, 1), 2.0)
    """

    names: tuple[str, ...]
    x: Float[Array, "n d"]
    score: Score
    history: np.ndarray

    def __repr__(self) -> str:
        rows = [[str(i + 1), *(f"{v:.5g}" for v in row)] for i, row in enumerate(self.x.tolist())]
        return f"{columns([['', *self.names], *rows])}\n{self.score!r}"

    @classmethod
    def restore(cls, x: Any, **fields: Any) -> Self:
        """A design from a file's fields."""
        return cls(x=leaf(x), **fields)


@jax.jit(static_argnames="budget")
def _landscape(question: Question, source: Source, budget: Budget, x: Array) -> Landscape:
    return Landscape(question, source.samples(question.experiment(x), budget), budget)


def landscapes(
    key: PRNGKeyArray, question: Question, x: Array, weight: float
) -> Iterator[Landscape]:
    """Ever finer landscapes, from the first likely to suit `x` with rows counted `weight` times."""
    criterion, n, experiment = question.criterion, len(x), question.experiment(x)
    budgets = [Budget(256 if criterion.random else 1)]
    if isinstance(criterion, Fisher):
        budgets = [question.with_fewer_draws(budgets[0], n, _SHARE)]
    if criterion.simulates:
        budgets = question.within_means([b for b in SEARCH if b.starts], n, _SHARE)
        shared = [b for b in SEARCH if not b.starts and question.may_share(b, n, _SHARE)]
        if shared and experiment.fits(SHARED[0]):
            try:
                load = float(estimates(key, question, SHARED[0], [x], weight)[0].strain)
                load *= SHARED[0].nodes
            except ValueError:  # The model may be undefined at `x` alone, which a search avoids.
                load = 0.0
            budgets = [b for b in shared if load / b.nodes < BEARABLE] + budgets
    for budget in experiment.those_that_fit(budgets):
        yield _landscape(question, question.source(key, budget), budget, x)


def _plan(method: str, landscape: Landscape, region: Region, n: int, afresh: bool) -> np.ndarray:
    """For each round, how many rows to drop and how many to place anew."""
    plan = [(n, n) if afresh else (0, 0)]
    if method == "auto":
        some, kick = min(n, 24), min(n, max(2, n // 3), 8)
        pairs = (2 if n <= 30 else 1) if landscape.budget.nodes else 6
        plan += [(0, some), (kick, some)] * (pairs * (2 if region.discrete else 1))
    return np.array(plan)


def search(
    draw_key: PRNGKeyArray,
    key: PRNGKeyArray,
    question: Question,
    region: Region,
    x: Array,
    afresh: bool = False,
    method: str = "auto",
    steps: int = 0,
) -> tuple[Array, np.ndarray]:
    """Improve the feasible design `x`; returns it, sorted, and the history of the best value."""
    differentiable = question.problem.model.differentiable
    gradients = method in ("auto", "gradient") and differentiable and not region.discrete
    # An optimised design is worth about two space-filling ones, and the nodes must cope with it.
    for landscape in landscapes(draw_key, question, x, weight=2.0):
        # Where estimates are so expensive that the draws had to be cut, there is time for one
        # forward pass; and among many points, only for gradients.
        dear = gradients and 1 < landscape.budget.draws <= FEWEST_DRAWS
        exchanges = not dear or len(x) <= 24
        plan = _plan("gradient" if dear else method, landscape, region, len(x), afresh)
        x, costs, strain = run_rounds(
            key, landscape, region, x, plan, exchanges=exchanges, gradients=gradients
        )
        if not float(strain) > BEARABLE:
            break
        afresh = method in ("forward", "anneal") and afresh
    if method == "anneal":
        x, costs = anneal(key, landscape, region, x, steps)
    points, history = np.asarray(x), np.where(np.asarray(costs) < UNDEFINED, costs, np.nan)
    return leaf(
        points[np.lexsort(points.T[::-1])]
    ), -history if question.criterion.maximize else history


def _start(key: PRNGKeyArray, region: Region, n: int, start: Any) -> tuple[Array, bool]:
    """A feasible design, the user's if it can be made so, and whether to build one afresh."""
    if start is not None:
        x = table(start, "start", region.domain.names)
        if len(x) != n:
            raise ValueError(f"start has shape {x.shape}, but n = {n} needs {(n, x.shape[1])}.")
        x = region.repair(region.place(jax.numpy.nan_to_num(region.domain.to_unit(x))))
        if not region.violation(x):
            return x, False
    return region.feasible_design(key, n), True


def with_domain(problem: Problem, domain: Box) -> Problem:
    """`problem`, checked against the `domain` to design in, and given it if it has none."""
    if not isinstance(domain, Box) or not len(domain):
        raise ValueError(f"A design needs a jc.Box with at least one control; got {domain!r}.")
    if problem.domain is None:
        return eqx.tree_at(lambda p: p.domain, problem, domain, is_leaf=lambda v: v is None)
    check_names("controls", problem.domain.names, domain.names)
    problem.domain.rows(np.stack([domain.low, domain.high]), "The corner")
    return problem


def optimize_design(
    key: PRNGKeyArray,
    problem: Problem,
    domain: Box,
    n: int,
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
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
        candidates: The only points allowed, `[C, d]`.
        min_distance: The least Euclidean distance between the design's points, in your units.
        constraint: A JAX function of one point `x[d]`, at most 0 wherever the point is allowed.
        method: `"forward"` adds the best point `n` times; `"gradient"` and `"anneal"` go on from
            there. The default alternates gradients with row exchanges.
        start: A design to improve instead of the forward one. It need not be feasible.
        steps: The length of an annealing run.

    >>> jc.optimize_design(key, problem, domain, n=2).x.tolist()
    [[1.0], [1.0]]
    """
    if method not in METHODS:
        raise ValueError(f"method= takes one of {METHODS}; got {method!r}.")
    if is_traced((key, problem, domain, given)):
        raise TypeError("optimize_design adapts on the host. Under jit, use jc.design_objective.")
    if method == "gradient":
        problem.need_gradients('method="gradient"')
        if candidates is not None:
            raise ValueError("Gradients cannot move between candidates; see jc.relax_design.")
    question = Question.checked(with_domain(problem, domain), criterion, given)
    n, steps = check_count(n, "n", most=MAX_POINTS), check_count(steps, "steps", most=10**7)
    region_key, draw_key, search_key, score_key = jax.random.split(as_key(key), 4)
    region = region_for(region_key, domain, candidates, min_distance, constraint)
    x, afresh = _start(region_key, region, n, start)
    question.problem.prepare(x)
    question.size(x).check_search(criterion)
    x, history = search(draw_key, search_key, question, region, x, afresh, method, steps)
    return Design(domain.names, x, scores(score_key, question, [x])[0], history)


@saved("gain curve")
class GainCurve(Comparison):
    """The score of the best design of each size, by size, on common draws, and those `designs`."""

    def __init__(
        self, scores: Mapping[int, Score], maximize: bool, designs: dict[int, Design]
    ) -> None:
        super().__init__(scores, maximize)
        self.designs = designs


def gain_curve(
    key: PRNGKeyArray,
    problem: Problem,
    domain: Box,
    sizes: Iterable[int],
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
    candidates: Any = None,
    min_distance: float | None = None,
    constraint: Callable[[Array], Any] | None = None,
) -> GainCurve:
    """How many measurements are needed? The best design's score for each of the `sizes`.

    >>> curve = jc.gain_curve(key, problem, domain, [1, 2], jc.criteria.Fisher("trace"))
    >>> [round(score.value) for score in curve.values()]
    [100, 200]
    """
    limits = {"candidates": candidates, "min_distance": min_distance, "constraint": constraint}
    # The largest comes first, so that one beyond a limit is refused before any work.
    found = [
        (n, optimize_design(key, problem, domain, n, criterion, given=given, **limits))
        for n in sorted(set(sizes), reverse=True)
    ]
    designs = dict(reversed(found))
    problem, key = with_domain(problem, domain), jax.random.split(as_key(key), 5)[4]
    return GainCurve(
        compare_designs(key, problem, designs, criterion, given=given), criterion.maximize, designs
    )
