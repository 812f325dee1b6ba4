"""Counts: Poisson, negative binomial and binomial."""

from abc import abstractmethod
from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc, gammaln
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.problem.families.base import DevianceFamily, beta_cdf
from jaxcalib.problem.families.quadrature import Support

# Keeps a log finite at an expected count of exactly zero.
_TINY = 1e-300
# A surrogate's mean is kept this far inside its range, which no number of counts could tell from 0.
_LEAST_OUTPUT = 1e-12


def _y_log_y(y: Array) -> Array:
    return y * jnp.log(jnp.where(y > 0, y, 1.0))


def _y_log_ratio(y: Array, expected: Array) -> Array:
    """`y log(y / expected)`. The two logs are apart, so that many pairs share them."""
    return _y_log_y(y) - y * jnp.log(expected + _TINY)


def _stirling(y: Array) -> Array:
    """`log(yʸ e⁻ʸ / y!)`."""
    return _y_log_y(y) - y - gammaln(y + 1)


class CountFamily(DevianceFamily):
    """Whole numbers from zero up."""

    @abstractmethod
    def _cumulative(self, count: Array, upper: bool) -> Array:
        """The probability of fewer than `count`, which is 1 or more; or if `upper`, of the rest."""

    @property
    @abstractmethod
    def natural(self) -> Array:
        """The natural parameter: the output enters `log_prob(y) − log_prob(0)` as `y` times it."""

    @property
    def discrete(self) -> bool:
        return True

    @property
    def support(self) -> Support:
        return Support(0.0)

    def inside(self, margin: Array) -> Array:
        return jnp.maximum(self.mean, margin + _LEAST_OUTPUT)

    def at_bound(self, y: Array) -> Array:
        return y == 0

    def log_tail(self, limit: Array, upper: bool) -> Array:
        count = jnp.floor(limit) + 1 if upper else jnp.ceil(limit)
        tail = self._cumulative(jnp.maximum(count, 1), upper)
        # Where the tail underflows, its nearest count holds most of it.
        nearest = self.log_prob(jnp.maximum(count - (not upper), 0))
        log_tail = jnp.where(tail > 1e-280, jnp.log(jnp.maximum(tail, 1e-280)), nearest)
        return jnp.where(count < 1, 0.0 if upper else -1e100, jnp.maximum(log_tail, -1e100))

    def information_terms(self, nearby: Self) -> tuple[Array, Array]:
        return nearby.centre / self.spread, jnp.zeros((0, *self.mean.shape))


class PoissonFamily(CountFamily):
    """Counts whose variance is their `mean`."""

    @property
    def spread(self) -> Array:
        return jnp.sqrt(self.mean + _TINY)

    @property
    def natural(self) -> Array:
        return jnp.log(self.mean + _TINY)

    def deviance(self, y: Array) -> Array:
        return 2 * (_y_log_ratio(y, self.mean) - (y - self.mean))

    def log_peak(self, y: Array) -> Array:
        return _stirling(y)

    def _cumulative(self, count: Array, upper: bool) -> Array:
        return (gammainc if upper else gammaincc)(count, self.mean + _TINY)

    def draw(self, key: PRNGKeyArray) -> Array:
        return jax.random.poisson(key, self.mean).astype(float)


class NegativeBinomialFamily(CountFamily):
    """Counts of variance `mean + mean² / concentration`."""

    concentration: Array

    @property
    def spread(self) -> Array:
        return jnp.sqrt(self.mean + self.mean**2 / self.concentration + _TINY)

    @property
    def natural(self) -> Array:
        return jnp.log(self.mean + _TINY) - jnp.log(self.mean + self.concentration)

    def deviance(self, y: Array) -> Array:
        k = self.concentration
        return 2 * (_y_log_ratio(y, self.mean) - _y_log_ratio(y + k, self.mean + k))

    def log_peak(self, y: Array) -> Array:
        k = self.concentration
        return _stirling(y) + _stirling(k) - _stirling(y + k) + jnp.log(k / (y + k))

    def log_prob(self, y: Array) -> Array:
        k = self.concentration
        ways = gammaln(y + k) - gammaln(k) - gammaln(y + 1)
        logs = y * jnp.log(self.mean + _TINY) - (y + k) * jnp.log(self.mean + k)
        return ways + k * jnp.log(k) + logs

    def _cumulative(self, count: Array, upper: bool) -> Array:
        k, total = self.concentration, self.concentration + self.mean
        return beta_cdf(count, k, self.mean / total) if upper else beta_cdf(k, count, k / total)

    def draw(self, key: PRNGKeyArray) -> Array:
        first, second = jax.random.split(key)
        rate = self.mean * jax.random.gamma(first, self.concentration) / self.concentration
        return jax.random.poisson(second, rate).astype(float)


class BinomialFamily(CountFamily):
    """Successes among `trials`, each with the probability `mean`."""

    trials: Array

    @property
    def centre(self) -> Array:
        return self.trials * self.mean

    @property
    def spread(self) -> Array:
        return jnp.sqrt(self.centre * (1 - self.mean) + _TINY)

    @property
    def natural(self) -> Array:
        return jnp.log(self.mean + _TINY) - jnp.log(1 - self.mean + _TINY)

    @property
    def support(self) -> Support:
        return Support(0.0, jnp.floor(self.trials))

    @property
    def room(self) -> Array:
        return jnp.minimum(self.mean, 1 - self.mean)

    def inside(self, margin: Array) -> Array:
        margin = jnp.minimum(margin + _LEAST_OUTPUT, 0.5)
        return jnp.clip(self.mean, margin, 1 - margin)

    def at_bound(self, y: Array) -> Array:
        return (y == 0) | (y == self.trials)

    def deviance(self, y: Array) -> Array:
        failures = _y_log_ratio(self.trials - y, self.trials * (1 - self.mean))
        return 2 * (_y_log_ratio(y, self.centre) + failures)

    def log_peak(self, y: Array) -> Array:
        peak = _stirling(y) + _stirling(jnp.abs(self.trials - y)) - _stirling(self.trials)
        return jnp.where(y > self.trials, -jnp.inf, peak)

    def _cumulative(self, count: Array, upper: bool) -> Array:
        rest = jnp.maximum(self.trials - count + 1, 0.5)
        tail = beta_cdf(count, rest, self.mean) if upper else beta_cdf(rest, count, 1 - self.mean)
        return jnp.where(count > self.trials, float(not upper), tail)

    def draw(self, key: PRNGKeyArray) -> Array:
        return jax.random.binomial(key, jnp.round(self.trials), self.mean)
