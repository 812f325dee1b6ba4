"""Multivariate normal distributions, with one class for each structure of covariance.

Likelihoods, design criteria and run selection use only the methods of `Gaussian`, so each gets the
cheapest algebra that the structure allows. The `m = n·q` numbers are ordered point by point.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxcalib._util.limits import MAX_DENSE

# Up to this many numbers, copying a factor's repeated rows is quicker than indexing them.
_MAX_COPIED_FACTOR = 2**17


def standard_log_prob(z: Array) -> Array:
    """The standard normal log density of each element."""
    return -0.5 * (z**2 + np.log(2 * np.pi))


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of a symmetric matrix; NaN if it is not positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def scale_rows(factor: Array, array: Array) -> Array:
    """Multiply each row of a vector or matrix by its own factor."""
    return factor.reshape(-1, *[1] * (array.ndim - 1)) * array


class Gaussian(eqx.Module):
    """A normal distribution over `m` numbers, with covariance `V`.

    Each subclass chooses one square root `R`, with `R Rᵀ = V`; it need not be triangular.
    """

    mean: Float[Array, " m"]

    @property
    @abstractmethod
    def variance(self) -> Float[Array, " m"]:
        """The diagonal of `V`."""

    @property
    @abstractmethod
    def covariance(self) -> Float[Array, "m m"]:
        """`V` as a dense matrix."""

    @property
    @abstractmethod
    def half_log_det(self) -> Float[Array, ""]:
        """`½ log det V`."""

    @property
    @abstractmethod
    def operations(self) -> int:
        """Roughly how many arithmetic operations a log density takes, from the shapes alone."""

    @abstractmethod
    def whiten(self, residual: Float[Array, "m *k"]) -> Float[Array, "m *k"]:
        """`R⁻¹ residual`, for a vector or for each column of a matrix."""

    @abstractmethod
    def sample(self, normal: Float[Array, " m"]) -> Float[Array, " m"]:
        """`mean + R normal`: a draw, if `normal` is standard normal."""

    @abstractmethod
    def measured(self, gain: Float[Array, " m"], variance: Float[Array, " m"]) -> "Gaussian":
        """The distribution of `gain · self + noise`, for independent noise of that variance."""

    @abstractmethod
    def split(self, head: Float[Array, " h"]) -> tuple["Gaussian", "Gaussian"]:
        """The marginal of the first points, and the conditional of the rest given `head` there."""

    @property
    def precisions(self) -> Float[Array, " m"]:
        """The diagonal of `V⁻¹`."""
        return (self.whiten(jnp.eye(len(self.mean))) ** 2).sum(axis=0)

    def variance_terms(self, nearby: Self) -> Float[Array, "k m"]:
        """Functions of `nearby` whose squared slopes sum to the Fisher information in `V` here.

        This is for a covariance of which only independent variances change.
        """
        return np.sqrt(0.5) * jnp.log(nearby.variance)[None]

    def with_mean(self, mean: Float[Array, " m"]) -> Self:
        """The same covariance about another mean."""
        return replace(self, mean=mean)

    def plus(self, covariance: Float[Array, "m m"]) -> "Dense":
        """The distribution after adding an independent error with this covariance."""
        return Dense(self.mean, self.covariance + covariance)

    def repeated(self, rows: np.ndarray) -> "Gaussian":
        """The distribution of `self[rows]`, where `rows` lists whole points and may repeat them."""
        jitter = jnp.diag(1e-10 * self.variance + 1e-200)
        root = cholesky(self.covariance + jitter)
        return LowRank.of(self.mean, jnp.zeros(len(root)), root).repeated(rows)

    def log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        """The log density of `y`."""
        return self.log_prob_of_sample(self.whiten(y - self.mean))

    def log_prob_of_sample(self, normal: Float[Array, " m"]) -> Float[Array, ""]:
        """`log_prob(sample(normal))`, without the solve."""
        return standard_log_prob(normal).sum() - self.half_log_det


class Diagonal(Gaussian):
    """Independent numbers."""

    diagonal: Float[Array, " m"]

    @property
    def variance(self) -> Array:
        return self.diagonal

    @property
    def covariance(self) -> Array:
        return jnp.diag(self.diagonal)

    @property
    def half_log_det(self) -> Array:
        return 0.5 * jnp.log(self.diagonal).sum()

    @property
    def operations(self) -> int:
        return len(self.mean)

    @property
    def precisions(self) -> Array:
        return 1 / self.diagonal

    def whiten(self, residual: Array) -> Array:
        return scale_rows(1 / jnp.sqrt(self.diagonal), residual)

    def sample(self, normal: Array) -> Array:
        return self.mean + jnp.sqrt(self.diagonal) * normal

    def measured(self, gain: Array, variance: Array) -> "Diagonal":
        return Diagonal(gain * self.mean, gain**2 * self.diagonal + variance)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h = len(head)
        first = Diagonal(self.mean[:h], self.diagonal[:h])
        return first, Diagonal(self.mean[h:], self.diagonal[h:])


class Dense(Gaussian):
    """Any covariance."""

    matrix: Float[Array, "m m"]

    @property
    def variance(self) -> Array:
        return jnp.diag(self.matrix)

    @property
    def covariance(self) -> Array:
        return self.matrix

    @property
    def half_log_det(self) -> Array:
        return jnp.log(jnp.diag(cholesky(self.matrix))).sum()

    @property
    def operations(self) -> int:
        return len(self.mean) ** 3

    def whiten(self, residual: Array) -> Array:
        return solve_triangular(cholesky(self.matrix), residual, lower=True)

    def sample(self, normal: Array) -> Array:
        return self.mean + cholesky(self.matrix) @ normal

    def measured(self, gain: Array, variance: Array) -> "Dense":
        noise = jnp.eye(len(gain)) * variance[None]
        return Dense(gain * self.mean, jnp.outer(gain, gain) * self.matrix + noise)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h = len(head)
        first = Dense(self.mean[:h], self.matrix[:h, :h])
        cross = first.whiten(self.matrix[:h, h:])
        mean = self.mean[h:] + first.whiten(head - first.mean) @ cross
        return first, Dense(mean, self.matrix[h:, h:] - cross.T @ cross)


class Blocks(Gaussian):
    """Outputs that are independent of each other, each with its own covariance over the points."""

    matrices: Float[Array, "q n n"]

    def _map(self, fn: Callable[..., Any], *arrays: Array) -> Any:
        """Apply `fn` to each output's `Dense` Gaussian and its part of the `arrays`."""
        q = len(self.matrices)
        by_output = [a.reshape(-1, q, *a.shape[1:]).swapaxes(0, 1) for a in (self.mean, *arrays)]
        mapped = jax.vmap(lambda matrix, mean, *parts: fn(Dense(mean, matrix), *parts))
        return mapped(self.matrices, *by_output)

    @staticmethod
    def _from_stack(stacked: Dense) -> "Blocks":
        return Blocks(stacked.mean.T.ravel(), stacked.matrix)

    @property
    def variance(self) -> Array:
        return jnp.diagonal(self.matrices, axis1=1, axis2=2).T.ravel()

    @property
    def covariance(self) -> Array:
        full = jnp.einsum("aij,ab->iajb", self.matrices, np.eye(len(self.matrices)))
        return full.reshape(len(self.mean), -1)

    @property
    def half_log_det(self) -> Array:
        return self._map(lambda block: block.half_log_det).sum()

    @property
    def operations(self) -> int:
        return self.matrices.size * self.matrices.shape[1]

    @property
    def precisions(self) -> Array:
        return self._map(lambda block: block.precisions).T.ravel()

    def whiten(self, residual: Array) -> Array:
        return self._map(Dense.whiten, residual).swapaxes(0, 1).reshape(residual.shape)

    def sample(self, normal: Array) -> Array:
        return self._map(Dense.sample, normal).T.ravel()

    def measured(self, gain: Array, variance: Array) -> "Blocks":
        return self._from_stack(self._map(Dense.measured, gain, variance))

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        first, rest = self._map(Dense.split, head)
        return self._from_stack(first), self._from_stack(rest)


