"""A design's score, and several designs' scores side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcalib._util.result import saved
from jaxcalib._util.text import Printed, columns, to_precision


def standard_error(values: np.ndarray) -> float:
    """Of the mean of independent `values`."""
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


@saved("score", "criterion", "replicates", "bias", "ess", "method")
@dataclass(frozen=True, repr=False, eq=False)
class Score:
    """A criterion's value for one design.

    Attributes:
        criterion: Its name.
        replicates: Independent estimates, whose mean is the `value`.
        bias: The likely size of the error that all replicates share, from having finite nodes.
        ess: The effective number of nodes for each draw of one replicate; empty if there are none.
        method: The sizes of one replicate.

    >>> score = jc.score_design(key, problem, [1.0])
    >>> round(score.value, 1), score.stderr < 0.01
    (1.7, True)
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
        return float(np.hypot(standard_error(self.replicates), self.bias))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        text = f"{self.criterion} = {to_precision(self.value, self.stderr)}"
        if len(self.replicates) == 1:
            return text
        ess = f"; median ESS {np.median(self.ess):.0f}" if self.ess.size else ""
        return f"{text} ± {self.stderr:.2g} ({len(self.replicates)} × {self.method}{ess})"


@saved("comparison")
class Comparison(Printed, dict[Any, Score]):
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
        return float(differences.mean()), float(np.hypot(standard_error(differences), bias))

    def __repr__(self) -> str:
        rows = [["design", self[self.best].criterion, "±", "from the best", "±"]]
        for name, score in self.items():
            gap, error = self.difference(name, self.best)
            behind = ["", ""] if name == self.best else [to_precision(gap, error), f"{error:.2g}"]
            rows.append(
                [str(name), to_precision(score.value, score.stderr), f"{score.stderr:.2g}", *behind]
            )
        return columns(rows)

    def stored(self) -> dict[str, Any]:
        """The fields that a file holds."""
        return {"scores": dict(self), **vars(self)}
