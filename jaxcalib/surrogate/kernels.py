"""The default kernel, and what makes a tinygp kernel fit to take its place."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tinygp import kernels, transforms

from jaxcalib._util.callables import Carried

_SCALED = kernels.Stationary | kernels.Polynomial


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


def product_matern52(offsets: Float[np.ndarray, "M D"]) -> Float[np.ndarray, " M"]:
    """`ProductMatern52` on the host, for rows of `a − b`."""
    r = np.sqrt(5) * np.abs(offsets)
    return ((1 + r * (1 + r / 3)) * np.exp(-r)).prod(axis=1)


def matern_slopes(scaled: Float[Array, "M D"], weighted: Float[Array, "M M"]) -> Float[Array, " D"]:
    """The slope of `Σ wᵢⱼ kᵢⱼ` in the log of each input's scale factor, given `wᵢⱼ kᵢⱼ`.

    It runs and compiles several times faster than differentiating the kernel.
    """

    def slope(column: Array) -> Array:
        r = jnp.abs(column[:, None] - column[None])
        return -(weighted * r * r * (1 + r) / (3 + r * (3 + r))).sum(axis=0).sum()

    return jax.lax.map(slope, np.sqrt(5) * scaled.T)


def _own_lengths(kernel: Any, inputs: int) -> Float[Array, " D"]:
    """The longest length scale that `kernel` has along each input; 0 where it has none."""
    if isinstance(kernel, kernels.Sum | kernels.Product):
        return jnp.maximum(*(_own_lengths(k, inputs) for k in (kernel.kernel1, kernel.kernel2)))
    if isinstance(kernel, transforms.Linear | transforms.Cholesky | transforms.Subspace):
        if isinstance(kernel, transforms.Subspace):
            steps = jnp.eye(inputs)[:, np.atleast_1d(kernel.axis)]
        elif isinstance(kernel, transforms.Linear):
            steps = _matrix(kernel.scale, inputs).T
        else:
            steps = jnp.linalg.inv(_matrix(kernel.factor, inputs)).T
        rates = jnp.linalg.norm(steps, axis=1)
        return jnp.where(rates > 0, _own_lengths(kernel.kernel, steps.shape[1]).max() / rates, 0.0)
    return jnp.full(inputs, kernel.scale if isinstance(kernel, _SCALED) else 0.0, float)


def _matrix(factor: Any, inputs: int) -> Array:
    return jnp.diag(factor * jnp.ones(inputs)) if jnp.ndim(factor) < 2 else factor


class UnitKernel(eqx.Module):
    """A user's kernel with its own `lengths` and variance, its `height`, divided out.

    So the fitted length scales are those in use, and the units of a kernel's numbers do not matter.
    """

    given: Carried
    lengths: Float[Array, " D"]
    height: Float[Array, ""]

    def __init__(self, kernel: Any, inputs: int) -> None:
        self.given = Carried(checked_kernel(kernel))
        self.lengths, self.height = _sizes(self.given, inputs)

    def __call__(self, *rows: Float[Array, "n D"]) -> Array:
        """The kernel between two sets of rows, or between each row of one set and itself."""
        return self.given(*(own * self.lengths[None] for own in rows)) / self.height


@jax.jit(static_argnames="inputs")
def _sizes(kernel: Carried, inputs: int) -> tuple[Array, Array]:
    lengths = _own_lengths(kernel.tree, inputs)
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
