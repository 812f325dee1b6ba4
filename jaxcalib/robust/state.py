"""The acquisition state of a robust calibration."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.acquisition.base import AcquisitionState, Choice
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.environment import points_with_faces
from jaxcalib.robust.margin import Margin, PredictedCost, joined, predict_cost
from jaxcalib.robust.objectives import Objective, Threshold
from jaxcalib.robust.search import Candidate
from jaxcalib.surrogate.stationary import GlobalSurrogate

# The nodes of an integral over the whole space; a choice takes nodes × candidates steps.
_NODES = 512
# The boundary is thin, so its nodes are resampled from this many thetas in each environment.
_POOL_PER_ENVIRONMENT = 48


class RobustState(AcquisitionState):
    """What a rule knows when it chooses a run to improve a robust estimate.

    Attributes:
        cost: The mean of the surrogate.
        point: The current estimate, with a sample of environments and their minimisers.
    """

    goal: ClassVar[str] = "a robust estimate"
    example_rule: ClassVar[str] = "jc.robust.rules.LookAhead()"

    cost: Cost
    objective: Objective
    point: Candidate

    @property
    def surrogate(self) -> GlobalSurrogate:
        assert isinstance(self.cost.source, GlobalSurrogate)
        return self.cost.source

    def at(self, unit: Float[Array, "*N p"]) -> PredictedCost:
        """The cost in each environment, at one point of the unit cube or at a row each."""
        return predict_cost(self.surrogate, self.point.u, self.cost.box.from_unit(unit))

    def spread(self, key: PRNGKeyArray, each: int) -> tuple[PredictedCost, Array]:
        """The cost at this many thetas in `each` environment, and each row's environment."""
        count, p = self.point.best_unit.shape
        rows = jnp.repeat(jnp.arange(count), each)
        theta = self.cost.box.from_unit(points_with_faces(key, count * each, p))
        return predict_cost(self.surrogate, self.point.u[rows], theta), rows

    def margin(self, here: PredictedCost, best: PredictedCost) -> Margin:
        """The margin at the objective's level, as given or as now estimated; else the cost."""
        objective, point = self.objective, self.point
        if not isinstance(objective, Threshold):
            return Margin.of(self.surrogate, here, best, 0.0, 0.0)
        level = objective.threshold(objective.losses(self.at(point.unit).mean, point.least))
        return Margin.of(self.surrogate, here, best, *objective.margin(jnp.minimum(level, 1e100)))

    def even_nodes(self, key: PRNGKeyArray, each: int = 2) -> Margin:
        """The margin at this many thetas in `each` environment."""
        here, rows = self.spread(key, each)
        return self.margin(here, self.at(self.point.best_unit).take(rows))

    def boundary_nodes(self, key: PRNGKeyArray) -> tuple[Margin, Array]:
        """Nodes that gather where the margin's sign is uncertain, and their importance weights."""
        pool = self.even_nodes(key, _POOL_PER_ENVIRONMENT)
        density = 1 / (1 + pool.score**2) ** 2
        levels = (jnp.arange(_NODES) + jax.random.uniform(key)) / _NODES * density.sum()
        picked = jnp.searchsorted(jnp.cumsum(density), levels, method="scan_unrolled")
        return pool.take(picked), 1 / density[picked]

    def candidates(self, key: PRNGKeyArray, nodes: Margin) -> PredictedCost:
        """Runs that could inform on the `nodes`: at them, at their minimisers, and anywhere."""
        return joined(nodes.here, nodes.best.take(slice(None, None, 2)), self.spread(key, 1)[0])

    def best(self, runs: Any, merit: Float[Array, " C"]) -> Choice:
        """Of a `PredictedCost`'s rows, the one of highest `merit` that is not likely to fail."""
        return super().best(runs.rows, merit)
