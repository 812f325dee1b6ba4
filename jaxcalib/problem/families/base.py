"""The contract of a family of distributions, and what follows from its log density alone."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.problem.families import quadrature
from jaxcalib.problem.families.quadrature import Support

HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)
# Added to the deviance of a count of zero or a censored value. That deviance vanishes only at an
# end of the outputs' range, where its root would otherwise have an infinite slope.
ONE_SIDED = 0.25
# Below this deviance, rounding spoils its root, and Pearson's residual is as good.
_SMALL_DEVIANCE = 1e-4
# The relative step of a central difference, for derivatives that JAX lacks.
_DIFFERENCE = 1e-5


class ErrorFamily(eqx.Module):
    """Independent measurements, one for each of the model's outputs in `mean`.

    Arrays are shaped as `mean`, and methods work element by element.
    """

    mean: Array

    @abstractmethod
    def log_prob(self, y: Array) -> Array:
        """The log density of `y`, or for counts its log probability."""

    @abstractmethod
    def standardised(self, y: Array) -> tuple[Array, Array]:
        """A deviance residual `r` and a scale `s`, for which the density of `y` is `φ(r) / s`."""

    @abstractmethod
    def log_tail(self, limit: Array, upper: bool) -> Array:
        """The log probability of a value strictly beyond the `limit`."""

    @abstractmethod
    def draw(self, key: PRNGKeyArray) -> Array:
        """Random measurements."""

    @property
    @abstractmethod
    def spread(self) -> Array:
        """The sd of a measurement, or a like width if it has none."""

    @property
    def centre(self) -> Array:
        """A typical measurement."""
        return self.mean

    @property
    def support(self) -> Support:
        """The bounds of the measurements."""
        return Support()

    @property
    def discrete(self) -> bool:
        """Whether measurements are whole numbers."""
        return False

    @property
    def correlation_length(self) -> Array:
        """That of the errors along a series; arbitrary where they are in none."""
        return jnp.ones(self.mean.shape)

    def with_mean(self, mean: Array) -> Self:
        """The family about other outputs."""
        return replace(self, mean=mean)

    def with_sd(self, sd: Array) -> Self:
        """The family with the measurements' own `sd`, wherever that is not NaN."""
        return self

    def after(self, row: int) -> Self:
        """The family at the points from this `row` on."""
        return jax.tree.map(lambda part: part[row:], self)

    def inside(self, margin: Array) -> Array:
        """The outputs, moved at least `margin` into the range that the family allows."""
        return self.mean

    def towards(self, outputs: Array) -> Self:
        """The family about other `outputs`, which may only halve their distance to a bound."""
        there = self.with_mean(outputs)
        return self.with_mean(there.inside(self.room / 2))

    @property
    def room(self) -> Array:
        """The distance of the outputs from the nearest bound of their range, if it has one."""
        return jnp.abs(self.mean)

    def to_linear(self, residual: Array) -> Array:
        """The `residual` on a scale on which an error in the output adds to it, however far out."""
        return residual

    def from_linear(self, linear: Array) -> Array:
        """The inverse of `to_linear`."""
        return linear

    def widened(self, factor: Array) -> tuple[Self, Array]:
        """The family that replaces this one if a surrogate's error widens it by `factor`.

        Also how much wider it is. Where the tails are light, normal scores carry the widening.
        """
        return self, jnp.ones(factor.shape)

    @property
    def gaussian_scale(self) -> tuple[Array, Array]:
        """The mean and the sd of the normal variable that stands for a planned measurement."""
        return jnp.zeros(self.mean.shape), jnp.ones(self.mean.shape)

    def slope(self, y: Array | None = None) -> Array:
        """How fast the residual of `y` falls as the output rises; by default, a typical one's."""
        typical = self.centre if y is None else y

        def residual(mean: Array) -> Array:
            return self.with_mean(mean).standardised(typical)[0]

        return -jax.jvp(residual, (self.mean,), (jnp.ones(self.mean.shape),))[1]

    @property
    def edges(self) -> Array:
        """The edges of the quadrature's cells, along a new first axis."""
        place = quadrature.whole_edges if self.discrete else quadrature.real_edges
        return place(self.centre, self.spread, self.support)

    def in_cells(self, edges: Array) -> tuple[Array, Array]:
        """Nodes between the `edges`, and the probability that each stands for."""
        nodes, widths = quadrature.gauss_rule(edges, self.discrete)
        return nodes, widths * jnp.exp(jnp.where(widths > 0, jax.vmap(self.log_prob)(nodes), 0.0))

    @property
    def outcomes(self) -> tuple[Array, Array]:
        """Measurements and their probabilities, along a new first axis, for expectations."""
        return self.in_cells(jax.lax.stop_gradient(self.edges))

    def probability_range(self, y: Array) -> tuple[Array, Array]:
        """The probabilities of a value below the measurement `y`, and of one that is no greater."""
        below = jnp.exp(self.log_tail(y, upper=False))
        return below, below + jnp.exp(self.log_prob(y)) if self.discrete else below

    def quantile(self, normal: Array) -> Array:
        """The measurement that has this `normal` score.

        Counts have no derivative, so it is given that of a value at a fixed number of sds from the
        centre. The derivative of an expectation is then right to second order.
        """
        fixed, normal = jax.lax.stop_gradient((self, normal))
        edges = fixed.edges
        scores = quadrature.normal_scores(fixed.in_cells(edges)[1])
        y = quadrature.interpolated(normal, scores, edges)
        y = jnp.minimum(jnp.floor(y), edges[-1] - 1) if self.discrete else y
        return _with_slope_of(y, self.centre + (y - fixed.centre) / fixed.spread * self.spread)

    def information_terms(self, nearby: Self) -> tuple[Array, Array]:
        """Functions of `nearby` whose squared slopes sum to the Fisher information at this family.

        The first is the part that an error in the output could mimic. The others have a new first
        axis. Whatever `gaussian_scale` already says is left out.
        """
        nodes, masses = self.outcomes
        roots, possible = jnp.sqrt(masses + 1e-300), masses > 1e-100
        nodes = jnp.where(possible, nodes, self.typical[None])
        terms = roots * jax.vmap(nearby.log_prob)(nodes)
        axis = roots * jax.vmap(self.standardised)(nodes)[0]
        axis *= jax.lax.rsqrt((axis**2).sum(axis=0, keepdims=True) + 1e-300)
        location = (axis * terms).sum(axis=0)
        return location, terms - axis * location[None]

    @property
    def typical(self) -> Array:
        """The `centre`, as a value that can be measured."""
        return jnp.round(self.centre) if self.discrete else self.centre


