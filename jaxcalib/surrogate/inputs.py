"""What the processes of one surrogate share: input scaling, the kernel's shape and the trend."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.callables import Carried
from jaxcalib._util.names import Names
from jaxcalib.problem.matern import ProductMatern52
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.space.record import Record
from jaxcalib.surrogate.kernels import UnitKernel

TRENDS = ("constant", "linear", "none")
# A spread below this share of an input's range is rounding.
_NO_SPREAD = 1e-12


def _beside(x: Float[Array, "n d"], theta: Float[Array, " p"]) -> Float[Array, "n D"]:
    return jnp.concatenate([x, jnp.broadcast_to(theta, (len(x), len(theta)))], axis=1)


class InputTransform(eqx.Module):
    """Maps users' inputs to kernel inputs and trend terms.

    Attributes:
        kernel, basis: The user's kernel and trend function; `None` for the built-in ones.
        spread: The range that the runs cover of each scaled input.
        projection: Makes the trend's terms orthonormal over the runs, and zeroes redundant ones.
        distributions: Of the controls and of the parameters; each `None` if it is uniform over its
            box. The pair is `None` if a loaded file did not hold it.
    """

    domain: Box
    parameters: Box
    kernel: UnitKernel | None
    basis: Carried | None
    trend: str = eqx.field(static=True)
    spread: Float[Array, " D"] | None = None
    projection: Float[Array, "b b"] | None = None
    distributions: tuple[Prior | Record | None, Prior | Record | None] | None = (None, None)
    output_names: Names | None = eqx.field(static=True, default=None)

    def unit(self, x: Float[Array, "n d"], theta: Float[Array, "n p"]) -> Float[Array, "n D"]:
        """Rows of inputs, scaled by their declared ranges."""
        return jnp.concatenate([self.domain.to_unit(x), self.parameters.to_unit(theta)], axis=1)

    def terms(self, x: Float[Array, "n d"], theta: Float[Array, "*n p"]) -> Float[Array, "n b"]:
        """The trend's terms at each row of `x`, for one `theta` or a row of it each."""
        if self.trend in ("constant", "none"):
            terms = jnp.full((len(x), 1), float(self.trend == "constant"))
        else:
            theta = jnp.broadcast_to(theta, (len(x), len(self.parameters)))
            if self.basis is not None:
                terms = jnp.asarray(jax.vmap(self.basis)(x, theta), float).T.reshape(-1, len(x)).T
            else:
                slopes = self.unit(x, theta) * self.used[None]
                terms = jnp.concatenate([jnp.ones((len(x), 1)), slopes], axis=1)
        return terms if self.projection is None else terms @ self.projection

    @property
    def used(self) -> Float[Array, " D"]:
        """1 for each input that varies over the runs, else 0."""
        assert self.spread is not None
        return jnp.where(self.spread > 0, 1.0, 0.0)

    def adapted(self, x: Array, theta: Array, mask: Float[Array, " M"]) -> "InputTransform":
        """This transform with `spread` and `projection` taken from the runs that `mask` keeps."""
        unit, kept = self.unit(x, theta), jnp.broadcast_to(mask[:, None] > 0, (len(x), 1))
        spread = jnp.where(kept, unit, -jnp.inf).max(0) - jnp.where(kept, unit, jnp.inf).min(0)
        spread = jax.lax.stop_gradient(jnp.where(spread > _NO_SPREAD, spread, 0.0))
        inputs = replace(self, spread=spread, projection=None)
        terms = jax.lax.stop_gradient(inputs.terms(x, theta) * mask[:, None])
        size = jnp.maximum(jnp.linalg.norm(terms, axis=0), 1e-150)
        if terms.shape[1] == 1:
            projection = jnp.where(size > 1e-150, 1 / size, 0.0)[None]
        else:
            _, singular, axes = jnp.linalg.svd(terms / size[None], full_matrices=False)
            projection = axes.T * jnp.outer(1 / size, jnp.where(singular > 1e-9, 1 / singular, 0))
        return replace(inputs, projection=projection)

    def between(self, a: Float[Array, "n D"], b: Float[Array, "m D"]) -> Float[Array, "n m"]:
        """The kernel between rows that are already divided by their length scales."""
        return (ProductMatern52() if self.kernel is None else self.kernel)(a, b)

    def diagonal(self, a: Float[Array, "n D"]) -> Float[Array, " n"]:
        """The kernel between each row and itself."""
        return jnp.ones(len(a)) if self.kernel is None else self.kernel(a)

    def at_one_theta(
        self, a: Float[Array, "n d"], b: Float[Array, "m d"], theta: Float[Array, " p"]
    ) -> Float[Array, "n m"]:
        """`between` for the rows `(a[i], theta)` and `(b[j], theta)`."""
        if self.kernel is None:
            return self.between(a, b)
        return self.between(_beside(a, theta), _beside(b, theta))

    def along(
        self, x: Float[Array, "n d"], theta: Float[Array, " p"], b: Float[Array, "m D"] | None
    ) -> tuple[Float[Array, "n m"], Float[Array, " m"]]:
        """`between` for the rows `(x[i], theta)` and `b`, or themselves, as two factors.

        For the default kernel the first depends on `x` alone, so that `vmap` over `theta` computes
        it once.
        """
        d = x.shape[1]
        if self.kernel is not None:
            a = _beside(x, theta)
            b = a if b is None else b
            return self.between(a, b), jnp.ones(len(b))
        if b is None:
            return self.between(x, x), jnp.ones(len(x))
        # Without the barriers XLA fuses the factors into their product, and evaluates both for
        # each of its elements.
        barrier = jax.lax.optimization_barrier
        return barrier(self.between(x, b[:, :d])), barrier(self.between(theta[None], b[:, d:])[0])
