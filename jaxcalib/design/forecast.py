"""The distribution of planned measurements that are not normal, even in logs.

A surrogate's error, or a series among the other outputs, ties them together. That is carried by
their normal scores, as in a Gaussian copula. Without either, the distribution is exact.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib.gaussian import Gaussian
from jaxcalib.problem.measurements import Measurements


class Forecast(eqx.Module):
    """It has those methods of a `Gaussian` that criteria use.

    Attributes:
        scores: The joint distribution of `location + unit · score`; `None` for independent ones.
    """

    measurements: Measurements
    scores: Gaussian | None
    location: Float[Array, " m"]
    unit: Float[Array, " m"]

    @classmethod
    def of(cls, measurements: Measurements, scores: Gaussian | None) -> "Forecast":
        """That of these `measurements`, whose working Gaussian is `scores`."""
        each = measurements.distributions
        location, unit = each.map(lambda family: family.gaussian_scale)
        if scores is not None:
            widened = each.apply(lambda family, f: family.widened(f), jnp.sqrt(scores.variance))
            families, factors = zip(*widened, strict=True)
            measurements = eqx.tree_at(lambda m: m.distributions.families, measurements, families)
            unit *= each.join(factors)
        return cls(measurements, scores, location, unit)

    @property
    def mean(self) -> Float[Array, " m"]:
        """Typical measurements."""
        return self._used(self.measurements.distributions.map(lambda family: family.centre))

    @property
    def variance(self) -> Float[Array, " m"]:
        """The square of their spread about that."""
        return self._used(self.measurements.distributions.map(lambda f: f.spread**2), 1.0)

    @property
    def ceiling(self) -> Float[Array, ""]:
        """About the greatest value of `log_prob`."""
        return jnp.maximum(-0.5 * jnp.log(self.variance), 0.0).sum()

    def whiten(self, residual: Float[Array, "m *k"]) -> Float[Array, "m *k"]:
        """The `residual` in units of the spread."""
        return (residual.T / jnp.broadcast_to(jnp.sqrt(self.variance), residual.T.shape)).T

    def _used(self, values: Array, otherwise: float = 0.0) -> Array:
        return jnp.where(self.measurements.weight > 0, values, otherwise)

    def sample(self, normal: Float[Array, " m"]) -> Float[Array, " m"]:
        """A draw, if `normal` is standard normal."""
        if self.scores is not None:
            normal = self._used((self.scores.sample(normal) - self.location) / self.unit)
        return self._used(self.measurements.distributions.map(lambda f, z: f.quantile(z), normal))

    def log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        """The log density of `y`, but no less than a floor that keeps its products finite."""
        if self.scores is None:
            return jnp.maximum(self.measurements.log_probs(y).sum(), -1e100)
        residual, scale = self.measurements.at(lambda family, y: family.standardised(y), y)
        log_prob = self.scores.log_prob(self._used(self.location + self.unit * residual))
        return jnp.maximum(log_prob + self._used(jnp.log(self.unit / scale)).sum(), -1e100)

    def log_prob_of_sample(self, normal: Float[Array, " m"]) -> Float[Array, ""]:
        """`log_prob(sample(normal))`."""
        return self.log_prob(self.sample(normal))
