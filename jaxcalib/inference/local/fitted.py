"""A fitted process together with the posterior that it gives."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxcalib.inference.diagnostics import thinned
from jaxcalib.inference.frozen import LikelihoodTerms
from jaxcalib.inference.local.field import FieldMean, error_factor
from jaxcalib.inference.local.hamiltonian import hamiltonian_draws
from jaxcalib.inference.local.sampler import (
    STARTS,
    LocalTarget,
    Optima,
    bridge,
    laplace_mixture,
    search,
)
from jaxcalib.inference.local.setting import Setting
from jaxcalib.inference.smc import Particles
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.local.fit import Fit, WeightedRuns
from jaxcalib.surrogate.local.process import SeparableProcess

# This many searches converge to their mode. The others stop early, and stay spread on a ridge.
_TIGHT = 4
# The share of SMC's usual moves that gives draws good enough to choose runs by.
ROUGH = 0.03
# The variance at a theta is judged from at most this many field points.
_POINTS = 24
# The information is averaged over the optima of these ranks, by differences over this share of
# each range.
_SOME, _DIFFERENCE = slice(0, STARTS // 2, 4), 1e-5


class FittedProcess(NamedTuple):
    """A process, the posterior that it gives (`target`), and that posterior's modes (`optima`).

    Attributes:
        rows: The runs that the process holds.
        nodes: The scaled thetas over which its covariance is averaged.
    """

    setting: Setting
    fit: Fit
    rows: np.ndarray
    runs: WeightedRuns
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

    @property
    def best_run(self) -> Float[np.ndarray, " p"]:
        """The theta of the run with the least misfit."""
        return self.setting.parameters.from_unit(self.runs.unit[0, self.setting.controls :])

    def holds(self, unit: Float[np.ndarray, "K p"], share: float = 1.0) -> np.ndarray:
        """Whether each scaled theta is within the radius, or that `share` of it."""
        return self.process.kernel.radius(unit) < share * self.target.radius

    def outputs(self, values: Float[np.ndarray, "K unknowns"]) -> Float[np.ndarray, "K m"]:
        """The mean at the data's rows."""
        return self.target.mean(self.setting.unit(values))

    def evaluate(self, values: Float[np.ndarray, "K unknowns"]) -> LikelihoodTerms:
        """The likelihood at each row of `values`."""
        return self.target.likelihood.evaluate(self.outputs(values), values)

    def precision(self) -> Float[np.ndarray, "p p"]:
        """Roughly that of the scaled parameters: the prior's, plus the data's at some optima."""
        total, some = self.setting.prior_precision, np.argsort(-self.optima.log_density)[_SOME]
        steps = _DIFFERENCE * np.vstack([0 * total[0], np.sign(total)])
        for values in self.optima.values[some]:
            outputs = self.target.mean(self.setting.unit(values[None]) + steps)
            white = self.setting.exact.evaluate(outputs, values).residuals
            slopes = np.nan_to_num((white[1:] - white[0]) / _DIFFERENCE, posinf=0.0, neginf=0.0)
            total = total + slopes @ slopes.T / len(some)
        return total

    def noise_at(self, unit: Float[np.ndarray, "K D"]) -> Float[np.ndarray, "K q"]:
        """The measurement errors at the field point nearest to each run; infinite in its gaps."""
        setting, x = self.setting, unit[:, None, : self.setting.controls]
        sd = self.evaluate(self.best[None]).sd[0].reshape(setting.seen.shape)
        nearest = ((x - setting.field.unit[setting.field.rows]) ** 2).sum(axis=2).argmin(axis=1)
        return np.where(setting.seen, sd, np.inf)[nearest]

    def variances(self, unit: Float[np.ndarray, "K p"]) -> Float[np.ndarray, "points K"]:
        """The process's variance at some of the field points, for each scaled theta."""
        points, z = self.setting.field.unit, self.process.kernel.whitened(unit)
        some = thinned(points, min(len(points), _POINTS))
        return np.array([self.process.variance(x[None], z) for x in some])

    def draw(
        self, key: PRNGKeyArray, failures: FailureRegion | None, power: float, effort: float
    ) -> tuple[Particles, np.ndarray]:
        """A population at this `power` of the likelihood, and its values."""
        if self.setting.many:
            return hamiltonian_draws(key, self.target, self.optima, failures, power, effort)
        reference, numbers = laplace_mixture(self.optima, power), np.array([power, effort], float)
        return jax.device_get(bridge(key, self.target, reference, failures, *numbers))

    def frozen_over(self, draws: np.ndarray, inflation: float) -> "FittedProcess":
        """With the covariance averaged over these `draws`, and multiplied by `inflation`."""
        fit = self.fit._replace(process=self.process.inflated(inflation))
        some = thinned(draws, STARTS)
        starts = np.concatenate([self.optima.values[: STARTS // 2], some[::2]])
        nodes, radius, capacity = (
            self.setting.unit(some),
            self.target.radius,
            len(self.target.mean.z),
        )
        return with_posterior(
            self.setting, fit, self.rows, self.runs, nodes, starts, radius, capacity
        )

    def unpooled(self) -> "FittedProcess":
        """The same with replicates not pooled, so that each observation has a residual."""
        setting, columns = self.setting.unpooled()
        if setting is self.setting:
            return self
        mean = self.target.mean._replace(columns=columns)
        target = _target(setting, self.process, mean, self.nodes, self.best, self.target.radius)
        return self._replace(setting=setting, target=target)


def _target(
    setting: Setting,
    process: SeparableProcess,
    mean: FieldMean,
    nodes: np.ndarray,
    values: np.ndarray,
    radius: float,
) -> LocalTarget:
    """The posterior with the covariance averaged over the `nodes`, and linearised at `values`."""
    outputs = mean(setting.unit(values[None]))[0]
    factor = error_factor(process, setting.bins, nodes, outputs)
    likelihood = setting.exact.with_error(factor, outputs, values)
    return LocalTarget(likelihood, mean, setting.parameters, np.float64(radius))


def with_posterior(
    setting: Setting,
    fit: Fit,
    rows: np.ndarray,
    runs: WeightedRuns,
    nodes: np.ndarray,
    starts: np.ndarray,
    radius: float,
    capacity: int,
) -> FittedProcess:
    """Freeze the covariance at the first of the `starts`, and search from all of them."""
    mean = FieldMean.of(fit.process, setting.field, capacity)
    target = _target(setting, fit.process, mean, nodes, starts[0], radius)
    tolerance = np.where(np.arange(STARTS) < _TIGHT, 0.01, starts.shape[1] / 2)
    optima = jax.device_get(search(target, starts, tolerance))
    return FittedProcess(setting, fit, rows, runs, nodes, target, optima)
