"""The scale on which a process models the outputs: as they are, their asinh, or their log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import namespace

TRANSFORMS = ("none", "asinh", "log")
# A log turns linear this far below the smallest output, so that it is defined at zero and beyond.
_BELOW_SMALLEST = 1e-2
# It is linear below this share of the noise sd in any case, since smaller outputs cannot matter.
_BELOW_NOISE = 1e-4
# Transformed values are cut off here, which keeps the outputs' squares finite.
_LARGEST = 200.0


class OutputTransform(NamedTuple):
    """`t = asinh(y / knee)` for each output if `curved`, and else `t = y`.

    That is linear below the knee and logarithmic above it, so a small knee gives the log.
    """

    curved: Any
    knee: Float[Any, " q"]

    @classmethod
    def named(
        cls, name: str, y: Float[np.ndarray, "M q"], noise_sd: np.ndarray
    ) -> "OutputTransform":
        """One of the `TRANSFORMS` for runs `y`. An output that changes sign has no log."""
        knee = np.where(np.isfinite(noise_sd), noise_sd, np.abs(y).max(axis=0) + 1e-300)
        if name == "log":
            one_sign = (y >= 0).all(axis=0) | (y <= 0).all(axis=0)
            least = np.maximum(_BELOW_SMALLEST * np.abs(y).min(axis=0), _BELOW_NOISE * knee)
            knee = np.where(one_sign, least, knee)
        return cls(np.bool_(name != "none"), knee)

    def forward(self, y: Float[np.ndarray, "M q"]) -> Float[np.ndarray, "M q"]:
        """The transformed outputs."""
        return np.arcsinh(y / self.knee) if self.curved else y

    def inverse(self, t: Float[Any, "*rows q"]) -> Float[Any, "*rows q"]:
        """The outputs whose transforms are `t`."""
        xp = namespace(self, t)

        def sinh(t: Array) -> Array:
            growth = xp.exp(xp.clip(t, -_LARGEST, _LARGEST))
            return xp.broadcast_to(self.knee / 2, t.shape) * (growth - 1 / growth)

        if xp is jnp:
            return jax.lax.cond(self.curved, sinh, lambda t: t, t)
        return sinh(t) if self.curved else t

    def slope(self, y: Float[Any, "*rows q"]) -> Float[Any, "*rows q"]:
        """The change in each output `y` for a unit change in its transform."""
        xp = namespace(self, y)
        return xp.where(self.curved, xp.hypot(y, xp.broadcast_to(self.knee, y.shape)), 1.0)
