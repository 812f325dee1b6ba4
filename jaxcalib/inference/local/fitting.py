"""Decide which runs matter, to the whole prior or to the posterior, and fit a process to them."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.field import FieldMean
from jaxcalib.inference.local.focus import Focus, searched
from jaxcalib.inference.local.sampler import STARTS
from jaxcalib.inference.local.setting import Sample, Setting
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.local.fit import WeightedRuns, fit_separable

# The core is the runs within so many nats of the best, and no fewer than so many, for each input.
_CORE_NATS, _CORE_RUNS = 30, 5
# A local process is believed up to this multiple of its core's radius.
_REACH = 1.5
# The surrogate's covariance is averaged over so many thetas.
_NODES = 16


def misfits(setting: Setting, sample: Sample, like: np.ndarray, focus: Focus) -> np.ndarray:
    """Minus the log likelihood at each run's theta, with the nuisances of `like`.

    Without controls it is the run's own. With them a run gives one point, so `focus` predicts.
    """
    values = setting.values(sample.theta, like)
    if setting.controls:
        return focus.target.likelihood.misfits(lambda rows: focus.outputs(values[rows]), values)
    return setting.exact.misfits(lambda rows: np.tile(sample.y[rows], len(setting.data)), values)


def fit_globally(
    setting: Setting,
    sample: Sample,
    like: np.ndarray,
    noise_sd: np.ndarray,
    transforms: Iterable[str],
    previous: Focus | None,
    capacity: int,
) -> Focus:
    """A process for the whole prior. Its scales and error bars come from the most spread runs."""
    rows = spread_first(sample.unit, setting.most_runs)
    spread = min(len(rows), max(3 * setting.inputs, len(rows) // 3))
    unit, y, alike = sample.unit[rows], sample.y[rows], np.zeros(len(rows))
    runs = WeightedRuns(unit, y, alike, spread, np.arange(spread), noise_sd, setting.controls)
    fit = fit_separable(runs, transforms, previous.fit.positions if previous else {}, capacity)

    draws = setting.values(setting.theta(setting.prior_draws), like)
    scanned = np.concatenate([like[None], draws[: 4 * STARTS - 1]])
    outputs = FieldMean.of(fit.process, setting.field, len(rows))(setting.unit(scanned))
    ranked = scanned[np.argsort(-setting.exact.evaluate(outputs, scanned).log_likelihood)]
    starts = np.concatenate([ranked[: STARTS // 2], draws[-STARTS // 2 :]])
    nodes = setting.unit(draws[:_NODES])
    return searched(setting, fit, rows, runs, nodes, starts, np.inf, capacity)


def fit_locally(
    setting: Setting,
    sample: Sample,
    misfit: Float[np.ndarray, " M"],
    like: np.ndarray,
    noise_sd: np.ndarray,
    transforms: Iterable[str],
    previous: Focus,
    capacity: int,
) -> Focus:
    """A process for where the `misfit` is low. The other runs count less, the higher theirs is."""
    d, p, inputs = setting.controls, len(setting.free), setting.inputs
    rows = np.argsort(misfit, stable=True)[: setting.most_runs]
    excess = np.minimum(np.nan_to_num(misfit[rows] - misfit[rows[0]]), 1e50)
    core = min(len(rows), max(_CORE_RUNS * inputs + 1, int((excess <= _CORE_NATS * p).sum())))
    remoteness = (excess / max(np.median(excess[:core]), 2 * p)) ** 2
    judged = np.arange(min(core, max(2 * inputs, core // 2)))
    runs = WeightedRuns(sample.unit[rows], sample.y[rows], remoteness, core, judged, noise_sd, d)
    fit = fit_separable(runs, transforms, previous.fit.positions, capacity)

    kernel, theta, near = fit.process.kernel, runs.unit[:core, d:], runs.unit[judged, d:]
    spread = spread_first((theta - theta[0]) @ kernel.whitener, STARTS // 2)
    picked = np.concatenate(
        [np.resize(np.arange(core), STARTS // 2), np.resize(spread, STARTS // 2)]
    )
    starts = setting.values(sample.theta[rows[picked]], like)
    radius = _REACH * kernel.radius(theta).max()
    if kernel.radius(setting.unit(like[None]))[0] < radius:
        starts[1] = like
    # Until there are draws, points between the best runs stand for the posterior.
    nodes = (0.6 * near + 0.3 * near[::-1] + 0.1 * np.roll(near, 1, axis=0))[:_NODES]
    return searched(setting, fit, rows, runs, nodes, starts, radius, capacity)
