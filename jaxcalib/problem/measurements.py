"""Measurements under any likelihood, and the Gaussian that stands for them.

A measurement `y` has a deviance residual `r` and a scale `s` for which its density is exactly
`φ(r) / s`. So a normal variable of mean `y − r s` and sd `s` has the same density at `y`, and every
method that works on a Gaussian works under any likelihood. A surrogate's error enters through the
slope of `r`, which is Laplace's approximation of the average over that error.

A measurement that is only planned stands as its `gaussian_scale`: itself or its log if that is
normal, and otherwise a standard normal score.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.gaussian import Diagonal, Gaussian, independent_sum
from jaxcalib.problem.distributions import Distributions
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.series import Links, Markov

# The least sd that a count is taken to have when a surrogate's error is weighed against it.
_LEAST_COUNT = 0.5


class Measurements(eqx.Module):
    """Measurements at some points, given the unknowns, flattened row by row.

    Attributes:
        distributions: About the model's outputs, moved into the range that each family allows.
        weight: Each counts this many times, and is left out at 0.
        outputs: The model's outputs with their covariance; `None` if it is exact.
        bias: The discrepancy, on the `gaussian_scale`.
        separate: Whether all the `links` stay within a point.
    """

    distributions: Distributions
    weight: Float[Array, " m"]
    outputs: Gaussian | None
    bias: Gaussian | None
    links: Links | None
    separate: bool = eqx.field(static=True, default=True)

    @property
    def independent(self) -> bool:
        """Whether the density is a product over the measurements."""
        return self.outputs is None and self.bias is None and self.links is None

    def at(self, fn: Callable[..., Any], y: Float[Array, " h"], among: Any = None) -> Any:
        """`fn(family, y)` for all outputs. Where `y` is absent, a harmless value stands in."""

        def filled(family: ErrorFamily, y: Array, present: Array) -> Any:
            return fn(family, jnp.where(present, y, 1.0 if family.discrete else 0.5))

        size = len(self.weight)
        present = (self.weight > 0) & (np.arange(size) < len(y))
        return (among or self.distributions).map(filled, jnp.pad(y, (0, size - len(y))), present)

    @property
    def resolution(self) -> Float[Array, " m"]:
        """The change in each output that one measurement can just detect; 1 if it is left out."""

        def resolution(family: ErrorFamily) -> Array:
            # Where counts are nearly certain, it takes a good part of one count.
            least = _LEAST_COUNT * family.discrete / jnp.maximum(family.spread, 1e-150)
            return jnp.maximum(least, 1.0) / jnp.abs(family.slope())

        sd = self.distributions.map(resolution)
        return jnp.where((self.weight > 0) & jnp.isfinite(sd), sd, 1.0)

    def log_probs(self, y: Float[Array, " m"]) -> Float[Array, " m"]:
        """Each measurement's log density, if they are `independent`."""
        return jnp.where(self.weight > 0, self.at(lambda family, y: family.log_prob(y), y), 0.0)

    def _linearised_at(self, y: Float[Array, " h"]) -> Distributions:
        """The distributions about the likeliest outputs given `y`, by one Gauss-Newton step."""
        start = self.distributions
        if self.outputs is None or not len(y):
            return start
        residual, slope = self.at(lambda f, y: (f.standardised(y)[0], f.slope(y)), y)
        mean, variance = self.outputs.mean, self.outputs.variance
        pull = slope * (residual + slope * (start.mean - mean)) / (1 + variance * slope**2)
        moved = jnp.where(np.arange(len(mean)) < len(y), mean + variance * pull, start.mean)
        return start.changed(lambda f, new: f.towards(new), moved)

    def _working(self, y: Float[Array, " h"], target: Array) -> tuple[Array, ...]:
        """The working variables' means and sds, and their slopes in the outputs and in the bias."""
        known, about = np.arange(len(self.weight)) < len(y), self._linearised_at(y)
        mean, unit = about.map(lambda family: family.gaussian_scale)
        scale, slope = unit, about.map(lambda family: family.slope())
        if len(y):
            residual, own = self.at(lambda family, y: family.standardised(y), y, about)
            target = jnp.pad(target, (0, len(known) - len(y)))
            mean, scale = (
                jnp.where(known, *pair) for pair in [(target - residual * own, mean), (own, unit)]
            )
            slope = jnp.where(known, self.at(lambda family, y: family.slope(y), y, about), slope)
        if self.outputs is not None:
            mean += scale * slope * (self.outputs.mean - about.mean)
        # The inner `where` keeps the gradient finite at a weight of 0.
        used = self.weight > 0
        gain = jnp.sqrt(jnp.where(used, self.weight, 1.0))
        mean, *slopes = (
            jnp.where(used, gain * a, 0.0) for a in (mean, scale * slope, scale / unit)
        )
        return mean, jnp.where(used, scale, 1.0), *slopes

    def gain(self, y: Float[Array, " h"]) -> Float[Array, " m"]:
        """The slope of each working variable in its output."""
        return self._working(y, y)[2]

    def gaussian(self, y: Float[Array, " h"], target: Float[Array, " h"]) -> Gaussian:
        """The working Gaussian. If the first numbers gave `y`, their density is its at `target`."""
        mean, scale, *gains = self._working(y, target)
        zero, error = jnp.zeros(len(mean)), None
        for part, gain in zip((self.outputs, self.bias), gains, strict=True):
            if part is not None:
                part = part.measured(gain, zero)
                error = part if error is None else independent_sum(error, part)
        if self.links is not None:
            length = self.distributions.map(lambda family: family.correlation_length)
            chain = Markov.of(mean, scale, self.links, length, self.separate)
            return chain if error is None else chain.with_error(error)
        if error is None:
            return Diagonal(mean, scale**2)
        return error.measured(zero + 1, scale**2).with_mean(mean)

    def tail(self, head: int) -> "Measurements":
        """Those after the first `head` numbers, each by itself."""
        rows = head * len(self.distributions.families[0].mean) // len(self.weight)
        later = self.distributions.changed(lambda family: family.after(rows))
        return Measurements(later, self.weight[head:], None, None, None)
