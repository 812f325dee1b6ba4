"""Relax a design to weights on candidates, optimise them by gradient, and round."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, leaf
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_CANDIDATES, MAX_POINTS
from jaxcalib._util.result import saved
from jaxcalib._util.text import columns
from jaxcalib.data import Observations
from jaxcalib.design.criteria.base import Criterion, ParameterCriterion
from jaxcalib.design.criteria.fisher import Fisher
from jaxcalib.design.criteria.posterior import KL
from jaxcalib.design.objective import Question
from jaxcalib.design.optimize import BEARABLE, landscapes, search
from jaxcalib.design.score import scores
from jaxcalib.design.scored import Score
from jaxcalib.design.search.landscape import Landscape
from jaxcalib.design.search.region import region_for
from jaxcalib.design.undefined import explain_undefined
from jaxcalib.optimize import minimize
from jaxcalib.problem.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.filling import spread_first

# A weight of exactly 0 would hide the slope that could bring its candidate back.
_FLOOR = 1e-12
# A working set has twice so many candidates, far more than a best design uses. It is renewed so
# many times, from this share of all the candidates.
_HALF_SET, _RENEWALS, _PROMISING = 256, 4, 0.05


@saved("relaxation", "candidates", "weights", "x", "score", "efficiency", "weights_efficiency")
@dataclass(frozen=True, repr=False, eq=False)
class Relaxation:
    """The result of `relax_design`.

    Attributes:
        weights: Each candidate's share of the measurements; they sum to 1.
        x: The rounded design, `[n, d]`.
        score: Its criterion, on fresh draws.
        efficiency: A lower bound on the efficiency of `x` against any weights on the candidates.
            It is `None` unless the criterion is a concave Fisher one.
        weights_efficiency: The same bound for the `weights`: how far the optimisation converged.

    >>> jc.relax_design(key, problem, [0.0, 0.5, 1.0], 2, jc.criteria.Fisher()).x.tolist()
    [[1.0], [1.0]]
    """

    candidates: Float[Array, "C d"]
    weights: Float[Array, " C"]
    x: Float[Array, "n d"]
    score: Score
    efficiency: float | None
    weights_efficiency: float | None

    def __repr__(self) -> str:
        rows = [["candidate", "weight", "measurements"]]
        for point, weight in zip(np.asarray(self.candidates), self.weights.tolist(), strict=True):
            if (count := (np.asarray(self.x) == point).all(axis=1).sum()) or weight > 1e-3:
                rows.append([", ".join(f"{v:.5g}" for v in point), f"{weight:.3f}", str(count)])
        bound = "" if self.efficiency is None else f"\nEfficiency at least {self.efficiency:.2%}"
        return f"{columns(rows)}\n{self.score!r}{bound}"

    @classmethod
    def restore(cls, candidates: Any, weights: Any, x: Any, **fields: Any) -> Self:
        """A relaxation from a file's fields."""
        return cls(candidates=leaf(candidates), weights=leaf(weights), x=leaf(x), **fields)


@jax.jit
def _weigh(landscape: Landscape, candidates: Array, n: Array) -> tuple[Array, Array, Array, Array]:
    """The best weights, their cost, the most that any others could gain, and the strain."""
    criterion, count = landscape.question.criterion, len(candidates)
    # Simulated errors enter through √weight, so those criteria are smooth only in that.
    power, evaluations, tolerance = (2, 150, 2e-5) if criterion.simulates else (1, 1500, 1e-12)

    def weights(raw: Array) -> Array:
        raw = raw**power + _FLOOR
        return raw / raw.sum()

    def cost(weights: Array, softness: Array | None = None) -> Array:
        return landscape.cost(candidates, n * weights, softness)

    def stage(index: Array, raw: Array) -> Array:
        size, softness = criterion.size(cost(weights(raw))), 0.03 / 5.0**index
        options: dict[str, Any] = {"evaluations": evaluations, "tolerance": tolerance}
        return minimize(lambda r: cost(weights(r), softness) / size, raw, 0.0, jnp.inf, **options).x

    best = weights(
        jax.lax.fori_loop(0, 2 if criterion.smooth else 6, stage, jnp.full(count, count**-0.5))
    )
    if criterion.simulates:
        estimate = landscape.question.estimate(
            landscape.samples, landscape.budget, candidates, n * best
        )
        return best, estimate.value, jnp.array(jnp.nan), jnp.asarray(estimate.strain)
    value, slopes = _slopes(landscape, candidates, n, best)
    return best, value, best @ slopes - slopes.min(), jnp.zeros(())


@jax.jit
def _slopes(
    landscape: Landscape, candidates: Array, n: Array, weights: Array
) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda own: landscape.cost(candidates, n * own))(weights)


