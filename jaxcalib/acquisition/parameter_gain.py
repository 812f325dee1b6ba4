"""The gain of `rules.ParameterGain`, for the local surrogate while its runs are sparse.

With controls, a run gives the output at one field point. While there are few runs per point, the
surrogate's covariance varies too much with theta for the frozen-covariance approximation. So each
node gets its own covariance, and a run is judged by its mutual information with theta.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from jaxcalib.inference.local.fitted import FittedProcess
from jaxcalib.inference.local.setting import Setting
from jaxcalib.surrogate.local.process import SeparableProcess

# Each node factorises a covariance of the measurements, which is too slow for more than these.
_MOST_MEASUREMENTS = 40
# With this many runs per field point, one covariance serves the whole posterior.
_RUNS_PER_POINT = 4
# The nodes that are resampled from the pool; a choice takes nodes × candidates steps.
_NODES = 160


def runs_are_sparse(setting: Setting, runs: int) -> bool:
    """Whether this many runs of one output leave most field points unknown at any one theta."""
    small = (
        setting.seen.shape[1] == 1 and len(setting.data) <= _MOST_MEASUREMENTS and not setting.many
    )
    return small and len(setting.measured) > 1 and runs < _RUNS_PER_POINT * len(setting.measured)


class LinearisedNodes(NamedTuple):
    """Weighted `values` of the unknowns, each with the surrogate's own covariance there.

    Attributes:
        z: The whitened parameters.
        explained: The covariance of the field points with the runs, whitened by the runs' own.
        sensitivity: The linear map from the surrogate's error at the field points to `residuals`.
        residuals: Whitened by that error and the noise together.
    """

    values: Float[np.ndarray, "T unknowns"]
    log_weights: Float[np.ndarray, " T"]
    z: Float[np.ndarray, "T p"]
    explained: Float[np.ndarray, "T n R"]
    sensitivity: Float[np.ndarray, "T m n"]
    residuals: Float[np.ndarray, "T m"]


def _linearised(
    fitted: FittedProcess, process: SeparableProcess, values: np.ndarray
) -> LinearisedNodes:
    """Nodes at the `values`, weighted by their likelihoods."""
    setting, kernel, field = fitted.setting, process.kernel, fitted.setting.field
    outputs, points = fitted.outputs(values), np.eye(len(field.unit))
    plug_in = setting.exact.evaluate(outputs, values)
    at_best = fitted.outputs(fitted.best[None])[0], fitted.best
    white, log_sd = setting.exact.whitened(points[:, field.rows], *at_best)
    slope = process.transform.slope(outputs[:, np.unique(field.rows, return_index=True)[1]])
    scale = slope * np.exp(log_sd - plug_in.log_sd)[:, None] * np.sqrt(process.output_variance)
    sensitivity = white.T * scale[:, None]

    z = kernel.whitened(setting.unit(values))
    between = process.in_x(field.unit) * process.in_theta(z)[:, None]
    explained = (between.reshape(-1, between.shape[2]) @ process.whitener.T).reshape(between.shape)
    covariance = kernel.diagonal(z)[:, None, None] * kernel.in_x(field.unit, field.unit)
    # The jitter keeps the difference positive definite despite rounding.
    jitter = len(points) * kernel.roughness(z)[:, None, None] * points
    covariance += jitter - explained @ explained.swapaxes(1, 2)

    error = np.nan_to_num(sensitivity @ covariance @ sensitivity.swapaxes(1, 2))
    identity = np.eye(len(field.rows))
    lower = np.linalg.cholesky(error * (1 + 1e-9 * identity) + identity)
    solved = np.linalg.solve(lower, np.concatenate([plug_in.residuals[..., None], sensitivity], 2))
    residuals, sensitivity = solved[..., 0], solved[..., 1:]
    smaller_misfit = ((plug_in.residuals**2).sum(axis=1) - (residuals**2).sum(axis=1)) / 2
    half_log_det = np.log(np.einsum("tii->ti", lower)).sum(axis=1)
    log_weights = np.nan_to_num(plug_in.log_likelihood + smaller_misfit - half_log_det, nan=-1e300)
    return LinearisedNodes(values, log_weights, z, explained, sensitivity, residuals)


def resampled_nodes(
    fitted: FittedProcess,
    process: SeparableProcess,
    pool: Float[np.ndarray, "K unknowns"],
    log_drawn: Float[np.ndarray, " K"],
    power: float,
    rng: np.random.Generator,
) -> LinearisedNodes:
    """Nodes in random order, from a `pool` that follows the prior times `exp(log_drawn)`.

    They are resampled systematically by the likelihood to the `power`, and weighted by the rest.
    """
    nodes = _linearised(fitted, process, pool)
    cumulative = softmax(power * nodes.log_weights - log_drawn).cumsum()
    picked = cumulative.searchsorted((np.arange(_NODES) + rng.random()) / _NODES * cumulative[-1])
    rows, counts = rng.permutation(np.unique(picked, return_counts=True), axis=1)
    nodes = LinearisedNodes(*(part[rows] for part in nodes))
    return nodes._replace(log_weights=np.log(counts) + (1 - power) * nodes.log_weights)


def parameter_gain(
    process: SeparableProcess,
    points: np.ndarray,
    nodes: LinearisedNodes,
    unit: Float[np.ndarray, "C D"],
) -> Float[np.ndarray, " C"]:
    """The mutual information with theta of a run at each row of `unit`, in nats.

    It is `½ log(E[1 − a] + Var t) − ½ E log(1 − a)`; see `PosteriorState.look_ahead`.
    """
    kernel, weights = process.kernel, softmax(nodes.log_weights)
    x, z = unit[:, : points.shape[1]], kernel.whitened(unit[:, points.shape[1] :])
    cross = kernel.in_x(points, x) * kernel.in_theta(nodes.z, z)[:, None]
    cross -= nodes.explained @ process.explained(x, z).T
    white = nodes.sensitivity @ (cross / np.sqrt(process.variance(x, z) + kernel.scatter(unit)))
    a = np.minimum(np.einsum("tmc,tmc->tc", white, white), 1 - 1e-12)
    t = np.einsum("tm,tmc->tc", nodes.residuals, white)
    variance = weights @ (1 - a + (t - weights @ t) ** 2)
    return np.nan_to_num((np.log(variance) - weights @ np.log1p(-a)) / 2)
