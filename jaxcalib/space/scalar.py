"""Any continuous distribution of one variable, known by its density and its ends alone.

NumPyro's samplers and quantile functions are missing for many families, and fail for extreme
ones. So the density is integrated on a grid, in an unbounded coordinate `y`: the value itself, the
log of its distance from its one end, or the logit between its two ends.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp, ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib.space.bases import ONE_SD_LEVELS, Base, log_density_of

TRUNCATED = (
    dist.LeftTruncatedDistribution
    | dist.RightTruncatedDistribution
    | dist.TwoSidedTruncatedDistribution
)
# An end this many scales from the bulk cuts off no mass, and measuring from it would lose digits.
_FAR = 1e8
# Floats cannot tell values apart that are closer to an end than this, absolutely or relatively.
# Such values are clipped, and their density is continued as the power law that it has there.
_LEAST_GAP, _LEAST_SHARE = 1e-290, 2.0**-46
# Each step of the search for the bulk zooms in some 300 times, so that this many reach any scale.
_MOST_STEPS = 150
# That search stops once the median and the log scale move less than this, in units of the scale.
_SETTLED = 0.1
# A cell whose log mass is this far below the greatest adds nothing to the integral.
_EMPTY = 200


def _grid() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Edges, middles and log widths of 8,192 quadrature cells, at `sinh(14 u + 86 u³¹)`.

    They are dense near 0, for the bulk, and reach 1e43, for heavy tails.
    """
    u = np.linspace(-1.0, 1.0, 16385)
    angle = 14 * u + 86 * u**31
    log_widths = np.log(np.cosh(angle) * (14 + 86 * 31 * u**30) * (u[2] - u[0]))
    return np.sinh(angle[::2]), np.sinh(angle[1::2]), log_widths[1::2]


_EDGES, _MIDDLES, _LOG_WIDTHS = _grid()


class Scalar(Base):
    """Independent values of one family, at `y = centre + scale · z`; made by `scalar_base`.

    Attributes:
        low, high: The ends, or `None`.
        log_mass: Of a truncated distribution, the mass of its parent between the ends; else 0.
        limits, slopes: The least and the greatest `y` whose values differ, and the slopes of the
            log density beyond them.
    """

    source: Any
    low: Float[Array, " k"] | None
    high: Float[Array, " k"] | None
    centre: Float[Array, " k"]
    scale: Float[Array, " k"]
    log_mass: Float[Array, " k"]
    limits: Float[Array, "2 k"]
    slopes: Float[Array, "2 k"]

    @property
    def dimension(self) -> int:
        return len(self.centre)

    @property
    def finite(self) -> bool:
        if self.low is None or self.high is None:
            return False
        ends = self.source.support.lower_bound, self.source.support.upper_bound
        return is_traced(ends) or all(np.isfinite(end).all() for end in ends)

    def _values(self, y: Array) -> tuple[Array, Array]:
        """The values at `y`, and the log Jacobian of that map."""
        low, high = self.low, self.high
        if low is not None and high is not None:
            # Measured from the nearer end, so that no precision is lost next to it.
            inward = jnp.where(y < 0, y, -y)
            gap = (high - low) * jax.nn.sigmoid(inward)
            log_jacobian = jnp.log(high - low) + inward - 2 * jnp.log1p(jnp.exp(inward))
            return jnp.where(y < 0, low + gap, high - gap), log_jacobian
        if low is not None:
            return low + jnp.exp(y), y
        return (y, jnp.zeros(y.shape)) if high is None else (high - jnp.exp(-y), -y)

    def _coordinate(self, values: Array) -> Array:
        if self.low is None and self.high is None:
            return values
        above = 0.0 if self.low is None else jnp.log(jnp.maximum(values - self.low, 0.0))
        below = 0.0 if self.high is None else jnp.log(jnp.maximum(self.high - values, 0.0))
        return jnp.asarray(above - below)

    def _log_terms(self, values: Array) -> Array:
        parent = self.source.base_dist if isinstance(self.source, TRUNCATED) else self.source
        low, high = (
            -np.inf if self.low is None else self.low,
            np.inf if self.high is None else self.high,
        )
        return log_density_of(parent, values, (low <= values) & (values <= high)) - self.log_mass

    def _log_density(self, y: Array) -> Array:
        values, log_jacobian = self._values(clipped := jnp.clip(y, *self.limits))
        beyond = jnp.where(y < clipped, self.slopes[0], self.slopes[1]) * (y - clipped)
        return self._log_terms(values) + log_jacobian + beyond

    def from_latent(self, z: Array) -> Array:
        return self._values(jnp.clip(self.centre + self.scale * z, *self.limits))[0]

    def to_latent(self, values: Array) -> Array:
        return (jnp.clip(self._coordinate(values), *self.limits) - self.centre) / self.scale

    def log_prob(self, values: Array) -> Array:
        return self._log_terms(values).sum()

    def latent_log_prob(self, z: Array) -> Array:
        return self._log_density(self.centre + self.scale * z) + jnp.log(self.scale)

    def distribution(self) -> dist.Distribution:
        return self.source.expand((self.dimension,))

    def _log_masses(self) -> Float[Array, "cells k"]:
        z = jnp.broadcast_to(_MIDDLES[:, None], (len(_MIDDLES), self.dimension))
        log_masses = jax.vmap(self.latent_log_prob)(z) + _LOG_WIDTHS[:, None]
        return jnp.where(jnp.isfinite(log_masses), log_masses, -jnp.inf)

    def _cells(self) -> Float[Array, "cells k"]:
        """`_log_masses`, kept from evaluating empty cells, where the gradient may overflow."""
        rough = jax.lax.stop_gradient(self)._log_masses()
        occupied = rough > rough.max(axis=0, keepdims=True) - _EMPTY
        log_masses = jax.vmap(self.latent_log_prob)(jnp.where(occupied, _MIDDLES[:, None], 0.0))
        return jnp.where(occupied, log_masses + _LOG_WIDTHS[:, None], -jnp.inf)

    def draw(self, key: PRNGKeyArray, normal: Array) -> Array:
        return _quantiles(self._cells(), ndtr(normal))


