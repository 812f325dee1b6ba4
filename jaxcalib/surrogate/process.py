"""One Gaussian process, conditioned on the runs, with its trend integrated out.

Its outputs are `[M]`, or `[M, k]` for `k` columns that share the kernel and its factorisation.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxcalib.gaussian import cholesky
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.table import Table

# The least process variance, as a share of the squared output scale: a constant output has this.
LEAST_VARIANCE = 1e-24
# Independent variance, as a share of σ², that keeps the covariance of points positive definite.
_SLIVER = 1e-13
# The most numbers, points by outputs by runs, that are worth folding together: a CPU's cache.
_MOST_FOLDED = 2**18


class Sites(NamedTuple):
    """The runs' scaled inputs and trend terms. Rows where `mask` is 0 are padding."""

    unit: Float[Array, "M D"]
    terms: Float[Array, "M b"]
    mask: Float[Array, " M"]


def sites_of(frame: Frame, table: Table) -> Sites:
    """The runs as the processes see them.

    A run that repeats an earlier one's inputs and outputs is masked. It says nothing new, but would
    pass for proof that the simulator is smooth and the process variance small.
    """
    unit, y = frame.unit(table.x, table.theta), table.y - table.y[:1]
    digest = (y / (jnp.abs(y).max(axis=0, keepdims=True) + 1e-300)) @ np.cos(np.arange(y.shape[1]))
    repeats = jnp.tri(len(y), k=-1, dtype=bool) & (jnp.abs(digest[:, None] - digest[None]) < 1e-6)
    for column in unit.T:
        repeats &= jnp.abs(column[:, None] - column[None]) < 1e-7
    mask = jnp.where(repeats.any(axis=1), 0.0, table.mask)
    return Sites(unit, frame.terms(table.x, table.theta), mask)


class Solved(NamedTuple):
    """Generalised least squares for `y ~ N(Hβ, σ²K)` under a flat prior on β.

    With `K = L Lᵀ` and `HᵀK⁻¹H = G Gᵀ`, `whitener` is `L⁻¹`, `trend_whitener` is `G⁻¹` and
    `trend_link` is `G⁻¹HᵀK⁻¹`. `weights` is `K⁻¹(y − Hβ)`. `variance` is σ², pooled over the
    columns of `y`, and `log_likelihood` is the mean of theirs.
    """

    whitener: Float[Array, "M M"]
    trend_whitener: Float[Array, "b b"]
    trend_link: Float[Array, "b M"]
    coefficients: Float[Array, "b *k"]
    weights: Float[Array, "M *k"]
    variance: Float[Array, ""]
    log_likelihood: Float[Array, ""]

    @property
    def distinct(self) -> Bool[Array, " M"]:
        """Which rows are runs that count: neither padding nor repeats."""
        return self.whitener.any(axis=0)

    @property
    def precision_diagonal(self) -> Float[Array, " M"]:
        """The diagonal of `precision`, kept above 0: σ² over each run's leave-one-out variance."""
        return jnp.maximum((self.whitener**2).sum(0) - (self.trend_link**2).sum(0), 1e-12)

    @property
    def errors(self) -> Float[Array, "M *k"]:
        """Each run's output less its prediction from the others (Dubrule 1983); 0 for padding."""
        return self.weights / self.precision_diagonal.reshape(-1, *[1] * (self.weights.ndim - 1))

    @property
    def precision(self) -> Float[Array, "M M"]:
        """`K⁻¹` with the trend projected out."""
        return _squared(self.whitener) - self.trend_link.T @ self.trend_link


def gram(frame: Frame, sites: Sites, rates: Array, nugget: Array) -> Float[Array, "M M"]:
    """The runs' correlation matrix for inverse length scales `rates`; padding is the identity."""
    scaled = sites.unit * rates[None]
    diagonal = jnp.eye(len(scaled)) * jnp.where(sites.mask > 0, nugget, 1.0)[None]
    return frame.between(scaled, scaled) * jnp.outer(sites.mask, sites.mask) + diagonal


def _invert(lower: Array) -> Array:
    """The inverse of a lower triangular matrix; a large one by halves, which saves the zeros."""
    if len(lower) <= 256:
        return solve_triangular(lower, jnp.eye(len(lower)), lower=True)
    h = len(lower) // 2
    top, bottom = _invert(lower[:h, :h]), _invert(lower[h:, h:])
    return jnp.block(
        [[top, jnp.zeros((h, len(bottom)))], [-bottom @ (lower[h:, :h] @ top), bottom]]
    )


