"""Decide which runs matter to the posterior, fit a process to them, and find its best fits."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxcalib.data import Observations
from jaxcalib.inference.field import FieldMean, FieldPoints, error_factor
from jaxcalib.inference.frozen import Evaluated, FrozenLikelihood
from jaxcalib.inference.local import STARTS, LocalTarget, Optima, bridge, laplace_mixture, search
from jaxcalib.inference.smc import Particles
from jaxcalib.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.local.fit import Fit, Training, fit_separable
from jaxcalib.surrogate.local.process import SeparableProcess

# The core is the runs within so many nats of the best, and no fewer than so many, for each input.
_CORE_NATS, _CORE_RUNS = 30, 5
# A local process is believed up to this multiple of its core's radius.
_REACH = 1.5
# A process holds at most so many runs: the best if it is local, and the most spread if global.
MOST_RUNS = 2048
# So many searches go all the way to their mode. The others stop early, and stay spread on a ridge.
_TIGHT = 4
# The surrogate's covariance is averaged over so many thetas.
_NODES = 16
# The share of SMC's usual moves that gives draws good enough to choose runs by.
ROUGH = 0.03
# The variance at a theta is judged from at most so many field points.
_POINTS = 24


class Sample(NamedTuple):
    """Finished runs on the host: inputs as given and in units of their ranges, and outputs."""

    theta: Float[np.ndarray, "M p"]
    unit: Float[np.ndarray, "M D"]
    y: Float[np.ndarray, "M q"]


class Setting:
    """What is calibrated, in the forms that fits need. The problem's own model is not used."""

    def __init__(self, problem: Problem, data: Observations, domain: Box, parameters: Box) -> None:
        self.exact = FrozenLikelihood.exact(problem, data)
        self.problem, self.data = problem, data
        self.domain, self.parameters = jax.device_get((domain, parameters))
        self.field, prior = FieldPoints.of(data, domain), problem.prior
        self.free = np.array([prior.names.index(name) for name in prior.free])
        self.fixed = np.array([float(prior.fixed.get(name, 0.0)) for name in prior.names])
        self.controls, self.inputs = len(domain), len(domain) + len(self.free)
        self.seen = ~np.isnan(np.asarray(data.y)).reshape(len(data), -1)
        self.measured = np.unique(self.field.rows[self.seen.any(axis=1)])

    @cached_property
    def prior_draws(self) -> Float[np.ndarray, "K unknowns"]:
        """Evenly spread draws of the unknowns."""
        return np.asarray(self.problem.unknowns.spread())

    def scaled(self, x: np.ndarray, theta: np.ndarray) -> Float[np.ndarray, "M D"]:
        """Rows of inputs in units of their ranges."""
        return np.column_stack([self.domain.to_unit(x), self.parameters.to_unit(theta)])

    def sample(self, x: np.ndarray, theta: np.ndarray, y: np.ndarray) -> Sample:
        """Runs in the form that fits take."""
        return Sample(theta, self.scaled(x, theta), y.reshape(len(y), -1))

    def theta(self, values: Float[np.ndarray, "K unknowns"]) -> Float[np.ndarray, "K p"]:
        """What the simulator receives."""
        theta = np.tile(self.fixed, (len(values), 1))
        theta[:, self.free] = values[:, : len(self.free)]
        return theta

    def unit(self, values: Float[np.ndarray, "K unknowns"]) -> Float[np.ndarray, "K p"]:
        """The same, in units of the parameters' ranges."""
        return self.parameters.to_unit(self.theta(values))

    def values(self, theta: np.ndarray, like: np.ndarray) -> Float[np.ndarray, "K unknowns"]:
        """The unknowns at each theta, with the nuisances of `like`."""
        values = np.tile(like, (len(theta), 1))
        values[:, : len(self.free)] = theta[:, self.free]
        return values

    def noise_sd(self, at: Evaluated) -> Float[np.ndarray, " q"]:
        """Each output's least measurement error; infinite if it is never measured."""
        sd = at.sd[0].reshape(self.seen.shape)
        return np.where(self.seen & (sd > 0), sd, np.inf).min(axis=0)


