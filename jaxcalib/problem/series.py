"""Errors that are correlated along a series, by `exp(−distance / length)`.

Such errors form a Markov chain: given the one before, each is independent of all earlier ones. So
a likelihood needs only each measurement's predecessor, and no solver or scan.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jaxcalib._util.arrays import namespace
from jaxcalib.gaussian import Dense, Gaussian, LowRank, as_low_rank, cholesky, scale_rows

# The least distance in length scales. It keeps a planned point on top of another one finite.
_LEAST_DECAY = 1e-10
# Up to this many numbers, adding a surrogate's error densely is quick enough.
_MAX_DENSE_SUM = 128


class Links(NamedTuple):
    """For each number, the index of the one before it in its series, and the `distance` to it.

    The first of a series, and a number in none, is its own predecessor.
    """

    previous: Int[Any, "*m"]
    distance: Float[Any, "*m"]


def link(points: Float[Any, "n k"], along: int, used: Bool[Any, "n c"]) -> Links:
    """Link the rows that are `used`, in each column, whose `points` differ only `along` an axis."""
    xp, (n, k) = namespace(points, used), points.shape
    position, others = points[:, along], [points[:, j] for j in range(k) if j != along]
    order, rows = xp.lexsort((position, *others)), np.arange(n)[:, None]
    accumulate: Any = np.maximum.accumulate if xp is np else jax.lax.cummax
    latest = accumulate(xp.where(used[order], rows, -1))
    before = xp.concatenate([xp.full_like(latest[:1], -1), latest[:-1]])[xp.argsort(order)]
    previous, linked = order[before], used & (before >= 0)
    for other in others:
        linked &= other[previous] == other[:, None]
    previous = xp.where(linked, previous, rows)
    return Links(previous, position[:, None] - position[previous])


def along_points(x: Float[Any, "n d"], along: int, used: Bool[Any, "n c"]) -> Links:
    """Links by flat index, where each output is a series along one of the controls."""
    rows, distance = link(x, along, used)
    return Links(rows * used.shape[1] + np.arange(used.shape[1])[None], distance)


def along_outputs(coordinates: Float[Any, "c k"], along: int, used: Bool[Any, "n c"]) -> Links:
    """Links by flat index, where each row holds series along one of the outputs' coordinates."""
    columns, distance = link(coordinates, along, used.T)
    return Links(columns.T + used.shape[1] * np.arange(len(used))[:, None], distance.T)