def _squared(lower: Array) -> Array:
    """`lowerᵀ lower` for a lower triangular matrix, likewise by halves."""
    if len(lower) <= 256:
        return lower.T @ lower
    h = len(lower) // 2
    left, corner = lower[:, :h], lower[h:, h:]
    side = corner.T @ left[h:]
    return jnp.block([[left.T @ left, side.T], [side, corner.T @ corner]])


def solve(matrix: Float[Array, "M M"], sites: Sites, y: Float[Array, "M *k"]) -> Solved:
    """Estimate β and σ², and give the restricted log likelihood at that σ²."""
    lower = cholesky(matrix)
    whitener = _invert(lower) * sites.mask[None]
    both = jnp.column_stack([y, sites.terms]) * sites.mask[:, None]
    both = solve_triangular(lower, both, lower=True)
    white_y, white_terms = both[:, : y[0].size].reshape(y.shape), both[:, y[0].size :]
    redundant = jnp.where(jnp.any(white_terms != 0, axis=0), 0.0, 1.0)
    trend_lower = cholesky(white_terms.T @ white_terms + jnp.diag(redundant))
    trend_whitener = _invert(trend_lower)
    orthonormal = trend_whitener @ white_terms.T
    residual = white_y - orthonormal.T @ (orthonormal @ white_y)
    freedom = jnp.maximum(sites.mask.sum() - (1 - redundant).sum(), 1.0)
    variance = jnp.maximum(jnp.vdot(residual, residual) / (freedom * y[0].size), LEAST_VARIANCE)
    half_log_det = jnp.log(jnp.diag(lower)).sum() + jnp.log(jnp.diag(trend_lower)).sum()
    return Solved(
        whitener=whitener,
        trend_whitener=trend_whitener,
        trend_link=orthonormal @ whitener,
        coefficients=trend_whitener.T @ (orthonormal @ white_y),
        weights=solve_triangular(lower, residual, lower=True, trans=1),
        variance=variance,
        log_likelihood=-0.5 * freedom * (jnp.log(2 * np.pi * variance) + 1) - half_log_det,
    )


def least_nugget(sites: Sites) -> Array:
    """The nugget that keeps the correlation matrix positive definite despite rounding."""
    return 1e-12 * jnp.maximum(1.0, sites.mask.sum() / 256)


class Projection(NamedTuple):
    """Points as a process sees them. Their covariance is `σ²(k − explained² + trend²)`."""

    mean: Float[Array, "n *k"]
    explained: Float[Array, "n M"]
    trend: Float[Array, "n b"]

    def change(self, other: "Projection") -> Float[Array, "n m"]:
        """What the runs add to the prior correlation between these points and `other` ones."""
        return self.trend @ other.trend.T - self.explained @ other.explained.T


