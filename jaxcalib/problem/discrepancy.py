"""The bias between the model and reality, as a Gaussian process (Kennedy and O'Hagan 2001)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, table
from jaxcalib._util.modules import with_fields
from jaxcalib._util.result import saved
from jaxcalib.gaussian import Blocks, Dense, Gaussian, LowRank, cholesky
from jaxcalib.problem.matern import ProductMatern52, Quasiseparable
from jaxcalib.problem.positive import TAIL_SDS, Positive
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior

# Among many outputs, the bias is interpolated from a few of them, the knots. These are the shares
# of an output's variance that may be missed: for a known length scale, and for a short unknown one.
_KNOWN_TOLERANCE, _UNKNOWN_TOLERANCE = 1e-4, 1e-2
# "Short" is the 10% quantile of the length scale's prior, this many sds below its median.
_SHORT_SDS = 1.28
# Fewer knots for each coordinate save no time. With more in all, a likelihood takes a second.
_MIN_KNOTS, _MAX_KNOTS = 16, 1000
# Up to this many points, a dense covariance is as quick as a quasiseparable one.
_MAX_DENSE_POINTS = 128


class ReferenceScales(NamedTuple):
    """What a discrepancy's length scales and default size are relative to.

    Lengths are shares of the `domain`, or else of the range of `x`. The size is a share of the
    spread of typical `outputs`.
    """

    domain: Box | None
    x: Float[Array, "n d"]
    outputs: Float[Array, "rows q"]

    def to_unit(self, x: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """Points in units of each control's range."""
        return x / _ranges(self.x)[None] if self.domain is None else self.domain.to_unit(x)

    def spread(self, pooled: bool) -> Float[Array, " q"]:
        """Each output's sd, or that of all together; a tenth of its size where it does not vary."""
        outputs, axis = self.outputs, None if pooled else 0
        sd, size = jnp.nanstd(outputs, axis), jnp.nanmean(jnp.abs(outputs), axis)
        spread = jnp.where(sd > 1e-12 * size, sd, size / 10)
        return jnp.broadcast_to(jnp.nan_to_num(spread), outputs.shape[1:])


