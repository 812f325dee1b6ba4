"""Plan a batch of runs for a process that follows the posterior."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jaxcalib._util.keys import numpy_generator
from jaxcalib.acquisition.likelihood_error import NODES, LikelihoodError
from jaxcalib.acquisition.parameter_gain import parameter_gain, resampled_nodes
from jaxcalib.inference.local.focus import ROUGH, Focus
from jaxcalib.inference.local.setting import Setting
from jaxcalib.surrogate.failures import FailureRegion

# Runs are chosen over the likelihood to this power, which also covers where the posterior could be.
_POWER = 0.5
# With controls, a run is chosen among about so many pairs of a draw and a field point, and among at
# most so many field points.
_CANDIDATES, _POINTS = 640, 40
# A place is not run if a pending or failed run is this near, in units of the core's spread.
_NEAR = 0.05
# One space-filling run in so many stays off the field points, for predictions between them.
_OFF_FIELD = 4
# At most so many are assigned to field points at once, since that takes time of their cube.
_ASSIGNED = 1024
# After so many runs for each input, a process is poor if its squared error is above this share of
# the best run's squared residuals. Runs then go this share of the way from that run to a draw.
_PATIENCE, _POOR, _BESIDE = 5, 0.5, 0.2
# Against locking onto a wrong mode, one sparse run in so many is chosen with the surrogate's
# variance multiplied by this.
_CAUTIOUS_EVERY, _CAUTION = 5, 16.0


class Planned(NamedTuple):
    """A run to make, and the nats that it should gain; NaN if it is made for another reason."""

    x: np.ndarray
    theta: np.ndarray
    gain: float


class Obstacles(NamedTuple):
    """What a plan steers around.

    Attributes:
        made: The scaled inputs of pending and failed runs, which count as known.
        failing: The parameters at which the simulator fails.
        avoided: The same among all inputs, controls included.
    """

    made: Float[np.ndarray, "rows D"]
    failing: FailureRegion | None
    avoided: FailureRegion | None


def at_field_points(setting: Setting, x: np.ndarray) -> np.ndarray:
    """Space-filling controls `x`, most of them moved to field points, each used about equally."""
    if not setting.controls:
        return x
    moved, x = np.flatnonzero(np.arange(1, len(x) + 1) % _OFF_FIELD), x.copy()
    for some in np.array_split(moved, len(moved) // _ASSIGNED + 1):
        offered = np.tile(setting.measured, -(-len(some) // len(setting.measured)))
        gaps = cdist(setting.domain.to_unit(x[some]), setting.field.unit[offered], "sqeuclidean")
        x[some] = setting.field.x[offered[linear_sum_assignment(gaps)[1]]]
    return x


class Planner:
    """Chooses runs from draws of a widened posterior. Each run that it chooses counts as known."""

    def __init__(self, key: PRNGKeyArray, focus: Focus, obstacles: Obstacles) -> None:
        self.focus, self.setting, self.obstacles = focus, focus.setting, obstacles
        self.made, self.rng = obstacles.made, numpy_generator(key)
        particles, draws = focus.draw(key, obstacles.failing, _POWER, ROUGH)
        self.draws, self.log_evidence = self.rng.permutation(draws), particles.log_evidence
        self.points = self.rng.permutation(self.setting.measured)[:_POINTS]

    @cached_property
    def error(self) -> LikelihoodError:
        """The surrogate's error over the draws."""
        return LikelihoodError.at(self.focus, self.draws[:NODES])

    def _grid(self, values: np.ndarray, least: int = 1) -> tuple[np.ndarray, ...]:
        """Some of the thetas at each point: `x`, `theta` and both scaled, less what should fail."""
        values = values[: max(min(_CANDIDATES // len(self.points), 2 * NODES), least)]
        x = np.tile(self.setting.field.x[self.points], (len(values), 1))
        theta = np.repeat(self.setting.theta(values), len(self.points), axis=0)
        unit, avoided = self.setting.scaled(x, theta), self.obstacles.avoided
        fails = np.zeros(len(x), bool) if avoided is None else avoided.contains(unit)
        kept = ~fails | fails.all()
        return x[kept], theta[kept], unit[kept]

    def _take(self, grid: tuple[np.ndarray, ...], row: int, gain: float = np.nan) -> Planned:
        self.made = np.concatenate([self.made, grid[2][[row]]])
        return Planned(grid[0][row], grid[1][row], gain)

    def at(self, focus: Focus, values: np.ndarray, count: int) -> list[Planned]:
        """Runs at the first `count` usable rows of `values`, each where `focus` is least sure."""
        d, kernel, failing = self.setting.controls, focus.process.kernel, self.obstacles.failing
        planned: list[Planned] = []
        for own in values:
            if len(planned) == count:
                break
            grid, unit = self._grid(own[None]), self.setting.unit(own[None])
            z, made = kernel.whitened(unit), kernel.whitened(self.obstacles.made[:, d:])
            taken = (np.linalg.norm(made - z, axis=1) < _NEAR).any()
            if not (taken or (failing is not None and failing.contains(unit)[0])):
                planned.append(self._take(grid, focus.process.variance(grid[2][:, :d], z).argmax()))
        return planned

    def sharpening(self, count: int) -> list[Planned]:
        """The runs that lower the divergence from the simulator's own posterior most."""
        grid = self._grid(self.draws, count)
        rows, gains = self.error.choose(grid[2], self.made, count)
        return [self._take(grid, *choice) for choice in zip(rows, gains, strict=True)]

    def targeted(self, count: int) -> list[Planned]:
        """The predicted best fit, while it promises a nat for each parameter; then `sharpening`.

        While the process is too poor to improve on the best run, some runs go beside that one. They
        show the slope there, as finite differences would.
        """
        focus, setting, planned = self.focus, self.setting, []
        if not setting.controls and count > 0:
            best_run = np.tile(focus.runs.y[0], len(setting.data))
            outputs = np.array([focus.outputs(focus.best[None])[0], best_run])
            found = setting.exact.evaluate(outputs, focus.best)
            if found.log_likelihood[0] > found.log_likelihood[1] + len(setting.free):
                planned = self.at(focus, focus.best[None], 1)
            error, squares = (
                focus.target.likelihood.variances.sum(),
                (found.residuals[1] ** 2).sum(),
            )
            if error > _POOR * squares and len(focus.rows) > _PATIENCE * setting.inputs:
                best = setting.values(focus.best_run[None], focus.best)
                planned += self.at(
                    focus, best + _BESIDE * (self.draws - best), count - len(planned)
                )
        return planned + self.sharpening(count - len(planned))

    def informative(self, count: int) -> list[Planned]:
        """The runs that tell most about theta, while `runs_are_sparse`."""
        focus, setting, planned = self.focus, self.setting, []
        # Half of the pool is from the prior, where the frozen covariance may have hidden a mode.
        pool = np.concatenate(
            [self.draws, self.rng.permutation(setting.prior_draws)[: len(self.draws)]]
        )
        ratio = _POWER * focus.evaluate(pool).log_likelihood - self.log_evidence
        log_drawn = np.logaddexp(np.where(focus.holds(setting.unit(pool)), ratio, -np.inf), 0.0)
        if self.obstacles.failing is not None:
            log_drawn[self.obstacles.failing.contains(setting.unit(pool))] = np.inf
        for _ in range(count):
            process = focus.process.kriging_believer(self.made)
            process = process.inflated(1.0 if len(process.z) % _CAUTIOUS_EVERY else _CAUTION)
            nodes = resampled_nodes(focus, process, pool, log_drawn, _POWER, self.rng)
            grid = self._grid(nodes.values)
            gains = parameter_gain(process, setting.field.unit, nodes, grid[2])
            planned.append(self._take(grid, int(gains.argmax()), gains.max()))
        return planned
