"""A kernel that learns the directions, and the scale, on which a simulator varies.

`k = kₓ(x, x′) · (level + slope · z·z′ + RQ(z·metric, z′·metric))`, where `z` is theta whitened by
the core runs, RQ is the rational quadratic kernel, and `kₓ` is RQ with a length scale for
each control. Before that each input is warped, by a learned step from linear towards logarithmic
or exponential. Inputs are in the units of their declared ranges.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib._util.arrays import namespace

# A search sees the logs of the variances divided by this, since they range widely.
_STRIDE = 2.0
# The lower bound, start and upper bound of the search for each of: the metric's log size, and the
# logs of `level`, `slope`, `nugget` and `growth`. A larger `growth` would treat all runs but the
# best as noise.
_SCALARS = np.array([[-7, 0, 2], [-4, 1, 16], [-6, 0, 10], [-12, -7, 0], [-12, -3, -2]], float).T
# For a random simulator the search starts from a smoother process with more scatter.
_RANDOM_START = -1.0, 0.0, -1.0, -2.0, -6.0
# A search that goes on from an earlier one starts `nugget` and `growth` no lower than this.
_LEAST_RESTART = -8.0, -7.0
# The warps, and the logs of the inverse length scales and the metric's shape, stay within this.
_LIMIT = 4.0
# The scatter's variance stays within this many e-folds of that at the centre.
_MOST_TILT = 8.0
# The share of each run's own variance that keeps the Gram matrix positive definite.
_JITTER = 3e-14


def _rational_quadratic(a: Any, b: Any) -> Any:
    xp = namespace(a, b)
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * a @ b.T
    return (1 + xp.maximum(squares, 0.0) / 4) ** -2


def _warped(offsets: Any, warp: Any) -> Any:
    """`(exp(warp · offsets) − 1) / warp`, smooth through a warp of 0."""
    xp = namespace(offsets, warp)
    t = xp.clip(warp[None] * offsets, -30.0, 30.0)
    small = xp.abs(t) < 1e-4
    return offsets * xp.where(small, 1 + t / 2 + t * t / 6, xp.expm1(t) / xp.where(small, 1.0, t))


class Kernel(NamedTuple):
    """The hyperparameters of a process. The controls come first in `centre` and `warp`.

    A run has the independent variance `nugget + growth · remoteness`, so that runs far from the
    posterior guide the fit without bending it. If the simulator is `random`, the nugget is its
    scatter and no error of the process, and its log has the slope `tilt` in the inputs.
    """

    centre: Float[Any, " D"]
    whitener: Float[Any, "p p"]
    warp: Float[Any, " D"]
    inverse_lengths: Float[Any, " d"]
    metric: Float[Any, "p p"]
    level: Float[Any, ""]
    slope: Float[Any, ""]
    nugget: Float[Any, ""]
    growth: Float[Any, ""]
    random: Float[Any, ""]
    tilt: Float[Any, " D"]

    @classmethod
    def at(cls, position: Any, centre: Any, whitener: Any, tilt_unit: Any) -> "Kernel":
        """The kernel at a `position` of the search. `tilt_unit` is 0 unless it is `random`."""
        xp, dimension, p = namespace(position), len(centre), len(whitener)
        ends = [dimension, 2 * dimension, 3 * dimension - p]
        tilt, warp, log_inverse, log_shape = xp.split(position[5:], ends)
        log_shape = log_shape.reshape(p, p)
        # The matrix exponential, roughly, by four squarings.
        metric = np.eye(p) + (log_shape + log_shape.T) / 32
        for _ in range(4):
            metric = metric @ metric
        size = xp.exp(position[0])
        metric = metric * size / (2 * np.sqrt(p))
        variances = xp.exp(_STRIDE * position[1:5])
        lengths, random = 2 * size * xp.exp(log_inverse), xp.sign(tilt_unit.max())
        return cls._make(
            [centre, whitener, warp, lengths, metric, *variances, random, tilt * tilt_unit]
        )

    def whitened(self, theta: Float[Any, "n p"]) -> Float[Any, "n p"]:
        """The coordinates `z` of rows of theta."""
        d = len(self.inverse_lengths)
        return _warped(theta - self.centre[None, d:], self.warp[d:]) @ self.whitener

    def radius(self, theta: Float[Any, "n p"]) -> Float[Any, " n"]:
        """The Mahalanobis distance of each row from the core runs."""
        white = (theta - self.centre[None, len(self.inverse_lengths) :]) @ self.whitener
        return namespace(white).sqrt((white * white).sum(axis=1))

    def in_theta(self, a: Float[Any, "n p"], b: Float[Any, "m p"]) -> Float[Any, "n m"]:
        """The kernel's factor between rows that are already `whitened`."""
        curved = _rational_quadratic(a @ self.metric, b @ self.metric)
        return self.level + self.slope * (a @ b.T) + curved

    def in_x(self, a: Float[Any, "n d"], b: Float[Any, "m d"]) -> Float[Any, "n m"]:
        """The kernel's factor between rows of controls."""
        if not (d := len(self.inverse_lengths)):
            return np.ones((len(a), len(b)))
        a, b = (_warped(x - self.centre[None, :d], self.warp[:d]) for x in (a, b))
        return _rational_quadratic(a * self.inverse_lengths[None], b * self.inverse_lengths[None])

    def diagonal(self, z: Float[Any, "n p"]) -> Float[Any, " n"]:
        """The kernel between each whitened row and itself."""
        return self.level + self.slope * (z * z).sum(axis=1) + 1

    def roughness(self, z: Float[Any, "n p"]) -> Float[Any, " n"]:
        """The independent part of the process's own variance at each whitened row."""
        return (1 - self.random) * self.nugget + _JITTER * self.diagonal(z)

    def scatter(self, unit: Float[Any, "n D"]) -> Float[Any, " n"]:
        """The variance of a random simulator's runs about the process, at each row."""
        xp = namespace(self, unit)
        log_factor = xp.clip((unit - self.centre[None]) @ self.tilt, -_MOST_TILT, _MOST_TILT)
        return self.random * self.nugget * xp.exp(log_factor)

    def gram(self, unit: Float[Any, "M D"], remoteness: Float[Any, " M"]) -> Float[Any, "M M"]:
        """The covariance of runs at the rows `unit`."""
        d = len(self.inverse_lengths)
        x, z = unit[:, :d], self.whitened(unit[:, d:])
        independent = self.roughness(z) + self.scatter(unit) + self.growth * remoteness
        return self.in_x(x, x) * self.in_theta(z, z) + np.eye(len(z)) * independent[None]


def search_space(controls: int, parameters: int, random: bool = False) -> Float[np.ndarray, "3 H"]:
    """The lowest position of a search, the one to start from, and the highest."""
    others = np.ones(3 * controls + 2 * parameters + parameters**2)
    scalars = np.array([_SCALARS[0], _RANDOM_START if random else _SCALARS[1], _SCALARS[2]])
    return np.concatenate([scalars, np.outer([-_LIMIT, 0, _LIMIT], others)], axis=1)


def log_prior(position: Any) -> Any:
    """A standard normal prior on the tilt, the warps, and the logs of the lengths and the shape."""
    return -0.5 * position[5:] @ position[5:]


def restarted(position: np.ndarray) -> np.ndarray:
    """`position` as a later search's start. The gradient vanishes at the lower bounds."""
    return np.concatenate([position[:3], np.maximum(position[3:5], _LEAST_RESTART), position[5:]])
