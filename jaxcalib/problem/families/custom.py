"""Any NumPyro distribution, from a function of the user's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.callables import Carried
from jaxcalib.problem.families import quadrature
from jaxcalib.problem.families.base import HALF_LOG_2PI, ErrorFamily
from jaxcalib.problem.families.quadrature import Support

# Pearson's residual is used, but its square is kept this near to the deviance from the centre.
_SLACK = 4.0
# A distribution function is not trusted in tails below this, where `1 − cdf` is all rounding.
_LEAST_TAIL = 1e-12
# A surrogate's mean is kept above this, where outputs must be positive.
_LEAST_OUTPUT = 1e-30


class CustomFamily(ErrorFamily):
    """`fn(x[d], mean, theta)` gives the distribution of the measurements at one point."""

    fn: Carried
    x: Float[Array, "n d"]
    theta: Float[Array, " p"]

    def _distribution(self, x: Array, mean: Array) -> dist.Distribution:
        # Its own checks would turn an undefined output into an exception, or hide it.
        with dist.distribution.validation_enabled(False):
            given = self.fn(x, mean, self.theta)
        if not isinstance(given, dist.Distribution):
            raise TypeError(
                "likelihood= takes a function (x, mean, theta) that returns a NumPyro "
                f"distribution; it returned {type(given).__name__}. For an sd, use noise_sd=."
            )
        while isinstance(given, dist.Independent):
            given = given.base_dist
        if given.shape() != mean.shape:
            raise ValueError(
                f"The likelihood's distribution has shape {given.shape()}, but the model's "
                f"output at one point has shape {mean.shape}."
            )
        return given

    def _each(self, fn: Callable[..., Any], *arrays: Array) -> Any:
        """`fn(distribution, *rows)` at each point, with its results shaped as the outputs."""

        def at_point(x: Array, mean: Array, *rows: Array) -> Any:
            result = fn(self._distribution(x, mean), *rows)
            return jax.tree.map(lambda a: jnp.broadcast_to(a, mean.shape).astype(float), result)

        return jax.vmap(at_point)(self.x, self.mean, *arrays)

    @property
    def _first(self) -> dist.Distribution:
        return self._distribution(self.x[0], self.mean[0])

    @property
    def joint(self) -> bool:
        """Whether the outputs at one point have a joint distribution, and are not independent."""
        return bool(self._first.event_shape)

    @property
    def discrete(self) -> bool:
        return self._first.support.is_discrete

    @property
    def support(self) -> Support:
        def bounds(given: dist.Distribution) -> Support:
            if given.support is dist.constraints.boolean:
                return Support(0.0, 1.0)
            return Support(
                *(getattr(given.support, f"{end}_bound", None) for end in ("lower", "upper"))
            )

        return self._each(bounds)

    def _moment(self, name: str) -> Array:
        def moment(given: dist.Distribution) -> Any:
            with suppress(NotImplementedError):
                return getattr(given, name)
            return jnp.nan

        return self._each(moment)

    @property
    def centre(self) -> Array:
        mean = self._moment("mean")
        return jnp.where(jnp.isfinite(mean), mean, self.mean)

    @property
    def spread(self) -> Array:
        variance = self._moment("variance")
        exists = jnp.isfinite(variance)
        width = jnp.exp(-jnp.where(exists, 0.0, self.log_prob(self.typical)) - HALF_LOG_2PI)
        return jnp.where(exists, jnp.sqrt(jnp.where(exists, variance, 1.0) + 1e-300), width)

    def after(self, row: int) -> Self:
        return replace(self, mean=self.mean[row:], x=self.x[row:])

    def inside(self, margin: Array) -> Array:
        # The range is not known. Outputs count as a rate or a scale if negative ones are undefined.
        probe = replace(self, mean=jnp.full(self.mean[:1].shape, -0.5), x=self.x[:1])
        probe = jax.lax.stop_gradient(probe)
        defined = jnp.isfinite(probe.log_prob(probe.typical))
        return jnp.where(defined, self.mean, jnp.maximum(self.mean, margin + _LEAST_OUTPUT))

    def log_prob(self, y: Array) -> Array:
        def log_prob(given: dist.Distribution, y: Array) -> Array:
            inside = given.support(y)
            whole = (
                y.astype(int)
                if isinstance(given, dist.CategoricalProbs | dist.CategoricalLogits)
                else y
            )
            # A joint density is shared evenly among its outputs.
            share = y.size if given.event_shape else 1
            return jnp.where(inside, given.log_prob(whole), -jnp.inf) / share

        return self._each(log_prob, y)

    def standardised(self, y: Array) -> tuple[Array, Array]:
        pearson, log_prob = (y - self.centre) / self.spread, self.log_prob(y)
        log_peak = self.log_prob(self.typical)
        deviance = 2 * (jnp.where(jnp.isfinite(log_peak), log_peak, 0.0) - log_prob)
        square = jnp.clip(pearson**2, deviance - _SLACK, jnp.maximum(deviance, 0.0) + _SLACK)
        free = square == pearson**2
        root = jnp.where(pearson > 0, 1, -1) * jnp.sqrt(jnp.where(free, 1.0, square))
        # Far out, the two large terms of the scale's log cancel. The clip removes their rounding.
        log_scale = jnp.clip(-log_prob - square / 2, -300, 300) - HALF_LOG_2PI
        return jnp.where(free, pearson, root), jnp.exp(log_scale)

    def log_tail(self, limit: Array, upper: bool) -> Array:
        edge = (jnp.floor(limit) + 1 if upper else jnp.ceil(limit)) if self.discrete else limit
        try:
            below = self._each(lambda given, y: given.cdf(y), edge - self.discrete)
        except NotImplementedError:
            scores = quadrature.normal_scores(self.in_cells(self.edges)[1])
            return log_ndtr(
                (-1 if upper else 1) * quadrature.interpolated(edge, self.edges, scores)
            )
        tail = 1 - below if upper else below
        # Far out, the tail falls about as the density at the limit does.
        far = jnp.minimum(self.log_prob(edge) + jnp.log(self.spread), jnp.log(_LEAST_TAIL))
        return jnp.where(tail > _LEAST_TAIL, jnp.log(jnp.maximum(tail, _LEAST_TAIL)), far)

    def probability_range(self, y: Array) -> tuple[Array, Array]:
        return (ndtr(self.standardised(y)[0]),) * 2 if self.joint else super().probability_range(y)

    def in_cells(self, edges: Array) -> tuple[Array, Array]:
        if self.joint:
            raise ValueError(
                "Designs and detection limits need a distribution for each output by itself, but "
                f"{type(self._first).__name__} is one of several outputs together."
            )
        return super().in_cells(edges)

    def draw(self, key: PRNGKeyArray) -> Array:
        return self._each(lambda given, key: given.sample(key), jax.random.split(key, len(self.x)))
