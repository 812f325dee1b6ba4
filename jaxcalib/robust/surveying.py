"""Survey a cost over the environments once, then ask it anything."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, floats, in_order, is_traced, one_or_many, table
from jaxcalib._util.callables import Jittable
from jaxcalib._util.mapping import blocked
from jaxcalib.inference.verdict import warn_of
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.delta import Delta, see
from jaxcalib.robust.effort import Effort
from jaxcalib.robust.environment import (
    Environments,
    Record,
    check_bounded,
    sample_environments,
)
from jaxcalib.robust.estimation import checked, estimate_at, most_probable, ratio_defined
from jaxcalib.robust.minimizers import Minima, find_minima
from jaxcalib.robust.objectives import (
    AdditiveRegret,
    Mean,
    MostProbable,
    Objective,
    RelativeRegret,
    Variance,
    WorstCase,
    check_objective,
)
from jaxcalib.robust.pareto import front
from jaxcalib.robust.results import Estimate, EstimatorTable, Family, Front
from jaxcalib.robust.search import Point, losses_at, search, with_worst
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.surrogate import Prediction, surrogate_of


class Survey(Jittable):
    """Environments `u`, each with its `best_theta` and `best_cost`; made by `survey`.

    >>> survey.best_theta.shape
    (4096, 1)
    """

    key: PRNGKeyArray
    cost: Cost
    source: Prior | Record
    environments: Environments
    minima: Minima
    effort: Effort = eqx.field(static=True)
    extreme: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, key: PRNGKeyArray, cost: Cost, source: Prior | Record, effort: Effort, extreme: bool
    ) -> "Survey":
        """The survey on checked input. If `extreme`, it covers the ranges whatever is likely."""
        environments = sample_environments(key, source, effort.samples, extreme)
        minima = find_minima(jax.random.fold_in(key, 1), cost, environments, effort, extreme)
        return cls(key, cost, source, environments, minima, effort, extreme)

    def __repr__(self) -> str:
        return f"Survey({', '.join(self.box.names)}; {len(self.u)} environments)"

    @property
    def box(self) -> Box:
        """The parameters' ranges."""
        return self.cost.box

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the environment's variables."""
        return self.source.names if isinstance(self.source, Prior) else self.source.labels

    @property
    def u(self) -> Float[Array, "N d"]:
        """The environments."""
        return self.environments.u

    @property
    def best_theta(self) -> Float[Array, "N p"]:
        """`θ*(u)`: the parameters of least cost in each environment."""
        return self.box.from_unit(self.minima.unit)

    @property
    def best_cost(self) -> Float[Array, " N"]:
        """`J*(u)`: that least cost."""
        return self.minima.least

    def _suiting(self, objective: Objective) -> tuple["Survey", Array | bool]:
        """The survey that the objective needs, and whether the objective is defined on it."""
        check_objective(objective)
        own = self
        if objective.extreme and not self.extreme and isinstance(self.source, Prior):
            check_bounded(self.source, repr(objective))
            own = Survey.of(self.key, self.cost, self.source, self.effort, True)
        if not isinstance(objective, RelativeRegret):
            return own, True
        return own, ratio_defined(
            own.cost, own.environments, own.minima, objective.extreme, self.names
        )

    def _rows(self, theta: Any) -> tuple[Float[Array, "T p"], bool]:
        theta, single = one_or_many(theta, self.box.names)
        return self.box.rows(theta, "theta"), single

    def estimate(self, objective: Objective) -> Estimate:
        """The parameters that are best by the `objective`, with a warning if not `reliable`."""
        found = self.assess(objective)
        if not is_traced(found):
            warn_of(found)
        return found

    def assess(self, objective: Objective, theta: Float[Any, " p"] | None = None) -> Estimate:
        """The `objective`'s figures at `theta`, or else at its best parameters. It never warns."""
        own, defined = self._suiting(objective)
        parts = own.cost, own.environments
        if isinstance(objective, MostProbable):
            found = most_probable(*parts, own.minima, objective)
            if surrogate_of(own.cost.source) is not None:
                # A mode's share has no error of its own, so the mean cost there is judged.
                found = replace(found, check=own.assess(Mean(), found.theta).check)
            return checked(found, defined, own.minima)
        if theta is None:
            point = search(*parts, own.minima, objective, own.effort)
        else:
            point = _point_at(own, objective, theta)
        return checked(estimate_at(own.key, *parts, objective, point), defined, own.minima)

    def evaluate(self, objective: Objective, theta: Any) -> Float[Array, "*T"]:
        """The objective's figure for one `theta[p]`, or for each row of `theta[T, p]`."""
        if isinstance(objective, MostProbable):
            raise TypeError("MostProbable gives no figure for other parameters than its modes.")
        (own, defined), (rows, single) = self._suiting(objective), self._rows(theta)
        figures = jnp.where(defined, _figures(own, objective, rows), jnp.nan)
        return figures[0] if single else figures

    def gamma(self, theta: Any, alpha: Any, *, probabilistic: bool = False) -> Float[Array, "*T"]:
        """`Γ_α(θ) = P[J(θ, u) ≤ α·J*(u)]`, for one `theta` or for rows.

        With `probabilistic=True`, each environment counts by the chance that a surrogate gives it.
        """
        objective = RelativeRegret(alpha=alpha)
        if not probabilistic:
            return self.evaluate(objective, theta)
        (_, defined), (rows, single) = self._suiting(objective), self._rows(theta)
        figures = jnp.where(defined, _likely(self, rows, objective.level), jnp.nan)
        return figures[0] if single else figures

    def delta(self, theta: Any, alpha: Any) -> Prediction:
        """A surrogate's mean and variance of `J(θ, u) − α·J*(u)`, in each environment."""
        found = _delta(self, self._rows(theta)[0].reshape(len(self.box)), alpha)
        return Prediction(found.mean, found.variance)

    def family(self, levels: Any = None, *, additive: bool = False) -> Family:
        """For each α (or β, if `additive`), the parameters most likely to stay within it.

        By default the levels run from the least possible to one that 99% of environments allow.
        """
        kind: Any = AdditiveRegret if additive else RelativeRegret
        if levels is None:
            most = float(self.estimate(kind(probability=0.99)).value)
            levels = np.linspace(0.0 if additive else 1.0, most, 17)[1:]
        levels = np.atleast_1d(floats(levels))
        found = [self.estimate(kind(**{kind.level_name: level})) for level in levels]
        figures = np.array([each.value for each in found]), np.array([each.theta for each in found])
        return Family(self.box.names, kind.level_name, levels, *figures)

    def pareto_front(self, points: int = 25) -> Front:
        """The trade between the cost's mean and its variance."""
        points = check_count(points, "points", 2, 1000)
        return front(self.cost, self.environments, self.minima, self.effort, points)

    def compare(
        self, objectives: Mapping[str, Objective] | None = None, *, nominal: Any = None
    ) -> EstimatorTable:
        """Judge each objective's estimate, and the plain fit at a `nominal` u, by every objective.

        By default `nominal` is the median environment, and the objectives are all that are defined
        here, with regrets at a probability of 0.9.
        """
        if is_traced(self):
            raise TypeError("compare builds a table on the host. Under jit, use evaluate.")
        objectives = self._usual() if objectives is None else objectives
        nominal = np.median(self.u, axis=0) if nominal is None else nominal
        u = in_order(nominal, self.names, "nominal").reshape(-1)
        # As one row of the sample, the nominal environment needs no compilation of its own.
        rows = np.concatenate([table(u[None], "nominal", len(self.names)), self.u[1:]])
        plain = eqx.tree_at(lambda e: e.u, self.environments, jnp.asarray(rows))
        unit = find_minima(self.key, self.cost, plain, self.effort, False).unit[0]
        theta = {"nominal fit": np.asarray(self.box.from_unit(unit))}
        theta |= {name: np.asarray(self.estimate(each).theta) for name, each in objectives.items()}
        judged = {
            name: self.evaluate(each, np.array(list(theta.values()))).tolist()
            for name, each in objectives.items()
            if not isinstance(each, MostProbable)
        }
        figures = {row: {k: v[i] for k, v in judged.items()} for i, row in enumerate(theta)}
        return EstimatorTable(self.box.names, theta, figures)

    def _usual(self) -> dict[str, Objective]:
        usual = {
            "mean": Mean(),
            "variance": Variance(),
            "worst": WorstCase(),
            "most probable": MostProbable(),
            "α at 90%": RelativeRegret(probability=0.9),
            "β at 90%": AdditiveRegret(probability=0.9),
        }
        for name in "worst", "α at 90%":
            try:
                self._suiting(usual[name])
            except ValueError:  # The environment is unbounded, or J* is not positive.
                del usual[name]
        return usual


