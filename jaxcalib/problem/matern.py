"""The Matérn 5/2 kernel, which the discrepancy and the default surrogate share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tinygp import kernels
from tinygp.solvers.quasisep.core import DiagQSM, LowerTriQSM, StrictLowerTriQSM, SymmQSM

from jaxcalib.gaussian import Blocks, Gaussian

# One point of a quasiseparable solve takes about as long as this many operations of a dense one.
_OPERATIONS_PER_POINT = 13_000


class ProductMatern52(kernels.Kernel):
    """The product of one-dimensional Matérn 5/2 kernels of unit length scale.

    `k = Π (1 + r + r²/3) · exp(−Σ r)`, with `r = √5 |a − b|` in each dimension. It equals a product
    of tinygp's `Matern52`, but takes one exponential in all (see `benchmarks/stand_ins.py`).
    """

    def evaluate(self, X1: Float[Array, " D"], X2: Float[Array, " D"]) -> Float[Array, ""]:
        # A Python loop lets XLA fuse all dimensions into one pass, with no [M, M, D] array.
        total, product = jnp.zeros(()), jnp.ones(())
        for a, b in zip(X1, X2, strict=True):
            r = np.sqrt(5) * jnp.abs(a - b)
            total, product = total + r, product * (1 + r * (1 + r / 3))
        return jnp.minimum(product, 1e300) * jnp.exp(-total)

    def evaluate_diag(self, X: Float[Array, " D"]) -> Float[Array, ""]:
        return jnp.ones(())


class Quasiseparable(Gaussian):
    """A diagonal covariance plus, for each output, `scale` times a Matérn 5/2 process in 1-D.

    `positions` are those of the points, in length scales and in any order. tinygp's quasiseparable
    solver factorises this covariance exactly, in time linear in the number of points.
    """

    diagonal: Float[Array, " m"]
    scale: Float[Array, " m"]
    positions: Float[Array, " n"]

    def _sorted(self, array: Float[Array, "m *k"]) -> Float[Array, "q n *k"]:
        by_point = array.reshape(len(self.positions), -1, *array.shape[1:])
        return by_point[jnp.argsort(self.positions)].swapaxes(0, 1)

    @jax.jit
    def _factors(self) -> LowerTriQSM:
        """Each output's Cholesky factor, for the sorted points."""
        correlation = kernels.quasisep.Matern52(1.0).to_symm_qsm(jnp.sort(self.positions))
        p, q, a = correlation.lower

        def factor(scale: Array, diagonal: Array) -> LowerTriQSM:
            lower = StrictLowerTriQSM(scale[:, None] * p, scale[:, None] * q, a)
            return SymmQSM(DiagQSM(scale**2 + diagonal), lower).cholesky()

        return jax.vmap(factor)(self._sorted(self.scale), self._sorted(self.diagonal))

    def _apply(self, method: Callable[[LowerTriQSM, Array], Array], array: Array) -> Array:
        """Apply a `method` of each output's factor to that output's part of `array`."""
        by_point = jax.vmap(method, out_axes=1)(self._factors(), self._sorted(array))
        return by_point[jnp.argsort(jnp.argsort(self.positions))].reshape(array.shape)

    def whiten(self, residual: Array) -> Array:
        return self._apply(LowerTriQSM.solve, residual)

    def sample(self, normal: Array) -> Array:
        return self.mean + self._apply(LowerTriQSM.matmul, normal)

    @property
    def half_log_det(self) -> Array:
        return jnp.log(self._factors().diag.d).sum()

    @property
    def operations(self) -> int:
        return _OPERATIONS_PER_POINT * len(self.mean)

    @property
    def variance(self) -> Array:
        return self.diagonal + self.scale**2

    @property
    def _blocks(self) -> Blocks:
        scale = self.scale.reshape(len(self.positions), -1)
        correlation = kernels.Matern52()(self.positions, self.positions)
        matrices = jnp.einsum("ia,ij,ja->aij", scale, correlation, scale)
        return Blocks(self.mean, matrices).measured(jnp.ones(len(self.mean)), self.diagonal)

    @property
    def covariance(self) -> Array:
        return self._blocks.covariance

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        return self._blocks.split(head)

    def measured(self, gain: Array, variance: Array) -> "Quasiseparable":
        diagonal = gain**2 * self.diagonal + variance
        return Quasiseparable(gain * self.mean, diagonal, gain * self.scale, self.positions)

    def repeated(self, rows: np.ndarray) -> "Quasiseparable":
        q = len(self.mean) // len(self.positions)
        vectors = self.mean[rows], self.diagonal[rows], self.scale[rows]
        return Quasiseparable(*vectors, self.positions[rows[::q] // q])