class _DiagonalPlusLowRank(Gaussian):
    """`V = D + U Uᵀ` for `U = diag(gain) F`, at a cost linear in `m` by the Woodbury identity.

    With `W = D^-½ U` and `L Lᵀ = I + WᵀW`, the root is `R = D^½ (I + W (I + L)⁻¹ Wᵀ)`, whose
    inverse is `(I − W (I + L)⁻ᵀ L⁻¹ Wᵀ) D^-½`. It needs `D > 0`. Subclasses say how `F` is stored.
    """

    diagonal: Float[Array, " m"]
    gain: Float[Array, " m"]

    @property
    @abstractmethod
    def _full_factor(self) -> Float[Array, "m rank"]:
        """`F` as a matrix."""

    @property
    @abstractmethod
    def _gram(self) -> Float[Array, "rank rank"]:
        """`WᵀW`."""

    @abstractmethod
    def _transpose_times(self, array: Float[Array, "m *k"]) -> Float[Array, "rank *k"]:
        """`Fᵀ array`."""

    @abstractmethod
    def _times(self, array: Float[Array, "rank *k"]) -> Float[Array, "m *k"]:
        """`F array`."""

    @property
    def _weights(self) -> Float[Array, " m"]:
        """What turns each row of `F` into that of `W`."""
        return self.gain / jnp.sqrt(self.diagonal)

    @property
    def _lower(self) -> Float[Array, "rank rank"]:
        """`L`."""
        gram = self._gram
        return cholesky(jnp.eye(len(gram)) + gram)

    def _solve(self, lower: Array, array: Float[Array, "m *k"]) -> Float[Array, "rank *k"]:
        """`lower⁻¹ Wᵀ array`."""
        reduced = self._transpose_times(scale_rows(self._weights, array))
        return solve_triangular(lower, reduced, lower=True)

    @property
    def low_rank_root(self) -> Float[Array, "m rank"]:
        """`U` as a matrix."""
        return scale_rows(self.gain, self._full_factor)

    @property
    def covariance(self) -> Array:
        return jnp.diag(self.diagonal) + self.low_rank_root @ self.low_rank_root.T

    @property
    def half_log_det(self) -> Array:
        return 0.5 * jnp.log(self.diagonal).sum() + jnp.log(jnp.diag(self._lower)).sum()

    @property
    def precisions(self) -> Array:
        rows = scale_rows(self._weights, self._full_factor)
        explained = solve_triangular(self._lower, rows.T, lower=True) ** 2
        return (1 - explained.sum(axis=0)) / self.diagonal

    def whiten(self, residual: Array) -> Array:
        lower, scaled = self._lower, scale_rows(1 / jnp.sqrt(self.diagonal), residual)
        inner = self._solve(lower, scaled)
        inner = solve_triangular(jnp.eye(len(lower)) + lower, inner, lower=True, trans=1)
        return scaled - scale_rows(self._weights, self._times(inner))

    def sample(self, normal: Array) -> Array:
        lower = self._lower
        inner = self._solve(jnp.eye(len(lower)) + lower, normal)
        return self.mean + jnp.sqrt(self.diagonal) * normal + self.gain * self._times(inner)

    def measured(self, gain: Array, variance: Array) -> Self:
        diagonal = gain**2 * self.diagonal + variance
        return replace(self, mean=gain * self.mean, diagonal=diagonal, gain=gain * self.gain)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h, root = len(head), self.low_rank_root
        first = LowRank.of(self.mean[:h], self.diagonal[:h], root[:h])
        lower = first._lower
        factor = solve_triangular(lower, root[h:].T, lower=True).T
        shift = factor @ first._solve(lower, (head - first.mean) / jnp.sqrt(first.diagonal))
        return first, LowRank.of(self.mean[h:] + shift, self.diagonal[h:], factor)