class Process(eqx.Module):
    """A fitted process: its hyperparameters, and what predictions need from the runs."""

    rates: Float[Array, " D"]
    nugget: Float[Array, ""]
    scaled: Float[Array, "M D"]
    solved: Solved

    @classmethod
    def condition(
        cls, frame: Frame, sites: Sites, y: Array, rates: Array, nugget: Array
    ) -> "Process":
        """The process with these hyperparameters, given outputs `y` at the `sites`."""
        solved = solve(gram(frame, sites, rates, nugget), sites, y)
        return cls(rates, nugget, sites.unit * rates[None], solved)

    def _project(
        self, factors: tuple[Array, Array], terms: Array, by_theta: bool = False
    ) -> Projection:
        """Project points whose correlation with the runs is `factors[0][n, M] · factors[1][M]`.

        `by_theta` says that only the second factor depends on theta. The weights are then folded
        into the first, so that the means at many thetas are one matrix product.
        """
        s, (by_row, by_run) = self.solved, factors
        if s.weights.ndim == 1:
            fitted = (by_row * s.weights[None]) @ by_run
        elif by_theta and len(by_row) * s.weights.size <= _MOST_FOLDED:
            fitted = (by_row[:, None] * s.weights.T[None]) @ by_run
        else:
            fitted = (by_row * by_run[None]) @ s.weights
        return Projection(
            mean=terms @ s.coefficients + fitted,
            explained=(by_row * by_run[None]) @ s.whitener.T,
            trend=terms @ s.trend_whitener.T - (by_row[:, None] * s.trend_link[None]) @ by_run,
        )

    def _scale(self, frame: Frame, x: Array, theta: Array) -> tuple[Array, Array]:
        d = x.shape[1]
        in_x = frame.domain.to_unit(x) * self.rates[None, :d]
        return in_x, frame.parameters.to_unit(theta) * self.rates[d:]

    def at_rows(self, frame: Frame, x: Array, theta: Array) -> tuple[Projection, Array]:
        """The projection and the variance at rows `(x[i], theta[i])`."""
        scaled = frame.unit(x, theta) * self.rates[None]
        factors = frame.between(scaled, self.scaled), jnp.ones(len(self.scaled))
        seen = self._project(factors, frame.terms(x, theta))
        left = frame.diagonal(scaled) - (seen.explained**2).sum(1) + (seen.trend**2).sum(1)
        return seen, self.solved.variance * (jnp.maximum(left, 0.0) + self.nugget)

    def between(
        self,
        frame: Frame,
        rows: tuple[Array, Array],
        seen: Projection,
        others: tuple[Array, Array],
        other: Projection,
    ) -> Float[Array, "n m"]:
        """The covariance of `rows`, projected as `seen`, with `others`, projected as `other`."""
        a, b = (frame.unit(*each) * self.rates[None] for each in (rows, others))
        return self.solved.variance * (frame.between(a, b) + seen.change(other))

    def projected(self, frame: Frame, x: Array, theta: Array) -> Projection:
        """The projection at rows `(x[i], theta)`."""
        factors = frame.along(*self._scale(frame, x, theta), self.scaled)
        return self._project(factors, frame.terms(x, theta), by_theta=frame.kernel is None)

    def at_theta(self, frame: Frame, x: Array, theta: Array) -> tuple[Projection, Array]:
        """The projection and the covariance at rows `(x[i], theta)`."""
        seen = self.projected(frame, x, theta)
        left = frame.along(*self._scale(frame, x, theta), None)[0] + seen.change(seen)
        # The nugget is the simulator's roughness, so a repeated point repeats it.
        same = jnp.all(x[:, None] == x[None], axis=2)
        rough = self.nugget * same + _SLIVER * np.eye(len(x))
        return seen, self.solved.variance * (left + rough)

    def at_knots(
        self, frame: Frame, x: Array, knots: Array, theta: Array
    ) -> tuple[Float[Array, "u u"], Float[Array, "n u"], Float[Array, " n"]]:
        """The error at rows `(x[i], theta)`, as interpolated from its values at some `knots`.

        Returns the covariance at the knots, without the nugget; the kriging weights that carry it
        to the rows; and the variance that those miss, with the nugget. For the default kernel only
        the first depends on `theta`.
        """
        (in_x, in_theta), in_knots = (
            self._scale(frame, x, theta),
            self._scale(frame, knots, theta)[0],
        )
        among = frame.at_one_theta(in_knots, in_knots, in_theta) + _SLIVER * np.eye(len(knots))
        lower = cholesky(among)
        half = solve_triangular(lower, frame.at_one_theta(in_knots, in_x, in_theta), lower=True)
        whole = jax.vmap(lambda row: frame.at_one_theta(row, row, in_theta)[0, 0])(in_x[:, None])
        missed = jnp.maximum(whole - (half**2).sum(axis=0), 0.0) + self.nugget
        seen, variance = self.projected(frame, knots, theta), self.solved.variance
        weights = solve_triangular(lower, half, lower=True, trans=1).T
        return variance * (among + seen.change(seen)), weights, variance * missed

    def cross(
        self,
        frame: Frame,
        x: Array,
        theta: Array,
        rows: tuple[Array, Array],
        other: Projection,
        mix: Float[Array, "k n"],
    ) -> Float[Array, "k m"]:
        """`mix` times the covariance of rows `(x[i], theta)` with `rows`, projected as `other`."""
        seen = jax.tree.map(lambda part: mix @ part, self.projected(frame, x, theta))
        by_row, by_run = frame.along(
            *self._scale(frame, x, theta), frame.unit(*rows) * self.rates[None]
        )
        # One product for both terms, so that the large result is written once.
        left = jnp.concatenate([seen.trend, -seen.explained], axis=1)
        change = left @ jnp.concatenate([other.trend, other.explained], axis=1).T
        return self.solved.variance * ((mix @ by_row) * by_run[None] + change)
