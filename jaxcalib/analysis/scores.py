"""How closely predictions follow a measured series, in the terms that hydrologists use."""

from typing import NamedTuple

import numpy as np


class FitScores(NamedTuple):
    """The `rmse`, and the efficiencies of Nash and Sutcliffe (1970) and of Gupta et al. (2009).

    Both are 1 for a perfect fit, and NaN where the measurements do not define them.
    """

    measurements: int
    rmse: float
    nse: float
    kge: float


# KGE divides by the measurements' mean, which says nothing if it is below this share of their sd.
_LEAST_MEAN = 0.1


@np.errstate(divide="ignore", invalid="ignore")
def fit_scores(measured: np.ndarray, predicted: np.ndarray) -> FitScores:
    """The scores of the `predicted` values."""
    squares, mean, sd = np.mean((predicted - measured) ** 2), measured.mean(), measured.std()
    nse = kge = np.nan
    if len(measured) > 2 and sd > 0:
        nse = 1 - squares / sd**2
        correlation = np.mean((measured - mean) * (predicted - predicted.mean())) / sd
        ratios = correlation / predicted.std(), predicted.std() / sd, predicted.mean() / mean
        if abs(mean) > _LEAST_MEAN * sd:
            kge = 1 - float(np.linalg.norm(np.subtract(ratios, 1)))
    return FitScores(len(measured), float(np.sqrt(squares)), float(nse), kge)
