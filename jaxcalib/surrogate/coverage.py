"""Whether a surrogate's runs cover the inputs that it is asked about."""

import numpy as np

from jaxcalib._util.arrays import is_traced, warn
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.table import Table

# Values that differ by less than this share of their size are one value, rounded.
_ROUNDING = 1e-7
# The least share of a parameter's prior that the runs should span: for a surrogate's mean, which
# extrapolates with no sign of it, and for a surrogate, whose bands widen. A Latin hypercube of 3
# runs spans a third at least.
_LEAST_SPAN_OF_MEAN, _LEAST_SPAN = 1 / 3, 0.02


def constant_inputs(table: Table, names: tuple[str, ...]) -> dict[str, float]:
    """Each control or parameter, of the `names` given, that has one value in every run."""
    columns = np.hstack([table.x, table.theta]).T
    return {
        name: float(column[0])
        for name, column in zip(names, columns, strict=True)
        if np.ptp(column) <= _ROUNDING * np.abs(column).max()
    }


def refuse_constant(table: Table, names: tuple[str, ...], needed: tuple[str, ...]) -> None:
    """Refuse runs that never changed one of the `needed` inputs."""
    if is_traced(table):
        return
    for name, value in constant_inputs(table, names).items():
        if name in needed:
            raise ValueError(
                f"Every run has {name} = {value:g}, so the surrogate cannot tell what a change "
                "of it does. Add runs at other values, or fix it."
            )


def warn_of_other_values(table: Table, names: tuple[str, ...], columns: list[np.ndarray]) -> None:
    """Warn if one of the `columns` of inputs departs from a value that every run has."""
    for name, value in constant_inputs(table, names).items():
        column = columns[names.index(name)]
        if (others := column[~np.isclose(column, value, rtol=10 * _ROUNDING, atol=0)]).size:
            warn(
                f"Every run has {name} = {value:g}, so a prediction at {others[0]:g} and its band "
                "are guesses. Add runs at other values."
            )


def warn_of_wide_prior(table: Table, prior: Prior, mean_only: bool) -> None:
    """Warn if the runs span little of a free parameter's prior."""
    if is_traced((table, prior)):
        return
    theta, least = np.asarray(table.theta), _LEAST_SPAN_OF_MEAN if mean_only else _LEAST_SPAN
    low, high = theta.min(axis=0), theta.max(axis=0)
    low, high = low[prior.free_columns], high[prior.free_columns]
    if prior.plain:
        ends = np.array([prior.entries[name] for name in prior.free]).reshape(-1, 2).T
        shares = (np.clip(high, *ends) - np.clip(low, *ends)) / (ends[1] - ends[0])
    else:
        if is_traced(draws := prior.spread()):  # Under a caller's `jit`, though the prior is known.
            return
        shares = ((low <= np.asarray(draws)) & (np.asarray(draws) <= high)).mean(axis=0)
    for name, share, *span in zip(prior.free, shares, low, high, strict=True):
        if share < least:
            warn(
                f"The runs have {name} from {span[0]:g} to {span[1]:g}, which is {share:.0%} of "
                "its prior: the rest is extrapolation. Narrow the prior, or make runs across it."
            )
