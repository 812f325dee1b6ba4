"""Normal errors, on the outputs' own scale or in logs, and Student's."""

from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.problem.families.base import HALF_LOG_2PI, DevianceFamily, ErrorFamily, beta_cdf
from jaxcalib.problem.families.quadrature import Support

# The least output on the log scale: far below any measurement, and its square is still a number.
_LEAST_OUTPUT = 1e-100


class NormalFamily(ErrorFamily):
    """`y` is normal about `mean`; or if `log`, their logs are. A series has a `length`."""

    sd: Array
    log: bool = eqx.field(static=True, default=False)
    length: Array | None = None

    def _scaled(self, y: Array) -> Array:
        return jnp.log(y) if self.log else y

    @property
    def spread(self) -> Array:
        return self.sd * self.mean if self.log else self.sd

    @property
    def support(self) -> Support:
        return Support(0.0 if self.log else None)

    @property
    def gaussian_scale(self) -> tuple[Array, Array]:
        return self._scaled(self.mean), self.sd

    @property
    def correlation_length(self) -> Array:
        return super().correlation_length if self.length is None else self.length

    def with_sd(self, sd: Array) -> Self:
        return replace(self, sd=jnp.where(jnp.isnan(sd), self.sd, sd))

    def inside(self, margin: Array) -> Array:
        return jnp.maximum(self.mean, margin + _LEAST_OUTPUT) if self.log else self.mean

    def _score(self, y: Array) -> Array:
        return (self._scaled(y) - self._scaled(self.mean)) / self.sd

    def quantile(self, normal: Array) -> Array:
        return self.mean * jnp.exp(self.sd * normal) if self.log else self.mean + self.sd * normal

    def standardised(self, y: Array) -> tuple[Array, Array]:
        return self._score(y), self.sd * y if self.log else self.sd

    def slope(self, y: Array | None = None) -> Array:
        return 1 / self.spread

    def log_prob(self, y: Array) -> Array:
        log_scale = jnp.log(self.sd) + (jnp.log(y) if self.log else 0.0)
        return -0.5 * self._score(y) ** 2 - log_scale - HALF_LOG_2PI

    def log_tail(self, limit: Array, upper: bool) -> Array:
        return log_ndtr((-1 if upper else 1) * self._score(limit))

    def draw(self, key: PRNGKeyArray) -> Array:
        return self.quantile(jax.random.normal(key, self.mean.shape))

    def information_terms(self, nearby: Self) -> tuple[Array, Array]:
        return jnp.zeros(self.mean.shape), jnp.zeros((0, *self.mean.shape))


class StudentFamily(DevianceFamily):
    """Student's t with `df` degrees of freedom, about `mean` and times `scale`."""

    scale: Array
    df: Array

    @property
    def spread(self) -> Array:
        return self.scale

    @property
    def curvature_sd(self) -> Array:
        return self.scale * jnp.sqrt(self.df / (self.df + 1))

    def deviance(self, y: Array) -> Array:
        return (self.df + 1) * jnp.log(1 + ((y - self.mean) / self.scale) ** 2 / self.df)

    def log_peak(self, y: Array) -> Array:
        ratio = gammaln((self.df + 1) / 2) - gammaln(self.df / 2)
        return ratio - jnp.log(np.pi * self.df) / 2 - jnp.log(self.scale)

    def log_tail(self, limit: Array, upper: bool) -> Array:
        t = (-1 if upper else 1) * (limit - self.mean) / self.scale
        # The derivative of the beta function is infinite at t = 0, so a line bridges that point.
        central = jnp.abs(t) < 1e-4
        share = self.df / (self.df + jnp.where(central, 1.0, t) ** 2)
        beyond = beta_cdf(self.df / 2, jnp.full(t.shape, 0.5), share) / 2
        line = 0.5 + t * self.scale * jnp.exp(self.log_peak(limit))
        return jnp.log(jnp.where(central, line, jnp.where(t < 0, beyond, 1 - beyond)) + 1e-300)

    def draw(self, key: PRNGKeyArray) -> Array:
        # Bailey's polar method, which needs no rejection loop.
        radius, angle = jax.random.uniform(key, (2, *self.mean.shape), minval=1e-16)
        size = jnp.sqrt(self.df * jnp.expm1(-2 / self.df * jnp.log(radius)))
        return self.mean + self.scale * size * jnp.cos(2 * np.pi * angle)

    def with_sd(self, sd: Array) -> Self:
        return replace(self, scale=jnp.where(jnp.isnan(sd), self.scale, sd))

    def to_linear(self, residual: Array) -> Array:
        share = residual**2 / (self.df + 1) + 1e-30
        return residual * jnp.sqrt(jnp.expm1(share) / share)

    def from_linear(self, linear: Array) -> Array:
        share = linear**2 / (self.df + 1) + 1e-30
        return linear * jnp.sqrt(jnp.log1p(share) / share)

    def widened(self, factor: Array) -> tuple[Self, Array]:
        return replace(self, scale=self.scale * factor), factor

    def information_terms(self, nearby: Self) -> tuple[Array, Array]:
        location = jnp.sqrt((self.df + 1) / (self.df + 3)) / self.scale * nearby.mean
        return location, (jnp.sqrt(2 * self.df / (self.df + 3)) * jnp.log(nearby.scale))[None]
