"""A Gaussian process of any number of outputs under one factorisation.

The covariance is separable: a kernel between inputs, times one covariance between outputs (Conti
and O'Hagan 2010). The mean keeps every output.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dpotrf, dtrtri

from jaxcalib._util.arrays import namespace
from jaxcalib.surrogate.local.frame import steps_along_axes
from jaxcalib.surrogate.local.kernel import Kernel
from jaxcalib.surrogate.local.transform import OutputTransform


def principal(rows: Float[np.ndarray, "n m"], most: int) -> tuple[np.ndarray, np.ndarray]:
    """The `most` largest squared singular values of `rows`, and their left vectors as rows."""
    if len(rows) > 2 * rows.shape[1]:
        vectors, sizes, _ = np.linalg.svd(rows, full_matrices=False)
        return sizes[:most] ** 2, vectors.T[:most]
    squares, vectors = np.linalg.eigh(rows @ rows.T)
    most = min(most, rows.shape[1])
    return np.maximum(squares[::-1][:most], 0.0), vectors.T[::-1][:most]


def _whitener(gram: np.ndarray) -> np.ndarray:
    """The inverse Cholesky factor, with the least extra jitter for which it exists."""
    for jitter in 0.0, *10.0 ** np.arange(-13, 1):
        matrix = gram.copy().T
        np.fill_diagonal(matrix, (1 + jitter) * np.diag(gram))
        lower, failure = dpotrf(matrix, lower=True, overwrite_a=True)
        if not failure:
            return dtrtri(lower, lower=True, overwrite_c=True)[0]
    raise ValueError("The runs' inputs are too large to fit a surrogate to. Check their units.")


def with_slopes(
    values: Float[np.ndarray, "M q"], slopes: Float[np.ndarray, "M r q"], steps: np.ndarray
) -> tuple[Float[np.ndarray, "R q"], np.ndarray]:
    """Each run's `values` and then its `slopes` along the `steps`; and which rows are known."""
    rows = np.concatenate([values[:, None], slopes], axis=1)
    known = np.isfinite(rows).all(axis=2) & np.append(True, steps.any(axis=1))
    return np.where(known[:, :, None], rows, 0.0).reshape(known.size, -1), known.ravel()


