"""Scalar summaries ψ of a positive definite matrix, as in D-, A- and E-optimal design."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcalib._util.callables import Carried
from jaxcalib.design.criteria.base import Temperature, soft_min
from jaxcalib.gaussian import cholesky

NAMES = ("logdet", "det", "trace", "trace_inverse", "min_eigenvalue", "max_eigenvalue")


def inverse_root(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """`R` with `RᵀR = matrix⁻¹`. Unlike eigenvalues, it is accurate in any mix of units."""
    return solve_triangular(cholesky(matrix), jnp.eye(len(matrix)), lower=True)


class Psi(eqx.Module):
    """A named summary, or a user's function together with the direction that is better."""

    name: str = eqx.field(static=True)
    maximize: bool = eqx.field(static=True)
    fn: Carried | None

    def __init__(
        self, psi: str | Callable[[Array], Any], maximize: bool | None, larger_is_better: bool
    ) -> None:
        if callable(psi):
            if maximize is None:
                raise ValueError("With a function as psi, state maximize=True or maximize=False.")
            self.name, self.fn = getattr(psi, "__name__", "function"), Carried(psi)
        elif psi in NAMES:
            self.name, self.fn = psi, None
        else:
            raise ValueError(f"psi takes a function or one of {NAMES}; got {psi!r}.")
        usual = not larger_is_better if psi == "trace_inverse" else larger_is_better
        self.maximize = usual if maximize is None else bool(maximize)

    def is_one_of(self, *names: str) -> bool:
        """Whether this is a built-in summary with one of these names."""
        return self.fn is None and self.name in names

    def __call__(self, matrix: Float[Array, "p p"], temperature: Temperature = None) -> Array:
        if self.fn is not None:
            return jnp.asarray(self.fn(matrix), float).reshape(())
        if self.name == "trace":
            return jnp.trace(matrix)
        if self.name == "max_eigenvalue":
            return jnp.linalg.eigvalsh(matrix)[-1]
        if self.name in ("logdet", "det"):
            log_det = 2 * jnp.log(jnp.diag(cholesky(matrix))).sum()
            return log_det if self.name == "logdet" else jnp.exp(log_det)
        root = inverse_root(matrix)
        if self.name == "trace_inverse":
            return (root**2).sum()
        # The least eigenvalue is most accurate as the largest of the inverse.
        inverses = jnp.linalg.eigvalsh(root.T @ root)
        log_eigenvalues = -jnp.log(jnp.maximum(inverses, 1e-12 * inverses[-1]))
        return jnp.exp(soft_min(log_eigenvalues, temperature))
