"""The result of `calibrate`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxcalib.inference.local.setting import Setting
from jaxcalib.inference.posterior import Posterior
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.outcome import Outcome
from jaxcalib.mapping import blocked
from jaxcalib.surrogate.surrogate import Surrogate


class BestRun(NamedTuple):
    """A `theta` that was really run, and half its sum of squared residuals in noise sds."""

    theta: np.ndarray
    misfit: float


@jax.jit
def _means(surrogate: Surrogate, x: jax.Array) -> jax.Array:
    cost = len(x) * surrogate.cost
    return blocked(lambda theta: surrogate.mean(x, theta).ravel(), surrogate.table.theta, cost)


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
        data, theta = posterior.data, np.asarray(runs.theta)
        setting = Setting(posterior.problem, data, surrogate.domain, surrogate.parameters)
        if data.x.shape[1]:
            outputs = np.asarray(_means(surrogate, data.x))[: len(runs)]
        else:
            outputs = np.tile(np.asarray(runs.y).reshape(len(runs), -1), len(data))
        values = setting.values(theta, np.median(posterior.pooled, axis=0))
        found = setting.exact.evaluate(outputs, values)
        row = found.log_likelihood.argmax()
        return BestRun(theta[row], float(found.residuals[row] @ found.residuals[row] / 2))

    def __repr__(self) -> str:
        return f"{self.posterior!r}\n{self.ending}"
