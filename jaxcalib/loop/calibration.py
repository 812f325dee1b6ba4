"""The result of `calibrate`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxcalib._util.mapping import blocked
from jaxcalib._util.result import saved
from jaxcalib.inference.local.setting import Setting
from jaxcalib.inference.posterior import Posterior
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.outcome import Outcome
from jaxcalib.surrogate.local.surrogate import LocalSurrogate
from jaxcalib.surrogate.surrogate import Surrogate

# A local process holds its runs in the order of their fit, so the best is among the first so many.
_SHORTLIST = 32


class BestRun(NamedTuple):
    """A `theta` that was really run, and half its sum of squared residuals in noise sds."""

    theta: np.ndarray
    misfit: float


@jax.jit
def _means(surrogate: Surrogate, x: jax.Array, thetas: jax.Array) -> jax.Array:
    return blocked(lambda theta: surrogate.mean(x, theta).ravel(), thetas, len(x) * surrogate.cost)


@saved("calibration", "posterior", "history", "stopped")
@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Outcome):
    """The result of `calibrate`: the `posterior`, its `surrogate`, the `runs` and a `history`.

    >>> result = jc.calibrate(key, np.dot, domain, prior, data, 0.1, budget=20)
    >>> result.posterior.reliable, result.failures, result.best.theta.shape
    (True, [], (1,))
    """

    posterior: Posterior
    history: list[Run]
    stopped: str

    @property
    def surrogate(self) -> Surrogate:  # type: ignore[override]
        """The surrogate of all finished runs."""
        assert isinstance(self.posterior.problem.model, Surrogate)
        return self.posterior.problem.model

    @cached_property
    def best(self) -> BestRun:
        """The run that fits the data best. An unknown noise is taken at its posterior median.

        With controls a run gives one field point, and the surrogate supplies the others.
        """
        posterior, surrogate, runs = self.posterior, self.surrogate, self.runs
        setting = Setting(posterior.problem, posterior.data, surrogate.domain, surrogate.parameters)
        x, theta, y = setting.data.x, np.asarray(runs.theta), np.asarray(runs.y)
        if setting.controls and isinstance(surrogate, LocalSurrogate):
            theta = theta[surrogate.local.trimmed()[1][:_SHORTLIST]]

        def outputs(rows: slice) -> np.ndarray:
            if setting.controls:
                return np.asarray(_means(surrogate, x, theta[rows]))
            return np.tile(y.reshape(len(y), -1)[rows], len(x))

        values = setting.values(theta, np.median(posterior.pooled, axis=0))
        row = setting.exact.misfits(outputs, values).argmin()
        (given, columns), own = setting.unpooled(), slice(row, row + 1)
        residuals = given.exact.evaluate(outputs(own)[:, columns], values[own]).residuals[0]
        return BestRun(theta[row], float(residuals @ residuals / 2))

    def __repr__(self) -> str:
        return f"{self.posterior!r}\n{self.ending}"
