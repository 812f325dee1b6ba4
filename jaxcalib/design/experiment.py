"""A planned set of measurements, on top of any that were already made."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian
from jaxcalib.model import AbstractModel
from jaxcalib.problem import Problem


class _HeldCovariance(AbstractModel):
    """A model whose mean follows `theta` while its covariance stays that of `held`."""

    model: AbstractModel
    held: Gaussian

    def mean(self, x: Array, theta: Array) -> Array:
        return self.model.mean(x, theta)

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        return eqx.tree_at(lambda g: g.mean, self.held, self.mean(x, theta).ravel())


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

    def held_at(self, z: Float[Array, " latent"]) -> "Experiment":
        """The same experiment with the surrogate's covariance fixed at its value at `z`."""
        model, prior = self.problem.model, self.problem.prior
        held = model.gaussian(self.all_x, prior.theta(z[: prior.dimension]))
        return eqx.tree_at(lambda e: e.problem.model, self, _HeldCovariance(model, held))