class LowRank(_DiagonalPlusLowRank):
    """`F` is `factor`. For replicates it is `factor[rows]`, which is never formed."""

    factor: Float[Array, "u rank"]
    rows: Int[Array, " m"] | None = None

    @classmethod
    def of(cls, mean: Array, diagonal: Array, factor: Float[Array, "m rank"]) -> "LowRank":
        """The Gaussian of covariance `diag(diagonal) + factor @ factor.T`."""
        return cls(mean, diagonal, jnp.ones(len(mean)), factor)

    def _repeat(self, array: Float[Array, "u *k"]) -> Float[Array, "m *k"]:
        return array if self.rows is None else array[self.rows]

    def _sum_repeats(self, array: Float[Array, "m *k"]) -> Float[Array, "u *k"]:
        if self.rows is None:
            return array
        return jax.ops.segment_sum(array, self.rows, len(self.factor))

    @property
    def _full_factor(self) -> Array:
        return self._repeat(self.factor)

    @property
    def _gram(self) -> Array:
        return self.factor.T @ scale_rows(self._sum_repeats(self._weights**2), self.factor)

    def _transpose_times(self, array: Array) -> Array:
        return self.factor.T @ self._sum_repeats(array)

    def _times(self, array: Array) -> Array:
        return self._repeat(self.factor @ array)

    @property
    def variance(self) -> Array:
        return self.diagonal + self.gain**2 * self._repeat((self.factor**2).sum(axis=1))

    @property
    def operations(self) -> int:
        distinct, rank = self.factor.shape
        return len(self.mean) + (distinct + rank) * rank**2

    def repeated(self, rows: np.ndarray) -> "LowRank":
        vectors = self.mean[rows], self.diagonal[rows], self.gain[rows]
        if len(rows) * self.factor.shape[1] <= _MAX_COPIED_FACTOR:
            return LowRank(*vectors, self._full_factor[rows])
        return LowRank(*vectors, self._full_factor, jnp.asarray(rows))


