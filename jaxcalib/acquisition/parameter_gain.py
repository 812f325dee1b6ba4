"""Choose runs while some field points are known at a theta and others are not.

With controls a run gives one field point. While the runs are few for the number of points, the
surrogate's covariance differs too much from one theta to the next to be frozen. Each node then has
its own, and a run is judged by its mutual information with theta, as in `rules.ParameterGain`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from jaxcalib.inference.local.focus import Focus
from jaxcalib.inference.local.setting import Setting
from jaxcalib.surrogate.local.process import SeparableProcess

# Each node factorises a matrix of the measurements, so there may be no more than these.
_MOST_MEASUREMENTS = 40
# With this many runs for each field point, one covariance serves the whole posterior.
_RUNS_A_POINT = 4
# At most so many nodes stand for the posterior.
_NODES = 160


def runs_are_sparse(setting: Setting, runs: int) -> bool:
    """Whether so many runs of one output leave most field points unknown at any one theta."""
    few = setting.seen.shape[1] == 1 and len(setting.data) <= _MOST_MEASUREMENTS
    return few and len(setting.measured) > 1 and runs < _RUNS_A_POINT * len(setting.measured)


class Nodes(NamedTuple):
    """Weighted `values` of the unknowns, under a process with its own covariance at each.

    `mix` takes the process's error at the field points to the measurements, whitened by that error
    and the noise together. `residuals` are whitened likewise.
    """

    values: Float[np.ndarray, "T unknowns"]
    weights: Float[np.ndarray, " T"]
    z: Float[np.ndarray, "T p"]
    explained: Float[np.ndarray, "T n M"]
    mix: Float[np.ndarray, "T m n"]
    residuals: Float[np.ndarray, "T m"]


def _linearised(focus: Focus, process: SeparableProcess, values: np.ndarray) -> Nodes:
    """Nodes at the `values`, with their log likelihoods for weights."""
    setting, kernel, field = focus.setting, process.kernel, focus.setting.field
    outputs, points = focus.outputs(values), np.eye(len(field.unit))
    plain = setting.exact.evaluate(outputs, values)
    at_best = focus.outputs(focus.best[None])[0], focus.best
    white, log_sd = setting.exact.whitened(points[:, field.rows], *at_best)
    slope = process.transform.slope(outputs[:, np.unique(field.rows, return_index=True)[1]])
    scale = slope * np.exp(log_sd - plain.log_sd)[:, None] * np.sqrt(process.output_variance)
    mix = white.T * scale[:, None]

    z = kernel.whitened(setting.unit(values))
    between = kernel.in_x(field.unit, process.x) * kernel.in_theta(z, process.z)[:, None]
    explained = (between.reshape(-1, len(process.z)) @ process.whitener.T).reshape(between.shape)
    covariance = kernel.diagonal(z)[:, None, None] * kernel.in_x(field.unit, field.unit)
    # A nugget for each point covers what rounding takes from the difference.
    rounding = len(points) * kernel.roughness(z)[:, None, None] * points
    covariance += rounding - explained @ explained.swapaxes(1, 2)
    error = np.nan_to_num(mix @ covariance @ mix.swapaxes(1, 2))
    identity = np.eye(len(field.rows))
    lower = np.linalg.cholesky(error * (1 + 1e-9 * identity) + identity)
    both = np.linalg.solve(lower, np.concatenate([plain.residuals[..., None], mix], axis=2))
    forgiven = ((plain.residuals**2).sum(axis=1) - (both[..., 0] ** 2).sum(axis=1)) / 2
    log_likelihood = plain.log_likelihood + forgiven - np.log(np.einsum("tii->ti", lower)).sum(1)
    weights = np.nan_to_num(log_likelihood, nan=-1e300)
    return Nodes(values, weights, z, explained, both[..., 1:], both[..., 0])


def resampled_nodes(
    focus: Focus,
    process: SeparableProcess,
    pool: Float[np.ndarray, "K unknowns"],
    log_drawn: Float[np.ndarray, " K"],
    power: float,
    rng: np.random.Generator,
) -> Nodes:
    """Nodes in random order, from a `pool` that follows the prior times `exp(log_drawn)`.

    They are spread as the likelihood to the `power` is, and weighted for the posterior itself.
    """
    nodes = _linearised(focus, process, pool)
    shares = softmax(power * nodes.weights - log_drawn).cumsum()
    marks = (np.arange(_NODES) + rng.random()) / _NODES * shares[-1]
    rows, counts = rng.permutation(
        np.unique(shares.searchsorted(marks), return_counts=True), axis=1
    )
    nodes = Nodes(*(part[rows] for part in nodes))
    return nodes._replace(weights=softmax(np.log(counts) + (1 - power) * nodes.weights))


def parameter_gain(
    process: SeparableProcess, points: np.ndarray, nodes: Nodes, unit: Float[np.ndarray, "C D"]
) -> Float[np.ndarray, " C"]:
    """The nats that a run at each row of `unit` should tell about theta."""
    kernel, weights = process.kernel, nodes.weights
    x, z = unit[:, : points.shape[1]], kernel.whitened(unit[:, points.shape[1] :])
    link = kernel.in_x(points, x) * kernel.in_theta(nodes.z, z)[:, None]
    link -= nodes.explained @ process.explained(x, z).T
    white = nodes.mix @ (link / np.sqrt(process.variance(x, z)))
    a = np.minimum(np.einsum("tmc,tmc->tc", white, white), 1 - 1e-12)
    t = np.einsum("tm,tmc->tc", nodes.residuals, white)
    spread = weights @ (1 - a + (t - weights @ t) ** 2)
    return np.nan_to_num((np.log(spread) - weights @ np.log1p(-a)) / 2)