def _quantiles(log_masses: Float[Array, "cells k"], levels: Float[Array, "rows k"]) -> Array:
    below = jnp.cumsum(jnp.pad(jax.nn.softmax(log_masses, axis=0), [(1, 0), (0, 0)]), axis=0)
    return jax.vmap(lambda u, cdf: jnp.interp(u * cdf[-1], cdf, _EDGES), 1, 1)(levels, below)


def _effective_range(source: Any, xp: Any) -> tuple[Any, Any]:
    """The range outside which a truncation cuts off no mass."""
    parent = source.base_dist
    low, high = getattr(source, "low", -np.inf), getattr(source, "high", np.inf)
    bulk = xp.clip(xp.asarray(parent.loc), xp.asarray(low), xp.asarray(high))
    reach = _FAR * (xp.asarray(parent.scale) + 1e-8 * xp.abs(bulk))
    return bulk - reach, bulk + reach


def without_far_ends(source: Any) -> Any:
    """`source`, with no truncation at infinity or at a huge number that stands for it."""
    if not isinstance(source, TRUNCATED) or is_traced(source):
        return source
    least, most = _effective_range(source, np)
    low, high = getattr(source, "low", -np.inf), getattr(source, "high", np.inf)
    low = None if (np.asarray(low) < least).all() else low
    high = None if (np.asarray(high) > most).all() else high
    return dist.TruncatedDistribution(source.base_dist, low, high, validate_args=False)


def _with_tails(base: Scalar) -> Scalar:
    """`base` with its `limits` and `slopes`, from the density at two values next to each end."""
    if base.low is None and base.high is None:
        return base

    def two_values(end: Array | None, other: Any, inward: int) -> Array:
        steps = np.array([[1.0], [100.0]])
        if end is None:
            return other[None] - inward / (_LEAST_GAP * steps)
        return end[None] + inward * steps * jnp.maximum(_LEAST_SHARE * abs(end), _LEAST_GAP)[None]

    values = jnp.concatenate(
        [two_values(base.low, base.high, 1), two_values(base.high, base.low, -1)]
    )
    y = jax.vmap(base._coordinate)(values)
    heights = jax.vmap(lambda v, y: base._log_terms(v) + base._values(y)[1])(values, y)
    slopes = (heights[::2] - heights[1::2]) / (y[::2] - y[1::2])
    return replace(base, limits=y[::2], slopes=jnp.where(jnp.isfinite(slopes), slopes, 0.0))


def _centred(base: Scalar) -> Scalar:
    """`base`, centred on its median and scaled by about one sd, found by repeated zooming."""
    levels = jnp.tile(jnp.array(ONE_SD_LEVELS)[:, None], base.dimension)

    def step(state: tuple[Array, Array, Array, int]) -> tuple[Array, Array, Array, int]:
        centre, scale, _, count = state
        masses = replace(base, centre=centre, scale=scale)._log_masses()
        low, middle, high = _quantiles(masses, levels)
        moved = jnp.abs(middle) + jnp.abs(jnp.log((high - low) / 2))
        return centre + scale * middle, scale * (high - low) / 2, moved.max(), count + 1

    start = base.centre, base.scale, jnp.ones(()), 0
    end = jax.lax.while_loop(lambda s: (s[2] > _SETTLED) & (s[3] < _MOST_STEPS), step, start)
    # Gradients treat the grid as fixed, so it is rounded to stay put under small changes.
    scale = 2 ** (jnp.round(8 * jnp.log2(end[1])) / 8)
    return replace(base, centre=jnp.round(16 * end[0] / scale) * scale / 16, scale=scale)


def scalar_base(source: Any, size: int) -> tuple[Scalar, Float[Array, " k"]]:
    """The base of `size` values from `source`, and the log of its total mass, which should be 0."""

    def end(name: str) -> Array | None:
        value = getattr(source.support, name, np.inf)
        return leaf(value) if is_traced(value) or np.isfinite(value).any() else None

    return _integrated(jax.tree.map(leaf, source), end("lower_bound"), end("upper_bound"), size)


@eqx.filter_jit
def _integrated(source: Any, low: Any, high: Any, size: int) -> tuple[Scalar, Array]:
    zero = jnp.zeros(size)
    low, high = (None if end is None else end + zero for end in (low, high))
    if truncated := isinstance(source, TRUNCATED):
        least, most = jax.lax.stop_gradient(_effective_range(source, jnp))
        low = None if low is None else jnp.maximum(low, least)
        high = None if high is None else jnp.minimum(high, most)
    limits = jnp.stack([zero - 1e300, zero + 1e300])
    base = Scalar(source, low, high, zero, zero + 1, zero, limits, jnp.zeros((2, size)))
    placed = _centred(_with_tails(jax.lax.stop_gradient(base)))
    base = replace(placed, source=source, low=low, high=high)
    log_mass = logsumexp(base._cells(), axis=0)
    # NumPyro's normalisation of a truncated distribution fails far out in a tail.
    return (replace(base, log_mass=log_mass), 0 * log_mass) if truncated else (base, log_mass)
