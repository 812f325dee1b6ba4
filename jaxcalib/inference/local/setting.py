"""The calibration problem and the runs, as NumPy arrays for the fits on the host."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from jaxcalib._util.limits import MAX_SLOPE_ROWS
from jaxcalib.data import Observations, Runs
from jaxcalib.inference.frozen import FrozenLikelihood, LikelihoodTerms
from jaxcalib.inference.local.field import FieldPoints
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled
from jaxcalib.space.box import Box
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.local.frame import MANY_PARAMETERS, PRIOR_PRECISION
from jaxcalib.surrogate.training import scaled_runs

# A likelihood takes a weight for each run held and each measured number. Among many measurements a
# process holds fewer runs, between these bounds, to keep the weights below the first number.
_MOST_WEIGHTS, _RUNS_HELD = 2**23, (256, 2048)
# The surrogate's error is worked out at no more than this many field points.
_BINS = 1024
# With Jacobians a run takes a row for each slope too. A process still holds this many runs.
_FEWEST_HELD = 16
# With Jacobians, all the parameters together ask for as many runs as this many inputs without; and
# for the second number if they are many.
_INPUTS_WITH_JACOBIANS = 2, 4


class HostRuns(NamedTuple):
    """Finished runs on the host: inputs as given and in units of their ranges, and outputs.

    They are `random` if repeated runs differ by enough to matter. For `slopes` see `WeightedRuns`.
    """

    theta: Float[np.ndarray, "M p"]
    unit: Float[np.ndarray, "M D"]
    y: Float[np.ndarray, "M q"]
    slopes: Float[np.ndarray, "M p q"] | None
    random: bool = False

    def first(self, count: int) -> "HostRuns":
        """The first `count` of them."""
        return HostRuns(*jax.tree.map(lambda part: part[:count], self[:-1]))


class Setting:
    """The calibration problem, for the fits on the host. The problem's own model is not used.

    `data` has the replicates of the `given` observations pooled, unless `pool` is false. The runs
    that each step needs are in proportion to `inputs`, which `jacobians` make fewer.
    """

    def __init__(
        self,
        problem: Problem,
        data: Observations,
        domain: Box,
        parameters: Box,
        pool: bool = True,
        jacobians: bool = False,
    ) -> None:
        self.given, data = data, pooled(data, problem.noise) if pool else data
        self.exact = FrozenLikelihood.exact(problem, data)
        self.problem, self.data = problem, data
        self.domain, self.parameters = jax.device_get((domain, parameters))
        self.field, prior = FieldPoints.of(data, domain), problem.prior
        self.free = prior.free_columns
        self.fixed = np.array([float(prior.fixed.get(name, 0.0)) for name in prior.names])
        self.controls, self.jacobians, p = len(domain), jacobians, len(self.free)
        self.many = p >= MANY_PARAMETERS
        self.inputs = len(domain) + (min(p, _INPUTS_WITH_JACOBIANS[self.many]) if jacobians else p)
        self.seen = ~np.isnan(np.asarray(data.y)).reshape(len(data), -1)
        self.measured = np.unique(self.field.rows[self.seen.any(axis=1)])

    def unpooled(self) -> tuple["Setting", np.ndarray]:
        """The setting of the `given` data, and for each of its numbers the pooled one's place."""
        places = np.arange(self.seen.size).reshape(self.seen.shape)
        if self.data is self.given:
            return self, places.ravel()
        setting = Setting(self.problem, self.given, self.domain, self.parameters, pool=False)
        firsts = np.unique(self.field.rows, return_index=True)[1]
        return setting, places[firsts[setting.field.rows]].ravel()

    @property
    def most_runs(self) -> int:
        """How many runs a process may hold."""
        rows = _MOST_WEIGHTS // self.data.y.size
        if self.jacobians:
            return max(min(rows, MAX_SLOPE_ROWS) // (1 + len(self.fixed)), _FEWEST_HELD)
        return int(np.clip(rows, *_RUNS_HELD))

    @cached_property
    def bins(self) -> FieldPoints:
        """The field points; or if they are many, a spread of them, each for its neighbours."""
        x, unit, rows = self.field
        if len(unit) <= _BINS:
            return self.field
        kept = spread_first(unit, _BINS)
        return FieldPoints(x[kept], unit[kept], KDTree(unit[kept]).query(unit)[1][rows])

    @cached_property
    def prior_draws(self) -> Float[np.ndarray, "K unknowns"]:
        """Evenly spread draws of the unknowns."""
        return np.asarray(self.problem.unknowns.spread())

    def scaled(self, x: np.ndarray, theta: np.ndarray) -> Float[np.ndarray, "M D"]:
        """Rows of inputs in units of their ranges."""
        return np.column_stack([self.domain.to_unit(x), self.parameters.to_unit(theta)])

    def sample(self, runs: Runs) -> HostRuns:
        """Finished runs in the form that fits take."""
        unit, y, slopes = scaled_runs(runs, self.domain, self.parameters)
        return HostRuns(np.asarray(runs.theta), unit, y, slopes if self.jacobians else None)

    @property
    def prior_precision(self) -> Float[np.ndarray, "p p"]:
        """Roughly that of the scaled parameters; 0 for those that are fixed."""
        return PRIOR_PRECISION * np.diag(np.isin(np.arange(len(self.fixed)), self.free))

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

    def noise_sd(self, at: LikelihoodTerms) -> Float[np.ndarray, " q"]:
        """Each output's least measurement error; infinite if it is never measured."""
        sd = at.sd[0].reshape(self.seen.shape)
        return np.where(self.seen & (sd > 0), sd, np.inf).min(axis=0)
