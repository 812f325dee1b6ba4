"""The posterior predictive distribution, of the model alone or of reality."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib._util.result import Result
from jaxcalib.data import Observations
from jaxcalib.inference.diagnostics import thinned
from jaxcalib.inference.frozen import distinct_rows
from jaxcalib.problem.problem import Problem

# Conditioning on the data is expensive, so only this many draws are, and each serves several times.
_CONDITIONED_DRAWS = 500
# Points are predicted in groups as large as the data, or of this many, to keep the time linear.
_MIN_GROUP = 8


class Predictive(Result, eqx.Module):
    """Posterior predictive draws. They are marginal for each point: they give bands, not curves."""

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
        """The lower and upper ends of the central credible band that holds `probability`."""
        return np.quantile(self.samples, [(1 - probability) / 2, (1 + probability) / 2], axis=0)

    @property
    def notes(self) -> list[str]:
        return [f"Predictive({len(self.samples)} draws of shape {self.samples.shape[1:]})"]


@jax.jit(static_argnames="noise")
def predict_model(
    key: PRNGKeyArray, problem: Problem, x: Float[Array, "n d"], draws: Array, noise: bool
) -> Predictive:
    """One draw of the model's outputs at `x` for each row of `draws`, with or without noise."""

    def draw(inputs: tuple[Array, Array]) -> Array:
        values, normal = inputs
        mean, variance = problem.model.marginals(x, problem.theta(values))
        if noise:
            variance += problem.noise_sd(x, mean, values) ** 2
        return mean + jnp.sqrt(variance) * normal

    normal = jax.random.normal(key, (len(draws), *problem.output_shape(x)))
    cost = len(x) * problem.model.cost + normal[0].size
    return Predictive(blocked(draw, (draws, normal), cost))


@jax.jit(static_argnames="noise")
def predict_reality(
    key: PRNGKeyArray, problem: Problem, data: Observations, x: Array, draws: Array, noise: bool
) -> Predictive:
    """Draws of the model plus its discrepancy at `x`, both conditioned on the data."""
    size = min(len(x), max(len(distinct_rows(data.x, data)), _MIN_GROUP))
    padded = jnp.pad(x, [(0, -len(x) % size), (0, 0)], mode="edge")
    groups = padded.reshape(len(padded) // size, size, x.shape[1])
    weight = jnp.append(data.seen, jnp.ones(problem.size(groups[0])))

    def mean_and_variance(x: Array, values: Array) -> Array:
        joint = problem.gaussian(jnp.concatenate([data.x, x]), values, weight, data)
        measured = joint.split(data.flat)[1]
        variance = measured.variance
        if not noise:
            model_mean = joint.mean[data.y.size :].reshape(problem.output_shape(x))
            variance -= problem.noise_sd(x, model_mean, values).ravel() ** 2
        return jnp.stack([measured.mean, jnp.maximum(variance, 0.0)])

    used = thinned(draws, min(len(draws), _CONDITIONED_DRAWS))
    cost = problem.cost(jnp.concatenate([data.x, groups[0]]))
    by_group = jax.lax.map(lambda x: blocked(partial(mean_and_variance, x), used, cost), groups)
    moments = by_group.transpose(2, 1, 0, 3).reshape(2, len(used), -1, *problem.output_shape(x)[1:])
    mean, variance = moments[:, np.arange(len(draws)) % len(used), : len(x)]
    return Predictive(mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape))
