"""Pool repeated measurements into their sufficient statistics, with no change to the likelihood.

The mean of `k + 1` measurements at one point has the noise sd `σ / √(k + 1)`. Their own sd `s`
multiplies the likelihood by `σ⁻ᵏ exp(−k s² / 2σ²)`, which is a constant times `exp(−r² / 2)` for
the deviance residual `r = ±√(k (s²/σ² − 1 − log s²/σ²))`. So `r` stands as one more standard normal
measurement, and every method that works on a Gaussian works on pooled data too.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian, standard_log_prob
from jaxcalib.problem.noise import Noise

# Up to so many measured numbers, a likelihood takes little time however many of them repeat.
_FEW = 256
# The scatter of replicates that agree exactly, whose log must be finite.
_LEAST_SCATTER = 1e-100


class _Groups(NamedTuple):
    """For each point and output: how many measurements, and their weighted statistics."""

    size: Float[np.ndarray, "n q"]
    weight: Float[np.ndarray, "n q"]
    mean: Float[np.ndarray, "n q"]
    squares: Float[np.ndarray, "n q"]

    @classmethod
    def of(cls, places: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "_Groups":
        """Group the rows of `y` by their `places`. A `weight` of 0 leaves a number out."""

        def total(terms: np.ndarray) -> np.ndarray:
            sums = np.zeros((places.max() + 1, y.shape[1]))
            np.add.at(sums, places, np.where(weight > 0, terms, 0.0))
            return sums

        weights = total(weight)
        mean = total(weight * y) / np.where(weights > 0, weights, np.nan)
        return cls(total(np.ones(y.shape)), weights, mean, total(weight * (y - mean[places]) ** 2))


class Pooled(Observations):
    """Observations whose rows are means of replicates; made by `pooled`.

    Attributes:
        count: How many measurements each number is the mean of, where the noise sd applies to it.
        freedom, scatter: In a gap that carries a deviance residual, its `k` and `s`; else 0 and 1.
        log_constant: The part of the log likelihood that no unknown changes.
        every_y: The measurements before they were pooled.
    """

    count: Float[Array, " m"]
    freedom: Float[Array, " m"]
    scatter: Float[Array, " m"]
    log_constant: Float[Array, ""]
    every_y: Float[Array, "rows q"]

    def __init__(
        self, data: Observations, x: np.ndarray, places: np.ndarray, sd: np.ndarray
    ) -> None:
        """Pool `data`, whose rows lie at `x[places]`. `sd` is NaN where it is not yet known."""
        y = np.asarray(data.y).reshape(len(data), -1)
        weight = np.where(np.isnan(y + sd), 0.0, sd**-2)
        known = _Groups.of(places, y, weight)
        unknown = _Groups.of(places, y, 1.0 * (np.isnan(sd) & ~np.isnan(y)))
        freedom = np.maximum(unknown.size - 1, 0)
        scatter = np.maximum(np.sqrt(unknown.squares / np.maximum(freedom, 1)), _LEAST_SCATTER)

        # Three rows for each point, if they hold anything: the mean of the measurements whose sd is
        # known, the mean of the others, and gaps for the deviance residuals of those.
        kept = np.concatenate([known.size, unknown.size, freedom]).any(axis=1)
        gaps, ones = np.full(freedom.shape, np.nan), np.ones(freedom.shape)

        def rows(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts)[kept].reshape(-1, *data.y.shape[1:])

        precision = np.where(known.size > 0, known.weight, 1.0)
        super().__init__(
            np.tile(x, (3, 1))[kept],
            rows(known.mean, unknown.mean, gaps),
            sd=rows(precision**-0.5, gaps, gaps),
        )
        count = np.maximum(unknown.size, 1)
        self.count = leaf(rows(ones, count, ones).ravel())
        self.freedom = leaf(rows(0 * ones, 0 * ones, freedom).ravel())
        self.scatter = leaf(rows(ones, ones, scatter).ravel())
        self.every_y, self.columns = leaf(y), data.columns
        dropped = np.maximum(known.size - 1, 0).sum() + freedom.sum()
        self.log_constant = leaf(
            (np.log(weight[weight > 0]).sum() - np.log(precision * count).sum()) / 2
            - (known.squares / 2 + freedom * (np.log(scatter) + 0.5)).sum()
            + dropped * standard_log_prob(np.zeros(()))  # type: ignore[arg-type]
        )

    def sd_of_means(self, noise_sd: Float[Array, " all"]) -> Float[Array, " all"]:
        """The `noise_sd` of these numbers, and of any that follow them, after averaging."""
        return noise_sd.at[: len(self.count)].divide(jnp.sqrt(self.count))

    def with_scatter(self, gaussian: Gaussian, noise_sd: Float[Array, " all"]) -> Gaussian:
        """The `gaussian`, with each deviance residual at this `noise_sd` as the mean of its gap."""
        size = len(self.freedom)
        t = 2 * jnp.log(self.scatter / jnp.where(self.freedom > 0, noise_sd[:size], 1.0))
        small = jnp.abs(t) < 1e-4
        safe = jnp.where(small, 1.0, t)
        factor = jnp.where(small, 1 / 2 + t / 6 + t * t / 24, (jnp.expm1(safe) - safe) / safe**2)
        residuals = jnp.sqrt(self.freedom) * t * jnp.sqrt(factor)
        return eqx.tree_at(lambda own: own.mean, gaussian, gaussian.mean.at[:size].add(residuals))

    def log_likelihood(self, gaussian: Gaussian) -> Float[Array, ""]:
        return super().log_likelihood(gaussian) + self.log_constant


def pooled(data: Observations, noise: Noise | None) -> Observations:
    """`data` with its replicates pooled, if that leaves far fewer rows."""
    if data.y.size <= _FEW or data.cov is not None or isinstance(data, Pooled):
        return data
    if is_traced((data, noise)):
        return data
    x, places = np.unique(np.asarray(data.x), axis=0, return_inverse=True)
    sd = np.full(data.y.shape, np.nan) if data.sd is None else np.asarray(data.sd)
    if noise is not None and noise.constant:
        usual = noise.sd(data.x[:1], data.y[:1], jnp.zeros(0), jnp.zeros(0))
        if is_traced(usual):
            return data
        sd = np.where(np.isnan(sd), usual, sd)
    fewer = Pooled(data, x, places.ravel(), sd.reshape(len(data), -1))
    return fewer if 2 * len(fewer) <= len(data) else data