@jax.jit
def _point_at(survey: Survey, objective: Objective, theta: Float[Array, " p"]) -> Point:
    point = Point(survey.box.to_unit(theta), survey.u, survey.minima.unit, survey.minima.least)
    return with_worst(survey.cost, survey.environments, objective, point, 0)


@jax.jit
def _figures(survey: Survey, objective: Objective, theta: Float[Array, "T p"]) -> Array:
    def one(theta: Array) -> Array:
        losses = losses_at(survey.cost, objective, _point_at(survey, objective, theta))
        return objective.value(losses, jnp.full(len(losses), 1 / len(losses)))

    return blocked(one, theta, len(survey.u) * survey.cost.width)


@jax.jit
def _delta(survey: Survey, theta: Float[Array, " p"], alpha: Any) -> Delta:
    surrogate = survey.cost.source
    if not isinstance(surrogate, GlobalSurrogate):
        raise TypeError("Only a surrogate of the cost is uncertain; this cost is exact.")
    here, best = (see(surrogate, survey.u, each) for each in (theta, survey.best_theta))
    return Delta.of(surrogate, here, best, alpha, 0.0)


@jax.jit
def _likely(survey: Survey, theta: Float[Array, "T p"], alpha: Array) -> Array:
    cost = len(survey.u) * survey.cost.width
    return blocked(lambda theta: _delta(survey, theta, alpha).probability.mean(), theta, cost)
