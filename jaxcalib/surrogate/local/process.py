"""A Gaussian process of any number of outputs under one factorisation.

The covariance is separable: a kernel between inputs, times one covariance between outputs (Conti
and O'Hagan 2010). The mean keeps every output.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dpotrf, dtrtri

from jaxcalib._util.arrays import namespace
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
        lower, failure = dpotrf(gram + np.diag(jitter * np.diag(gram)), lower=True)
        if not failure:
            return dtrtri(lower, lower=True)[0]
    raise ValueError("The runs' inputs are too large to fit a surrogate to. Check their units.")


class SeparableProcess(NamedTuple):
    """A process conditioned on runs at `unit`. Its methods take NumPy arrays or JAX's.

    Transformed outputs have the mean `offset + k·weights`. Their covariance is the process's own
    times `errorsᵀ errors + diag(rest)`.
    """

    kernel: Kernel
    transform: OutputTransform
    unit: Float[Any, "M D"]
    remoteness: Float[Any, " M"]
    y: Float[Any, "M q"]
    z: Float[Any, "M p"]
    whitener: Float[Any, "M M"]
    offset: Float[Any, " q"]
    weights: Float[Any, "M q"]
    errors: Float[Any, "k q"]
    rest: Float[Any, " q"]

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
    ) -> "SeparableProcess":
        """The process with these hyperparameters, given the runs' outputs `y[M, q]`."""
        whitener = _whitener(kernel.gram(unit, remoteness))
        weights = whitener.T @ (whitener @ (transform.forward(y) - offset))
        z = kernel.whitened(unit[:, len(kernel.inverse_lengths) :])
        return cls(
            kernel, transform, unit, remoteness, y, z, whitener, offset, weights, errors, rest
        )

    @property
    def x(self) -> Float[Any, "M d"]:
        """The runs' controls."""
        return self.unit[:, : len(self.kernel.inverse_lengths)]

    @property
    def output_variance(self) -> Float[Any, " q"]:
        """Each transformed output's variance, where the process's own is 1."""
        return (self.errors**2).sum(axis=0) + self.rest

    def inflated(self, factor: float) -> "SeparableProcess":
        """The process with its outputs' variance multiplied by `factor`."""
        return self._replace(errors=factor**0.5 * self.errors, rest=factor * self.rest)

    def with_runs(self, unit: np.ndarray, y: np.ndarray) -> "SeparableProcess":
        """The process given further runs. Each is taken to be as remote as the nearest one."""
        z = self.kernel.whitened(unit[:, len(self.kernel.inverse_lengths) :])
        nearest = [((self.z - row) ** 2).sum(axis=1).argmin() for row in z]
        remoteness = np.append(self.remoteness, self.remoteness[nearest])
        runs = np.concatenate([self.unit, unit]), remoteness, np.concatenate([self.y, y])
        return self.condition(
            self.kernel, self.transform, *runs, self.offset, self.errors, self.rest
        )

    def kriging_believer(self, unit: np.ndarray) -> "SeparableProcess":
        """The process after runs at `unit` that return its mean: only its variance changes."""
        x, theta = np.split(unit, [len(self.kernel.inverse_lengths)], axis=1)
        return (
            self.with_runs(unit, self.mean(x, self.kernel.whitened(theta))) if len(unit) else self
        )

    def leave_one_out(self) -> tuple[Float[np.ndarray, "M q"], Float[np.ndarray, " M"]]:
        """Each run's transformed outputs less what the others predict, and the variance."""
        variance = 1 / (self.whitener**2).sum(axis=0)
        return self.weights * variance[:, None], variance

    def cross(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n M"]:
        """The kernel between the runs and rows `(x[i], z[i])`; one row of either serves all."""
        return self.kernel.in_x(x, self.x) * self.kernel.in_theta(z, self.z)

    def mean(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n q"]:
        """The outputs whose transforms are the mean at each row."""
        return self.transform.inverse(self.offset[None] + self.cross(x, z) @ self.weights)

    def explained(self, x: Float[Any, "#n d"], z: Float[Any, "#n p"]) -> Float[Any, "n M"]:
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
