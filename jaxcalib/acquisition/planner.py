"""Plan a batch of runs for the local surrogate, which follows the posterior."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jaxcalib._util.keys import numpy_generator
from jaxcalib.acquisition.base import Inputs
from jaxcalib.acquisition.likelihood_error import NODES, LikelihoodError
from jaxcalib.acquisition.parameter_gain import parameter_gain, resampled_nodes
from jaxcalib.acquisition.rules import INFLATION, INFLATION_PERIOD
from jaxcalib.inference.local.fitted import ROUGH, FittedProcess
from jaxcalib.inference.local.setting import Setting
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.local.disagreement import NEAR

# Draws follow the likelihood to this power, so that they also cover where the posterior could be.
_POWER = 0.5
# The candidates (pairs of a draw and a field point), and the field points among them, for speed.
_CANDIDATES, _FIELD_POINTS = 640, 40
# A theta this near a pending or failed run, in the kernel's whitened units, would only repeat it.
_NEAR = 0.05
# One space-filling run in this many stays off the field points, for predictions between them.
_OFF_FIELD_PERIOD = 4
# The most runs that are assigned to field points at once, since that takes cubic time.
_MOST_ASSIGNED = 1024
# After this many runs per input, a surrogate counts as poor if its squared error is above this
# share of the best run's squared residuals: it can then hardly tell a better fit from that run.
_RUNS_BEFORE_POOR, _POOR_SHARE = 5, 0.5
# A poor surrogate gets runs this share of the way from the best run to a draw, to learn the slope.
_SLOPE_STEP = 0.2
# A repeated run also measures the scatter itself, so its gain counts this many times.
_REPEAT_FAVOUR = 1.1


class Planned(NamedTuple):
    """A run to make, and its expected gain in nats; NaN if it is made for another reason."""

    x: np.ndarray
    theta: np.ndarray
    gain: float


class Obstacles(NamedTuple):
    """What a plan avoids.

    Attributes:
        made: The scaled inputs of pending and failed runs, whose outputs count as known.
        failing: The region of parameters in which the simulator fails.
        avoided: The region of controls and parameters together in which it fails.
    """

    made: Float[np.ndarray, "rows D"]
    failing: FailureRegion | None
    avoided: FailureRegion | None


class _Candidates(NamedTuple):
    x: np.ndarray
    theta: np.ndarray
    unit: np.ndarray  # Both side by side, in units of their ranges.


def at_field_points(setting: Setting, x: np.ndarray) -> np.ndarray:
    """Space-filling controls `x`, most of them moved to field points, each used about equally."""
    if not setting.controls:
        return x
    moved, x = np.flatnonzero(np.arange(1, len(x) + 1) % _OFF_FIELD_PERIOD), x.copy()
    for rows in np.array_split(moved, len(moved) // _MOST_ASSIGNED + 1):
        slots = np.tile(setting.measured, int(np.ceil(len(rows) / len(setting.measured))))
        gaps = cdist(setting.domain.to_unit(x[rows]), setting.field.unit[slots], "sqeuclidean")
        x[rows] = setting.field.x[slots[linear_sum_assignment(gaps)[1]]]
    return x


class Planner:
    """Chooses runs among `draws` of the tempered posterior.

    It is a kriging believer: each run that it chooses joins `made`, and then counts as known. For a
    random simulator it may also repeat one of the `finished` runs' inputs.
    """

    def __init__(
        self,
        key: PRNGKeyArray,
        fitted: FittedProcess,
        obstacles: Obstacles,
        finished: Inputs | None = None,
    ) -> None:
        self.finished = finished
        self.fitted, self.setting, self.obstacles = fitted, fitted.setting, obstacles
        self.made, self.rng = obstacles.made, numpy_generator(key)
        particles, draws = fitted.draw(key, obstacles.failing, _POWER, ROUGH)
        self.draws, self.log_evidence = self.rng.permutation(draws), particles.log_evidence
        self.points = self.rng.permutation(self.setting.measured)[:_FIELD_POINTS]

    @cached_property
    def error(self) -> LikelihoodError:
        """The error that the surrogate causes in the log likelihood, over the draws."""
        return LikelihoodError.at(self.fitted, self.draws[:NODES])

    def _candidates(self, values: np.ndarray, least: int = 1) -> _Candidates:
        """The first of the `values` at every field point, without those that are likely to fail."""
        values = values[: max(min(_CANDIDATES // len(self.points), 2 * NODES), least)]
        x = np.tile(self.setting.field.x[self.points], (len(values), 1))
        theta = np.repeat(self.setting.theta(values), len(self.points), axis=0)
        unit, avoided = self.setting.scaled(x, theta), self.obstacles.avoided
        fails = np.zeros(len(x), bool) if avoided is None else avoided.contains(unit)
        kept = ~fails | fails.all()
        return _Candidates(x[kept], theta[kept], unit[kept])

    def _take(self, candidates: _Candidates, row: int, gain: float = np.nan) -> Planned:
        self.made = np.concatenate([self.made, candidates.unit[[row]]])
        return Planned(candidates.x[row], candidates.theta[row], gain)

    def at(self, fitted: FittedProcess, values: np.ndarray, count: int) -> list[Planned]:
        """Runs at the first `count` usable `values`, each at its field point of most variance."""
        d, kernel, failing = self.setting.controls, fitted.process.kernel, self.obstacles.failing
        made = kernel.whitened(self.obstacles.made[:, d:])
        planned: list[Planned] = []
        for row in values[:, None]:
            if len(planned) == count:
                break
            unit = self.setting.unit(row)
            z = kernel.whitened(unit)
            repeats = (np.linalg.norm(made - z, axis=1) < _NEAR).any()
            if not (repeats or (failing is not None and failing.contains(unit)[0])):
                candidates = self._candidates(row)
                variance = fitted.process.variance(candidates.unit[:, :d], z)
                planned.append(self._take(candidates, int(variance.argmax())))
        return planned

    def lowering_divergence(self, count: int) -> list[Planned]:
        """The runs that most lower the divergence from the simulator's own posterior."""
        candidates = self._candidates(self.draws, count)
        favour, runs = np.ones(len(candidates.x)), self.fitted.runs
        if runs.random and self.finished is not None:
            x, theta = (np.asarray(part)[self.fitted.rows[: runs.core]] for part in self.finished)
            both = zip(candidates, (x, theta, runs.unit[: runs.core]), strict=True)
            candidates = _Candidates(*map(np.concatenate, both))
            favour = np.append(favour, np.full(len(x), _REPEAT_FAVOUR))
        rows, gains = self.error.choose(candidates.unit, self.made, count, favour)
        return [self._take(candidates, row, gain) for row, gain in zip(rows, gains, strict=True)]

    def targeted(self, count: int) -> list[Planned]:
        """The usual batch: `lowering_divergence`, after any runs that seek a better fit.

        Without controls, the predicted best fit is run while it promises a nat per parameter. While
        the surrogate is poor, runs beside the best run show its slope, as finite differences would.
        """
        fitted, setting, planned = self.fitted, self.setting, []
        if not (setting.controls or fitted.runs.random) and count > 0:
            predicted = fitted.outputs(fitted.best[None])[0]
            best_run = np.tile(fitted.runs.y[0], len(setting.data))
            fits = setting.exact.evaluate(np.array([predicted, best_run]), fitted.best)
            if fits.log_likelihood[0] > fits.log_likelihood[1] + len(setting.free):
                planned = self.at(fitted, fitted.best[None], 1)
            squared_error = fitted.target.likelihood.variances.sum()
            poor = squared_error > _POOR_SHARE * (fits.residuals[1] ** 2).sum()
            if poor and len(fitted.rows) > _RUNS_BEFORE_POOR * setting.inputs:
                centre = setting.values(fitted.best_run[None], fitted.best)
                beside = centre + _SLOPE_STEP * (self.draws - centre)
                planned += self.at(fitted, beside, count - len(planned))
        return planned + self.lowering_divergence(count - len(planned))

    def beside_best(self) -> list[Planned]:
        """A run so near the best that the change between them tests their Jacobians."""
        setting, best = self.setting, self.fitted.runs.unit[0]
        step = setting.unit(self.draws[:1])[0] - best[setting.controls :]
        step *= min(_SLOPE_STEP, 0.8 * NEAR / np.sqrt((step**2).mean()))
        assert self.finished is not None
        x = self.finished[0][self.fitted.rows[0]]
        theta = setting.parameters.from_unit(best[setting.controls :] + step)
        return [Planned(x, setting.theta(theta[None, setting.free])[0], np.nan)]

    def informative(self, count: int) -> list[Planned]:
        """The runs that tell most about theta, for use while `runs_are_sparse`."""
        fitted, setting, planned = self.fitted, self.setting, []
        # Half of the pool is from the prior, where the frozen covariance may have hidden a mode.
        from_prior = self.rng.permutation(setting.prior_draws)[: len(self.draws)]
        pool = np.concatenate([self.draws, from_prior])
        unit = setting.unit(pool)
        log_ratio = _POWER * fitted.evaluate(pool).log_likelihood - self.log_evidence
        log_drawn = np.logaddexp(np.where(fitted.holds(unit), log_ratio, -np.inf), 0.0)
        if self.obstacles.failing is not None:
            log_drawn[self.obstacles.failing.contains(unit)] = np.inf  # This gives a weight of 0.
        for _ in range(count):
            process = fitted.process.kriging_believer(self.made)
            process = process.inflated(INFLATION if len(process.z) % INFLATION_PERIOD == 0 else 1.0)
            nodes = resampled_nodes(fitted, process, pool, log_drawn, _POWER, self.rng)
            candidates = self._candidates(nodes.values)
            gains = parameter_gain(process, setting.field.unit, nodes, candidates.unit)
            planned.append(self._take(candidates, int(gains.argmax()), gains.max()))
        return planned