class DevianceFamily(ErrorFamily):
    """A family given by its deviance: twice the fall of the log density from its best output."""

    @abstractmethod
    def deviance(self, y: Array) -> Array:
        """The deviance of `y`."""

    @abstractmethod
    def log_peak(self, y: Array) -> Array:
        """The log density of `y` at the output that fits it best."""

    @property
    def curvature_sd(self) -> Array:
        """The distance from the centre that gives a residual of 1, to first order."""
        return self.spread

    def at_bound(self, y: Array) -> Array | bool:
        """Whether `y` is the least or the greatest possible measurement."""
        return False

    def log_prob(self, y: Array) -> Array:
        return self.log_peak(y) - self.deviance(y) / 2

    def standardised(self, y: Array) -> tuple[Array, Array]:
        offset = ONE_SIDED * self.at_bound(y)
        deviance, error = self.deviance(y) + offset, y - self.centre
        small = deviance < _SMALL_DEVIANCE
        root = jnp.where(error > 0, 1, -1) * jnp.sqrt(jnp.where(small, 1.0, deviance))
        residual = jnp.where(small, error / jnp.where(small, self.curvature_sd, 1.0), root)
        return residual, jnp.exp(-self.log_peak(y) - offset / 2 - HALF_LOG_2PI)


@jax.custom_jvp
def _with_slope_of(value: Array, other: Array) -> Array:
    """Exactly `value`, with the derivative of `other`."""
    return value


_with_slope_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@jax.custom_jvp
def beta_cdf(a: Array, b: Array, x: Array) -> Array:
    """`betainc`, with derivatives in `a` and `b` too."""
    return betainc(a, b, x)


@partial(beta_cdf.defjvp, symbolic_zeros=True)
def _beta_cdf_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    a, b, x = primals
    value, up, down = beta_cdf(a, b, x), 1 + _DIFFERENCE, 1 - _DIFFERENCE
    slopes = (
        lambda: (beta_cdf(a * up, b, x) - beta_cdf(a * down, b, x)) / (2 * _DIFFERENCE * a),
        lambda: (beta_cdf(a, b * up, x) - beta_cdf(a, b * down, x)) / (2 * _DIFFERENCE * b),
        lambda: jax.scipy.stats.beta.pdf(jnp.clip(x, 1e-300, 1 - 1e-16), a, b),
    )
    terms = (
        slope() * tangent
        for slope, tangent in zip(slopes, tangents, strict=True)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    )
    return value, sum(terms, jnp.zeros(value.shape))
