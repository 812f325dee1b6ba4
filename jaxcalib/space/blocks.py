"""The independent pieces of a prior, each seen through latent coordinates.

Latent coordinates are unbounded and of unit scale. In them uniform, normal and transformed normal
priors are exactly standard normal, and any other is roughly so, with its exact density known.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import constraints

from jaxcalib.arrays import is_traced, leaf
from jaxcalib.gaussian import standard_log_prob
from jaxcalib.keys import seeded


class Base(eqx.Module):
    """A distribution over a few values, before any transform."""

    # How far out in latent coordinates the declared range ends; 0 where there is none.
    reach: ClassVar[float] = 0.0

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The number of latent coordinates."""

    @abstractmethod
    def from_latent(self, z: Array) -> Array:
        """The values at latent coordinates `z`."""

    @abstractmethod
    def to_latent(self, values: Array) -> Array:
        """The latent coordinates of `values`."""

    @abstractmethod
    def log_prob(self, values: Array) -> Array:
        """The log density of `values`, minus infinity outside the support."""

    @abstractmethod
    def distribution(self) -> dist.Distribution:
        """The same distribution as a NumPyro object."""

    def latent_log_prob(self, z: Array) -> Array:
        """Terms, one for each coordinate, that sum to the log density of `z`."""
        return standard_log_prob(z)

    def draw(self, key: PRNGKeyArray, normal: Float[Array, "rows k"]) -> Float[Array, "rows k"]:
        """Latent draws that keep the even spread of the standard normal points given."""
        return normal

    def directions(self, moving: np.ndarray) -> Array:
        """Orthonormal latent directions, as columns, that change only the `moving` values."""
        return jnp.eye(self.dimension)[:, moving]


class Uniform(Base):
    """Independent uniform values."""

    reach: ClassVar[float] = 40.0
    low: Array
    high: Array

    @property
    def dimension(self) -> int:
        return len(self.low)

    def from_latent(self, z: Array) -> Array:
        # Measured from the nearer end, so that no precision is lost next to it.
        gap = (self.high - self.low) * ndtr(jnp.where(z < 0, z, -z))
        return jnp.where(z < 0, self.low + gap, self.high - gap)

    def to_latent(self, values: Array) -> Array:
        return ndtri(jnp.clip((values - self.low) / (self.high - self.low), 1e-16, 1 - 1e-16))

    def log_prob(self, values: Array) -> Array:
        inside = jnp.all((self.low <= values) & (values <= self.high))
        return jnp.where(inside, -jnp.log(self.high - self.low).sum(), -jnp.inf)

    def distribution(self) -> dist.Distribution:
        return dist.Uniform(self.low, self.high)


class Normal(Base):
    """Jointly normal values; `scale` is a vector of sds or a lower Cholesky factor."""

    loc: Array
    scale: Array

    @property
    def dimension(self) -> int:
        return len(self.loc)

    def from_latent(self, z: Array) -> Array:
        return self.loc + (self.scale * z if self.scale.ndim == 1 else jnp.tril(self.scale) @ z)

    def to_latent(self, values: Array) -> Array:
        if self.scale.ndim == 1:
            return (values - self.loc) / self.scale
        return solve_triangular(self.scale, values - self.loc, lower=True)

    def log_prob(self, values: Array) -> Array:
        diagonal = self.scale if self.scale.ndim == 1 else jnp.diag(self.scale)
        return (standard_log_prob(self.to_latent(values)) - jnp.log(diagonal)).sum()

    def distribution(self) -> dist.Distribution:
        if self.scale.ndim == 1:
            return dist.Normal(self.loc, self.scale)
        return dist.MultivariateNormal(self.loc, scale_tril=self.scale)

    def directions(self, moving: np.ndarray) -> Array:
        if self.scale.ndim == 1 or moving.all() or not moving.any():
            return super().directions(moving)
        return jnp.linalg.qr(solve_triangular(self.scale, super().directions(moving), lower=True))[
            0
        ]


