"""A mixture of Student distributions: the proposal built from Laplace fits."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

# Tails heavy enough for skewed posteriors, at little cost on normal ones. Even, so that the
# chi-square variable is a sum of exponentials.
_FREEDOM = 10
EXTRA_UNIFORMS = _FREEDOM // 2


def standard_student(unit: Float[Array, "rows r+5"]) -> Float[Array, "rows r"]:
    """Standard Student points, each from `r + EXTRA_UNIFORMS` uniform numbers."""
    chi_square = -2 * jnp.log(unit[:, -EXTRA_UNIFORMS:]).sum(axis=1, keepdims=True)
    return ndtri(unit[:, :-EXTRA_UNIFORMS]) * jnp.sqrt(_FREEDOM / chi_square)


class Mixture(NamedTuple):
    """Components with a centre, the Cholesky factor of a precision, and a weight each."""

    centre: Float[Array, "S r"]
    root: Float[Array, "S r r"]
    log_weight: Float[Array, " S"]

    @property
    def log_peak(self) -> Float[Array, " S"]:
        """The log density of each component at its centre, before weighting."""
        r = self.centre.shape[1]
        constant = math.lgamma((_FREEDOM + r) / 2) - math.lgamma(_FREEDOM / 2)
        log_det = jnp.log(jnp.diagonal(self.root, axis1=1, axis2=2)).sum(axis=1)
        return log_det + constant - r / 2 * math.log(_FREEDOM * math.pi)

    @property
    def spread(self) -> Float[Array, "S r r"]:
        """For each component, the matrix that takes a standard row to an offset from its centre."""
        identity = jnp.eye(self.centre.shape[1])
        return jax.vmap(lambda root: solve_triangular(root, identity, lower=True))(self.root)

    def distances(self, z: Float[Array, "K r"]) -> Float[Array, "S K"]:
        """The squared standardised distance from each centre to each row."""
        r = z.shape[1]
        offsets = [z[None, :, j] - self.centre[:, j, None] for j in range(r)]
        if r > 4:
            return (jnp.einsum("sji,jsk->sik", self.root, jnp.stack(offsets)) ** 2).sum(axis=1)
        # For a few dimensions, spelled-out sums fuse into one pass; tiny matrix products do not.
        columns = (
            sum(self.root[:, j, i, None] * offsets[j] for j in range(i, r)) for i in range(r)
        )
        return jnp.asarray(sum(column**2 for column in columns))

    def log_prob(self, z: Float[Array, "K r"]) -> Float[Array, " K"]:
        """The log of the weighted sum of the components' densities at each row."""
        height = self.log_weight + self.log_peak
        top = jax.lax.stop_gradient(height.max())
        falloff = jax.lax.rsqrt(1 + self.distances(z) / _FREEDOM) ** (_FREEDOM + z.shape[1])
        return top + jnp.log(jnp.exp(height - top) @ falloff + 1e-300)
