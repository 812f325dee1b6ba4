"""Plan a batch of runs for a process that follows the posterior."""

from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jaxcalib.acquisition.likelihood_error import NODES, LikelihoodError
from jaxcalib.inference.focus import Focus, Setting
from jaxcalib.surrogate.failures import FailureRegion

# With controls, a run is chosen among about so many pairs of a draw and a field point, and among at
# most so many field points.
_CANDIDATES, _POINTS = 640, 40
# The predicted best fit is run unless a pending run is this near, in units of the core's spread.
_NEAR = 0.05

# One space-filling run in so many stays off the field points, for predictions between them.
_OFF_FIELD = 4

Planned = list[tuple[np.ndarray, np.ndarray, float]]


def at_field_points(setting: Setting, x: np.ndarray) -> np.ndarray:
    """Space-filling controls `x`, most of them moved to field points, each used about equally."""
    moved = np.flatnonzero(np.arange(len(x)) % _OFF_FIELD != _OFF_FIELD - 1)
    if not setting.controls:
        return x
    offered = np.tile(setting.measured, -(-len(moved) // len(setting.measured)))
    gaps = cdist(setting.domain.to_unit(x[moved]), setting.field.unit[offered], "sqeuclidean")
    x = x.copy()
    x[moved] = setting.field.x[offered[linear_sum_assignment(gaps)[1]]]
    return x


class Planner:
    """Chooses runs, each as `(x, theta, gain)`, from `draws` of the posterior in random order.

    Runs at the scaled inputs `made` count as known, and later choices join them. The region
    `avoided` is left alone.
    """

    def __init__(
        self,
        focus: Focus,
        draws: Float[np.ndarray, "K unknowns"],
        made: Float[np.ndarray, "rows D"],
        avoided: FailureRegion | None,
        rng: np.random.Generator,
    ) -> None:
        self.focus, self.draws, self.made, self.avoided, self.rng = focus, draws, made, avoided, rng
        self.setting, self.points = focus.setting, rng.permutation(focus.setting.measured)[:_POINTS]

    @cached_property
    def error(self) -> LikelihoodError:
        """The surrogate's error over the draws."""
        return LikelihoodError.at(self.focus, self.draws[:NODES])

    def _grid(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each theta at each point: `x`, `theta` and both scaled, less the rows that should fail."""
        x = np.tile(self.setting.field.x[self.points], (len(values), 1))
        theta = np.repeat(self.setting.theta(values), len(self.points), axis=0)
        unit = self.setting.scaled(x, theta)
        kept = np.ones(len(x), bool) if self.avoided is None else ~self.avoided.contains(unit)
        return x[kept], theta[kept], unit[kept]

    def at(self, focus: Focus, values: np.ndarray, count: int) -> Planned:
        """Runs at the first `count` usable rows of `values`, each where `focus` is least sure."""
        planned: Planned = []
        d, kernel = self.setting.controls, focus.process.kernel
        for own in values:
            if len(planned) == count:
                break
            x, theta, unit = self._grid(own[None])
            z, made = kernel.whitened(unit[:, d:]), kernel.whitened(self.made[:, d:])
            if len(x) and not (np.linalg.norm(made - z[0], axis=1) < _NEAR).any():
                row = focus.process.variance(unit[:, :d], z).argmax()
                planned.append((x[row], theta[row], np.nan))
                self.made = np.concatenate([self.made, unit[[row]]])
        return planned

    def sharpening(self, count: int) -> Planned:
        """The runs that lower the divergence from the simulator's own posterior most."""
        thetas = max(min(_CANDIDATES // len(self.points), 2 * NODES), count)
        (x, theta, unit), d = self._grid(self.draws[:thetas]), self.setting.controls
        pairs = (np.split(rows, [d], axis=1) for rows in (unit, self.made))
        rows, gains = self.error.choose(*pairs, count)  # type: ignore[arg-type]
        self.made = np.concatenate([self.made, unit[rows]])
        return list(zip(x[rows], theta[rows], gains, strict=True))

    def targeted(self, count: int) -> Planned:
        """The predicted best fit, while that promises a nat for each parameter; then `sharpening`."""
        focus, setting, planned = self.focus, self.setting, []
        if not setting.controls and count > 0:
            outputs = [
                focus.outputs(focus.best[None])[0],
                np.tile(focus.runs.y[0], len(setting.data)),
            ]
            predicted, run = setting.exact.evaluate(np.array(outputs), focus.best).log_likelihood
            if predicted > run + len(setting.free):
                planned = self.at(focus, focus.best[None], 1)
        return planned + self.sharpening(count - len(planned))
