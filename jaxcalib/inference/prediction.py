"""Predictions that carry the posterior's uncertainty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib.data import Observations
from jaxcalib.problem.problem import Problem

# So many posterior draws are conditioned on the data, and each then serves several times.
_CONDITIONED = 500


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
    """One draw of the model's outputs at `x` for each row of `draws`, with or without noise."""

    def one(inputs: tuple[Array, Array]) -> Array:
        values, normal = inputs
        mean, variance = problem.model.marginals(x, problem.theta(values))
        return mean + jnp.sqrt(variance + noise * problem.noise_sd(x, mean, values) ** 2) * normal

    normal = jax.random.normal(key, (len(draws), *problem.output_shape(x)))
    return Predictive(blocked(one, (draws, normal), len(x) * problem.model.cost + normal[0].size))


@jax.jit(static_argnames="noise")
def predict_reality(
    key: PRNGKeyArray, problem: Problem, data: Observations, x: Array, draws: Array, noise: bool
) -> Predictive:
    """Draws of the model plus its discrepancy at `x`, given what the data say of both errors."""
    # In groups of points, so that the time grows only in proportion to their number.
    size = min(len(x), max(len(set(data.originals or range(len(data)))), 8))
    groups = jnp.pad(x, [(0, -len(x) % size), (0, 0)], mode="edge")
    groups = groups.reshape(len(groups) // size, size, x.shape[1])
    weight = jnp.append(data.seen, jnp.ones(problem.size(groups[0])))

    def moments(values: Array, x: Array) -> Array:
        joint = problem.gaussian(jnp.concatenate([data.x, x]), values, weight, data)
        later, plain = joint.split(data.flat)[1], joint.mean[data.y.size :]
        sd = problem.noise_sd(x, plain.reshape(problem.output_shape(x)), values).ravel()
        return jnp.stack([later.mean, jnp.maximum(later.variance - (not noise) * sd**2, 0.0)])

    some = draws[np.linspace(0, len(draws) - 1, min(len(draws), _CONDITIONED)).astype(int)]
    cost = problem.cost(jnp.concatenate([data.x, groups[0]]))
    found = jax.lax.map(lambda x: blocked(lambda values: moments(values, x), some, cost), groups)
    shape = problem.output_shape(x)
    found = found.transpose(2, 1, 0, 3).reshape(2, len(some), -1, *shape[1:])[:, :, : len(x)]
    mean, variance = found[:, np.arange(len(draws)) % len(some)]
    return Predictive(mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape))
