"""A separable process at the field points: its mean as a function of theta, and its covariance."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib._util.arrays import padded
from jaxcalib.data import Observations
from jaxcalib.space.box import Box
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.local.kernel import Kernel
from jaxcalib.surrogate.local.process import SeparableProcess, principal
from jaxcalib.surrogate.local.transform import OutputTransform

# Among more field points than this, the covariance is interpolated from this many (Nyström).
_KNOTS = 64
# The covariance of points and outputs together keeps this many of its directions.
_DIRECTIONS = 64


class FieldPoints(NamedTuple):
    """The distinct field points, as given and scaled, and which one each row of the data is."""

    x: Float[np.ndarray, "n d"]
    unit: Float[np.ndarray, "n d"]
    rows: np.ndarray

    @classmethod
    def of(cls, data: Observations, domain: Box) -> "FieldPoints":
        """Those of `data`."""
        x, rows = np.unique(np.asarray(data.x), axis=0, return_inverse=True)
        return cls(x, domain.to_unit(x), rows.ravel())


class FieldMean(NamedTuple):
    """A process's mean at every row of the data. `weights` holds the kernel's factor in x.

    Any `columns` expand the means of pooled replicates to the observations as they were given.
    """

    kernel: Kernel
    transform: OutputTransform
    z: Float[Any, "M p"]
    weights: Float[Any, "R m"]
    offset: Float[Any, " m"]
    columns: np.ndarray | None = None

    @classmethod
    def of(cls, process: SeparableProcess, field: FieldPoints, capacity: int) -> "FieldMean":
        """The mean, padded to `capacity` runs."""
        in_x = process.in_x(field.unit).T[:, field.rows]
        weights = (in_x[:, :, None] * process.weights[:, None]).reshape(len(in_x), -1)
        knee, offset = (
            np.tile(a, len(field.rows)) for a in (process.transform.knee, process.offset)
        )
        transform = process.transform._replace(knee=knee)
        z, weights = padded(process.z, capacity), padded(weights, capacity * process.rows_per_run)
        return cls(process.kernel, transform, z, weights, offset)

    def __call__(self, unit: Float[Any, "B p"]) -> Float[Any, "B m"]:
        """The outputs, flattened row by row, at each scaled theta."""
        between = self.kernel.to_rows(self.kernel.whitened(unit), self.z, len(self.weights))
        means = self.transform.inverse(self.offset[None] + between @ self.weights)
        return means if self.columns is None else means[:, self.columns]


def error_factor(
    process: SeparableProcess, field: FieldPoints, nodes: np.ndarray, outputs: np.ndarray
) -> Float[np.ndarray, "r m"]:
    """A root of the covariance at the data's rows, averaged over the scaled thetas in `nodes`.

    The transform is linearised at `outputs[m]`.
    """
    z = process.kernel.whitened(nodes)
    if len(field.unit) == 1:
        in_x = np.sqrt(process.variance(field.unit, z).mean()).reshape(1, 1)
    else:
        knots = spread_first(field.unit, _KNOTS)
        across = np.zeros((len(knots), len(field.unit)))
        for node in z:
            across += process.covariance(field.unit[knots], field.unit, node[None]) / len(z)
        sizes, axes = np.linalg.eigh(across[:, knots])
        kept = sizes > 1e-12 * np.abs(sizes).max()
        in_x = (axes[:, kept] / np.sqrt(sizes[kept])).T @ across
        in_x = principal(in_x, _KNOTS)[1] @ in_x
    # Both factors have their largest directions first.
    pairs = np.outer(*(np.arange(1, len(part) + 1) for part in (in_x, process.errors)))
    a, b = np.divmod(np.argsort(pairs, axis=None, stable=True)[:_DIRECTIONS], len(process.errors))
    factor = in_x[a][:, field.rows, None] * process.errors[b][:, None]
    slope = process.transform.slope(outputs.reshape(len(field.rows), -1))
    return (factor * slope).reshape(len(a), -1)
