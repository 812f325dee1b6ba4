"""The Gaussian that every method sees, in six structures, each with its own cheap algebra."""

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

# A factor of repeated rows is quicker written out, up to so many numbers.
_MOST_WRITTEN_OUT = 2**17


def standard_log_prob(z: Array) -> Array:
    """The standard normal log density of each element."""
    return -0.5 * (z**2 + np.log(2 * np.pi))


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of a symmetric matrix; NaN if it is not positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _rows(factor: Array, array: Array) -> Array:
    """Multiply each row of a vector or matrix by its own factor."""
    return factor.reshape(-1, *[1] * (array.ndim - 1)) * array


class Gaussian(eqx.Module):
    """A normal distribution over `m` numbers, with covariance `V`.

    Each structure chooses one square root `R`, with `R Rᵀ = V`; it need not be triangular.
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
        """About how much arithmetic a log density takes. It needs only the arrays' shapes."""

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
        """The distribution of the first points' numbers, and of the rest once those are `head`."""

    def plus(self, covariance: Float[Array, "m m"]) -> "Dense":
        """The distribution after adding an independent error with this covariance."""
        return Dense(self.mean, self.covariance + covariance)

    def repeated(self, rows: np.ndarray) -> "Gaussian":
        """The distribution of these `rows`, which are whole points, some of them more than once."""
        jitter = jnp.diag(1e-10 * self.variance + 1e-200)
        root = cholesky(self.covariance + jitter)
        return LowRank(self.mean, jnp.zeros(len(root)), root).repeated(rows)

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

    def whiten(self, residual: Array) -> Array:
        return _rows(1 / jnp.sqrt(self.diagonal), residual)

    def sample(self, normal: Array) -> Array:
        return self.mean + jnp.sqrt(self.diagonal) * normal

    def measured(self, gain: Array, variance: Array) -> "Diagonal":
        return Diagonal(gain * self.mean, gain**2 * self.diagonal + variance)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h = len(head)
        return Diagonal(self.mean[:h], self.diagonal[:h]), Diagonal(
            self.mean[h:], self.diagonal[h:]
        )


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
        link = first.whiten(self.matrix[:h, h:])
        mean = self.mean[h:] + first.whiten(head - first.mean) @ link
        return first, Dense(mean, self.matrix[h:, h:] - link.T @ link)


class Blocks(Gaussian):
    """Outputs that are independent of each other, each with its own covariance over the points."""

    matrices: Float[Array, "q n n"]

    def _each(self, fn: Callable[..., Any], *arrays: Array) -> Any:
        """`fn` of each output's Gaussian and its part of the `arrays`, with outputs second."""
        q = len(self.matrices)
        mean, *parts = (a.reshape(-1, q, *a.shape[1:]) for a in (self.mean, *arrays))
        mapped = jax.vmap(
            lambda matrix, mean, *own: fn(Dense(mean, matrix), *own), (0, *[1] * (1 + len(parts)))
        )
        return mapped(self.matrices, mean, *parts)

    @staticmethod
    def _joined(each: Dense) -> "Blocks":
        return Blocks(each.mean.T.ravel(), each.matrix)

    @property
    def variance(self) -> Array:
        return jnp.diagonal(self.matrices, axis1=1, axis2=2).T.ravel()

    @property
    def covariance(self) -> Array:
        spread = jnp.einsum("aij,ab->iajb", self.matrices, np.eye(len(self.matrices)))
        return spread.reshape(len(self.mean), -1)

    @property
    def half_log_det(self) -> Array:
        return self._each(lambda own: own.half_log_det).sum()

    @property
    def operations(self) -> int:
        return self.matrices.size * self.matrices.shape[1]

    def whiten(self, residual: Array) -> Array:
        return self._each(Dense.whiten, residual).swapaxes(0, 1).reshape(residual.shape)

    def sample(self, normal: Array) -> Array:
        return self._each(Dense.sample, normal).T.ravel()

    def measured(self, gain: Array, variance: Array) -> "Blocks":
        return self._joined(self._each(Dense.measured, gain, variance))

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        first, rest = self._each(Dense.split, head)
        return self._joined(first), self._joined(rest)


