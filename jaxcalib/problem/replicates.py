"""Pool repeated measurements into their sufficient statistics, with no change to the likelihood.

The mean of `k + 1` measurements at one point has the noise sd `σ / √(k + 1)`. Their own sd `s`
multiplies the likelihood by `σ⁻ᵏ exp(−k s² / 2σ²)`, which is a constant times `exp(−r² / 2)` for
the deviance residual `r = ±√(k (s²/σ² − 1 − log s²/σ²))`. So `r` stands as one more standard normal
measurement, and every method that works on a Gaussian works on pooled data too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian
from jaxcalib.problem.noise import NoiseModel

# Up to this many measured numbers, a likelihood is quick without pooling.
_MAX_UNPOOLED = 256
# The sd given to replicates that agree exactly, so that its log is finite.
_MIN_SCATTER = 1e-100

Rows = slice | np.ndarray


class _Groups(NamedTuple):
    """For each point and output: how many measurements, and their weighted statistics."""

    size: Float[np.ndarray, "n q"]
    weight: Float[np.ndarray, "n q"]
    mean: Float[np.ndarray, "n q"]
    squares: Float[np.ndarray, "n q"]

    @classmethod
    def of(cls, index: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "_Groups":
        """Put row `i` of `y` in group `index[i]`. A `weight` of 0 leaves a number out."""

        def total(terms: np.ndarray) -> np.ndarray:
            sums = np.zeros((index.max() + 1, y.shape[1]))
            np.add.at(sums, index, np.where(weight > 0, terms, 0.0))
            return sums

        weights = total(weight)
        mean = total(weight * y) / np.where(weights > 0, weights, np.nan)
        return cls(total(np.ones(y.shape)), weights, mean, total(weight * (y - mean[index]) ** 2))


class Pooled(Observations):
    """Observations whose rows are means of replicates; made by `pooled`.

    Attributes:
        count: For a number whose error is `noise_sd`, how many measurements it averages; else 1.
        freedom, scatter: For a number that is a deviance residual, its `k` and `s`; else 0 and 1.
        log_constant: The part of the log likelihood that no unknown changes.
        unpooled_y: The measurements before they were pooled.
    """

    count: Float[Array, " m"]
    freedom: Float[Array, " m"]
    scatter: Float[Array, " m"]
    log_constant: Float[Array, ""]
    unpooled_y: Float[Array, "rows q"]

    def __init__(
        self, data: Observations, x: np.ndarray, index: np.ndarray, sd: np.ndarray
    ) -> None:
        """Pool `data`, whose rows lie at `x[index]`. `sd` is NaN where it is not yet known."""
        y = np.asarray(data.y).reshape(len(data), -1)
        weight = np.where(np.isnan(y + sd), 0.0, sd**-2)
        known = _Groups.of(index, y, weight)
        unknown = _Groups.of(index, y, 1.0 * (np.isnan(sd) & ~np.isnan(y)))
        freedom = np.maximum(unknown.size - 1, 0)
        scatter = np.maximum(np.sqrt(unknown.squares / np.maximum(freedom, 1)), _MIN_SCATTER)

        # Each point gets up to three rows: the mean of its measurements of known sd, the mean of
        # the others, and their deviance residuals. The last are stored as missing values, which
        # count as zeros of unit variance, and `with_scatter` gives them their means.
        kept = np.concatenate([known.size, unknown.size, freedom]).any(axis=1)
        missing, ones = np.full(freedom.shape, np.nan), np.ones(freedom.shape)

        def rows(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts)[kept].reshape(-1, *data.y.shape[1:])

        precision = np.where(known.size > 0, known.weight, 1.0)
        super().__init__(
            np.tile(x, (3, 1))[kept],
            rows(known.mean, unknown.mean, missing),
            sd=rows(precision**-0.5, missing, missing),
        )
        count = np.maximum(unknown.size, 1)
        self.count = leaf(rows(ones, count, ones).ravel())
        self.freedom = leaf(rows(0 * ones, 0 * ones, freedom).ravel())
        self.scatter = leaf(rows(ones, ones, scatter).ravel())
        self.unpooled_y, self.columns = leaf(y), data.columns
        dropped = np.maximum(known.size - 1, 0).sum() + freedom.sum()
        self.log_constant = leaf(
            (np.log(weight[weight > 0]).sum() - np.log(precision * count).sum()) / 2
            - (known.squares / 2 + freedom * (np.log(scatter) + 0.5)).sum()
            - dropped * np.log(2 * np.pi) / 2
        )

    def sd_of_means(self, noise_sd: Float[Array, " all"]) -> Float[Array, " all"]:
        """The `noise_sd` of these numbers, and of any that follow them, after averaging."""
        return noise_sd.at[: len(self.count)].divide(jnp.sqrt(self.count))

    def with_scatter(self, gaussian: Gaussian, noise_sd: Float[Array, " all"]) -> Gaussian:
        """The `gaussian`, with the deviance residuals at this `noise_sd` added to its mean."""
        size = len(self.freedom)
        t = 2 * jnp.log(self.scatter / jnp.where(self.freedom > 0, noise_sd[:size], 1.0))
        # r = t √(k (eᵗ − 1 − t) / t²) for t = log s²/σ², by a series where that is 0 / 0.
        small = jnp.abs(t) < 1e-4
        safe = jnp.where(small, 1.0, t)
        factor = jnp.where(small, 1 / 2 + t / 6 + t * t / 24, (jnp.expm1(safe) - safe) / safe**2)
        residuals = jnp.sqrt(self.freedom) * t * jnp.sqrt(factor)
        return gaussian.with_mean(gaussian.mean.at[:size].add(residuals))

    def log_likelihood(self, gaussian: Gaussian) -> Float[Array, ""]:
        return super().log_likelihood(gaussian) + self.log_constant


def pooled(data: Observations, noise: NoiseModel | None) -> Observations:
    """`data` with its replicates pooled, if its numbers are known and that halves its rows."""
    if data.y.size <= _MAX_UNPOOLED or data.cov is not None or isinstance(data, Pooled):
        return data
    if is_traced((data, noise)) or data.censored or not (noise is None or noise.plain):
        return data
    x, index = np.unique(np.asarray(data.x), axis=0, return_inverse=True)
    sd = np.full(data.y.shape, np.nan) if data.sd is None else np.asarray(data.sd)
    if noise is not None and noise.constant:
        with jax.ensure_compile_time_eval():
            at_one = noise.distributions(data.x[:1], data.y[:1], jnp.zeros(0), jnp.zeros(0))
            noise_sd = at_one.map(lambda family: family.spread).reshape(data.y[:1].shape)
        sd = np.where(np.isnan(sd), noise_sd, sd)
    fewer = Pooled(data, x, index.ravel(), sd.reshape(len(data), -1))
    return fewer if 2 * len(fewer) <= len(data) else data


def once_a_point(at: Callable[[Rows], Gaussian], count: int, data: Observations | None) -> Gaussian:
    """The Gaussian `at` all of `count` rows, with the `data`'s replicates computed once."""
    if data is None or not data.originals:
        return at(slice(None))
    originals = np.append(data.originals, np.arange(len(data), count)).astype(int)
    distinct, index = np.unique(originals, return_inverse=True)
    gaussian = at(distinct)
    rows_by_point = np.arange(len(gaussian.mean)).reshape(len(distinct), -1)
    return gaussian.repeated(rows_by_point[index].ravel())
