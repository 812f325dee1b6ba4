"""Whether chains agree, and how many independent draws they are worth (Vehtari et al. 2021).

This is NumPy on purpose: compiling it would take far longer than running it.
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri


class Diagnostics(NamedTuple):
    """Rank-normalised split R-hat and bulk effective sample size, for each value."""

    rhat: np.ndarray
    ess: np.ndarray
    divergent: float
    chains: int
    draws: int

    @property
    def converged(self) -> bool:
        """Whether the draws can be used. Short chains get more room, since R-hat is noisy."""
        agree = (self.rhat < 1.03 + 10 / self.draws).all()
        enough = (self.ess > min(100, self.chains * self.draws / 20)).all()
        return bool(agree and enough and self.divergent < 0.02)

    @property
    def comfortable(self) -> bool:
        """Whether the draws are good enough that a second attempt would be a waste."""
        agree = (self.rhat < 1.005 + 10 / self.draws).all()
        enough = (self.ess > self.chains * self.draws / 8).all()
        return bool(agree and enough and self.divergent < 0.002)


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
    with np.errstate(all="ignore"):
        rhat = np.maximum(gelman_rubin(bulk), gelman_rubin(tails))
        ess = np.clip(effective_sample_size(bulk), 0, chains * count * np.log10(chains * count))
    rhat, ess = np.where(stuck, np.inf, rhat), np.where(stuck, 0.0, ess)
    return Diagnostics(rhat, ess, divergences / (chains * count), chains, count)
