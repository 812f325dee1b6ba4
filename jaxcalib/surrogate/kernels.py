"""Prepare a user's tinygp kernel for fitting, and differentiate the default one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tinygp import kernels, transforms

from jaxcalib._util.callables import Carried

_SCALED = kernels.Stationary | kernels.Polynomial


def matern_slopes(scaled: Float[Array, "M D"], weighted: Float[Array, "M M"]) -> Float[Array, " D"]:
    """The derivative of `Σ wᵢⱼ kᵢⱼ` in each log inverse length scale, given `wᵢⱼ kᵢⱼ`.

    `k` is `ProductMatern52`. `benchmarks/stand_ins.py` times this against JAX's own derivative.
    """

    def slope(column: Array) -> Array:
        r = jnp.abs(column[:, None] - column[None])
        return -(weighted * r * r * (1 + r) / (3 + r * (3 + r))).sum(axis=0).sum()

    return jax.lax.map(slope, np.sqrt(5) * scaled.T)


def _own_lengths(kernel: Any, dimension: int) -> Float[Array, " D"]:
    """The longest length scale that `kernel` has along each input; 0 where it has none."""
    if isinstance(kernel, kernels.Sum | kernels.Product):
        return jnp.maximum(*(_own_lengths(k, dimension) for k in (kernel.kernel1, kernel.kernel2)))
    if isinstance(kernel, transforms.Linear | transforms.Cholesky | transforms.Subspace):
        if isinstance(kernel, transforms.Subspace):
            steps = jnp.eye(dimension)[:, np.atleast_1d(kernel.axis)]
        elif isinstance(kernel, transforms.Linear):
            steps = _matrix(kernel.scale, dimension).T
        else:
            steps = jnp.linalg.inv(_matrix(kernel.factor, dimension)).T
        inverse_lengths = jnp.linalg.norm(steps, axis=1)
        return jnp.where(
            inverse_lengths > 0,
            _own_lengths(kernel.kernel, steps.shape[1]).max() / inverse_lengths,
            0.0,
        )
    return jnp.full(dimension, kernel.scale if isinstance(kernel, _SCALED) else 0.0, float)


def _matrix(factor: Any, dimension: int) -> Array:
    return jnp.diag(factor * jnp.ones(dimension)) if jnp.ndim(factor) < 2 else factor


class UnitKernel(eqx.Module):
    """A user's kernel with its own length scales (`lengths`) and variance (`height`) divided out.

    The fitted length scales then apply as they are, whatever units the kernel was written in.
    """

    given: Carried
    lengths: Float[Array, " D"]
    height: Float[Array, ""]

    def __init__(self, kernel: Any, dimension: int) -> None:
        self.given = Carried(checked_kernel(kernel))
        self.lengths, self.height = _magnitudes(self.given, dimension)

    def __call__(self, *rows: Float[Array, "n D"]) -> Array:
        """The kernel between two sets of rows, or between each row of one set and itself."""
        return self.given(*(part * self.lengths[None] for part in rows)) / self.height


@jax.jit(static_argnames="dimension")
def _magnitudes(kernel: Carried, dimension: int) -> tuple[Array, Array]:
    lengths = _own_lengths(kernel.tree, dimension)
    lengths = jnp.where(lengths > 0, lengths, 1.0)
    return lengths, kernel(lengths[None] / 2)[0]


def checked_kernel(kernel: Any) -> kernels.Kernel:
    """`kernel` with Euclidean distance wherever tinygp's default, L1, is not positive definite."""
    if not isinstance(kernel, kernels.Kernel):
        raise TypeError(
            f"kernel= takes a tinygp kernel, such as tinygp.kernels.ExpSquared(); got {kernel!r}."
        )
    radial = kernels.Matern32 | kernels.Matern52 | kernels.RationalQuadratic

    def repair(part: Any) -> Any:
        if isinstance(part, radial) and isinstance(part.distance, kernels.L1Distance):
            return eqx.tree_at(lambda k: k.distance, part, kernels.L2Distance())
        return part

    return jax.tree.map(repair, kernel, is_leaf=lambda part: isinstance(part, radial))