class Markov(Gaussian):
    """Errors of sd `scale`, each correlated with the `previous` one by `correlation`.

    If the points are `separate`, no series runs from one point to another.
    """

    scale: Float[Array, " m"]
    correlation: Float[Array, " m"]
    previous: Int[Array, " m"]
    separate: bool = eqx.field(static=True)

    @classmethod
    def of(cls, mean: Array, scale: Array, links: Links, length: Array, separate: bool) -> "Markov":
        """The errors whose correlation falls by a factor of e over each `length`."""
        linked = links.previous != np.arange(len(mean))
        decay = jnp.maximum(links.distance * (1 / length), _LEAST_DECAY)
        return cls(mean, scale, jnp.where(linked, jnp.exp(-decay), 0.0), links.previous, separate)

    @property
    def _unexplained(self) -> Array:
        """The share of each variance that is left, given the error before."""
        return 1 - self.correlation**2

    @property
    def variance(self) -> Array:
        return self.scale**2

    @property
    def covariance(self) -> Array:
        root = self._colour(jnp.eye(len(self.mean)))
        return root @ root.T

    @property
    def half_log_det(self) -> Array:
        return 0.5 * jnp.log(self.variance * self._unexplained).sum()

    @property
    def operations(self) -> int:
        return len(self.mean)

    @property
    def precisions(self) -> Array:
        passed_on = self.correlation**2 / self._unexplained
        return (1 / self._unexplained).at[self.previous].add(passed_on) / self.variance

    def whiten(self, residual: Array) -> Array:
        standard = scale_rows(1 / self.scale, residual)
        innovations = standard - scale_rows(self.correlation, standard[self.previous])
        return scale_rows(jax.lax.rsqrt(self._unexplained), innovations)

    def _colour(self, normal: Array) -> Array:
        """The inverse of `whiten`. Each turn doubles how far back the sums reach."""

        def double(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            sums, factor, previous = state
            sums += scale_rows(factor, sums[previous])
            return sums, factor * factor[previous], previous[previous]

        first = scale_rows(jnp.sqrt(self._unexplained), normal), self.correlation, self.previous
        turns = (len(normal) - 1).bit_length()
        return scale_rows(self.scale, jax.lax.fori_loop(0, turns, double, first)[0])

    def sample(self, normal: Array) -> Array:
        return self.mean + self._colour(normal)

    def measured(self, gain: Array, variance: Array) -> Dense:
        return Dense(self.mean, self.covariance).measured(gain, variance)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h, size = len(head), len(self.mean)
        if self.separate:
            rest = jax.tree.map(lambda part: part[h:], self)
            return self._head(h), replace(rest, previous=rest.previous - h)
        # The rest's precision is a block of the sparse one, so the time is linear in the head.
        known = jnp.pad(head - self.mean[:h], (0, size - h))
        white = self.whiten(jnp.column_stack([known, jnp.eye(size, size - h, -h)]))
        lower = cholesky(white[:, 1:].T @ white[:, 1:])
        root = solve_triangular(lower, jnp.eye(size - h), lower=True)
        shift = root.T @ (root @ (white[:, 0] @ white[:, 1:]))
        return self._head(h), Dense(self.mean[h:] - shift, root.T @ root)

    def _head(self, h: int) -> "Markov":
        """The marginal of the first `h` numbers, whose links jump over the others."""
        correlation, previous = self.correlation, self.previous
        for _ in range(0 if self.separate else (len(previous) - h).bit_length()):
            jumps = previous >= h
            correlation = jnp.where(jumps, correlation * correlation[previous], correlation)
            previous = jnp.where(jumps, previous[previous], previous)
        previous = jnp.where(previous >= h, np.arange(len(previous)), previous)
        return Markov(self.mean[:h], self.scale[:h], correlation[:h], previous[:h], self.separate)

    def variance_terms(self, nearby: Self) -> Array:
        coefficient = nearby.correlation * nearby.scale / nearby.scale[self.previous]
        leverage = self.scale[self.previous] / self.scale * jax.lax.rsqrt(self._unexplained)
        log_variance = jnp.log(nearby.variance * nearby._unexplained)
        return jnp.stack([leverage * coefficient, np.sqrt(0.5) * log_variance])

    def with_error(self, error: Gaussian) -> Gaussian:
        """With the covariance of an independent `error` added.

        Among many numbers, a surrogate's error has low rank but for a small diagonal part. That
        part is taken to stay diagonal under whitening, which keeps the time linear.
        """
        low_rank = as_low_rank(error)
        if low_rank is None or len(self.mean) <= _MAX_DENSE_SUM:
            return self.plus(error.covariance)
        diagonal, root = low_rank
        share = diagonal / self.variance
        white = (share + self.correlation**2 * share[self.previous]) / self._unexplained
        inner = LowRank.of(jnp.zeros(len(share)), 1 + white, self.whiten(root))
        return _Coloured(self.mean, self, inner, error.variance)


class _Coloured(Gaussian):
    """Numbers that follow `inner` once they are whitened by the `chain`."""

    chain: Markov
    inner: Gaussian
    added_variance: Float[Array, " m"]

    @property
    def variance(self) -> Array:
        return self.chain.variance + self.added_variance

    @property
    def covariance(self) -> Array:
        return self.chain._colour(self.chain._colour(self.inner.covariance).T)

    @property
    def half_log_det(self) -> Array:
        return self.chain.half_log_det + self.inner.half_log_det

    @property
    def operations(self) -> int:
        return self.inner.operations

    def whiten(self, residual: Array) -> Array:
        return self.inner.whiten(self.chain.whiten(residual))

    def sample(self, normal: Array) -> Array:
        return self.mean + self.chain._colour(self.inner.sample(normal))

    def measured(self, gain: Array, variance: Array) -> Dense:
        return Dense(self.mean, self.covariance).measured(gain, variance)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        return Dense(self.mean, self.covariance).split(head)