class General(Base):
    """Any other continuous distribution, known only by its density, support and sampler."""

    source: Any
    size: int = eqx.field(static=True)
    centre: Array
    spread: Array

    @property
    def dimension(self) -> int:
        return len(self.centre)

    def from_latent(self, z: Array) -> Array:
        return _constrain(self.source, self.centre + self.spread * z)[0]

    def to_latent(self, values: Array) -> Array:
        return (_unconstrain(self.source, values) - self.centre) / self.spread

    def _log_terms(self, values: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):  # Some of NumPyro's own densities rely on it.
            terms = self.source.log_prob(values)
        return jnp.where(self.source.support(values) & jnp.isfinite(terms), terms, -jnp.inf)

    def log_prob(self, values: Array) -> Array:
        return self._log_terms(values).sum()

    def latent_log_prob(self, z: Array) -> Array:
        values, log_slope = _constrain(self.source, self.centre + self.spread * z)
        if self.source.event_shape:
            total = self._log_terms(values) + log_slope.sum() + jnp.log(self.spread).sum()
            return jnp.full(z.shape, total / len(z))
        return self._log_terms(values) + log_slope + jnp.log(self.spread)

    def distribution(self) -> dist.Distribution:
        return self.source if self.source.event_shape else self.source.expand((self.size,))

    def draw(self, key: PRNGKeyArray, normal: Array) -> Array:
        if self.source.event_shape or hasattr(self.source, "mixing_distribution"):
            return jax.vmap(self.to_latent)(self.distribution().sample(key, (len(normal),)))
        # Many distributions lack a quantile function, so integrate the density. The grid is dense
        # in the bulk and reaches a million spreads out, for heavy tails.
        grid = np.linspace(-14.0, 14.0, 8193)
        middles = (grid[1:] + grid[:-1]) / 2
        log_density = jax.vmap(self.latent_log_prob)
        # Where there is no mass the density may overflow, which would spoil its gradient.
        z = jnp.tile(np.sinh(middles)[:, None], self.size)
        holds = jax.lax.stop_gradient(log_density(z)) > -200
        density = jnp.where(holds, jnp.exp(log_density(jnp.where(holds, z, 0.0))), 0.0)
        mass = density * np.cosh(middles)[:, None]
        below = jnp.cumsum(jnp.pad(mass, [(1, 0), (0, 0)]), axis=0)
        quantile = jax.vmap(lambda u, cdf: jnp.interp(u * cdf[-1], cdf, grid), 1, 1)
        return jnp.sinh(quantile(ndtr(normal), below))

    def directions(self, moving: np.ndarray) -> Array:
        if not self.source.event_shape:
            return super().directions(moving)
        if moving.any() and not moving.all():
            raise ValueError(
                f"parameters= splits a {type(self.source).__name__} prior, whose conditional "
                "distributions are not known. Name all of its parameters or none."
            )
        return jnp.eye(self.dimension)[:, : self.dimension * int(moving.all())]


def _is_interval(source: Any) -> bool:
    return isinstance(source.support, constraints.interval)


def _constrain(source: Any, free: Array) -> tuple[Array, Array]:
    """The values at unbounded coordinates `free`, and the log slope of that map."""
    if _is_interval(source):
        low, high = source.support.lower_bound, source.support.upper_bound
        share = jnp.clip(ndtr(free), 1e-300, 1 - 2**-53)
        return low + (high - low) * share, jnp.log(high - low) + standard_log_prob(free)
    transform = dist.biject_to(source.support)
    values = transform(free)
    return values, transform.log_abs_det_jacobian(free, values)


def _unconstrain(source: Any, values: Array) -> Array:
    if _is_interval(source):
        low, high = source.support.lower_bound, source.support.upper_bound
        return ndtri(jnp.clip((values - low) / (high - low), 1e-300, 1 - 2**-53))
    return jnp.clip(dist.biject_to(source.support).inv(values), -1e300, 1e300)