def _best_weights(landscape: Landscape, candidates: Array, n: np.float64) -> tuple[Any, ...]:
    """As `_weigh`. Among many candidates, only those of a working set have weight at a time."""
    if len(candidates) <= MAX_POINTS:
        return jax.device_get(_weigh(landscape, candidates, n))
    pool = np.asarray(candidates)
    unit = pool / np.where(np.ptp(pool, axis=0) > 0, np.ptp(pool, axis=0), 1.0)
    working = spread_first(unit, 2 * _HALF_SET)
    for _ in range(_RENEWALS):
        own, weights = (
            np.asarray(_weigh(landscape, pool[working], n)[0]),
            np.full(len(pool), _FLOOR),
        )
        np.add.at(weights, working, own)
        weights /= weights.sum()
        value, slopes = jax.device_get(_slopes(landscape, candidates, n, weights))
        # The heavier half stays, and is joined by a spread of the candidates that promise most.
        promising = np.argsort(slopes)[: max(int(_PROMISING * len(pool)), _HALF_SET)]
        joining = promising[spread_first(unit[promising], _HALF_SET)]
        working = np.append(working[np.argsort(-own)[:_HALF_SET]], joining)
    return weights, value, weights @ slopes - slopes.min(), 0.0


def _round(weights: np.ndarray, n: int) -> np.ndarray:
    """The indices of `n` candidates, by largest remainders."""
    counts = np.floor(n * weights + 1e-9).astype(int)
    counts[np.argsort(counts - n * weights, kind="stable")[: n - counts.sum()]] += 1
    return np.repeat(np.arange(len(weights)), counts)


def _efficiency(
    criterion: Criterion, problem: Problem, cost: float, best_cost: float
) -> float | None:
    """The share of the measurements with which the best design would match one of that `cost`."""
    if not isinstance(criterion, Fisher) or criterion.maximize == (
        criterion.psi.name == "trace_inverse"
    ):
        return None
    if criterion.psi.is_one_of("logdet"):
        return float(min(np.exp((best_cost - cost) / len(criterion.chosen(problem))), 1.0))
    if criterion.psi.is_one_of("trace", "min_eigenvalue", "trace_inverse"):
        return float(
            np.clip(cost / best_cost if criterion.maximize else best_cost / cost, 0.0, 1.0)
        )
    return None


def relax_design(
    key: PRNGKeyArray,
    problem: Problem,
    candidates: Any,
    n: int,
    criterion: Criterion = KL(),  # noqa: B008
    *,
    given: Observations | None = None,
) -> Relaxation:
    """Share `n` measurements among the `candidates[C, d]`.

    A candidate of weight w has its noise precision multiplied by `n·w`. The weights are optimised
    by gradient and rounded, and row exchanges then improve the rounding.

    >>> relaxed = jc.relax_design(key, problem, [0.0, 0.5, 1.0], 2, jc.criteria.Fisher())
    >>> relaxed.weights.round(3).tolist(), round(relaxed.efficiency, 3)
    ([0.0, 0.0, 1.0], 1.0)
    """
    question = Question.checked(problem, criterion, given)
    if not isinstance(criterion, ParameterCriterion):
        raise TypeError(f"{criterion.label} does not depend on weights; use jc.optimize_design.")
    problem.need_gradients("relax_design")
    candidates, n = (
        problem.points(candidates, "candidates", given),
        check_count(n, "n", most=MAX_POINTS),
    )
    check_count(len(candidates), "The number of candidates", most=MAX_CANDIDATES)
    size = question.size(candidates)
    size._replace(points=n).check_search(criterion)
    if criterion.simulates or not problem.independent:
        size.check(criterion, "The number of candidates")
    draw_key, search_key, score_key = jax.random.split(as_key(key), 3)

    for landscape in landscapes(draw_key, question, candidates, weight=2.0 * n / len(candidates)):
        weights, cost, gap, strain = _best_weights(landscape, candidates, np.float64(n))
        if not np.isfinite(cost):
            raise explain_undefined(question, candidates)
        if strain <= BEARABLE:
            break

    pool = np.asarray(candidates)
    margin = np.where(np.ptp(pool, axis=0) > 0, 0.0, 1 + np.abs(pool[0]))
    hull = Box(
        {
            f"x{j}": ends
            for j, ends in enumerate(zip(pool.min(0), pool.max(0) + margin, strict=True))
        }
    )
    x, history = search(
        draw_key,
        search_key,
        question,
        region_for(search_key, hull, pool),
        leaf(pool[_round(weights, n)]),
    )
    rounded = -history[-1] if criterion.maximize else history[-1]
    bounds = (_efficiency(criterion, problem, each, cost - gap) for each in (rounded, cost))
    return Relaxation(candidates, leaf(weights), x, scores(score_key, question, [x])[0], *bounds)
