"""A planned set of measurements, on top of any that were already made."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian
from jaxcalib.model import AbstractModel
from jaxcalib.problem import Problem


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

    def model_mean(self, z: Float[Array, " latent"]) -> Float[Array, " all"]:
        """The model's mean at `all_x`, flattened."""
        return self.problem.model.mean(self.all_x, self._theta(z)).ravel()

    def held_at(self, z: Float[Array, " latent"]) -> "Experiment":
        """The same experiment with the surrogate's covariance fixed at its value at `z`."""
        model = self.problem.model
        held = _HeldCovariance(model, model.gaussian(self.all_x, self._theta(z)), None)
        return eqx.tree_at(lambda e: e.problem.model, self, held)

    def knowing(self, mean: Float[Array, " all"]) -> "Experiment":
        """What `held_at` gave, for use at one point only, whose `model_mean` is `mean`."""
        return eqx.tree_at(lambda e: e.problem.model.known, self, mean, is_leaf=lambda v: v is None)

    def _theta(self, z: Float[Array, " latent"]) -> Float[Array, " p"]:
        return self.problem.prior.theta(z[: self.problem.prior.dimension])
