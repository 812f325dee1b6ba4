"""Refuse a design that is too large, from its sizes alone: a study asks before it makes any run."""

from typing import NamedTuple

from jaxcalib._util.arrays import check_count
from jaxcalib._util.limits import (
    MAX_BIASED_POINTS,
    MAX_CORRELATED_POINTS,
    MAX_PLANNED,
    MAX_POINTS,
    MAX_SEARCH_SIZE,
    MAX_SEARCHED_POINTS,
)
from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.criteria.fisher import Fisher


class DesignSize(NamedTuple):
    """So many planned `points` of so many `outputs`, after so many distinct `given` points."""

    points: int
    outputs: int
    given: int
    surrogate: bool
    discrepancy: bool

    def check(self, criterion: Criterion, name: str = "The number of points") -> None:
        """Refuse what is too large to be scored by the `criterion`."""
        check_count(self.points, name, most=MAX_POINTS)
        if criterion.simulates:
            check_count(self.points * self.outputs, f"{name} × the outputs", most=MAX_PLANNED)
        weighs_errors = criterion.simulates or isinstance(criterion, Fisher)
        if weighs_errors and (self.surrogate or self.discrepancy):
            most = MAX_BIASED_POINTS if self.discrepancy else MAX_CORRELATED_POINTS
            if self.points + self.given > most:
                raise ValueError(
                    f"With a {'discrepancy' if self.discrepancy else 'surrogate'}, the limit is "
                    f"{most} points, and there are {self.points:,} planned and {self.given:,} "
                    "already measured. Plan fewer, or average the measurements onto fewer points."
                )

    def check_search(self, criterion: Criterion) -> None:
        """Refuse what is too large to be searched for."""
        self.check(criterion)
        if self.surrogate or self.discrepancy or not isinstance(criterion, Fisher):
            check_count(self.points, "The number of points", most=MAX_SEARCHED_POINTS)
        if criterion.simulates and self.points**2 * self.outputs > MAX_SEARCH_SIZE:
            raise ValueError(
                f"With {self.outputs:,} outputs, the limit of a search by {criterion.label} is "
                f"{int((MAX_SEARCH_SIZE / self.outputs) ** 0.5)} points; got {self.points}. Plan "
                "fewer, measure fewer outputs, or use the Fisher criterion."
            )
