"""Likelihoods of counts."""

from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array

from jaxcalib._util.arrays import is_traced
from jaxcalib._util.result import saved
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.families.counts import BinomialFamily, NegativeBinomialFamily, PoissonFamily
from jaxcalib.problem.likelihoods.base import Likelihood, refuse
from jaxcalib.problem.positive import Positive


class _OfCounts(Likelihood):
    def check(self, y: np.ndarray, limit: np.ndarray) -> None:
        needs = f"{type(self).__name__} needs counts, which are whole numbers from 0 up"
        mend = "Give the raw counts and scale the model to them, or use Normal(sd, relative=...)."
        refuse((y < 0) | ((y % 1 != 0) & ~limit), y, needs, mend)


@saved("poisson likelihood")
class Poisson(_OfCounts):
    """Counts of independent events. The model gives their mean, which is also their variance.

    >>> jc.likelihoods.Poisson()
    Poisson()
    """

    def __init__(self) -> None:
        self.numbers = ()

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return PoissonFamily(mean)


@saved("negative binomial likelihood")
class NegativeBinomial(_OfCounts):
    """Counts that vary more than Poisson's, with variance `mean + mean² / concentration`.

    >>> counts = jc.likelihoods.NegativeBinomial(dist.LogUniform(0.1, 1000))
    >>> jc.Problem(problem.model, prior, likelihood=counts).names
    ('a', 'noise_concentration')
    """

    arguments: ClassVar[tuple[str, ...]] = ("concentration",)

    def __init__(self, concentration: Any) -> None:
        self.numbers = self._checked(concentration)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return NegativeBinomialFamily(mean, *numbers)


@saved("binomial likelihood")
class Binomial(_OfCounts):
    """The successes among `trials`. The model gives the probability of one.

    `trials` may also be shaped as `y`, and other points then take their median.

    >>> jc.likelihoods.Binomial(20)
    Binomial(trials)
    """

    arguments: ClassVar[tuple[str, ...]] = ("trials",)

    def __init__(self, trials: Any) -> None:
        self.numbers = (Positive(trials, "noise_trials", by_row=True),)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return BinomialFamily(mean, *numbers)

    def check(self, y: np.ndarray, limit: np.ndarray) -> None:
        super().check(y, limit)
        (trials,) = self.numbers
        if trials is not None and trials.constant and not is_traced(trials):
            if (size := np.size(trials.given)) not in (1, y.shape[1], y.size):
                raise ValueError(f"There are {size:,} trials, but y has shape {y.squeeze().shape}.")
            most = trials.known(y[:, 0].shape if y.shape[1] == 1 else y.shape).reshape(y.shape)
            if (most % 1 != 0).any():
                raise ValueError(f"trials must be whole numbers; got {most[most % 1 != 0][0]:g}.")
            refuse(y > most, y, "Successes are at most the trials", "Check y and trials.")
