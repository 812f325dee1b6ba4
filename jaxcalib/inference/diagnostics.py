"""Whether chains agree, and how many independent draws they are worth (Vehtari et al. 2021).

This is NumPy on purpose: compiling it would take far longer than running it.
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

# The thresholds that Vehtari et al. give for using a sample.
MOST_RHAT, LEAST_ESS = 1.01, 400
# The tails' effective sample size is that of these quantiles.
_TAILS = 0.05, 0.95


class Diagnostics(NamedTuple):
    """For each value: rank-normalised split R-hat, and the effective sample sizes.

    `ess` is that of the bulk. `divergent` is the share of NUTS steps that diverged.
    """

    rhat: np.ndarray
    ess: np.ndarray
    ess_tail: np.ndarray
    divergent: float
    chains: int
    draws: int

    @property
    def least_ess(self) -> np.ndarray:
        """For each value, the lesser of its two effective sample sizes."""
        return np.minimum(self.ess, self.ess_tail)

    @property
    def converged(self) -> bool:
        """Whether R-hat is below 1.01, both sample sizes are above 400, and no step diverged."""
        agree, enough = (self.rhat < MOST_RHAT).all(), (self.least_ess > LEAST_ESS).all()
        return bool(agree and enough and not self.divergent)

    @property
    def comfortable(self) -> bool:
        """Whether a second attempt of this size would be a waste. Short chains get more room."""
        agree = (self.rhat < max(MOST_RHAT, 1 + 10 / self.draws)).all()
        enough = (self.least_ess > self.chains * self.draws / 8).all()
        return bool(agree and enough and not self.divergent)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata  # Slow to import, and not every program needs it.

    ranks = rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(draws.shape)


def diagnose(draws: np.ndarray, divergences: int = 0) -> Diagnostics:
    """Diagnose `draws[chain, draw, value]`. A chain that never moves has infinite R-hat."""
    chains, count, _ = draws.shape
    halves = np.concatenate([draws[:, : count // 2], draws[:, count - count // 2 :]])
    bulk = _normal_scores(halves)
    tails = _normal_scores(np.abs(halves - np.median(halves, axis=(0, 1))))
    stuck = (np.ptp(halves, axis=1) == 0).any(axis=0) | ~np.isfinite(halves).all(axis=(0, 1))
    below = [halves <= end for end in np.quantile(halves, _TAILS, axis=(0, 1))]
    with np.errstate(all="ignore"):
        rhat = np.maximum(gelman_rubin(bulk), gelman_rubin(tails))
        sizes = np.array([effective_sample_size(own * 1.0) for own in (bulk, *below)])
    most = chains * count * np.log10(chains * count)
    # Draws that alternate can give a negative size, which stands for a very large one.
    sizes = np.where(stuck, 0.0, np.where(sizes < 0, most, np.minimum(sizes, most)))
    rhat, ess_tail = np.where(stuck, np.inf, rhat), np.nan_to_num(np.fmin(*sizes[1:]))
    return Diagnostics(rhat, sizes[0], ess_tail, divergences / (chains * count), chains, count)
