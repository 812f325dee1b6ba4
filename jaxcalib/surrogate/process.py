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
from tinygp.kernels import Constant
from tinygp.noise import Diagonal
from tinygp.solvers import DirectSolver

from jaxcalib.gaussian import cholesky
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.training import TrainingSet

# The least process variance, as a share of the squared output scale: a constant output has this.
LEAST_VARIANCE = 1e-24
# Independent variance, as a share of σ², that keeps the covariance of points positive definite.
_JITTER = 1e-13
# Weights are folded into the kernel matrix while points × outputs × runs fits a CPU's cache.
_MOST_FOLDED = 2**18


class ScaledRuns(NamedTuple):
    """The runs' scaled inputs and trend terms. Rows where `mask` is 0 are padding."""

    unit: Float[Array, "M D"]
    terms: Float[Array, "M b"]
    mask: Float[Array, " M"]


def scale_runs(inputs: InputTransform, training: TrainingSet) -> ScaledRuns:
    """The scaled inputs and trend terms of the training set.

    A run that repeats an earlier one's inputs and outputs is masked. It adds no information, and
    would bias the nugget and the process variance towards zero.
    """
    unit, y = inputs.unit(training.x, training.theta), training.y - training.y[:1]
    # One number for each run's outputs, so that one comparison serves all the outputs.
    digest = (y / (jnp.abs(y).max(axis=0, keepdims=True) + 1e-300)) @ np.cos(np.arange(y.shape[1]))
    repeats = jnp.tri(len(y), k=-1, dtype=bool) & (jnp.abs(digest[:, None] - digest[None]) < 1e-6)
    for column in unit.T:
        repeats &= jnp.abs(column[:, None] - column[None]) < 1e-7
    mask = jnp.where(repeats.any(axis=1), 0.0, training.mask)
    return ScaledRuns(unit, inputs.terms(training.x, training.theta), mask)


class Regression(NamedTuple):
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
        return self.whitener.T @ self.whitener - self.trend_link.T @ self.trend_link


def gram(
    inputs: InputTransform, runs: ScaledRuns, inverse_lengths: Array, nugget: Array
) -> Float[Array, "M M"]:
    """The runs' correlation matrix, with the identity in the rows of padding."""
    scaled = runs.unit * inverse_lengths[None]
    diagonal = jnp.eye(len(scaled)) * jnp.where(runs.mask > 0, nugget, 1.0)[None]
    return inputs.between(scaled, scaled) * jnp.outer(runs.mask, runs.mask) + diagonal


def solve(matrix: Float[Array, "M M"], runs: ScaledRuns, y: Float[Array, "M *k"]) -> Regression:
    """Estimate β and σ², and give the restricted log likelihood at that σ²."""
    # The matrix is given, so tinygp's solver ignores its kernel and its noise.
    solver = DirectSolver(Constant(1.0), runs.mask, Diagonal(runs.mask), covariance=matrix)
    whitener = solver.solve_triangular(jnp.eye(len(matrix))) * runs.mask[None]
    both = jnp.column_stack([y, runs.terms]) * runs.mask[:, None]
    both = solver.solve_triangular(both)
    white_y, white_terms = both[:, : y[0].size].reshape(y.shape), both[:, y[0].size :]
    redundant = jnp.where(jnp.any(white_terms != 0, axis=0), 0.0, 1.0)
    trend_lower = cholesky(white_terms.T @ white_terms + jnp.diag(redundant))
    trend_whitener = solve_triangular(trend_lower, jnp.eye(len(trend_lower)), lower=True)
    orthonormal = trend_whitener @ white_terms.T
    residual = white_y - orthonormal.T @ (orthonormal @ white_y)
    freedom = jnp.maximum(runs.mask.sum() - (1 - redundant).sum(), 1.0)
    variance = jnp.maximum(jnp.vdot(residual, residual) / (freedom * y[0].size), LEAST_VARIANCE)
    half_log_det = jnp.log(jnp.diag(solver.scale_tril)).sum() + jnp.log(jnp.diag(trend_lower)).sum()
    return Regression(
        whitener=whitener,
        trend_whitener=trend_whitener,
        trend_link=orthonormal @ whitener,
        coefficients=trend_whitener.T @ (orthonormal @ white_y),
        weights=solver.solve_triangular(residual, transpose=True),
        variance=variance,
        log_likelihood=-0.5 * freedom * (jnp.log(2 * np.pi * variance) + 1) - half_log_det,
    )


def least_nugget(runs: ScaledRuns) -> Array:
    """The nugget that keeps the correlation matrix positive definite despite rounding."""
    return 1e-12 * jnp.maximum(1.0, runs.mask.sum() / 256)


class Projection(NamedTuple):
    """A prediction's terms at some points, whose covariance is `σ²(k − explained² + trend²)`."""

    mean: Float[Array, "n *k"]
    explained: Float[Array, "n M"]
    trend: Float[Array, "n b"]

    def change(self, other: "Projection") -> Float[Array, "n m"]:
        """What the runs add to the prior correlation between these points and `other` ones."""
        return self.trend @ other.trend.T - self.explained @ other.explained.T


