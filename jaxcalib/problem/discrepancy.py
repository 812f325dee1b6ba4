"""What the model gets wrong, as a Gaussian process (Kennedy and O'Hagan 2001)."""

import copy
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, table
from jaxcalib.gaussian import Blocks, Dense, Gaussian, LowRank, cholesky
from jaxcalib.problem.markov import Markov
from jaxcalib.problem.noise import NEGLIGIBLE, Noise
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.kernels import ProductMatern52, product_matern52

# The knots along the outputs leave at most this share of any output's variance to a term of its
# own: for a known length, and for an unknown one at the short end of its prior.
_LEFT_OF_KNOWN, _LEFT_OF_UNKNOWN = 1e-4, 1e-2
# That short end, in latent sds: the 10% point.
_SHORT = 1.28
# Fewer knots for each coordinate save no time. With more in all, a likelihood takes a second.
_FEWEST_KNOTS, _MOST_KNOTS = 16, 1000
# Up to so many points, a dense covariance is as quick as a Kalman filter.
_MOST_DENSE = 128


class Yardstick(NamedTuple):
    """What sizes are relative to: the domain, or else the points `x`, and typical outputs."""

    domain: Box | None
    x: Float[Array, "n d"]
    outputs: Float[Array, "rows q"]

    def scaled(self, x: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """Points in units of each control's range."""
        return x / _ranges(self.x)[None] if self.domain is None else self.domain.to_unit(x)

    def spread(self, pooled: bool) -> Float[Array, " q"]:
        """Each output's sd, or that of all together; a tenth of its size where it does not vary."""
        outputs, axis = self.outputs, None if pooled else 0
        sd, size = jnp.nanstd(outputs, axis), jnp.nanmean(jnp.abs(outputs), axis)
        spread = jnp.where(sd > 1e-12 * size, sd, size / 10)
        return jnp.broadcast_to(jnp.nan_to_num(spread), outputs.shape[1:])


class Discrepancy(eqx.Module):
    """A smooth, unknown bias between the model and reality, added to the measurements' covariance.

    Args:
        sd: Its size in the outputs' units, given as `noise_sd` is. By default it is unknown, and
            sampled as `"discrepancy_size"`: a share of the measurements' spread, about 0.02 to 2.
        length: Its length scale as a share of each range: a number or a distribution. By default
            each is unknown, about 0.1 to 2.5, and sampled as `"discrepancy_length[name]"`.
        output_coordinates: Where each output lies, `[q]` or `[q, k]`, such as its time. The bias
            is then smooth along these too. Without them, each output has a bias of its own.

    >>> jc.Problem(surrogate, prior, 0.1, discrepancy=jc.Discrepancy()).names
    ('a', 'discrepancy_size', 'discrepancy_length[x]')
    """

    sd: Noise | None
    length: Prior
    coordinates: Float[Array, "q k"] | None
    knots: tuple[int, ...] = eqx.field(static=True)
    lengths: Prior
    size: Prior

    def __init__(self, sd: Any = None, length: Any = None, output_coordinates: Any = None) -> None:
        self.sd = None if sd is None else Noise(sd, "discrepancy_sd")
        self.length = Prior({"length": dist.LogNormal(-0.7, 0.8) if length is None else length})
        least = self.length.fixed["length"] if self.length.fixed else self.length.least(NEGLIGIBLE)
        if not is_traced(least) and (np.asarray(least) < 1e-9 * len(self.length.fixed)).any():
            raise ValueError(f"length must be positive, as a share of each range; got {length!r}.")
        default = {"discrepancy_size": dist.LogNormal(np.log(0.2), 1.2)}
        self.size = Prior(default) if self.sd is None else self.sd.prior
        self.coordinates, self.knots, self.lengths = None, (), self.length
        if output_coordinates is not None:
            self.coordinates = table(output_coordinates, "output_coordinates")
            self.knots = _knots(self.coordinates, self.length)

    def over(self, domain: Box | None) -> "Discrepancy":
        """The discrepancy with a length scale for each control; one for all, without a domain."""
        labels = [""] if domain is None else [f"[{name}]" for name in domain.names]
        columns = 0 if self.coordinates is None else self.coordinates.shape[1]
        labels += [f"[outputs{'' if columns == 1 else j}]" for j in range(columns)]
        entry, own = self.given["length"], copy.copy(self)
        lengths = Prior({f"discrepancy_length{label}": entry for label in labels})
        object.__setattr__(own, "lengths", lengths)
        return own

    @property
    def given(self) -> dict[str, Any]:
        """The arguments from which this discrepancy would be built again."""
        (length,) = self.length.entries.values()
        return {
            "sd": self.sd and self.sd.given,
            "length": length,
            "output_coordinates": self.coordinates,
        }

    def rank(self, points: int) -> int:
        """About how many numbers its covariance holds for each measurement at so many `points`."""
        return points * max(len(self.knots), 2 * _FEWEST_KNOTS)

    @property
    def prior(self) -> Prior:
        """The prior of what is unknown: the size, then the length scales."""
        return self.size.join(self.lengths)

    def is_markov(self, x: Float[Array, "n d"]) -> bool:
        """Whether the points are many and along one control, so that a filter is quickest."""
        return x.shape[1] == 1 and len(x) > _MOST_DENSE and self.coordinates is None

    def gaussian(
        self,
        x: Float[Array, "n d"],
        mean: Float[Array, "n *q"],
        theta: Float[Array, " p"],
        values: Float[Array, " own"],
        yardstick: Yardstick,
    ) -> Gaussian:
        """The bias at `x`, flattened row by row, where the model predicts `mean`."""
        n, q, split = len(x), mean[0].size, len(values) - len(self.lengths.free)
        if self.sd is None:
            sd = jnp.tile(values[0] * yardstick.spread(self.coordinates is not None), (n, 1))
        else:
            sd = self.sd.sd(x, mean, theta, values[:split]).reshape(n, q)
        lengths, zero = self.lengths.complete(values[split:]), jnp.zeros(n * q)
        own = len(lengths) - (0 if self.coordinates is None else self.coordinates.shape[1])
        if self.is_markov(x):
            return Markov(zero, zero, sd.ravel(), yardstick.scaled(x)[:, 0] / lengths[0])
        across = _correlation(yardstick.scaled(x), yardstick.scaled(x), lengths[:own])
        if self.coordinates is None:
            matrices = jnp.einsum("ia,ij,ja->aij", sd, across, sd)
            return Dense(zero, matrices[0]) if q == 1 else Blocks(zero, matrices)
        if len(self.coordinates) != q:
            raise ValueError(
                f"output_coordinates has {len(self.coordinates)} rows, but there are {q} outputs."
            )
        knots, scales = self.coordinates[np.array(self.knots)], _ranges(self.coordinates)
        along = _correlation(knots, self.coordinates, lengths[own:] * scales)
        if len(knots) == q:
            return Dense(zero, jnp.outer(sd, sd) * jnp.kron(across, along))
        along = solve_triangular(_root(along[:, np.array(self.knots)]), along, lower=True).T
        left = sd**2 * jnp.maximum(1 - (along**2).sum(axis=1), 0.0)[None]
        return LowRank(zero, left.ravel(), sd.reshape(-1, 1) * jnp.kron(_root(across), along))


def _ranges(points: Array) -> Array:
    spread = jnp.ptp(points, axis=0)
    return jnp.where(spread > 0, spread, 1.0)


def _correlation(a: Array, b: Array, scales: Array) -> Array:
    return ProductMatern52()(a / scales[None], b / scales[None])


def _root(correlation: Array) -> Array:
    return cholesky(correlation + 1e-10 * np.eye(len(correlation)))


def _knots(coordinates: Array, length: Prior) -> tuple[int, ...]:
    """The outputs that carry the process, by a pivoted Cholesky factorisation; or else all."""
    q, fewest = len(coordinates), _FEWEST_KNOTS * coordinates.shape[1]
    if q <= 2 * fewest or is_traced((coordinates, length)):
        return tuple(range(q))
    with jax.core.eval_context():
        short = np.asarray(length.fixed["length"] if length.fixed else length.least(_SHORT)).item()
    tolerance = _LEFT_OF_KNOWN if length.fixed else _LEFT_OF_UNKNOWN
    points = floats(coordinates) / (short * np.maximum(np.ptp(floats(coordinates), axis=0), 1e-300))
    most = min(q // 2, _MOST_KNOTS)
    knots, rows, left = list[int](), np.zeros((most, q)), np.ones(q)
    for count in range(most):
        if left.max() < (tolerance if count >= fewest else 1e-8):
            return tuple(knots)
        knots.append(pivot := int(left.argmax()))
        column = product_matern52(points - points[pivot]) - rows[:count, pivot] @ rows[:count]
        rows[count] = column / np.sqrt(left[pivot])
        left -= rows[count] ** 2
    if q > 2 * _MOST_KNOTS:
        raise ValueError(
            f"A discrepancy of length {short:.2g} along {q:,} outputs needs over {_MOST_KNOTS:,} "
            "knots. Give a longer length=, or use fewer outputs."
        )
    return tuple(range(q))
