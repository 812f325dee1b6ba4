"""Fit a global process to all the runs, and a local one to those near the posterior."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.field import FieldMean
from jaxcalib.inference.local.fitted import FittedProcess, with_posterior
from jaxcalib.inference.local.sampler import STARTS
from jaxcalib.inference.local.setting import HostRuns, Setting
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.local.fit import WeightedRuns, fit_separable
from jaxcalib.surrogate.local.frame import PosteriorShape
from jaxcalib.surrogate.local.transform import TRANSFORMS

# The core runs, which get full weight, are those within this many nats a parameter of the best
# run, and at least this many runs an input.
_CORE_NATS, _CORE_RUNS = 30, 5
# Among many parameters a fit is nearly linear, and fewer runs an input fix it.
_CORE_RUNS_AMONG_MANY = 2
# For a random simulator they are at least this share of all the runs.
_RANDOM_CORE_SHARE = 0.7
# A local process is used up to this multiple of its core's radius.
_RADIUS_FACTOR = 1.5
# Few runs may lie close together. That radius is then at least this far beyond a typical draw's.
_TAIL = 2.0
# With many slopes a run is dear to hold, and a global process holds one in this many.
_GLOBAL_SHARE = 3
# The surrogate's covariance is averaged over this many thetas.
_NODES = 16
# A first fit alternates between weighting the runs and fitting them, at most this many times. It
# stops once the core, and the log of the noise's scale, change by less than the second number.
_TURNS, _SETTLED = 8, 0.1


def misfits(
    setting: Setting, sample: HostRuns, like: np.ndarray, fitted: FittedProcess
) -> np.ndarray:
    """Minus the log likelihood at each run's theta, with the nuisances of `like`.

    Without controls it comes from the run's outputs. With them a run gives only one field point, so
    it comes from the `fitted` process; as it does for a random run, which may fit well by luck.
    """
    values = setting.values(sample.theta, like)
    if setting.controls or sample.random:
        return fitted.target.likelihood.misfits(lambda rows: fitted.outputs(values[rows]), values)
    return setting.exact.misfits(lambda rows: np.tile(sample.y[rows], len(setting.data)), values)


def _held(sample: HostRuns, ranked: np.ndarray, most: int) -> np.ndarray:
    """The first of the `ranked` rows, in that order. Runs with a Jacobian have the first claim."""
    if sample.slopes is None:
        return ranked[:most]
    lacking = ~np.isfinite(sample.slopes[ranked]).all(axis=(1, 2))
    return ranked[np.sort(np.argsort(lacking, stable=True)[:most])]


def _with_slopes(
    setting: Setting,
    runs: WeightedRuns,
    sample: HostRuns,
    rows: np.ndarray,
    previous: FittedProcess | None,
    power: float,
) -> WeightedRuns:
    """The `runs` with any slopes, and the `previous` posterior's shape if they need it."""
    if sample.slopes is None and not setting.many:
        return runs
    shape = PosteriorShape(previous.precision() if previous else setting.prior_precision, power)
    return runs._replace(slopes=None if sample.slopes is None else sample.slopes[rows], shape=shape)


