"""A study's inputs: their priors or levels, and the values that the simulator receives."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jaxcalib._util.limits import MAX_VARIABLES
from jaxcalib.study.keys import Positive, TableOptions, Word

# A normal prior's values are expected within this many sds of its centre.
_REACH = 6
# These keys go with any prior.
_EXTRAS = {"prior", "start", "scale", "offset", "integer", "size"}
_NEEDS = {
    "uniform": {"low", "high"},
    "loguniform": {"low", "high"},
    "normal": {"mean", "sd"},
    "lognormal": {"median", "sigma"},
}


class Variable(TableOptions):
    """A fixed `value`, a distribution, or the column of its name in a `file` of samples.

    A control may be an `integer`, or one of some named `levels`, and then stands as its index. A
    parameter may be `tied` to another, whose value it takes. The simulator receives the value
    times `scale`, plus `offset`. With a `size`, it is one element of a vector parameter.
    """

    prior: Annotated[Literal["uniform", "loguniform", "normal", "lognormal"], Word] = "uniform"
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    sd: Positive | None = None
    median: Positive | None = None
    sigma: Positive | None = None
    value: Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)] | float | None = None
    file: str | None = None
    levels: list[str] | None = None
    integer: bool = False
    size: int | None = Field(default=None, ge=2, le=MAX_VARIABLES)
    start: float | None = None
    tied: str | None = None
    scale: float = 1.0
    offset: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, list) and given and all(isinstance(word, str) for word in given):
            return {"levels": given}
        if isinstance(given, list) and len(given) == 2:
            return {"low": given[0], "high": given[1]}
        if isinstance(given, int | float) and not isinstance(given, bool):
            return {"value": given}
        if not isinstance(given, dict):
            raise ValueError(
                f"give a range [low, high], names, a number or a table; got {given!r}."
            )
        return given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given, needs = self.model_fields_set - _EXTRAS, _NEEDS[self.prior]
        ends = {"low", "high"} if self.prior == "normal" else set()
        if self.file:
            given -= set(TableOptions.model_fields)
        if (
            given not in ({"value"}, {"file"}, {"levels"}, {"tied"})
            and not needs <= given <= needs | ends
        ):
            raise ValueError(f"a {self.prior} prior takes {' and '.join(sorted(needs))}.")
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError(
                f"the low end, {self.low:g}, must be below the high end, {self.high:g}."
            )
        if self.prior == "loguniform" and self.low is not None and self.low <= 0:
            raise ValueError("a loguniform range must lie above 0.")
        return self

    @model_validator(mode="after")
    def _extras_suit(self) -> Self:
        words = [level.strip().casefold() for level in self.levels or ()]
        if self.levels is not None and (len(set(words) - {""}) < max(len(words), 2)):
            raise ValueError("give two or more names that differ, or a range without quotes.")
        if self.levels and self.model_fields_set & _EXTRAS:
            raise ValueError("named levels take no other key.")
        if self.integer and (
            self.low is None or self.high is None or self.low % 1 or self.high % 1
        ):
            raise ValueError("an integer needs whole numbers as low and high.")
        if self.scale == 0:
            raise ValueError("scale must not be 0.")
        low, high = self.range
        if self.start is not None and not low <= self.start <= high:
            raise ValueError(f"start, {self.start:g}, must lie between {low:g} and {high:g}.")
        return self

    @property
    def discrete(self) -> bool:
        """Whether it takes only whole numbers."""
        return self.integer or bool(self.levels)

    @property
    def rescaled(self) -> bool:
        """Whether the simulator receives another number than the study's."""
        return (self.scale, self.offset) != (1, 0)

    def received(self, value: Any) -> Any:
        """What the simulator gets for this value, or for a level's name."""
        return value * self.scale + self.offset if self.rescaled else value

    @property
    def range(self) -> tuple[float, float]:
        """The values that it is expected to lie between, unless it is a file."""
        if self.value is not None:
            return self.value, self.value
        if self.levels:
            return 0, len(self.levels) - 1
        low, high = -math.inf, math.inf
        if self.mean is not None and self.sd:
            low, high = self.mean - _REACH * self.sd, self.mean + _REACH * self.sd
        elif self.median and self.sigma:
            low = self.median * math.exp(-_REACH * self.sigma)
            high = self.median * self.median / low if low else math.inf
        return low if self.low is None else self.low, high if self.high is None else self.high
