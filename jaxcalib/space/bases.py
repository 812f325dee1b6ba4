"""The distributions that priors are made of, each seen through latent coordinates.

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

from jaxcalib.gaussian import standard_log_prob

# The levels of a normal's median and of one sd either side; these quantiles exist for any tails.
ONE_SD_LEVELS = 0.1587, 0.5, 0.8413
# Enough draws to find those quantiles to about a tenth of an sd.
_PILOT_DRAWS = 128


class Base(eqx.Module):
    """The base distribution of a block of parameters, before any transform."""

    # The latent coordinate at which a declared range ends, to rounding; 0 where there is no range.
    latent_end: ClassVar[float] = 0.0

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

    @property
    def finite(self) -> bool:
        """Whether each value has two finite ends."""
        return False

    @property
    def joint(self) -> bool:
        """Whether the values depend on each other."""
        return False

    def latent_log_prob(self, z: Array) -> Array:
        """Terms, one for each coordinate, that sum to the log density of `z`."""
        return standard_log_prob(z)

    def draw(self, key: PRNGKeyArray, normal: Float[Array, "rows k"]) -> Float[Array, "rows k"]:
        """Latent draws, made where possible from the standard normal points given."""
        return normal

    def directions(self, moving: np.ndarray) -> Array:
        """Orthonormal latent directions, as columns, that change only the `moving` values."""
        return jnp.eye(self.dimension)[:, moving]


class Uniform(Base):
    """Independent uniform values."""

    # The normal tail beyond 40 sds underflows to 0.
    latent_end: ClassVar[float] = 40.0
    low: Array
    high: Array

    @property
    def dimension(self) -> int:
        return len(self.low)

    @property
    def finite(self) -> bool:
        return True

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


class NormalBase(Base):
    """Jointly normal values; `scale` is a vector of sds or a lower Cholesky factor."""

    loc: Array
    scale: Array

    @property
    def dimension(self) -> int:
        return len(self.loc)

    @property
    def joint(self) -> bool:
        return self.scale.ndim == 2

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
        moved = solve_triangular(self.scale, super().directions(moving), lower=True)
        return jnp.linalg.qr(moved)[0]


def log_density_of(source: Any, values: Array, inside: Array) -> Array:
    """The log density of a NumPyro distribution; minus infinity where not `inside`."""
    with jax.numpy_rank_promotion("allow"):  # Some of NumPyro's own densities rely on it.
        terms = source.log_prob(values)
    return jnp.where(inside & jnp.isfinite(terms), terms, -jnp.inf)


class Sampled(Base):
    """A joint distribution or a mixture, known by its density, support and sampler."""

    source: Any
    size: int = eqx.field(static=True)
    centre: Array
    scale: Array

    @property
    def dimension(self) -> int:
        return len(self.centre)

    @property
    def finite(self) -> bool:
        return isinstance(self.source.support, constraints.interval)

    @property
    def joint(self) -> bool:
        return bool(self.source.event_shape)

    def from_latent(self, z: Array) -> Array:
        return dist.biject_to(self.source.support)(self.centre + self.scale * z)

    def to_latent(self, values: Array) -> Array:
        return (_unconstrained(self.source, values) - self.centre) / self.scale

    def _log_terms(self, values: Array) -> Array:
        return log_density_of(self.source, values, self.source.support(values))

    def log_prob(self, values: Array) -> Array:
        return self._log_terms(values).sum()

    def latent_log_prob(self, z: Array) -> Array:
        free, transform = self.centre + self.scale * z, dist.biject_to(self.source.support)
        terms = self._log_terms(values := transform(free))
        terms += transform.log_abs_det_jacobian(free, values)
        return (terms / len(z) if self.joint else terms) + jnp.log(self.scale)

    def distribution(self) -> dist.Distribution:
        return self.source if self.joint else self.source.expand((self.size,))

    def draw(self, key: PRNGKeyArray, normal: Array) -> Array:
        return jax.vmap(self.to_latent)(_sample(self.source, self.size, key, len(normal)))

    def directions(self, moving: np.ndarray) -> Array:
        return all_or_none(self.dimension, moving) if self.joint else super().directions(moving)


def all_or_none(dimension: int, moving: np.ndarray) -> Array:
    """`directions` for values whose conditional distributions are not known."""
    if moving.any() and not moving.all():
        raise ValueError(
            "parameters= splits a joint prior whose conditional distributions are not known. "
            "Name all of its parameters or none."
        )
    return jnp.eye(dimension, dimension if moving.all() else 0)


def _sample(source: Any, size: int, key: PRNGKeyArray, count: int) -> Float[Array, "count size"]:
    with jax.numpy_rank_promotion("allow"):
        return (source if source.event_shape else source.expand((size,))).sample(key, (count,))


def _unconstrained(source: Any, values: Array) -> Array:
    return jnp.clip(dist.biject_to(source.support).inv(values), -1e300, 1e300)


@eqx.filter_jit
def sampled_base(source: Any, size: int) -> Sampled:
    """Centre and scale the latent coordinates by the quantiles of a fixed sample.

    The choice affects only how well samplers mix, since the latent density is exact for any.
    """
    sample = _sample(source, size, jax.random.key(0), _PILOT_DRAWS)
    free = jnp.sort(jax.vmap(lambda values: _unconstrained(source, values))(sample), axis=0)
    low, median, high = (free[int(level * _PILOT_DRAWS)] for level in ONE_SD_LEVELS)
    return Sampled(source, size, median, (high - low) / 2)