@saved("discrepancy")
class Discrepancy(eqx.Module):
    """A smooth, unknown bias between the model and reality, added to the measurements' covariance.

    Args:
        sd: Its size in the outputs' units, given as `noise_sd` is. By default it is unknown, and
            sampled as `"discrepancy_size"`: a share of the measurements' spread, about 0.02 to 2.
        length: Its length scale as a share of each range: a number or a distribution. By default
            each is unknown, about 0.1 to 2.5, and sampled as `"discrepancy_length[name]"`.
        output_coordinates: Where each output lies, `[q]` or `[q, k]`, such as its time. The bias
            is then smooth along these too. Without them, each output has an independent bias.

    >>> jc.Problem(surrogate, prior, 0.1, discrepancy=jc.Discrepancy()).names
    ('a', 'discrepancy_size', 'discrepancy_length[x]')
    """

    sd: Positive | None
    length: Prior
    coordinates: Float[Array, "q k"] | None
    knots: tuple[int, ...] = eqx.field(static=True)
    # `length` for each control and each output coordinate, once the domain is known.
    lengths: Prior
    size: Prior

    def __init__(self, sd: Any = None, length: Any = None, output_coordinates: Any = None) -> None:
        self.sd = None if sd is None else Positive(sd, "discrepancy_sd")
        self.length = Prior({"length": dist.LogNormal(-0.7, 0.8) if length is None else length})
        fixed = self.length.fixed
        least, limit = (fixed["length"], 1e-9) if fixed else (self.length.least(TAIL_SDS), 0.0)
        if not is_traced(least) and (np.asarray(least) < limit).any():
            raise ValueError(f"length must be positive, as a share of each range; got {length!r}.")
        default = {"discrepancy_size": dist.LogNormal(np.log(0.2), 1.2)}
        self.size = Prior(default) if self.sd is None else self.sd.prior
        self.coordinates, self.knots, self.lengths = None, (), self.length
        if output_coordinates is not None:
            self.coordinates = table(output_coordinates, "output_coordinates")
            self.knots = tuple(range(len(self.coordinates)))
            if not is_traced((self.coordinates, self.length)):
                self.knots = _choose_knots(floats(self.coordinates), self.length) or self.knots

    def for_domain(self, domain: Box | None) -> "Discrepancy":
        """The discrepancy with a length scale for each control; one for all, without a domain."""
        labels = [""] if domain is None else [f"[{name}]" for name in domain.names]
        columns = 0 if self.coordinates is None else self.coordinates.shape[1]
        labels += [f"[outputs{'' if columns == 1 else j}]" for j in range(columns)]
        lengths = Prior({f"discrepancy_length{label}": self.stored()["length"] for label in labels})
        return with_fields(self, lengths=lengths)

    def stored(self) -> dict[str, Any]:
        """The arguments from which this discrepancy would be built again."""
        (length,) = self.length.entries.values()
        sd = None if self.sd is None else self.sd.given
        return {"sd": sd, "length": length, "output_coordinates": self.coordinates}

    def rank(self, points: int) -> int:
        """Roughly the rank of its covariance at this many `points`."""
        return points * max(len(self.knots), 2 * _MIN_KNOTS)

    @property
    def prior(self) -> Prior:
        """The prior of what is unknown: the size, then the length scales."""
        return self.size.join(self.lengths)

    def is_quasiseparable(self, x: Float[Array, "n d"]) -> bool:
        """Whether the points are many and along one control, so that the linear solver is used."""
        return x.shape[1] == 1 and len(x) > _MAX_DENSE_POINTS and self.coordinates is None

    def gaussian(
        self,
        x: Float[Array, "n d"],
        mean: Float[Array, "n *q"],
        theta: Float[Array, " p"],
        values: Float[Array, " nuisances"],
        reference: ReferenceScales,
    ) -> Gaussian:
        """The bias at `x`, where the model predicts `mean`, for these `values` of its `prior`."""
        n, q, sizes = len(x), mean[0].size, len(values) - len(self.lengths.free)
        if self.sd is None:
            sd = jnp.tile(values[0] * reference.spread(self.coordinates is not None), (n, 1))
        else:
            sd = self.sd.at(x, mean, theta, values[:sizes]).reshape(n, q)
        lengths, zero = self.lengths.complete(values[sizes:]), jnp.zeros(n * q)
        controls = len(lengths) - (0 if self.coordinates is None else self.coordinates.shape[1])
        scaled = reference.to_unit(x) / lengths[None, :controls]
        if self.is_quasiseparable(x):
            return Quasiseparable(zero, zero, sd.ravel(), scaled[:, 0])
        in_x = ProductMatern52()(scaled, scaled)
        if self.coordinates is None:
            matrices = jnp.einsum("ia,ij,ja->aij", sd, in_x, sd)
            return Dense(zero, matrices[0]) if q == 1 else Blocks(zero, matrices)
        if len(self.coordinates) != q:
            raise ValueError(
                f"output_coordinates has {len(self.coordinates)} rows, but there are {q} outputs."
            )
        knots = np.array(self.knots)
        coordinates = self.coordinates / (lengths[controls:] * _ranges(self.coordinates))[None]
        in_outputs = ProductMatern52()(coordinates[knots], coordinates)
        if len(knots) == q:
            return Dense(zero, jnp.outer(sd, sd) * jnp.kron(in_x, in_outputs))
        # The Nyström approximation. The variance that it misses counts as independent.
        factor = solve_triangular(_root(in_outputs[:, knots]), in_outputs, lower=True).T
        missed = sd**2 * jnp.maximum(1 - (factor**2).sum(axis=1), 0.0)[None]
        return LowRank(zero, missed.ravel(), sd.ravel(), jnp.kron(_root(in_x), factor))


def _ranges(points: Array) -> Array:
    spread = jnp.ptp(points, axis=0)
    return jnp.where(spread > 0, spread, 1.0)


def _root(correlation: Array) -> Array:
    return cholesky(correlation + 1e-10 * np.eye(len(correlation)))


def _choose_knots(coordinates: Float[np.ndarray, "q k"], length: Prior) -> tuple[int, ...] | None:
    """The knots, by a pivoted Cholesky factorisation; `None` if they would save no time."""
    q, fewest = len(coordinates), _MIN_KNOTS * coordinates.shape[1]
    if q <= 2 * fewest:
        return None
    with jax.core.eval_context():
        short = floats(length.fixed["length"] if length.fixed else length.least(_SHORT_SDS)).item()
    tolerance = _KNOWN_TOLERANCE if length.fixed else _UNKNOWN_TOLERANCE
    scaled = coordinates / (short * np.maximum(np.ptp(coordinates, axis=0), 1e-300))
    most = min(q // 2, _MAX_KNOTS)
    knots, factor, missed = list[int](), np.zeros((most, q)), np.ones(q)
    for count in range(most):
        if missed.max() < (tolerance if count >= fewest else 1e-8):
            return tuple(knots)
        pivot = int(missed.argmax())
        knots.append(pivot)
        r = np.sqrt(5) * np.abs(scaled - scaled[pivot])
        correlation = ((1 + r * (1 + r / 3)) * np.exp(-r)).prod(axis=1)
        factor[count] = correlation - factor[:count, pivot] @ factor[:count]
        factor[count] /= np.sqrt(missed[pivot])
        missed -= factor[count] ** 2
    if q > 2 * _MAX_KNOTS:
        raise ValueError(
            f"A discrepancy of length {short:.2g} along {q:,} outputs needs over {_MAX_KNOTS:,} "
            "knots. Give a longer length=, or use fewer outputs."
        )
    return None
