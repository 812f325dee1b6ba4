"""A surrogate over the whole prior from runs with Jacobians, where there are no measurements."""

import numpy as np

from jaxcalib._util.limits import MAX_SLOPE_ROWS
from jaxcalib.data import Runs
from jaxcalib.space.filling import spread_first
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.local.disagreement import agreement
from jaxcalib.surrogate.local.fit import WeightedRuns, fit_separable
from jaxcalib.surrogate.local.frame import PRIOR_PRECISION, PosteriorShape
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, PaddedProcess
from jaxcalib.surrogate.local.transform import TRANSFORMS
from jaxcalib.surrogate.training import capacity_for, scaled_runs

# In place of a noise sd, a change by this share of an output's spread counts.
_RESOLUTION = 0.01
# The kernel is fitted to the runs that test it, so their errors' variance is multiplied by this.
_INFLATION = 4.0


def with_jacobians(runs: Runs, inputs: InputTransform, free: np.ndarray) -> LocalSurrogate:
    """One process of the finished `runs`, in which the parameters marked as `free` vary."""
    unit, y, slopes = scaled_runs(runs, inputs.domain, inputs.parameters)
    if len(y) * (1 + len(free)) > MAX_SLOPE_ROWS:
        raise ValueError(
            f"{len(y)} runs with {len(free)} slopes each are above the limit. Give at most "
            f"{MAX_SLOPE_ROWS // (1 + len(free))} runs, or leave out their Jacobians."
        )
    sd = _RESOLUTION * np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0)
    if text := agreement(unit, y, slopes, sd, inputs.parameters.names).disagreement:
        raise ValueError(f"The Jacobian disagrees with the runs: {text}. Mend it, or leave it out.")
    white = np.nan_to_num(slopes) * free[:, None] / sd
    information = np.einsum("maq,mbq->ab", white, white, optimize=True) / len(y)
    shape = PosteriorShape(PRIOR_PRECISION * np.diag(free) + information, 0.0)
    rows, every = spread_first(unit, len(y)), np.arange(len(y))
    parts = unit[rows], y[rows], 0.0 * every, len(y), every, sd, len(inputs.domain)
    weighted = WeightedRuns(*parts, slopes=slopes[rows], shape=shape)
    fit = fit_separable(weighted, TRANSFORMS, {}, capacity_for(len(y)))
    process = PaddedProcess.of(fit.process.inflated(_INFLATION), rows)
    return LocalSurrogate.of(inputs, runs, process, process, 1.0, None)