def fit_globally(
    setting: Setting,
    sample: HostRuns,
    like: np.ndarray,
    noise_sd: np.ndarray,
    transforms: Iterable[str],
    previous: FittedProcess | None,
    local: FittedProcess | None,
    capacity: int,
) -> FittedProcess:
    """A process for the whole prior. Its scales and error bars come from the most spread runs."""
    most = setting.most_runs // (_GLOBAL_SHARE if setting.jacobians and setting.many else 1)
    rows = _held(sample, spread_first(sample.unit, setting.most_runs), most)
    spread = min(len(rows), max(3 * setting.inputs, len(rows) // 3))
    unit, y, alike = sample.unit[rows], sample.y[rows], np.zeros(len(rows))
    runs = WeightedRuns(unit, y, alike, spread, np.arange(spread), noise_sd, setting.controls)
    runs = _with_slopes(setting, runs, sample, rows, local, 0.0)
    if sample.random:
        runs, transforms = runs._replace(random=True, judged=np.arange(len(rows))), ("none",)
    fit = fit_separable(runs, transforms, previous.fit.positions if previous else {}, capacity)

    draws = setting.values(setting.theta(setting.prior_draws), like)
    scanned = np.concatenate([like[None], draws[: 4 * STARTS - 1]])
    outputs = FieldMean.of(fit.process, setting.field, len(rows))(setting.unit(scanned))
    ranked = scanned[np.argsort(-setting.exact.evaluate(outputs, scanned).log_likelihood)]
    starts = np.concatenate([ranked[: STARTS // 2], draws[-STARTS // 2 :]])
    nodes = setting.unit(draws[:_NODES])
    return with_posterior(setting, fit, rows, runs, nodes, starts, np.inf, capacity)


def core_size(setting: Setting, near: int, runs: int) -> int:
    """How many of the `runs` form the core, if this many are `near` the best in their fit."""
    each = _CORE_RUNS_AMONG_MANY if setting.many and not setting.jacobians else _CORE_RUNS
    return min(runs, max(each * setting.inputs + 1, near))


def judged_runs(setting: Setting, core: int) -> np.ndarray:
    """The better part of the core, whose leave-one-out errors show how good a process is."""
    return np.arange(min(core, max(2 * setting.inputs, core // 2)))


def fit_locally(
    setting: Setting,
    sample: HostRuns,
    misfit: Float[np.ndarray, " M"],
    like: np.ndarray,
    noise_sd: np.ndarray,
    transforms: Iterable[str],
    previous: FittedProcess,
    capacity: int,
) -> FittedProcess:
    """A process for the region of low `misfit`. A run's weight falls as its misfit rises."""
    d, p = setting.controls, len(setting.free)
    rows = _held(sample, np.argsort(misfit, stable=True), setting.most_runs)
    excess = np.minimum(np.nan_to_num(misfit[rows] - misfit[rows[0]]), 1e50)
    core = core_size(setting, int((excess <= _CORE_NATS * p).sum()), len(rows))
    # A random simulator's mean is found by averaging, which takes many runs.
    core = max(core, int(_RANDOM_CORE_SHARE * len(rows) * sample.random))
    typical = max(np.median(excess[:core]), 2 * p)
    remoteness = (excess / typical) ** 2
    judged = judged_runs(setting, core)
    runs = WeightedRuns(sample.unit[rows], sample.y[rows], remoteness, core, judged, noise_sd, d)
    runs = _with_slopes(setting, runs, sample, rows, previous, p / typical)
    if sample.random:
        # The mean of transformed runs would not be the transform of their mean.
        runs, transforms = runs._replace(random=True, judged=np.arange(core)), ("none",)
    fit = fit_separable(runs, transforms, previous.fit.positions, capacity)

    kernel, theta, near = fit.process.kernel, runs.unit[:core, d:], runs.unit[judged, d:]
    spread = spread_first((theta - theta[0]) @ kernel.whitener, STARTS // 2)
    picked = np.concatenate(
        [np.resize(np.arange(core), STARTS // 2), np.resize(spread, STARTS // 2)]
    )
    starts = setting.values(sample.theta[rows[picked]], like)
    radius = _RADIUS_FACTOR * kernel.radius(theta).max(initial=(p**0.5 + _TAIL) * bool(runs.shape))
    if kernel.radius(setting.unit(like[None]))[0] < radius:
        starts[1] = like
    # Until there are draws, points between the best runs stand for the posterior.
    nodes = (0.6 * near + 0.3 * near[::-1] + 0.1 * np.roll(near, 1, axis=0))[:_NODES]
    return with_posterior(setting, fit, rows, runs, nodes, starts, radius, capacity)


class Fits(NamedTuple):
    """A process over the `whole` prior, a `local` one, and how often they were refitted."""

    whole: FittedProcess
    local: FittedProcess
    refits: int


def _transforms_to_try(fitted: FittedProcess, turn: int | None) -> tuple[str, ...]:
    """The output transforms to compare: the one in use, and the `turn`-th of the others."""
    others = [name for name in TRANSFORMS if name != fitted.fit.transform]
    return (fitted.fit.transform,) + (() if turn is None else (others[turn % len(others)],))


def _refit_locally(
    sample: HostRuns,
    whole: FittedProcess,
    local: FittedProcess,
    transforms: tuple[str, ...],
    capacity: int,
) -> FittedProcess:
    setting, like = local.setting, local.best
    misfit = misfits(setting, sample, like, local)
    if (setting.controls or sample.random) and local is not whole:
        # Far from its core the local process may have missed a good fit.
        beyond = ~local.holds(sample.unit[:, setting.controls :])
        values = setting.values(sample.theta, like)
        elsewhere = setting.exact.misfits(lambda rows: whole.outputs(values[rows]), values)
        misfit = np.where(beyond, elsewhere, np.minimum(misfit, elsewhere))
    noise_sd = setting.noise_sd(local.evaluate(like[None]))
    return fit_locally(setting, sample, misfit, like, noise_sd, transforms, local, capacity)


def from_scratch(setting: Setting, sample: HostRuns, capacity: int) -> Fits:
    """Fits to runs in any order, with nothing known of where the posterior lies."""
    like = np.median(setting.prior_draws, axis=0)
    typical = np.tile(np.median(sample.y, axis=0), len(setting.data))
    noise_sd = setting.noise_sd(setting.exact.evaluate(typical[None], like))
    local = whole = fit_globally(setting, sample, like, noise_sd, TRANSFORMS, None, None, capacity)
    for _ in range(_TURNS):
        before, local = local, _refit_locally(sample, whole, local, TRANSFORMS, capacity)
        old, new = (set(each.rows[: each.runs.core].tolist()) for each in (before, local))
        change = local.target.likelihood.log_sd - before.target.likelihood.log_sd
        settled = len(old ^ new) <= _SETTLED * len(new) and abs(change) < _SETTLED
        if len(new) == len(sample.y) or (settled and before is not whole):
            break
    return Fits(whole, local, 0)


def refitted(
    fits: Fits, sample: HostRuns, capacity: int, globally: bool, final: bool = False
) -> Fits:
    """The `fits` with new runs; the global process only if `globally`.

    Each process tries another transform every other time, and all of them if the fit is `final`.
    """
    whole, local, refits = fits
    turn = None if refits % 2 else refits // 2
    if globally:
        setting, transforms = (
            local.setting,
            TRANSFORMS if final else _transforms_to_try(whole, turn),
        )
        known = local.best, local.runs.noise_sd
        whole = fit_globally(setting, sample, *known, transforms, whole, local, capacity)
    transforms = TRANSFORMS if final else _transforms_to_try(local, turn)
    return Fits(whole, _refit_locally(sample, whole, local, transforms, capacity), refits + 1)
