"""The default kernel, and the repair of tinygp kernels that are not valid in several dimensions."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tinygp import kernels


class ProductMatern52(kernels.Kernel):
    """The product of one-dimensional Matérn 5/2 kernels of unit length scale.

    `k = Π (1 + r + r²/3) · exp(−Σ r)`, with `r = √5 |a − b|` in each dimension. It factors over
    any split of the inputs, which the surrogate uses to separate `x` from `theta`.
    """

    def evaluate(self, X1: Float[Array, " D"], X2: Float[Array, " D"]) -> Float[Array, ""]:
        # A Python loop lets XLA fuse all dimensions into one pass, with no [M, M, D] array.
        total, product = jnp.zeros(()), jnp.ones(())
        for a, b in zip(X1, X2, strict=True):
            r = np.sqrt(5) * jnp.abs(a - b)
            total, product = total + r, product * (1 + r * (1 + r / 3))
        return jnp.minimum(product, 1e300) * jnp.exp(-total)


def matern_slopes(scaled: Float[Array, "M D"], weighted: Float[Array, "M M"]) -> Float[Array, " D"]:
    """The slope of `Σ wᵢⱼ kᵢⱼ` in the log of each input's scale factor, given `wᵢⱼ kᵢⱼ`.

    It runs and compiles several times faster than differentiating the kernel.
    """

    def slope(column: Array) -> Array:
        r = jnp.abs(column[:, None] - column[None])
        return -(weighted * r * r * (1 + r) / (3 + r * (3 + r))).sum(axis=0).sum()

    return jax.lax.map(slope, np.sqrt(5) * scaled.T)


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