class Focus(NamedTuple):
    """A process, its posterior, and the best fits of that.

    Attributes:
        rows: The runs that the process holds.
        nodes: The scaled thetas over which its covariance is averaged.
    """

    setting: Setting
    fit: Fit
    rows: np.ndarray
    runs: Training
    nodes: Float[np.ndarray, "T p"]
    target: LocalTarget
    optima: Optima

    @property
    def process(self) -> SeparableProcess:
        """The fitted process."""
        return self.fit.process

    @property
    def best(self) -> Float[np.ndarray, " unknowns"]:
        """The values of the highest density that a search found."""
        return self.optima.values[self.optima.log_density.argmax()]

    def holds(self, unit: Float[np.ndarray, "K p"], share: float = 1.0) -> np.ndarray:
        """Whether each scaled theta is within the radius, or that `share` of it."""
        return self.process.kernel.radius(unit) < share * self.target.radius

    def outputs(self, values: Float[np.ndarray, "K unknowns"]) -> Float[np.ndarray, "K m"]:
        """The mean at the data's rows."""
        return self.target.mean(self.setting.unit(values))

    def evaluate(self, values: Float[np.ndarray, "K unknowns"]) -> Evaluated:
        """The likelihood at each row of `values`."""
        return self.target.likelihood.evaluate(self.outputs(values), values)

    def noise_at(self, unit: Float[np.ndarray, "K D"]) -> Float[np.ndarray, "K q"]:
        """The measurement errors at the field point nearest to each run; infinite in its gaps."""
        setting, x = self.setting, unit[:, None, : self.setting.controls]
        sd = self.evaluate(self.best[None]).sd[0].reshape(setting.seen.shape)
        nearest = ((x - setting.field.unit[setting.field.rows]) ** 2).sum(axis=2).argmin(axis=1)
        return np.where(setting.seen, sd, np.inf)[nearest]

    def variances(self, unit: Float[np.ndarray, "K p"]) -> Float[np.ndarray, "points K"]:
        """The process's own variance at some of the field points, for each scaled theta."""
        points, z = self.setting.field.unit, self.process.kernel.whitened(unit)
        some = points[np.linspace(0, len(points) - 1, min(len(points), _POINTS)).astype(int)]
        return np.array([self.process.variance(x[None], z) for x in some])

    def draw(
        self, key: PRNGKeyArray, failures: FailureRegion | None, power: float, effort: float
    ) -> tuple[Particles, np.ndarray]:
        """A population at this `power` of the likelihood, and its values."""
        reference, numbers = laplace_mixture(self.optima, power), np.array([power, effort], float)
        return jax.device_get(bridge(key, self.target, reference, failures, *numbers))

    def frozen_over(self, draws: np.ndarray, inflation: float) -> "Focus":
        """With the covariance averaged over these `draws`, and multiplied by `inflation`."""
        fit = self.fit._replace(process=self.process.inflated(inflation))
        some = draws[np.linspace(0, len(draws) - 1, STARTS).astype(int)]
        starts = np.concatenate([self.optima.values[: STARTS // 2], some[::2]])
        own = self.setting, fit, self.rows, self.runs, self.setting.unit(some)
        return _searched(*own, starts, self.target.radius, len(self.target.mean.z))


def _searched(
    setting: Setting,
    fit: Fit,
    rows: np.ndarray,
    runs: Training,
    nodes: np.ndarray,
    starts: np.ndarray,
    radius: float,
    capacity: int,
) -> Focus:
    """Freeze the covariance at the first of the `starts`, and search from all of them."""
    mean = FieldMean.of(fit.process, setting.field, capacity)
    outputs = mean(setting.unit(starts[:1]))[0]
    factor = error_factor(fit.process, setting.field, nodes, outputs)
    likelihood = setting.exact.with_error(factor, outputs, starts[0])
    target = LocalTarget(likelihood, mean, setting.parameters, np.float64(radius))
    tolerance = np.where(np.arange(STARTS) < _TIGHT, 0.01, starts.shape[1] / 2)
    optima = jax.device_get(search(target, starts, tolerance))
    return Focus(setting, fit, rows, runs, nodes, target, optima)


def misfits(setting: Setting, sample: Sample, like: np.ndarray, focus: Focus | None) -> np.ndarray:
    """Minus the log likelihood at each run's theta, with the nuisances of `like`.

    Without controls it is the run's own. With them a run gives one point, so `focus` predicts.
    """
    values = setting.values(sample.theta, like)
    if setting.controls:
        assert focus is not None
        return -focus.evaluate(values).log_likelihood
    return -setting.exact.evaluate(np.tile(sample.y, len(setting.data)), values).log_likelihood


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
    rows = spread_first(sample.unit, MOST_RUNS)
    spread = min(len(rows), max(3 * setting.inputs, len(rows) // 3))
    unit, y, alike = sample.unit[rows], sample.y[rows], np.zeros(len(rows))
    runs = Training(unit, y, alike, spread, np.arange(spread), noise_sd, setting.controls)
    fit = fit_separable(runs, transforms, previous.fit.positions if previous else {}, capacity)

    draws = setting.values(setting.theta(setting.prior_draws), like)
    scanned = np.concatenate([like[None], draws[: 4 * STARTS - 1]])
    outputs = FieldMean.of(fit.process, setting.field, len(rows))(setting.unit(scanned))
    ranked = scanned[np.argsort(-setting.exact.evaluate(outputs, scanned).log_likelihood)]
    starts = np.concatenate([ranked[: STARTS // 2], draws[-STARTS // 2 :]])
    nodes = setting.unit(draws[:_NODES])
    return _searched(setting, fit, rows, runs, nodes, starts, np.inf, capacity)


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
    rows = np.argsort(misfit, stable=True)[:MOST_RUNS]
    excess = np.minimum(np.nan_to_num(misfit[rows] - misfit[rows[0]]), 1e50)
    core = min(len(rows), max(_CORE_RUNS * inputs + 1, int((excess <= _CORE_NATS * p).sum())))
    remoteness = (excess / max(np.median(excess[:core]), 2 * p)) ** 2
    judged = np.arange(min(core, max(2 * inputs, core // 2)))
    runs = Training(sample.unit[rows], sample.y[rows], remoteness, core, judged, noise_sd, d)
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
    nodes = (0.7 * near + 0.3 * near[::-1] + 0.1 * (np.roll(near, 1, axis=0) - near))[:_NODES]
    return _searched(setting, fit, rows, runs, nodes, starts, radius, capacity)
