"""A family behind detection limits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.problem.families.base import HALF_LOG_2PI, ONE_SIDED, ErrorFamily
from jaxcalib.problem.families.continuous import NormalFamily
from jaxcalib.problem.families.quadrature import Support


class CensoredFamily(ErrorFamily):
    """Of a value beyond `low` or `high`, only the side is known. An absent limit is infinite.

    A continuous value at a limit counts as beyond it, and a count does not.
    """

    inner: ErrorFamily
    low: Array | None
    high: Array | None

    @classmethod
    def of(cls, inner: ErrorFamily, low: Array | None, high: Array | None) -> ErrorFamily:
        """`inner` behind these limits, which replace its own wherever they are finite."""
        if isinstance(inner, CensoredFamily):
            low, high = _replaced(inner.low, low), _replaced(inner.high, high)
            inner = inner.inner
        return inner if low is None and high is None else cls(inner.mean, inner, low, high)

    def _sides(self) -> Iterator[tuple[int, Array, Array]]:
        """For each limit: -1 or 1, the limit, and the log probability of a value beyond it."""
        for side, limit in (-1, self.low), (1, self.high):
            if limit is not None:
                finite = jnp.isfinite(limit)
                tail = self.inner.log_tail(jnp.where(finite, limit, 1.0), upper=side > 0)
                yield side, limit, jnp.where(finite, tail, -1e100)

    @property
    def _limited(self) -> Array:
        limits = [limit for limit in (self.low, self.high) if limit is not None]
        return jnp.isfinite(jnp.stack(limits)).any(axis=0)

    def _beyond(self, y: Array, side: int, limit: Array) -> Array:
        return side * y > side * limit if self.discrete else side * y >= side * limit

    def _measurable(self, y: Array) -> Array:
        return jnp.clip(y, self.low, self.high)

    @property
    def centre(self) -> Array:
        return self.inner.centre

    @property
    def spread(self) -> Array:
        return self.inner.spread

    @property
    def support(self) -> Support:
        return self.inner.support

    @property
    def discrete(self) -> bool:
        return self.inner.discrete

    def with_mean(self, mean: Array) -> Self:
        return replace(self, mean=mean, inner=self.inner.with_mean(mean))

    def with_sd(self, sd: Array) -> Self:
        return replace(self, inner=self.inner.with_sd(sd))

    def after(self, row: int) -> Self:
        limits = (limit if limit is None else limit[row:] for limit in (self.low, self.high))
        return type(self)(self.mean[row:], self.inner.after(row), *limits)

    def inside(self, margin: Array) -> Array:
        return self.inner.inside(margin)

    @property
    def room(self) -> Array:
        return self.inner.room

    def to_linear(self, residual: Array) -> Array:
        return self.inner.to_linear(residual)

    def from_linear(self, linear: Array) -> Array:
        return self.inner.from_linear(linear)

    def widened(self, factor: Array) -> tuple[Self, Array]:
        if isinstance(self.inner, NormalFamily):
            factor = jnp.where(self._limited, factor, 1.0)
            return replace(self, inner=self.inner.with_sd(self.inner.sd * factor)), factor
        inner, factor = self.inner.widened(factor)
        return replace(self, inner=inner), factor

    def slope(self, y: Array | None = None) -> Array:
        return self.inner.slope() if y is None else super().slope(y)

    def log_prob(self, y: Array) -> Array:
        log_prob = self.inner.log_prob(self._measurable(y))
        for side, limit, tail in self._sides():
            log_prob = jnp.where(self._beyond(y, side, limit), tail, log_prob)
        return log_prob

    def standardised(self, y: Array) -> tuple[Array, Array]:
        residual, scale = self.inner.standardised(self._measurable(y))
        for side, limit, tail in self._sides():
            beyond = self._beyond(y, side, limit)
            residual = jnp.where(beyond, side * jnp.sqrt(ONE_SIDED - 2 * tail), residual)
            scale = jnp.where(beyond, np.exp(-ONE_SIDED / 2 - HALF_LOG_2PI), scale)
        return residual, scale

    def log_tail(self, limit: Array, upper: bool) -> Array:
        return self.inner.log_tail(limit, upper)

    def probability_range(self, y: Array) -> tuple[Array, Array]:
        least, most = self.inner.probability_range(self._measurable(y))
        below = False if self.low is None else self._beyond(y, -1, self.low)
        above = False if self.high is None else self._beyond(y, 1, self.high)
        return (
            jnp.where(below, 0.0, jnp.where(above, most, least)),
            jnp.where(above, 1.0, jnp.where(below, least, most)),
        )

    @property
    def gaussian_scale(self) -> tuple[Array, Array]:
        mean, sd = self.inner.gaussian_scale
        return jnp.where(self._limited, 0.0, mean), jnp.where(self._limited, 1.0, sd)

    @property
    def correlation_length(self) -> Array:
        return self.inner.correlation_length

    def information_terms(self, nearby: Self) -> tuple[Array, Array]:
        first, others = super().information_terms(nearby)
        free_first, free_others = self.inner.information_terms(nearby.inner)
        limited = self._limited[None]
        others = jnp.concatenate(
            [jnp.where(limited, others, 0), jnp.where(limited, 0, free_others)]
        )
        return jnp.where(self._limited, first, free_first), others

    def quantile(self, normal: Array) -> Array:
        return self.inner.quantile(normal)

    def draw(self, key: PRNGKeyArray) -> Array:
        return self._measurable(self.inner.draw(key))

    @property
    def outcomes(self) -> tuple[Array, Array]:
        edges, step = jax.lax.stop_gradient(self.inner.edges), float(self.discrete)
        ends = (self.low, None if self.high is None else self.high + step)
        edges = jnp.clip(edges, *(end if end is None else end[None] for end in ends))
        nodes, masses = self.inner.in_cells(edges)
        for side, limit, tail in self._sides():
            nodes = jnp.concatenate([nodes, (limit + side * step)[None]])
            masses = jnp.concatenate([masses, jnp.exp(tail)[None]])
        return nodes, masses


def _replaced(old: Array | None, new: Array | None) -> Array | None:
    if old is None or new is None:
        return new if old is None else old
    return jnp.where(jnp.isfinite(new), new, old)