class _Woodbury(Gaussian):
    """`V = D + U Uᵀ`, at a cost linear in `m`.

    With `W = D^-½ U` and `L Lᵀ = I + WᵀW`, the root is `R = D^½ (I + W (I + L)⁻¹ Wᵀ)`, whose
    inverse is `(I − W (I + L)⁻ᵀ L⁻¹ Wᵀ) D^-½`. Factorising needs `D > 0`.
    """

    diagonal: Float[Array, " m"]

    @property
    @abstractmethod
    def _gram(self) -> Float[Array, "rank rank"]:
        """`WᵀW`."""

    @abstractmethod
    def _inward(self, array: Float[Array, "m *k"]) -> Float[Array, "rank *k"]:
        """`Wᵀ array`."""

    @abstractmethod
    def _outward(self, array: Float[Array, "rank *k"]) -> Float[Array, "m *k"]:
        """`W array`."""

    def _roots(self) -> tuple[Array, Array]:
        """`L` and `I + L`."""
        identity = jnp.eye(len(gram := self._gram))
        lower = cholesky(identity + gram)
        return lower, identity + lower

    @property
    def half_log_det(self) -> Array:
        return 0.5 * jnp.log(self.diagonal).sum() + jnp.log(jnp.diag(self._roots()[0])).sum()

    def whiten(self, residual: Array) -> Array:
        lower, raised = self._roots()
        residual = _rows(1 / jnp.sqrt(self.diagonal), residual)
        inner = solve_triangular(lower, self._inward(residual), lower=True)
        return residual - self._outward(solve_triangular(raised, inner, lower=True, trans=1))

    def sample(self, normal: Array) -> Array:
        inner = solve_triangular(self._roots()[1], self._inward(normal), lower=True)
        return self.mean + jnp.sqrt(self.diagonal) * (normal + self._outward(inner))


class LowRank(_Woodbury):
    """A diagonal covariance plus `factor @ factor.T`."""

    factor: Float[Array, "m rank"]

    @property
    def _scaled(self) -> Array:
        return _rows(1 / jnp.sqrt(self.diagonal), self.factor)

    @property
    def _gram(self) -> Array:
        return self._scaled.T @ self._scaled

    def _inward(self, array: Array) -> Array:
        return self._scaled.T @ array

    def _outward(self, array: Array) -> Array:
        return self._scaled @ array

    @property
    def variance(self) -> Array:
        return self.diagonal + (self.factor**2).sum(axis=1)

    @property
    def covariance(self) -> Array:
        return jnp.diag(self.diagonal) + self.factor @ self.factor.T

    @property
    def operations(self) -> int:
        return (len(self.factor) + self.factor.shape[1]) * self.factor.shape[1] ** 2

    def measured(self, gain: Array, variance: Array) -> "LowRank":
        diagonal = gain**2 * self.diagonal + variance
        return LowRank(gain * self.mean, diagonal, _rows(gain, self.factor))

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        h = len(head)
        first = LowRank(self.mean[:h], self.diagonal[:h], self.factor[:h])
        lower = first._roots()[0]
        factor = solve_triangular(lower, self.factor[h:].T, lower=True).T
        pull = first._inward((head - first.mean) / jnp.sqrt(first.diagonal))
        mean = self.mean[h:] + factor @ solve_triangular(lower, pull, lower=True)
        return first, LowRank(mean, self.diagonal[h:], factor)

    def repeated(self, rows: np.ndarray) -> Gaussian:
        by_number = self.mean[rows], self.diagonal[rows]
        if len(rows) * self.factor.shape[1] <= _MOST_WRITTEN_OUT:
            return LowRank(*by_number, self.factor[rows])
        return Repeated(*by_number, jnp.ones(len(rows)), jnp.asarray(rows), self.factor)


class _Implicit(_Woodbury):
    """A factor too large to form. Its rows are multiplied by `gain`."""

    gain: Float[Array, " m"]

    @property
    @abstractmethod
    def expanded(self) -> LowRank:
        """The same distribution, with its factor written out."""

    @property
    def covariance(self) -> Array:
        return self.expanded.covariance

    def measured(self, gain: Array, variance: Array) -> Self:
        diagonal = gain**2 * self.diagonal + variance
        return replace(self, mean=gain * self.mean, diagonal=diagonal, gain=gain * self.gain)

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        return self.expanded.split(head)


class Repeated(_Implicit):
    """A diagonal covariance plus that of a `factor` whose `rows` repeat, as for replicates."""

    rows: Int[Array, " m"]
    factor: Float[Array, "u rank"]

    @property
    def _weights(self) -> Float[Array, " m"]:
        return self.gain / jnp.sqrt(self.diagonal)

    @property
    def operations(self) -> int:
        return (
            len(self.mean) + (len(self.factor) + self.factor.shape[1]) * self.factor.shape[1] ** 2
        )

    def _totals(self, array: Array) -> Array:
        return jax.ops.segment_sum(_rows(self._weights, array), self.rows, len(self.factor))

    @property
    def _gram(self) -> Array:
        return self.factor.T @ _rows(self._totals(self._weights), self.factor)

    def _inward(self, array: Array) -> Array:
        return self.factor.T @ self._totals(array)

    def _outward(self, array: Array) -> Array:
        return _rows(self._weights, (self.factor @ array)[self.rows])

    @property
    def expanded(self) -> LowRank:
        return LowRank(self.mean, self.diagonal, _rows(self.gain, self.factor[self.rows]))

    @property
    def variance(self) -> Array:
        return self.diagonal + self.gain**2 * (self.factor**2).sum(axis=1)[self.rows]