class Factored(_DiagonalPlusLowRank):
    """`F` holds `C` independent components over `n` points and `q` outputs, and is never formed.

    Component `c` has covariance `roots[c] @ roots[c].T` at `u` knots. `bases[c]` interpolates it to
    the points, and `loadings[:, c]` spreads it over the outputs. Under `vmap`, if only the mean and
    the roots vary, the sum over points and outputs in `WᵀW` is computed once.
    """

    loadings: Float[Array, "q C"]
    bases: Float[Array, "C n u"]
    roots: Float[Array, "C u u"]

    @property
    def _full_factor(self) -> Array:
        factor = jnp.einsum("cik,ac->iack", self.bases @ self.roots, self.loadings)
        return factor.reshape(len(self.mean), -1)

    @property
    def _gram(self) -> Array:
        (q, components), knots = self.loadings.shape, self.roots.shape[1]
        pairs = (self.loadings[:, :, None] * self.loadings[:, None]).reshape(q, -1)
        by_point = (self._weights.reshape(-1, q) ** 2 @ pairs).reshape(-1, components, components)
        weighted = jnp.einsum("icd,dil->cidl", by_point, self.bases)
        by_knot = jnp.einsum("cik,cidl->ckdl", self.bases, weighted)
        half = jnp.einsum("cka,ckdl->cadl", self.roots, by_knot)
        return jnp.einsum("cadl,dlb->cadb", half, self.roots).reshape(components * knots, -1)

    def _transpose_times(self, array: Array) -> Array:
        by_output = array.reshape(self.bases.shape[1], len(self.loadings), -1)
        by_point = jnp.einsum("iaz,ac->ciz", by_output, self.loadings)
        return (self.roots.mT @ (self.bases.mT @ by_point)).reshape(-1, *array.shape[1:])

    def _times(self, array: Array) -> Array:
        by_point = self.bases @ (self.roots @ array.reshape(*self.roots.shape[:2], -1))
        return jnp.einsum("ciz,ac->iaz", by_point, self.loadings).reshape(-1, *array.shape[1:])

    @property
    def variance(self) -> Array:
        by_point = ((self.bases @ self.roots) ** 2).sum(axis=2)
        return self.diagonal + self.gain**2 * (by_point.T @ self.loadings.T**2).ravel()

    @property
    def operations(self) -> int:
        components, points, knots = self.bases.shape
        rank = components * knots
        return len(self.mean) * components**2 + (points + rank) * rank**2

    def repeated(self, rows: np.ndarray) -> "Factored":
        q = len(self.loadings)
        vectors = self.mean[rows], self.diagonal[rows], self.gain[rows]
        return Factored(*vectors, self.loadings, self.bases[:, rows[::q] // q], self.roots)


def as_low_rank(gaussian: Gaussian) -> tuple[Array, Array] | None:
    """The diagonal `D` and the root `U` of a covariance that is held as `D + U Uᵀ`."""
    if isinstance(gaussian, _DiagonalPlusLowRank):
        return gaussian.diagonal, gaussian.low_rank_root
    if isinstance(gaussian, Blocks) and gaussian.matrices.shape[1] == 1:
        return gaussian.variance, jnp.zeros((len(gaussian.mean), 1))
    return None


def independent_sum(a: Gaussian, b: Gaussian) -> Gaussian:
    """The distribution of `a + b`, in the cheapest structure that holds it."""
    mean = a.mean + b.mean
    if isinstance(a, Diagonal):
        return b.measured(jnp.ones(len(mean)), a.diagonal).with_mean(mean)
    if isinstance(a, Blocks) and isinstance(b, Blocks):
        return Blocks(mean, a.matrices + b.matrices)
    if isinstance(b, Blocks) and b.matrices.shape[1] == 1:
        return independent_sum(Diagonal(b.mean, b.variance), a)
    if isinstance(a, _DiagonalPlusLowRank) and isinstance(b, _DiagonalPlusLowRank):
        factor = jnp.concatenate([a.low_rank_root, b.low_rank_root], axis=1)
        return LowRank.of(mean, a.diagonal + b.diagonal, factor)
    if len(mean) > MAX_DENSE:
        raise ValueError(
            f"The surrogate's error and the discrepancy make a dense covariance of {len(mean):,} "
            f"numbers, above the limit of {MAX_DENSE:,}. Use fewer outputs or points, or leave out "
            "the discrepancy, as predict(..., discrepancy=False) does."
        )
    return Dense(mean, a.covariance + b.covariance)
