"""Where a simulator fails, learned from its runs by Gaussian-process classification.

A run fails with probability `s + (1 - s) sigmoid(f)`, where `s` is the rate of sporadic failures
and the region is `f > 0`. The kernel of `f` is linear, or linear plus squared-exponential, in some
of the parameters. Kernels are compared by the Laplace approximation of their evidence.
"""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg.lapack import dposv
from scipy.spatial.distance import cdist
from scipy.special import betaln, expit, log_expit

from jaxcalib._util.arrays import namespace

# One or two failures often lie at the edge of the runs by chance.
_FEWEST_FAILURES = 3
# Runs on each side that serve as inducing points. Their number sets the cost of `contains`.
_CENTRES_A_SIDE = 24
# Prior sds of f. The first detects a faint trend, and the last gives a sharp boundary.
_AMPLITUDES = (4.0, 30.0, 300.0, 3e3, 3e4)
# The length scale in one parameter. It grows as distances do, with the root of their number.
_LENGTH = 0.3
# Failures seldom depend on more parameters than this, so only such sets, and all, are tried.
_FEW = 4
# The beta prior of the sporadic rate, which favours a simulator that never fails at random.
_SPORADIC = (0.5, 1.5)
# The log Bayes factor that a region needs over a constant rate; chance gives it 1 time in 100.
_CONVINCING = 1.0
# Newton's method stops at this gain in nats, or after this many steps at one amplitude.
_TOLERANCE, _STEPS = 0.02, 30


class FailureRegion(eqx.Module):
    """The parameters, scaled to about the unit cube, at which a simulator fails.

    >>> unit = np.random.default_rng(0).random((30, 2))
    >>> region = FailureRegion.fit(unit, unit[:, 0] > 0.6)
    >>> region.contains(np.array([[0.8, 0.5], [0.4, 0.5]])).tolist()
    [True, False]
    """

    offset: Float[Any, ""]
    slope: Float[Any, " p"]
    inverse_lengths: Float[Any, " p"]
    centres: Float[Any, "C p"]
    weights: Float[Any, " C"]

    def contains(self, unit: Float[Any, "K p"]) -> Bool[Any, " K"]:
        """Whether a run at each row is expected to fail, sporadic failures apart."""
        squares = (unit[:, None] - self.centres[None]) ** 2 @ self.inverse_lengths**2
        curved = namespace(squares).exp(-squares / 2) @ self.weights
        return self.offset + (unit - 0.5) @ self.slope + curved > 0

    @classmethod
    def fit(cls, unit: np.ndarray, failed: np.ndarray) -> "FailureRegion | None":
        """The region of the runs `unit[M, p]` that `failed[M]`, or `None` if they show no pattern.

        The leaves' shapes depend on `p` alone, so new runs compile nothing.
        """
        unit, failed = np.asarray(unit, float), np.asarray(failed, bool)
        if failed.sum() < _FEWEST_FAILURES or failed.all():
            return None
        p, rng = unit.shape[1], np.random.default_rng(0)
        sides = [rng.permutation(unit[side])[:_CENTRES_A_SIDE] for side in (failed, ~failed)]
        centres = np.resize(np.concatenate(sides), (2 * _CENTRES_A_SIDE, p))

        def best_in(columns: np.ndarray) -> tuple[float, tuple]:
            used = np.isin(np.arange(p), columns) / math.sqrt(len(columns))
            fits = (_classify(unit, failed, centres, used, curved) for curved in (False, True))
            evidence, leaves = max(fits, key=lambda fit: fit[0])
            return evidence - math.log(math.comb(p, len(columns))), leaves

        fits = [best_in(column) for column in np.arange(p)[:, None]]
        ranked = np.argsort([-evidence for evidence, _ in fits])
        fits += [best_in(ranked[:size]) for size in range(2, p + 1) if size <= _FEW or size == p]
        evidence, leaves = max(fits, key=lambda fit: fit[0])
        if evidence < _rate_evidence(failed.sum(), (~failed).sum()) + _CONVINCING:
            return None
        return cls(*map(np.asarray, leaves))


def _rate_evidence(failures: float, finished: float) -> float:
    """The log probability of so many sporadic failures, with their rate integrated out."""
    return betaln(_SPORADIC[0] + failures, _SPORADIC[1] + finished) - betaln(*_SPORADIC)


def _classify(
    unit: np.ndarray, failed: np.ndarray, centres: np.ndarray, used: np.ndarray, curved: bool
) -> tuple[float, tuple]:
    """The log evidence and a region's leaves, for one kernel on the parameters scaled by `used`."""
    columns, inverse_lengths = np.flatnonzero(used), used / _LENGTH
    features = np.column_stack([np.full(len(unit), 0.5), ((unit - 0.5) * 2 * used)[:, columns]])
    whitening = np.zeros((len(centres), 0))
    if curved:
        points = np.concatenate([centres, unit]) * inverse_lengths
        kernel = np.exp(-cdist(points, points[: len(centres)], "sqeuclidean") / 2)
        values, vectors = np.linalg.eigh(kernel[: len(centres)])
        kept = values > 1e-6 * values[-1]
        whitening = vectors[:, kept] / np.sqrt(values[kept])
        features = np.column_stack([features, kernel[len(centres) :] @ whitening])
    fits = [(-np.inf, np.zeros(features.shape[1]))]
    for amplitude in _AMPLITUDES:
        fits.append(_laplace(features, failed, amplitude, fits[-1][1]))
    evidence, weights = max(fits, key=lambda fit: fit[0])
    offset, linear, stationary = np.split(weights, [1, 1 + len(columns)])
    slope = np.bincount(columns, 2 * used[columns] * linear, len(used))
    return evidence, (offset[0] / 2, slope, inverse_lengths, centres, whitening @ stationary)


def _laplace(
    features: np.ndarray, failed: np.ndarray, amplitude: float, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The log evidence and the mode of `f = features @ weights`, by Newton steps within EM."""
    finished, precision = (~failed).sum(), np.eye(len(weights)) / amplitude**2
    sign = np.where(failed, 1.0, -1.0)
    share = np.ones(len(failed))  # The probability that a run's outcome is not sporadic.
    for _ in range(_STEPS):
        margin = sign * (features @ weights)
        right = expit(margin)
        sporadic = (1 - share).sum()
        rate = (sporadic + _SPORADIC[0]) / (sporadic + finished + sum(_SPORADIC))
        explained = (1 - rate) * right
        share = np.where(failed, explained / (rate + explained), 1.0)
        gradient = features.T @ (share * sign * (1 - right)) - precision @ weights
        curvature = (features.T * (share * right * (1 - right))) @ features + precision
        root, step, _ = dposv(curvature, gradient)
        if gradient @ step / 2 < _TOLERANCE:
            break
        height = share @ log_expit(margin) - weights @ precision @ weights / 2
        for new in (weights + step / 4**cuts for cuts in range(12)):
            if share @ log_expit(sign * (features @ new)) - new @ precision @ new / 2 > height:
                weights = new
                break
    likelihood = np.where(failed, np.log(rate + explained), np.log1p(-rate) + log_expit(margin))
    at_rate = sporadic * np.log(rate) + finished * np.log1p(-rate)
    occam = weights @ precision @ weights / 2 + np.log(amplitude * np.diag(root)).sum()
    return likelihood.sum() + _rate_evidence(sporadic, finished) - at_rate - occam, weights
