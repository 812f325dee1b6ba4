"""What a rule sees when it chooses a run of the cost."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.acquisition.failures import best_row
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.delta import Delta, Seen, joined, see
from jaxcalib.robust.environment import to_the_ends
from jaxcalib.robust.objectives import Objective, Threshold
from jaxcalib.robust.search import Point
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.training import TrainingSet

Run = tuple[Float[Array, " d"], Float[Array, " p"]]


class Prospect(eqx.Module):
    """The state of a robust calibration.

    Attributes:
        cost: Over a surrogate that already counts on the pending runs.
        point: The current estimate, with a sample of environments and their minimisers.
        failed: Runs that failed.
    """

    cost: Cost
    objective: Objective
    point: Point
    failed: TrainingSet

    @property
    def surrogate(self) -> GlobalSurrogate:
        """The cost's surrogate."""
        assert isinstance(self.cost.source, GlobalSurrogate)
        return self.cost.source

    def at(self, unit: Float[Array, "*N p"]) -> Seen:
        """The process in each environment, at one point of the unit cube or at a row each."""
        return see(self.surrogate, self.point.u, self.cost.box.from_unit(unit))

    def spread(self, key: PRNGKeyArray, each: int) -> tuple[Seen, Array]:
        """The process at so many parameters for each environment, and each row's environment."""
        count, p = self.point.best_unit.shape
        rows = jnp.repeat(jnp.arange(count), each)
        theta = self.cost.box.from_unit(to_the_ends(key, count * each, p))
        return see(self.surrogate, self.point.u[rows], theta), rows

    def delta(self, here: Seen, best: Seen) -> Delta:
        """The margin at the objective's level, as given or as now estimated; else the cost."""
        objective, point = self.objective, self.point
        if not isinstance(objective, Threshold):
            return Delta.of(self.surrogate, here, best, 0.0, 0.0)
        level = objective.threshold(objective.losses(self.at(point.unit).mean, point.least))
        return Delta.of(self.surrogate, here, best, *objective.margin(jnp.minimum(level, 1e100)))

    def boundary(self, key: PRNGKeyArray, weigh: bool) -> tuple[Delta, Array]:
        """Nodes over the whole space, and their weights.

        If they are to `weigh` doubt, they gather where the sign of the margin is uncertain.
        """
        here, rows = self.spread(key, 48 if weigh else 2)
        delta = self.delta(here, self.at(self.point.best_unit).take(rows))
        if not weigh:
            return delta, jnp.ones(len(rows))
        chance = 1 / (1 + delta.score**2) ** 2
        marks = (jnp.arange(512) + jax.random.uniform(key)) / 512 * chance.sum()
        picked = jnp.searchsorted(jnp.cumsum(chance), marks, method="scan_unrolled")
        return delta.take(picked), 1 / chance[picked]

    def candidates(self, key: PRNGKeyArray, nodes: Delta) -> Seen:
        """Runs that could teach about the `nodes`: at them, at their minimisers, and anywhere."""
        return joined(nodes.here, nodes.best.take(slice(None, None, 2)), self.spread(key, 1)[0])

    def best(self, runs: Seen, merit: Float[Array, " C"]) -> Run:
        """The run of highest `merit` among those that should not fail."""
        return best_row(self.surrogate, self.failed, runs.rows, merit)
