"""Cells that cover a distribution of one number, so that its log density gives all the rest.

The cells widen away from the centre, to reach heavy tails. Each holds a two-point Gauss rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, ndtri
from jaxtyping import Array, Float

# The edges, in sds from the centre: a tenth apart there, and out to 550.
_EDGES = np.sinh(np.linspace(-7, 7, 129))
NODES = 2 * (len(_EDGES) - 1)
# Towards a bound the cells shrink geometrically. These limit an sd, and an offset, in logs.
_WIDEST, _FARTHEST = 1.0, 30.0
# A floor on a cell's mass, which keeps normal scores finite: within about 36.
_LEAST_MASS = 1e-290


class Support(NamedTuple):
    """The bounds of the possible values, where there are any."""

    low: Array | float | None = None
    high: Array | float | None = None


def _offsets(width: Array) -> Array:
    return jnp.tensordot(_EDGES, width, axes=0)


def _log_offsets(width: Array) -> Array:
    return jnp.clip(_offsets(jnp.minimum(width, _WIDEST)), -_FARTHEST, _FARTHEST)


def real_edges(centre: Array, spread: Array, support: Support) -> Float[Array, "edges ..."]:
    """The edges of the cells of a continuous distribution."""
    low, high = support
    if low is None and high is None:
        return centre[None] + _offsets(spread)
    if low is None or high is None:
        bound = jnp.broadcast_to(high if low is None else low, centre.shape)  # type: ignore[arg-type]
        distance = centre - bound
        return bound[None] + distance[None] * jnp.exp(
            jnp.sign(distance)[None] * _log_offsets(spread / jnp.abs(distance))
        )
    start, size = (jnp.broadcast_to(end, centre.shape) for end in (low, high - low))
    share = (centre - start) / size
    offsets = _log_offsets(spread / (size * share * (1 - share)))
    return start[None] + size[None] * jax.nn.sigmoid(logit(share)[None] + offsets)


def whole_edges(centre: Array, spread: Array, support: Support) -> Float[Array, "edges ..."]:
    """The edges of the cells of counts. A cell holds its lower edge, and not its upper one."""
    low = None if support.low is None else support.low - 1
    edges = jnp.round(real_edges(centre, spread + 1, Support(low)))
    ends = (support.low, None if support.high is None else support.high + 1)
    return jnp.clip(edges, *(e if e is None else jnp.broadcast_to(e, edges.shape) for e in ends))


def gauss_rule(edges: Float[Array, "edges ..."], whole: bool) -> tuple[Array, Array]:
    """The lower nodes of all cells and then the upper ones, and the width that each stands for."""
    width = jnp.maximum(jnp.diff(edges, axis=0), 0.0)
    middle = edges[:-1] + width / 2
    if whole:
        middle = jnp.where(width > 0, middle - 0.5, jnp.minimum(middle, edges[-1:] - 1))
        offset = middle - jnp.round(middle - jnp.sqrt(jnp.maximum(width**2 - 1, 0) / 12))
    else:
        offset = width / np.sqrt(12)
    return jnp.concatenate([middle - offset, middle + offset]), jnp.concatenate([width, width]) / 2


def normal_scores(masses: Float[Array, "nodes ..."]) -> Float[Array, "edges ..."]:
    """For each edge, the standard normal point that has as much mass below it."""
    cells = masses.reshape(2, -1, *masses.shape[1:]).sum(axis=0)
    cells /= cells.sum(axis=0, keepdims=True)
    padded = jnp.pad(cells, [(1, 1)] + [(0, 0)] * (cells.ndim - 1)) + _LEAST_MASS
    below, above = jnp.cumsum(padded[:-1], axis=0), jax.lax.cumsum(padded[1:], reverse=True)
    return jnp.where(below < above, 1, -1) * ndtri(jnp.minimum(below, above))


def interpolated(at: Array, xs: Float[Array, "edges ..."], ys: Float[Array, "edges ..."]) -> Array:
    """`jnp.interp` for each element of `at`, with a table of its own."""
    cell = jnp.clip((xs <= at[None]).sum(axis=0, keepdims=True) - 1, 0, len(xs) - 2)
    (x0, x1), (y0, y1) = (
        [jnp.take_along_axis(table, cell + side, axis=0)[0] for side in (0, 1)]
        for table in (xs, ys)
    )
    return y0 + (y1 - y0) * jnp.clip((at - x0) / jnp.where(x1 > x0, x1 - x0, 1.0), 0, 1)
