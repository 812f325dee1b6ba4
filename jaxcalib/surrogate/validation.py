"""The result of leave-one-out validation."""

from dataclasses import dataclass

import numpy as np

from jaxcalib._util.result import Result

# A 95% band reaches this many sds either side of the mean.
_BAND = 1.959964


@dataclass(frozen=True, repr=False)
class Validation(Result):
    """Each run's output `y`, and the `mean` and `sd` that the other runs predict for it."""

    y: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        """The errors in units of `sd`: about standard normal, if the surrogate is honest."""
        return (self.y - self.mean) / self.sd

    @property
    def q2(self) -> np.ndarray:
        """The share of each output's variance that is predicted: 1 is perfect, 0 is useless."""
        floor = (1e-9 * np.abs(self.y).max(axis=0)) ** 2 + 1e-300
        return 1 - ((self.y - self.mean) ** 2).mean(axis=0) / (self.y.var(axis=0) + floor)

    @property
    def coverage(self) -> np.ndarray:
        """The share of runs inside their 95% band, for each output."""
        return (np.abs(self.residuals) <= _BAND).mean(axis=0)

    @property
    def notes(self) -> list[str]:
        return [
            f"Leave-one-out over {len(self.y)} runs: Q² {np.median(self.q2):.4f}, "
            f"95% bands hold {np.mean(self.coverage):.0%}"
        ]