class Factored(_Implicit):
    """A diagonal covariance plus `C` independent components over `n` points and `q` outputs.

    Component `c` has covariance `roots[c] @ roots[c].T` at `u` knots, `bases[c]` carries it to the
    points, and `loadings[:, c]` to the outputs, which are then multiplied by `gain`. The factor of
    `n·q` by `C·u` numbers is never formed. Under `vmap`, if only the mean and the roots vary, the
    sum over points and outputs in `WᵀW` is taken once.
    """

    loadings: Float[Array, "q C"]
    bases: Float[Array, "C n u"]
    roots: Float[Array, "C u u"]

    @property
    def _weights(self) -> Float[Array, "n q"]:
        return (self.gain / jnp.sqrt(self.diagonal)).reshape(-1, len(self.loadings))

    @property
    def _gram(self) -> Array:
        (q, components), knots = self.loadings.shape, self.roots.shape[1]
        pairs = (self.loadings[:, :, None] * self.loadings[:, None]).reshape(q, -1)
        by_point = (self._weights**2 @ pairs).reshape(-1, components, components)
        weighted = jnp.einsum("icd,dil->cidl", by_point, self.bases)
        by_knot = jnp.einsum("cik,cidl->ckdl", self.bases, weighted)
        half = jnp.einsum("cka,ckdl->cadl", self.roots, by_knot)
        return jnp.einsum("cadl,dlb->cadb", half, self.roots).reshape(components * knots, -1)

    def _inward(self, array: Array) -> Array:
        weighted = _rows(self._weights.ravel(), array).reshape(*self._weights.shape, -1)
        by_point = jnp.einsum("iaz,ac->ciz", weighted, self.loadings)
        return (self.roots.mT @ (self.bases.mT @ by_point)).reshape(-1, *array.shape[1:])

    def _outward(self, array: Array) -> Array:
        by_point = self.bases @ (self.roots @ array.reshape(*self.roots.shape[:2], -1))
        spread = jnp.einsum("ciz,ac->iaz", by_point, self.loadings)
        return _rows(self._weights.ravel(), spread.reshape(-1, *array.shape[1:]))

    @property
    def expanded(self) -> LowRank:
        factor = jnp.einsum("cik,ac->iack", self.bases @ self.roots, self.loadings)
        return LowRank(
            self.mean, self.diagonal, _rows(self.gain, factor.reshape(len(self.mean), -1))
        )

    @property
    def variance(self) -> Array:
        by_point = ((self.bases @ self.roots) ** 2).sum(axis=2)
        return self.diagonal + self.gain**2 * (by_point.T @ self.loadings.T**2).ravel()

    @property
    def operations(self) -> int:
        components, points, knots = self.bases.shape
        return (
            len(self.mean) * components**2
            + (points + components * knots) * (components * knots) ** 2
        )

    def repeated(self, rows: np.ndarray) -> "Factored":
        q = len(self.loadings)
        by_number = self.mean[rows], self.diagonal[rows], self.gain[rows]
        return Factored(*by_number, self.loadings, self.bases[:, rows[::q] // q], self.roots)


def independent_sum(a: Gaussian, b: Gaussian) -> Gaussian:
    """The distribution of `a + b`, in the cheapest structure that holds it."""
    mean = a.mean + b.mean
    if isinstance(a, Diagonal):
        return eqx.tree_at(lambda g: g.mean, b.measured(jnp.ones(len(mean)), a.diagonal), mean)
    if isinstance(a, Blocks) and isinstance(b, Blocks):
        return Blocks(mean, a.matrices + b.matrices)
    if isinstance(b, Blocks) and b.matrices.shape[1] == 1:
        return independent_sum(Diagonal(b.mean, b.variance), a)
    a = a.expanded if isinstance(a, Factored) else a
    if isinstance(a, LowRank) and isinstance(b, LowRank):
        return LowRank(mean, a.diagonal + b.diagonal, jnp.concatenate([a.factor, b.factor], axis=1))
    if len(mean) > MAX_DENSE:
        raise ValueError(
            f"The surrogate's error and the discrepancy make a dense covariance of {len(mean):,} "
            f"numbers, above the limit of {MAX_DENSE:,}. Use fewer outputs or points, or leave out "
            "the discrepancy, as predict(..., discrepancy=False) does."
        )
    return Dense(mean, a.covariance + b.covariance)
