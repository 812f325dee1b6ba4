"""The coordinates that a process works in: centred on its core runs, and scaled by their spread.

Among many parameters the runs are too few to learn a full metric. The axes are then those of the
data's precision, and the kernel varies fastest along the few that the data inform. Along the rest
it is nearly linear, which leaves them to the prior.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

# From this many free parameters on, a metric has more entries than the runs can fix.
MANY_PARAMETERS = 16
# The precision of a uniform prior, in units of its range.
PRIOR_PRECISION = 12.0
# The prior sd of the change in the log of the scatter's variance, over one sd of the core's inputs.
_TILT = 0.7


class PosteriorShape(NamedTuple):
    """Roughly the `precision` of the scaled parameters, with 0 for those that are fixed.

    The core runs are about as spread as the posterior is with its likelihood raised to `power`.
    """

    precision: Float[np.ndarray, "p p"]
    power: float


class Frame(NamedTuple):
    """The `centre` of the inputs, controls first, and the `whitener` of the parameters.

    Attributes:
        tilt_unit: The scale of a kernel's `tilt`; 0 unless the simulator is random.
        widths, precisions: Among many parameters, the runs' sd along each axis, and the posterior
            precision there as a multiple of the prior's. Otherwise `None`.
    """

    centre: Float[Any, " D"]
    whitener: Float[Any, "p p"]
    tilt_unit: Float[Any, " D"]
    widths: Float[Any, " p"] | None = None
    precisions: Float[Any, " p"] | None = None

    @classmethod
    def of(
        cls,
        core: Float[np.ndarray, "M D"],
        controls: int,
        random: bool,
        shape: PosteriorShape | None,
    ) -> "Frame":
        """That of the `core` runs, widened by the covariance of a posterior of this `shape`."""
        centre, sd = core.mean(axis=0), core.std(axis=0)
        tilt_unit = random * _TILT / np.where(sd > 0, sd, np.inf)
        varies = np.ptp(core[:, controls:], axis=0) > 0
        offsets = (core - centre)[:, controls:] * varies
        covariance = offsets.T @ offsets / len(core)
        if shape is None:
            return cls(centre, _inverse_root(covariance, varies), tilt_unit)
        precision, free = shape.precision, np.diag(shape.precision) > 0
        block, axes, sizes = np.ix_(free, free), np.zeros(precision.shape), np.ones(len(free))
        sizes[free], axes[block] = np.linalg.eigh(precision[block])
        sizes = np.maximum(sizes, PRIOR_PRECISION)
        covariance += axes / (PRIOR_PRECISION + shape.power * (sizes - PRIOR_PRECISION)) @ axes.T
        if free.sum() < MANY_PARAMETERS:
            return cls(centre, _inverse_root(covariance, free), tilt_unit)
        widths = np.sqrt((axes * (covariance @ axes)).sum(axis=0))
        whitener = axes / np.where(free, widths, 1.0)
        return cls(centre, whitener, tilt_unit, widths, sizes / PRIOR_PRECISION)


def _inverse_root(covariance: np.ndarray, varies: np.ndarray) -> Float[np.ndarray, "p p"]:
    """The symmetric inverse root, and 0 for a parameter that does not vary."""
    sizes, axes = np.linalg.eigh(covariance)
    # Too few runs span only some directions. The others get the narrowest of their widths.
    spanned = sizes > 1e-15 * sizes[-1]
    sizes = np.where(spanned, sizes, sizes[spanned].min(initial=1.0))
    return axes / np.sqrt(sizes) @ axes.T * np.outer(varies, varies)


def steps_along_axes(whitener: Float[np.ndarray, "p p"]) -> Float[np.ndarray, "p p"]:
    """In each row, the change of the parameters that moves one whitened coordinate by 1."""
    free, steps = whitener.any(axis=0), np.zeros(whitener.shape)
    steps[np.ix_(free, free)] = np.linalg.inv(whitener[np.ix_(free, free)])
    return steps
