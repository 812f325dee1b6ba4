"""A kernel that learns the directions, and the scale, on which a simulator varies.

`k = kₓ(x, x′) · (level + slope · z·z′ + RQ(z·metric, z′·metric))`, where `z` is theta whitened by
the core runs, RQ is the rational quadratic kernel, and `kₓ` is RQ with a length scale for
each control. Before that each input is warped, by a learned step from linear towards logarithmic
or exponential. Inputs are in the units of their declared ranges.

A run with a Jacobian has more rows than its value: one for the slope along each axis of `z`. Their
covariances are the kernel's derivatives (Morris, Mitchell and Ylvisaker 1993).
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib._util.arrays import namespace
from jaxcalib.surrogate.local.frame import Frame

# A search sees the logs of the variances divided by this, since they range widely.
_STRIDE = 2.0
# The lower bound, start and upper bound of the search for each of: the metric's log size, and the
# logs of `level`, `slope`, `nugget`, `growth` and `slope_nugget`. A larger `growth` would treat all
# runs but the best as noise.
_SCALARS = np.array(
    [[-7, 0, 2], [-4, 1, 16], [-6, 0, 10], [-12, -7, 0], [-12, -3, -2], [-12, -6, 0]], float
).T
_COUNT = _SCALARS.shape[1]
# For a random simulator the search starts from a smoother process with more scatter.
_RANDOM_START = -1.0, 0.0, -1.0, -2.0, -6.0, -2.0
# A search that goes on from an earlier one starts the last three no lower than this.
_LEAST_RESTART = -8.0, -7.0, -8.0
# The warps, and the logs of the inverse length scales and the metric's shape, stay within this.
_LIMIT = 4.0
# The scatter's variance stays within this many e-folds of that at the centre.
_MOST_TILT = 8.0
# The share of each run's own variance that keeps the Gram matrix positive definite.
_JITTER = 3e-14
# Among many parameters, the inverse length scale along an axis is a power of the data's precision
# there. This is that power's prior mean and sd; 0 would treat all axes alike.
_POWER, _POWER_SD = 0.25, 0.1


def _nearness(a: Any, b: Any) -> Any:
    """The square root of the rational quadratic kernel."""
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * a @ b.T
    return 1 / (1 + namespace(a, b).maximum(squares, 0.0) / 4)


def _warped(offsets: Any, warp: Any) -> Any:
    """`(exp(warp · offsets) − 1) / warp`, smooth through a warp of 0."""
    xp = namespace(offsets, warp)
    t = xp.clip(warp[None] * offsets, -30.0, 30.0)
    small = xp.abs(t) < 1e-4
    return offsets * xp.where(small, 1 + t / 2 + t * t / 6, xp.expm1(t) / xp.where(small, 1.0, t))


def _metric(shape: Any, frame: Frame) -> Any:
    """The metric with this `shape`. Its size is about 1, as a root sum of squares."""
    xp, p = namespace(shape), len(frame.whitener)
    if frame.widths is not None:
        scales = frame.widths * frame.precisions ** (_POWER + _POWER_SD * shape[0])
        return xp.diag(scales / xp.linalg.norm(scales))
    # The matrix exponential, roughly, by four squarings.
    metric = np.eye(p) + (shape.reshape(p, p) + shape.reshape(p, p).T) / 32
    for _ in range(4):
        metric = metric @ metric
    return metric / np.sqrt(p)


class Kernel(NamedTuple):
    """The hyperparameters of a process. The controls come first in `centre` and `warp`.

    A run has the independent variance `nugget + growth · remoteness`, so that runs far from the
    posterior guide the fit without bending it. If the simulator is `random`, the nugget is its
    scatter and no error of the process, and its log has the slope `tilt` in the inputs. A
    Jacobian's own errors have the variance `slope_nugget`.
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
    slope_nugget: Float[Any, ""]

    @classmethod
    def at(cls, position: Any, frame: Frame) -> "Kernel":
        """The kernel at a `position` of the search."""
        xp, dimension, p = namespace(position), len(frame.centre), len(frame.whitener)
        ends = [dimension, 2 * dimension, 3 * dimension - p]
        tilt, warp, log_inverse, shape = xp.split(position[_COUNT:], ends)
        if frame.widths is not None:
            # So many warps would fit the runs by chance.
            warp = warp * (np.arange(dimension) < dimension - p)
        size, (*variances, slope_nugget) = xp.exp(position[0]), xp.exp(_STRIDE * position[1:_COUNT])
        metric, lengths = _metric(shape, frame) * size / 2, 2 * size * xp.exp(log_inverse)
        scatter = xp.sign(frame.tilt_unit.max()), tilt * frame.tilt_unit
        return cls._make([*frame[:2], warp, lengths, metric, *variances, *scatter, slope_nugget])

    def stretch(self, theta: Float[Any, "n p"]) -> Float[Any, "n p"]:
        """The slope of each parameter's warp."""
        d, xp = len(self.inverse_lengths), namespace(self, theta)
        return xp.exp(xp.clip(self.warp[None, d:] * (theta - self.centre[None, d:]), -30.0, 30.0))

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
        curved = _nearness(a @ self.metric, b @ self.metric) ** 2
        return self.level + self.slope * (a @ b.T) + curved

    def to_slopes(self, a: Float[Any, "n p"], b: Float[Any, "m p"]) -> Float[Any, "n m p"]:
        """The gradient of `in_theta` in `b`."""
        steepness = _nearness(a @ self.metric, b @ self.metric) ** 3
        pull_a, pull_b = (z @ self.metric @ self.metric.T for z in (a, b))
        return self.slope * a[:, None] + steepness[:, :, None] * (pull_a[:, None] - pull_b[None])

    def to_rows(self, a: Float[Any, "n p"], b: Float[Any, "m p"], rows: int) -> Float[Any, "n R"]:
        """`in_theta` between `a` and the `rows` that runs at `b` have in all, run by run."""
        values = self.in_theta(a, b)
        if rows == len(b):
            return values
        parts = [values[:, :, None], self.to_slopes(a, b)]
        return namespace(values).concatenate(parts, axis=2).reshape(len(a), rows)

    def in_x(self, a: Float[Any, "n d"], b: Float[Any, "m d"]) -> Float[Any, "n m"]:
        """The kernel's factor between rows of controls."""
        if not (d := len(self.inverse_lengths)):
            return np.ones((len(a), len(b)))
        a, b = (_warped(x - self.centre[None, :d], self.warp[:d]) for x in (a, b))
        return _nearness(a * self.inverse_lengths[None], b * self.inverse_lengths[None]) ** 2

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

    def gram_with_slopes(
        self,
        unit: Float[Any, "M D"],
        remoteness: Float[Any, " M"],
        tangents: Float[Any, "M r p"],
    ) -> Float[Any, "R R"]:
        """`gram` for each run's value and then its slopes along its `tangents` in `z`."""
        xp, d, (runs, r, p) = namespace(self, tangents), len(self.inverse_lengths), tangents.shape
        z, in_x = self.whitened(unit[:, d:]), self.in_x(unit[:, :d], unit[:, :d])
        # A value counts as a slope along a tangent of zero, and its terms are added afterwards.
        is_value = np.arange(1 + r) == 0
        straight = xp.concatenate([xp.zeros((runs, 1, p)), tangents], axis=1)
        a, curved = z @ self.metric, straight @ self.metric
        flat = curved.reshape(-1, p)
        near = _nearness(a, a)
        along = (a @ flat.T).reshape(runs, runs, -1) - (curved * a[:, None]).sum(axis=2)[None]
        matrix = (flat @ flat.T).reshape(runs, 1 + r, runs, 1 + r) * (near**3)[:, None, :, None]
        linear = (straight + is_value[None, :, None] * z[:, None]).reshape(-1, p)
        matrix += (self.slope * linear @ linear.T).reshape(matrix.shape)
        back = along.transpose(1, 2, 0)
        steep = near[:, None] ** 3 * (is_value[None, :, None] + 1.5 * near[:, None] * back)
        matrix += steep[..., None] * along[:, None]
        first = near[:, None] ** 3 * back + is_value[None, :, None] * (
            self.level + near[:, None] ** 2
        )
        matrix += first[..., None] * is_value[None, None, None]
        matrix = (matrix * in_x[:, None, :, None] if d else matrix).reshape(len(flat), -1)

        own = xp.where(is_value[None], (self.roughness(z) + self.scatter(unit))[:, None], 0.0)
        own += ~is_value[None] * self.slope_nugget + self.growth * remoteness[:, None]
        return matrix + xp.diag(own.ravel() + _JITTER * xp.diag(matrix))


def search_space(frame: Frame, random: bool = False) -> Float[np.ndarray, "3 H"]:
    """The lowest position of a search, the one to start from, and the highest."""
    p = len(frame.whitener)
    others = np.ones(3 * len(frame.centre) - p + (p**2 if frame.widths is None else 1))
    scalars = np.array([_SCALARS[0], _RANDOM_START if random else _SCALARS[1], _SCALARS[2]])
    return np.concatenate([scalars, np.outer([-_LIMIT, 0, _LIMIT], others)], axis=1)


def log_prior(position: Any) -> Any:
    """A standard normal prior on the tilt, the warps, and the logs of the lengths and the shape."""
    return -0.5 * position[_COUNT:] @ position[_COUNT:]


def restarted(position: np.ndarray) -> np.ndarray:
    """`position` as a later search's start. The gradient vanishes at the lower bounds."""
    nuggets = np.maximum(position[3:_COUNT], _LEAST_RESTART)
    return np.concatenate([position[:3], nuggets, position[_COUNT:]])
