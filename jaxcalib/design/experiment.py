"""A planned set of measurements, on top of any that were already made."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import check_count
from jaxcalib._util.limits import MAX_KEPT, MAX_PAIRS
from jaxcalib.data import Observations
from jaxcalib.design.budget import Budget
from jaxcalib.gaussian import Gaussian
from jaxcalib.inference.mixture import EXTRA_UNIFORMS
from jaxcalib.problem.model import AbstractModel
from jaxcalib.problem.problem import Problem


class _HeldCovariance(AbstractModel):
    """A model whose mean follows `theta` while its covariance stays that of `held`.

    If the mean at the `theta` in question is `known` already, it is not computed again.
    """

    model: AbstractModel
    held: Gaussian
    known: Float[Array, " m"] | None

    def mean(self, x: Array, theta: Array) -> Array:
        return self.model.mean(x, theta)

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        mean = self.mean(x, theta).ravel() if self.known is None else self.known
        return eqx.tree_at(lambda g: g.mean, self.held, mean)


class Experiment(eqx.Module):
    """Measurements planned at `x`. A row of `weight` w counts w times; 0 leaves it out."""

    problem: Problem
    x: Float[Array, "n d"]
    weight: Float[Array, " n"] | None
    given: Observations | None

    @property
    def size(self) -> int:
        """How many numbers will be measured."""
        return self.problem.size(self.x)

    def _most_nodes(self, budget: Budget) -> int:
        """How many nodes there is room for: each keeps a Gaussian, or a mean if those are held."""
        shared = self.problem.independent or (budget.held and not budget.on_demand)
        width = 3 if shared else min(self.size, 32 * len(self.x))
        return MAX_KEPT // (self.size * width)

    def _most_draws(self, budget: Budget) -> int:
        spare = budget.local * (self.problem.unknowns.dimension + EXTRA_UNIFORMS)
        return min(MAX_KEPT // (self.size + spare), MAX_PAIRS // budget.nodes)

    def fits(self, budget: Budget) -> bool:
        """Whether an estimate of that `budget` stays within the limits."""
        return not budget.nodes or (
            budget.nodes <= self._most_nodes(budget) and budget.draws <= self._most_draws(budget)
        )

    def check(self, budget: Budget) -> None:
        """Refuse a `budget` unless it `fits`."""
        if budget.nodes:
            design = f"For {self.size:,} planned numbers"
            check_count(budget.nodes, f"{design}, nodes", most=self._most_nodes(budget))
            name = f"{design} and {budget.nodes:,} nodes, draws"
            check_count(budget.draws, name, most=self._most_draws(budget))

    def those_that_fit(self, budgets: Sequence[Budget]) -> list[Budget]:
        """The `budgets` that fit, unless none does."""
        if not (kept := [budget for budget in budgets if self.fits(budget)]):
            self.check(budgets[0])
        return kept

    @property
    def all_x(self) -> Float[Array, "rows d"]:
        """The points already measured, then the planned ones."""
        return self.x if self.given is None else jnp.concatenate([self.given.x, self.x])

    def all_y(self, y: Float[Array, " m"]) -> Array:
        """The numbers already measured, then the outcome `y`."""
        return y if self.given is None else jnp.concatenate([self.given.flat, y])

    def joint(self, values: Float[Array, " values"]) -> Gaussian:
        """The distribution of `all_y`."""
        if self.weight is None and self.given is None:
            return self.problem.gaussian(self.x, values)
        weight = jnp.ones(len(self.x)) if self.weight is None else self.weight
        weight = jnp.repeat(weight, self.size // len(self.x))
        if self.given is not None:
            weight = jnp.concatenate([self.given.seen, weight])
        return self.problem.gaussian(self.all_x, values, weight, self.given)

    def forecast(self, z: Float[Array, " latent"]) -> tuple[Float[Array, ""], Gaussian]:
        """The given data's log likelihood at `z`, and the outcome's distribution after them."""
        joint = self.joint(self.problem.unknowns.from_latent(z))
        if self.given is None:
            return jnp.zeros(()), joint
        earlier, later = joint.split(self.given.flat)
        return self.given.log_likelihood(earlier), later

    @property
    def _model_x(self) -> Float[Array, "rows d"]:
        """The rows of `all_x` that a held model is asked for: replicates once, if it is biased."""
        if self.given is None or not self.given.originals or self.problem.discrepancy is None:
            return self.all_x
        return jnp.concatenate([self.given.x[np.unique(self.given.originals)], self.x])

    def model_mean(self, z: Float[Array, " latent"]) -> Float[Array, " all"]:
        """The model's mean at those rows, flattened."""
        return self.problem.model.mean(self._model_x, self._theta(z)).ravel()

    def held_at(self, z: Float[Array, " latent"]) -> "Experiment":
        """The same experiment with the surrogate's covariance fixed at its value at `z`."""
        model = self.problem.model
        held = _HeldCovariance(model, model.gaussian(self._model_x, self._theta(z)), None)
        return eqx.tree_at(lambda e: e.problem.model, self, held)

    def knowing(self, mean: Float[Array, " all"]) -> "Experiment":
        """What `held_at` gave, for use at one point only, whose `model_mean` is `mean`."""
        return eqx.tree_at(lambda e: e.problem.model.known, self, mean, is_leaf=lambda v: v is None)

    def _theta(self, z: Float[Array, " latent"]) -> Float[Array, " p"]:
        return self.problem.prior.theta(z[: self.problem.prior.dimension])