class SeparableProcess(NamedTuple):
    """A process conditioned on runs at `unit`. Its methods take NumPy arrays or JAX's.

    Transformed outputs have the mean `offset + k·weights`. Their covariance is the process's own
    times `errorsᵀ errors + diag(rest)`. If any run has a Jacobian, `slopes` holds the outputs'
    derivatives in the scaled parameters, or NaN, and each run has `1 + p` of the `R` rows.
    """

    kernel: Kernel
    transform: OutputTransform
    unit: Float[Any, "M D"]
    remoteness: Float[Any, " M"]
    y: Float[Any, "M q"]
    z: Float[Any, "M p"]
    whitener: Float[Any, "R R"]
    offset: Float[Any, " q"]
    weights: Float[Any, "R q"]
    errors: Float[Any, "k q"]
    rest: Float[Any, " q"]
    slopes: Float[Any, "M p q"] | None

    @classmethod
    def condition(
        cls,
        kernel: Kernel,
        transform: OutputTransform,
        unit: np.ndarray,
        remoteness: np.ndarray,
        y: np.ndarray,
        offset: np.ndarray,
        errors: np.ndarray,
        rest: np.ndarray,
        slopes: np.ndarray | None = None,
    ) -> "SeparableProcess":
        """The process with these hyperparameters, given the runs' outputs `y[M, q]`."""
        theta, values = unit[:, len(kernel.inverse_lengths) :], transform.forward(y) - offset
        if slopes is None:
            whitener = _whitener(kernel.gram(unit, remoteness))
        else:
            unwarped = slopes / kernel.stretch(theta)[:, :, None] / transform.slope(y)[:, None]
            steps = steps_along_axes(kernel.whitener)
            values, known = with_slopes(values, steps @ unwarped, steps)
            axes = np.broadcast_to(np.eye(len(steps)), (len(y), *steps.shape))
            gram = kernel.gram_with_slopes(unit, remoteness, axes)
            # A row that is not known is cut loose from the others, and then from the predictions.
            gram[~known], gram[:, ~known], gram[~known, ~known] = 0.0, 0.0, 1.0
            whitener = _whitener(gram)
            whitener[~known] = 0.0
        weights, z = whitener.T @ (whitener @ values), kernel.whitened(theta)
        fitted = z, whitener, offset, weights, errors, rest, slopes
        return cls(kernel, transform, unit, remoteness, y, *fitted)

    @property
    def x(self) -> Float[Any, "M d"]:
        """The runs' controls."""
        return self.unit[:, : len(self.kernel.inverse_lengths)]

    @property
    def rows_per_run(self) -> int:
        """1, or with Jacobians one more for each parameter."""
        return len(self.weights) // len(self.z)

    @property
    def output_variance(self) -> Float[Any, " q"]:
        """Each transformed output's variance, where the process's own is 1."""
        return (self.errors**2).sum(axis=0) + self.rest

    def inflated(self, factor: float) -> "SeparableProcess":
        """The process with its outputs' variance multiplied by `factor`."""
        return self._replace(errors=factor**0.5 * self.errors, rest=factor * self.rest)

    def with_runs(
        self, unit: np.ndarray, y: np.ndarray, slopes: np.ndarray | None = None
    ) -> "SeparableProcess":
        """The process given further runs. Each is taken to be as remote as the nearest one."""
        z = self.kernel.whitened(unit[:, len(self.kernel.inverse_lengths) :])
        nearest = [((self.z - row) ** 2).sum(axis=1).argmin() for row in z]
        remoteness = np.append(self.remoteness, self.remoteness[nearest])
        runs = np.concatenate([self.unit, unit]), remoteness, np.concatenate([self.y, y])
        if self.slopes is not None or slopes is not None:
            both = np.full((len(remoteness), z.shape[1], y.shape[1]), np.nan)
            both[: len(self.y)] = np.nan if self.slopes is None else self.slopes
            both[len(self.y) :] = np.nan if slopes is None else slopes
            slopes = both
        held = self.offset, self.errors, self.rest
        return self.condition(self.kernel, self.transform, *runs, *held, slopes)

    def kriging_believer(self, unit: np.ndarray) -> "SeparableProcess":
        """The process after runs at `unit` that return its mean: only its variance changes."""
        x, theta = np.split(unit, [len(self.kernel.inverse_lengths)], axis=1)
        return (
            self.with_runs(unit, self.mean(x, self.kernel.whitened(theta))) if len(unit) else self
        )

    def leave_one_out(self) -> tuple[Float[np.ndarray, "M q"], Float[np.ndarray, " M"]]:
        """Each run's transformed outputs less what the others predict, and the variance."""
        if self.slopes is None:
            variance = 1 / (self.whitener**2).sum(axis=0)
            return self.weights * variance[:, None], variance
        white, root = self.held_out(np.arange(len(self.z)))
        return np.einsum("ma,maq->mq", root[:, 0], white), (root[:, 0] ** 2).sum(axis=1)

    def held_out(self, runs: np.ndarray) -> tuple[Float[np.ndarray, "n w q"], np.ndarray]:
        """All the rows of some `runs`, each less what the other runs predict, and whitened.

        Also the root `[n, w, w]` of their covariance, which undoes that whitening.
        """
        width, roots = self.rows_per_run, []
        for start in runs * width:
            columns = self.whitener[start:, start : start + width]
            precision = columns.T @ columns
            roots.append(_whitener(precision + np.diag(np.diag(precision) == 0)).T)
        weights = self.weights.reshape(len(self.z), width, -1)[runs]
        return np.swapaxes(roots, 1, 2) @ weights, np.array(roots)

    def in_x(self, x: Float[Any, "n d"]) -> Float[Any, "n R"]:
        """The kernel's factor between these controls and the runs' rows."""
        factor = self.kernel.in_x(x, self.x)
        return factor if self.slopes is None else factor.repeat(self.rows_per_run, axis=1)

    def in_theta(self, z: Float[Any, "n p"]) -> Float[Any, "n R"]:
        """The kernel's factor between these whitened parameters and the runs' rows."""
        return self.kernel.to_rows(z, self.z, len(self.weights))

    def cross(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n R"]:
        """The kernel between the runs and rows `(x[i], z[i])`; one row of either serves all."""
        return self.in_x(x) * self.in_theta(z)

    def mean(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n q"]:
        """The outputs whose transforms are the mean at each row."""
        return self.transform.inverse(self.offset[None] + self.cross(x, z) @ self.weights)

    def explained(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n R"]:
        """Rows whose products with each other are the covariance that the runs remove."""
        return self.cross(x, z) @ self.whitener.T

    def variance(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, " n"]:
        """The process's own variance at each row, with the nugget."""
        left = self.kernel.diagonal(z) - (self.explained(x, z) ** 2).sum(axis=1)
        return namespace(left).maximum(left, 0.0) + self.kernel.roughness(z)

    def covariance(
        self, a: Float[Any, "n d"], b: Float[Any, "m d"], z: Float[Any, "1 p"]
    ) -> Float[Any, "n m"]:
        """The process's own covariance between points at one theta. Equal points share a nugget."""
        same = (a[:, None] == b[None]).all(axis=2)
        before = self.kernel.diagonal(z)[0] * self.kernel.in_x(a, b)
        removed = self.explained(a, z) @ self.explained(b, z).T
        return before - removed + self.kernel.roughness(z)[0] * same