@eqx.filter_jit
def _general(source: Any, size: int) -> General:
    """Centre and scale the latent coordinates by a fixed sample. Any choice would be exact."""
    whole = source if source.event_shape else source.expand((size,))
    sample = whole.sample(seeded(0), (128,))
    free = jnp.sort(jax.vmap(lambda values: _unconstrain(source, values))(sample), axis=0)
    return General(source, size, free[64], (free[107] - free[20]) / 2)


class Block(eqx.Module):
    """Named values that are independent of all others: a base, then NumPyro transforms."""

    names: tuple[str, ...] = eqx.field(static=True)
    base: Base
    transforms: tuple[Any, ...] = ()

    @property
    def is_log(self) -> bool:
        """Whether the values are declared on a log scale."""
        return any(isinstance(last, dist.transforms.ExpTransform) for last in self.transforms[-1:])

    @property
    def finite(self) -> bool:
        """Whether each value has two finite ends."""
        base = self.base
        return isinstance(base, Uniform) or (
            isinstance(base, General) and _is_interval(base.source)
        )

    @property
    def plain(self) -> bool:
        """Whether the values are uniform."""
        return isinstance(self.base, Uniform) and not self.transforms

    def transformed(self, values: Array) -> Array:
        """The block's values, from those of its base."""
        for transform in self.transforms:
            values = transform(values)
        return values

    def from_latent(self, z: Array) -> Array:
        return self.transformed(self.base.from_latent(z))

    def _undo(self, values: Array) -> tuple[Array, Array]:
        log_slope = jnp.zeros(())
        for transform in reversed(self.transforms):
            values, after = transform.inv(values), values
            log_slope += transform.log_abs_det_jacobian(values, after).sum()
        return values, log_slope

    def to_latent(self, values: Array) -> Array:
        return self.base.to_latent(self._undo(values)[0])

    def log_prob(self, values: Array) -> Array:
        values, log_slope = self._undo(values)
        log_prob = self.base.log_prob(values) - log_slope
        return jnp.where(jnp.isfinite(log_prob), log_prob, -jnp.inf)

    def distribution(self) -> dist.Distribution:
        """The block as a NumPyro distribution over a vector."""
        base = self.base.distribution()
        return (
            dist.TransformedDistribution(base, list(self.transforms)) if self.transforms else base
        )


def block_of(names: tuple[str, ...], source: Any) -> Block:
    """Take a NumPyro distribution apart into a base and its transforms."""
    label, size = ", ".join(map(repr, names)), len(names)
    if source.is_discrete:
        raise ValueError(f"The prior of {label} is discrete; use a continuous distribution.")
    if source.shape() != (size,) and (source.shape(), size) != ((), 1):
        raise ValueError(
            f"The prior of {label} has shape {source.shape()} for {size} name(s). "
            'Give a tuple with one name for each value, as in {("a", "b"): distribution}.'
        )
    transforms: list[Any] = []
    while isinstance(
        source, dist.Independent | dist.ExpandedDistribution | dist.TransformedDistribution
    ):
        if isinstance(source, dist.FoldedDistribution):
            break
        transforms[:0] = getattr(source, "transforms", [])
        source = source.base_dist
    if isinstance(source, dist.ImproperUniform):
        raise ValueError(f"The prior of {label} is improper; give a wide range (low, high).")
    source, transforms = jax.tree.map(leaf, (source, transforms))

    def vector(value: Array) -> Array:
        return leaf(value + np.zeros(size) if is_traced(value) else np.broadcast_to(value, size))

    base: Base
    if type(source) is dist.Uniform:
        base = Uniform(vector(source.low), vector(source.high))
    elif type(source) is dist.Normal:
        base = Normal(vector(source.loc), vector(source.scale))
    elif isinstance(source, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        base = Normal(vector(source.loc), source.scale_tril)
    else:
        base = _general(source, size)
    return Block(names, base, tuple(transforms))
