"""What the design verbs return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import leaf
from jaxcalib._util.result import Result, saved
from jaxcalib._util.text import to_precision


def standard_error(values: np.ndarray) -> float:
    """The standard error of the mean of independent `values`."""
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


@saved("score", "criterion", "replicates", "bias", "ess", "method")
@dataclass(frozen=True, repr=False, eq=False)
class Score(Result):
    """A criterion's value for one design.

    Attributes:
        criterion: Its name.
        replicates: Independent estimates, whose mean is the `value`.
        bias: An allowance for the error that all replicates share because their nodes are finite.
            It is a likely size, not a bound, and `stderr` does not include it.
        ess: The nodes' effective sample size for each draw of one replicate; empty without nodes.
        method: The sample sizes of one replicate.

    >>> score = jc.score_design(key, problem, [1.0])
    >>> round(score.value, 1), score.stderr < 0.01, score.bias < 0.01
    (1.7, True, True)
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
        """The Monte Carlo standard error of the `value`, from the scatter of the replicates."""
        return standard_error(self.replicates)

    @property
    def total_error(self) -> float:
        """The `stderr` and the `bias` allowance, added in quadrature."""
        return float(np.hypot(self.stderr, self.bias))

    def __float__(self) -> float:
        return self.value

    @property
    def notes(self) -> list[str]:
        text = f"{self.criterion} = {to_precision(self.value, self.total_error)}"
        if len(self.replicates) == 1:
            return [text]
        bias = f", bias allowance {self.bias:.2g}" if self.bias else ""
        ess = f"; median ESS {np.median(self.ess):.0f}" if self.ess.size else ""
        return [f"{text} ± {self.stderr:.2g}{bias} ({len(self.replicates)} × {self.method}{ess})"]


class Difference(Result, tuple[float, float]):
    """The pair `(value, stderr)` for a difference of two scores, with its `bias` allowance."""

    bias: float = 0.0

    @property
    def notes(self) -> list[str]:
        return ["{} ± {}, bias allowance {}".format(*_cells(*self, self.bias))]


def _price(cost: float | None) -> list[str]:
    return [] if cost is None else [f"The points cost {cost:g}."]


def _cells(value: float, stderr: float, bias: float) -> list[str]:
    return [to_precision(value, float(np.hypot(stderr, bias))), f"{stderr:.2g}", f"{bias:.2g}"]


@saved("comparison")
class Comparison(Result, dict[Any, Score]):
    """Several designs' scores by name. Common random numbers make their differences precise."""

    def __init__(self, scores: Mapping[Any, Score], maximize: bool) -> None:
        super().__init__(scores)
        self.maximize = maximize

    @property
    def best(self) -> Any:
        """The name of the best design."""
        return (max if self.maximize else min)(self, key=lambda name: self[name].value)

    def difference(self, first: Any, second: Any) -> Difference:
        """The value of `first` less that of `second`, and its standard error; also has `.bias`."""
        paired = self[first].replicates - self[second].replicates
        difference = Difference((float(paired.mean()), standard_error(paired)))
        # On common nodes, two designs are biased in the same direction.
        difference.bias = abs(self[first].bias - self[second].bias)
        return difference

    @property
    def rows(self) -> list[list[str]]:
        best = self.best
        rows = [["design", self[best].criterion, "±", "bias", "from the best", "±", "bias"]]
        for name, score in self.items():
            gap = self.difference(name, best)
            behind = ["", "", ""] if name == best else _cells(*gap, gap.bias)
            rows.append([str(name), *_cells(score.value, score.stderr, score.bias), *behind])
        return rows

    def stored(self) -> dict[str, Any]:
        """The fields that a file holds."""
        return {"scores": dict(self), **vars(self)}


@saved("design", "names", "x", "score", "history", "cost", "levels")
@dataclass(frozen=True, repr=False, eq=False)
class Design(Result):
    """Where to measure.

    Attributes:
        x: The points, `[n, d]`, in the order of `names`.
        score: The criterion, on samples that the search did not use.
        history: The best value so far, on the search's samples, after each round or step.
        cost: What the points cost together, if they have prices.
        levels: The names of the levels of any control that has them; `x` holds their indices.

    >>> design = jc.optimize_design(key, problem, domain, n=2)
    >>> design.x.shape, round(design.score.value, 1)
    ((2, 1), 2.0)
    """

    names: tuple[str, ...]
    x: Float[Array, "n d"]
    score: Score
    history: np.ndarray
    cost: float | None = None
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def rows(self) -> list[list[str]]:
        def cell(name: str, value: float) -> str:
            return self.levels[name][int(value)] if name in self.levels else f"{value:.5g}"

        points = enumerate(self.x.tolist(), start=1)
        return [
            ["", *self.names],
            *([str(i), *map(cell, self.names, row, strict=True)] for i, row in points),
        ]

    @property
    def notes(self) -> list[str]:
        return self.score.notes + _price(self.cost)

    @classmethod
    def restore(cls, x: Any, **fields: Any) -> Self:
        """A design from a file's fields."""
        return cls(x=leaf(x), **fields)


@saved("gain curve")
class GainCurve(Comparison):
    """The best design's score for each number of points or sum of money, and those `designs`."""

    def __init__(
        self, scores: Mapping[Any, Score], maximize: bool, designs: dict[Any, Design]
    ) -> None:
        super().__init__(scores, maximize)
        self.designs = designs


@saved(
    "relaxation", "candidates", "weights", "x", "score", "efficiency", "weights_efficiency", "cost"
)
@dataclass(frozen=True, repr=False, eq=False)
class Relaxation(Result):
    """An approximate design, as weights on candidates, and the exact design rounded from it.

    Attributes:
        weights: Each candidate's share of the measurements; they sum to 1.
        x: The rounded design, `[n, d]`.
        score: Its criterion, on fresh samples.
        efficiency: A lower bound on the efficiency of `x` against any weights on the candidates.
            It is `None` unless the criterion is a concave Fisher one.
        weights_efficiency: The same bound for the `weights`: how far the optimisation converged.
        cost: What `x` costs, if the candidates have prices.

    >>> jc.relax_design(key, problem, [0.0, 0.5, 1.0], 2, jc.criteria.Fisher()).x.tolist()
    [[1.0], [1.0]]
    """

    candidates: Float[Array, "C d"]
    weights: Float[Array, " C"]
    x: Float[Array, "n d"]
    score: Score
    efficiency: float | None
    weights_efficiency: float | None
    cost: float | None = None

    @property
    def rows(self) -> list[list[str]]:
        rows = [["candidate", "weight", "measurements"]]
        for point, weight in zip(np.asarray(self.candidates), self.weights.tolist(), strict=True):
            count = (np.asarray(self.x) == point).all(axis=1).sum()
            if count or weight > 1e-3:
                rows.append([", ".join(f"{v:.5g}" for v in point), f"{weight:.3f}", str(count)])
        return rows

    @property
    def notes(self) -> list[str]:
        bound = [] if self.efficiency is None else [f"Efficiency at least {self.efficiency:.2%}"]
        return self.score.notes + bound + _price(self.cost)

    @classmethod
    def restore(cls, candidates: Any, weights: Any, x: Any, **fields: Any) -> Self:
        """A relaxation from a file's fields."""
        return cls(candidates=leaf(candidates), weights=leaf(weights), x=leaf(x), **fields)
