"""What a search minimises: the criterion on fixed draws, turned so that lower is better."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked, one_by_one
from jaxcalib.design.budget import Budget
from jaxcalib.design.objective import Question
from jaxcalib.design.samples import Samples

# Ranks above every cost: a criterion that is not finite, and above that an infeasible design.
UNDEFINED, INFEASIBLE = 1e290, 1e295


class Landscape(eqx.Module):
    """The criterion as a deterministic cost."""

    question: Question
    samples: Samples
    budget: Budget = eqx.field(static=True)

    def cost(
        self, x: Array, weight: Array | None = None, softness: float | Array | None = None
    ) -> Array:
        """The criterion, with its sign changed if higher is better."""
        criterion = self.question.criterion
        soft = None if criterion.smooth or softness is None else jnp.asarray(softness)
        value = self.question.estimate(self.samples, self.budget, x, weight, soft).value
        return -value if criterion.maximize else value

    def costs(
        self, x: Array, weight: Array, row: Array, points: Float[Array, "C d"]
    ) -> Float[Array, " C"]:
        """The cost with each of the `points` as that `row`."""

        def one(point: Array) -> Array:
            return self.cost(x.at[row].set(point), weight, 0.01)

        if self.budget.nodes:
            return one_by_one(one, points)
        problem = self.question.problem
        return blocked(one, points, self.budget.draws * problem.cost(x) * len(problem.names))

    def rough(self, turn: Array) -> "Landscape":
        """A cheaper landscape on a part of the draws, another part for each `turn`."""
        budget = self.budget.rough()
        shift = -turn * budget.draws
        draws, normal = (
            jnp.roll(part, shift, axis=0) for part in (self.samples.draws, self.samples.normal)
        )
        return Landscape(
            self.question, self.samples._replace(draws=draws, normal=normal).first(budget), budget
        )


def rank(cost: Array, violation: Array) -> Array:
    """A number to sort by: feasible designs by cost, then the others by violation."""
    cost = jnp.where(jnp.isfinite(cost), cost, UNDEFINED)
    return jnp.where(violation > 0, INFEASIBLE * (1 + jnp.minimum(violation, 1e9)), cost)
