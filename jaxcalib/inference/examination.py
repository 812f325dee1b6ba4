"""Look at the problem from where the posterior lies: fit, identifiability, the surrogate's part."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import chdtrc

from jaxcalib.data import Observations
from jaxcalib.mapping import blocked
from jaxcalib.problem import Problem

_DRAWS = 32
# So many outputs of one run are taken for a series, in which neighbours' errors may agree.
_SERIES = 8
# Residuals are not noise if they are this unlikely, or agree by this many standard errors.
MISFIT_P, PATTERN_Z = 1e-3, 3.5


class Examination(NamedTuple):
    """What the data say about the model, and about each free parameter.

    Attributes:
        residuals: Measured minus predicted at the best-fitting draw, in sds of the measurement and
            surrogate errors together; shaped as `y`.
        misfit_p: The chance of residuals this large, if the model and the noise are right.
        pattern_z: How strongly neighbouring points' residuals agree, in standard errors.
        width_ratio: Each parameter's posterior sd over its prior sd.
        unidentified: For each parameter, its share in the combinations that the data inform less
            than the prior does.
        surrogate_share: For each parameter, the share of its posterior sd that exact knowledge of
            the simulator would remove, to first order.
        surrogate_variance: The surrogate's share of the error variance at the measured points.
    """

    residuals: np.ndarray
    misfit_p: float
    pattern_z: float
    width_ratio: np.ndarray
    unidentified: np.ndarray
    surrogate_share: np.ndarray
    surrogate_variance: float

    @property
    def misfit(self) -> bool:
        """Whether the residuals are too large, or too regular, to be noise."""
        return bool(self.misfit_p < MISFIT_P or self.pattern_z > PATTERN_Z)

    @property
    def needs_runs(self) -> bool:
        """Whether the surrogate's error matters to the posterior."""
        return bool(self.surrogate_share.max() > 0.2 or self.surrogate_variance > 0.5)


class Linearised(NamedTuple):
    """The problem at each of some draws.

    Attributes:
        residuals, white: The residuals over their sds, and whitened.
        information, exact_information: Fisher's matrix, with the surrogate's error and without.
        surrogate_variance: The surrogate's share of the error variance.
    """

    residuals: Float[Any, "K m"]
    white: Float[Any, "K m"]
    log_likelihood: Float[Any, " K"]
    information: Float[Any, "K p p"]
    exact_information: Float[Any, "K p p"]
    surrogate_variance: Float[Any, " K"]


@jax.jit
def _linearise(
    problem: Problem, data: Observations, draws: Float[Array, "K values"], probes: Array
) -> Linearised:
    def one(values: Array) -> Linearised:
        full, exact = problem.observed(data, values), problem.plug_in().observed(data, values)
        points = values[None] + jnp.eye(len(probes), len(values)) * probes[:, None]
        means = jax.vmap(lambda point: problem.plug_in().observed(data, point).mean)(points)
        slopes, residual = (means - exact.mean[None]).T / probes[None], data.flat - full.mean
        white, exact_white = full.whiten(jnp.column_stack([residual, slopes])), exact.whiten(slopes)
        return Linearised(
            residual / jnp.sqrt(full.variance),
            white[:, 0],
            full.log_prob_of_sample(white[:, 0]),
            white[:, 1:].T @ white[:, 1:],
            exact_white.T @ exact_white,
            (1 - exact.variance / full.variance).sum() / data.seen.sum(),
        )

    return blocked(one, draws, problem.cost(data.x) * (len(probes) + 1))


def _pattern(x: np.ndarray, residuals: np.ndarray) -> float:
    """Moran's statistic over each point's nearest neighbours, at the scale where it is largest."""
    from scipy.spatial import KDTree  # Slow to import, and not every program needs it.

    if len(x) < 8 or not x.shape[1]:
        return 0.0
    scaled = x / np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1.0)
    tree, size = KDTree(scaled), np.maximum((residuals**2).mean(axis=0), 1.0)

    def statistic(neighbours: int) -> float:
        near = tree.query(scaled, k=neighbours + 1)[1]
        pairs = np.stack([np.repeat(np.arange(len(x)), neighbours + 1), near.ravel()], axis=1)
        a, b = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0).T
        products = residuals[a] * residuals[b]
        return float((products.sum(axis=0) / size).sum() / np.sqrt(products.size))

    return max(statistic(min(neighbours, len(x) // 3)) for neighbours in (3, 8, 24))


def residual_pattern(x: np.ndarray, white: Float[np.ndarray, " m"]) -> float:
    """How strongly neighbouring residuals agree, in standard errors: in `x`, or along a series."""
    rows = white.reshape(len(x), -1)
    products = rows[:, 1:] * rows[:, :-1]
    pairs = np.count_nonzero(products)
    along = products.sum() / max((rows**2).sum() / np.count_nonzero(rows), 1.0) if pairs else 0.0
    return max(
        _pattern(x, rows), along / np.sqrt(pairs) if rows.shape[1] >= _SERIES and pairs else 0.0
    )


def examine(
    problem: Problem,
    data: Observations,
    draws: np.ndarray,
    linearise: Callable[[np.ndarray, np.ndarray], Linearised] | None = None,
) -> Examination:
    """Examine the problem at some of the posterior `draws[K, values]`.

    `linearise(draws, probes)` takes slopes by steps of `probes`; by default, the model's.
    """
    linearise = linearise or partial(_linearise, problem, data)
    free, seen = len(problem.prior.free), ~np.isnan(np.asarray(data.y))
    sd, prior_sd = (
        draws[:, :free].std(axis=0),
        np.asarray(problem.unknowns.spread())[:, :free].std(axis=0),
    )
    chosen = draws[np.linspace(0, len(draws) - 1, _DRAWS).astype(int)]
    parts = jax.device_get(linearise(chosen, 1e-4 * sd + 1e-9 * prior_sd))
    residuals, white, log_likelihood, full, exact, variance = parts
    best = np.nanargmax(log_likelihood)

    # The information, in units where the prior's is about 1.
    scale = np.outer(*[np.maximum(prior_sd, sd)] * 2)
    full, exact = np.nan_to_num(full * scale), np.nan_to_num(exact * scale)
    strength, axes = np.linalg.eigh(full)
    weak = (axes**2 * (strength < 0.5)[:, None, :]).sum(axis=2)

    def width(information: np.ndarray) -> np.ndarray:
        strength, axes = np.linalg.eigh(information)
        return np.sqrt(
            (axes**2 / (1 + np.maximum(strength, 0))[:, None, :]).sum(axis=2).mean(axis=0)
        )

    return Examination(
        residuals=np.where(seen, residuals[best].reshape(seen.shape), np.nan),
        misfit_p=float(chdtrc(seen.sum(), (white[best] ** 2).sum())),
        pattern_z=residual_pattern(np.asarray(data.x), white[best] * seen.ravel()),
        width_ratio=sd / prior_sd,
        unidentified=np.quantile(weak, 0.3, axis=0),
        surrogate_share=np.clip(1 - width(exact) / width(full), 0, 1),
        surrogate_variance=float(np.nanmean(variance)),
    )
