"""The contract of a likelihood."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.modules import with_fields
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.positive import Positive
from jaxcalib.space.box import Box


class Likelihood(eqx.Module):
    """How measurements scatter about the model's outputs: the base of all `jc.likelihoods`.

    >>> isinstance(jc.likelihoods.Poisson(), jc.likelihoods.Likelihood)
    True
    """

    # The arguments that may be unknown, in order. Each is `None` if it was left out.
    numbers: tuple[Positive | None, ...]
    arguments: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        """The distribution of the measurements, given the `numbers`, each shaped as `mean`."""

    def _checked(self, *given: Any) -> tuple[Positive | None, ...]:
        named = zip(self.arguments, given, strict=True)
        return tuple(v if v is None else Positive(v, f"noise_{name}") for name, v in named)

    def stored(self) -> dict[str, Any]:
        """The arguments from which this likelihood would be built again."""
        named = zip(self.arguments, self.numbers, strict=True)
        return {name: number.given for name, number in named if number is not None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.stored())})"

    def with_numbers(self, change: Callable[[Positive], Positive]) -> Self:
        """The likelihood with each of its numbers changed."""
        return with_fields(
            self, numbers=tuple(number and change(number) for number in self.numbers)
        )

    def for_domain(self, domain: Box | None) -> Self:
        """The likelihood with any names of controls looked up."""
        return self

    def check(self, y: Float[np.ndarray, "n c"], limit: np.ndarray) -> None:
        """Refuse measurements that are impossible. `limit` marks the detection limits."""

    @property
    def gaussian(self) -> bool:
        """Whether the measurements, or their logs, are normal."""
        return False

    @property
    def plain(self) -> bool:
        """Whether the errors are normal, additive and independent."""
        return False

    @property
    def serial(self) -> bool:
        """Whether the errors are correlated along a series."""
        return False

    @property
    def takes_sd(self) -> bool:
        """Whether the measurements' own sds can replace its scale."""
        return False

    @property
    def constant(self) -> bool:
        """Whether the scale of each residual is the same whatever the unknowns are."""
        return all(number is None or number.constant for number in self.numbers)

    @property
    def by_position(self) -> bool:
        """Whether a setting other than its numbers tells outputs apart by position."""
        return False


def refuse(wrong: np.ndarray, y: np.ndarray, needs: str, mend: str) -> None:
    """Raise an error that quotes the first measurement that is `wrong`, if there is one."""
    if (wrong := wrong & ~np.isnan(y)).any():
        row = np.argwhere(wrong)[0, 0]
        raise ValueError(
            f"{needs}, but {wrong.sum():,} measurement(s) are not, such as {y[wrong][0]:g} in "
            f"y[{row}]. {mend}"
        )
