"""Reduce a simulator's outputs to independent components of unit size, and back."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.arrays import is_traced
from jaxcalib.gaussian import Blocks, Dense, Diagonal, Gaussian, LowRank, cholesky

# Up to this many outputs each get their own process; more are reduced to principal components.
FEW_OUTPUTS = 6
MAX_COMPONENTS = 24
_TRUNCATION = 1e-4


def _standardise(y: Array, mask: Array) -> tuple[Array, Array, Array]:
    weight = mask[:, None] / mask.sum()
    centre = y[0] + (weight * (y - y[:1])).sum(axis=0)
    spread = jnp.sqrt((weight * (y - centre[None]) ** 2).sum(axis=0))
    # An output that differs only by rounding is constant.
    scale = jnp.where(spread > 1e-14 * jnp.abs(centre), spread, jnp.abs(centre))
    scale = jnp.where(scale > 0, scale, 1.0)
    return centre, scale, mask[:, None] * (y - centre[None]) / scale[None]


@jax.jit
def _left_over(y: Array, mask: Array) -> Array:
    power = jnp.linalg.svd(_standardise(y, mask)[2], compute_uv=False) ** 2
    return 1 - jnp.cumsum(power) / jnp.maximum(power.sum(), 1.0)


def count_components(y: Float[Array, "M q"], mask: Float[Array, " M"]) -> int:
    """How many processes these outputs need."""
    if y.shape[1] <= FEW_OUTPUTS:
        return y.shape[1]
    most = min(MAX_COMPONENTS, *y.shape)
    if is_traced(shares := _left_over(y, mask)):
        return most
    left = np.asarray(shares)
    return 1 if left[0] == 1 else min(most, int((left > _TRUNCATION).sum()) + 1)


class Outputs(eqx.Module):
    """`y = centre + scale · (axes @ components)`, give or take the variance `left_out`."""

    centre: Float[Array, " q"]
    scale: Float[Array, " q"]
    axes: Float[Array, "q C"]
    left_out: Float[Array, " q"]

    @classmethod
    def of(cls, y: Float[Array, "M q"], mask: Float[Array, " M"], components: int) -> "Outputs":
        """The reduction of these outputs to so many components."""
        centre, scale, standard = _standardise(jax.lax.stop_gradient(y), mask)
        if y.shape[1] <= FEW_OUTPUTS:
            axes = jnp.eye(y.shape[1])
        else:
            axes = jnp.linalg.svd(standard, full_matrices=False)[2][:components].T
        return cls(centre, scale, axes, jnp.zeros(y.shape[1])).checked_on(y, mask)

    def checked_on(self, y: Float[Array, "M q"], mask: Float[Array, " M"]) -> "Outputs":
        """The same reduction, with `left_out` measured on these outputs."""
        if len(self.axes) == self.axes.shape[1]:
            return self
        error = (y - self.expand(self.reduce(y))) * mask[:, None]
        freedom = jnp.maximum(mask.sum() - self.axes.shape[1] - 1, 1.0)
        return Outputs(self.centre, self.scale, self.axes, (error**2).sum(axis=0) / freedom)

    @property
    def loadings(self) -> Float[Array, "q C"]:
        """How much each component adds to each output."""
        return self.scale[:, None] * self.axes

    def reduce(self, y: Float[Array, "n q"]) -> Float[Array, "C n"]:
        """The components of outputs `y`."""
        return self.axes.T @ ((y - self.centre[None]) / self.scale[None]).T

    def expand(self, components: Float[Array, "C n"]) -> Float[Array, "n q"]:
        """The outputs that have these components."""
        return self.centre[None] + components.T @ self.loadings.T

    def expand_variance(self, variance: Float[Array, "C n"]) -> Float[Array, "n q"]:
        """The outputs' variance, given that of each component."""
        return self.left_out[None] + variance.T @ self.loadings.T**2

    def gaussian(self, mean: Float[Array, "C n"], covariance: Float[Array, "C n n"]) -> Gaussian:
        """The Gaussian of the outputs at `n` points, in the cheapest structure that holds it."""
        (q, components), n = self.axes.shape, mean.shape[1]
        flat = self.expand(mean).ravel()
        if q == 1:
            return Dense(flat, self.scale[0] ** 2 * covariance[0])
        if q <= FEW_OUTPUTS and n == 1:
            return Diagonal(flat, self.scale**2 * covariance[:, 0, 0])
        if q <= FEW_OUTPUTS:
            return Blocks(flat, self.scale[:, None, None] ** 2 * covariance)
        left_out, loadings = jnp.tile(self.left_out, n), self.loadings
        if 2 * components > q:
            matrix = jnp.einsum("cij,ac,bc->iajb", covariance, loadings, loadings)
            return Dense(flat, matrix.reshape(n * q, n * q) + jnp.diag(left_out))
        roots = cholesky(covariance * (1 + 1e-9 * np.eye(n)[None]))
        factor = jnp.einsum("cij,ac->iacj", roots, loadings)
        return LowRank(flat, left_out, factor.reshape(n * q, components * n))
