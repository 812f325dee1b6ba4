"""Predictions that carry the posterior's uncertainty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib.arrays import blocked
from jaxcalib.problem import Problem


class Predictive(NamedTuple):
    """Draws of the outputs at some points. Each point's draws stand alone: they make bands."""

    samples: Float[Array, "draw n *q"]

    @property
    def mean(self) -> np.ndarray:
        """The mean at each point."""
        return np.asarray(self.samples).mean(axis=0)

    @property
    def variance(self) -> np.ndarray:
        """The variance at each point."""
        return np.asarray(self.samples).var(axis=0)

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation at each point."""
        return np.sqrt(self.variance)

    def band(self, probability: float = 0.95) -> np.ndarray:
        """The lower and upper ends of the central band that holds `probability`."""
        return np.quantile(self.samples, [(1 - probability) / 2, (1 + probability) / 2], axis=0)

    def __repr__(self) -> str:
        return f"Predictive({len(self.samples)} draws of shape {self.samples.shape[1:]})"


@jax.jit(static_argnames="noise")
def predict(
    key: PRNGKeyArray, problem: Problem, x: Float[Array, "n d"], draws: Array, noise: bool
) -> Predictive:
    """One draw of the outputs at `x` for each row of `draws`, with or without measurement noise."""
    shape, free = problem.output_shape(x), len(problem.prior.free)

    def one(inputs: tuple[Array, Array]) -> Array:
        values, normal = inputs
        theta = problem.prior.complete(values[:free])
        mean, variance = problem.model.marginals(x, theta)
        if noise and problem.noise is not None:
            variance += problem.noise.sd(x, mean, theta, values[free:]) ** 2
        return mean + jnp.sqrt(variance) * normal

    normal = jax.random.normal(key, (len(draws), *shape))
    return Predictive(blocked(one, (draws, normal), len(x) * problem.model.cost + normal[0].size))
