"""The density of the conditional minimisers, and its modes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked

MOST_MODES = 8


def scott(points: Float[Array, "N p"]) -> Float[Array, " p"]:
    """A kernel sd for each coordinate of points in the unit cube, by Scott's rule."""
    return jnp.maximum(points.std(axis=0) * len(points) ** (-1 / (points.shape[1] + 4)), 1e-4)


@jax.jit
def find_modes(
    points: Float[Array, "N p"], seeds: Float[Array, "S p"], bandwidth: Array | None
) -> tuple[Float[Array, "modes p"], Float[Array, " modes"]]:
    """The kernel density's modes, highest first, and the share of the `seeds` that climb to each.

    The climb is the mean shift. Rows after the last mode have a share of 0.
    """
    width = (scott(points) if bandwidth is None else jnp.full(points.shape[1], bandwidth))[None]
    scaled = points / width

    def kernels(point: Array) -> Array:
        return jnp.exp(
            -0.5 * sum((column - at) ** 2 for column, at in zip(scaled.T, point, strict=True))
        )

    def climb(seed: Array) -> tuple[Array, Array]:
        def shift(_: int, point: Array) -> Array:
            return kernels(point) @ scaled / kernels(point).sum()

        end = jax.lax.fori_loop(0, 60, shift, seed)
        return end, kernels(end).sum()

    ends, heights = blocked(climb, seeds / width, len(points))

    def claim(heights: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        top = ends[heights.argmax()]
        own = (heights > 0) & (((ends - top[None]) ** 2).sum(axis=1) < 1)
        return jnp.where(own, 0.0, heights), (top, own.mean(dtype=float))

    modes, shares = jax.lax.scan(claim, heights, length=MOST_MODES)[1]
    return jnp.clip(modes * width, 0.0, 1.0), shares