class Process(eqx.Module):
    """A fitted process: its hyperparameters, and what predictions need from the runs."""

    inverse_lengths: Float[Array, " D"]
    nugget: Float[Array, ""]
    scaled: Float[Array, "M D"]
    regression: Regression

    @classmethod
    def condition(
        cls,
        inputs: InputTransform,
        runs: ScaledRuns,
        y: Array,
        inverse_lengths: Array,
        nugget: Array,
    ) -> "Process":
        """The process with these hyperparameters, given outputs `y` at the `runs`."""
        regression = solve(gram(inputs, runs, inverse_lengths, nugget), runs, y)
        return cls(inverse_lengths, nugget, runs.unit * inverse_lengths[None], regression)

    def _project(
        self, factors: tuple[Array, Array], terms: Array, by_theta: bool = False
    ) -> Projection:
        """Project points whose correlation with the runs is `factors[0][n, M] · factors[1][M]`.

        `by_theta` says that only the second factor depends on theta. The weights are then folded
        into the first, so that the means at many thetas are one matrix product.
        """
        s, (by_row, by_run) = self.regression, factors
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

    def _scale(self, inputs: InputTransform, x: Array, theta: Array) -> tuple[Array, Array]:
        d = x.shape[1]
        in_x = inputs.domain.to_unit(x) * self.inverse_lengths[None, :d]
        return in_x, inputs.parameters.to_unit(theta) * self.inverse_lengths[d:]

    def at_rows(self, inputs: InputTransform, x: Array, theta: Array) -> tuple[Projection, Array]:
        """The projection and the variance at rows `(x[i], theta[i])`."""
        scaled = inputs.unit(x, theta) * self.inverse_lengths[None]
        factors = inputs.between(scaled, self.scaled), jnp.ones(len(self.scaled))
        projection = self._project(factors, inputs.terms(x, theta))
        left = (
            inputs.diagonal(scaled)
            - (projection.explained**2).sum(1)
            + (projection.trend**2).sum(1)
        )
        return projection, self.regression.variance * (jnp.maximum(left, 0.0) + self.nugget)

    def between(
        self,
        inputs: InputTransform,
        rows: tuple[Array, Array],
        projection: Projection,
        others: tuple[Array, Array],
        other: Projection,
    ) -> Float[Array, "n m"]:
        """The covariance of `rows` with `others`, given the projection of each."""
        a, b = (inputs.unit(*each) * self.inverse_lengths[None] for each in (rows, others))
        return self.regression.variance * (inputs.between(a, b) + projection.change(other))

    def projected(self, inputs: InputTransform, x: Array, theta: Array) -> Projection:
        """The projection at rows `(x[i], theta)`."""
        factors = inputs.along(*self._scale(inputs, x, theta), self.scaled)
        return self._project(factors, inputs.terms(x, theta), by_theta=inputs.kernel is None)

    def at_theta(self, inputs: InputTransform, x: Array, theta: Array) -> tuple[Projection, Array]:
        """The projection and the covariance at rows `(x[i], theta)`."""
        projection = self.projected(inputs, x, theta)
        left = inputs.along(*self._scale(inputs, x, theta), None)[0] + projection.change(projection)
        # The nugget is the simulator's roughness, so a repeated point repeats it.
        same = jnp.all(x[:, None] == x[None], axis=2)
        rough = self.nugget * same + _JITTER * np.eye(len(x))
        return projection, self.regression.variance * (left + rough)

    def at_knots(
        self, inputs: InputTransform, x: Array, knots: Array, theta: Array
    ) -> tuple[Float[Array, "u u"], Float[Array, "n u"], Float[Array, " n"]]:
        """The error at rows `(x[i], theta)`, as interpolated from its values at some `knots`.

        Returns the covariance at the knots, without the nugget; the kriging weights that carry it
        to the rows; and the variance that those miss, with the nugget. For the default kernel only
        the first depends on `theta`.
        """
        in_x, in_theta = self._scale(inputs, x, theta)
        in_knots, _ = self._scale(inputs, knots, theta)
        among = inputs.at_one_theta(in_knots, in_knots, in_theta) + _JITTER * np.eye(len(knots))
        lower = cholesky(among)
        half = solve_triangular(lower, inputs.at_one_theta(in_knots, in_x, in_theta), lower=True)
        whole = jax.vmap(lambda row: inputs.at_one_theta(row, row, in_theta)[0, 0])(in_x[:, None])
        missed = jnp.maximum(whole - (half**2).sum(axis=0), 0.0) + self.nugget
        projection, variance = self.projected(inputs, knots, theta), self.regression.variance
        weights = solve_triangular(lower, half, lower=True, trans=1).T
        return variance * (among + projection.change(projection)), weights, variance * missed

    def cross(
        self,
        inputs: InputTransform,
        x: Array,
        theta: Array,
        rows: tuple[Array, Array],
        other: Projection,
        mix: Float[Array, "k n"],
    ) -> Float[Array, "k m"]:
        """`mix` times the covariance of rows `(x[i], theta)` with `rows`, projected as `other`."""
        projection = jax.tree.map(lambda part: mix @ part, self.projected(inputs, x, theta))
        by_row, by_run = inputs.along(
            *self._scale(inputs, x, theta), inputs.unit(*rows) * self.inverse_lengths[None]
        )
        # One product for both terms, so that the large result is written once.
        left = jnp.concatenate([projection.trend, -projection.explained], axis=1)
        change = left @ jnp.concatenate([other.trend, other.explained], axis=1).T
        return self.regression.variance * ((mix @ by_row) * by_run[None] + change)
