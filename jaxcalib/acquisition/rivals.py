"""Places apart from the posterior that might fit the data as well, if the surrogate is wrong there."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.focus import Focus

# A place is given the benefit of this multiple of the surrogate's variance.
_INFLATION = 4.0
# It is ruled out if even then it is this many nats, and one for each parameter, above the best fit.
_MARGIN = 6.0
# It is settled once the surrogate's error could move its misfit by less than this many nats.
_SETTLED = 0.5
# It is apart if the misfit on the straight way to the nearest draw rises by this many nats, and by
# this share of the place's own excess.
_BARRIER, _BARRIER_SHARE = 2.0, 0.1
_WAY = np.array([0.25, 0.5, 0.75, 1.0])


class Rivals(NamedTuple):
    """Places, the most promising first, and the nats by which each is predicted to fit worse."""

    values: Float[np.ndarray, "R unknowns"]
    excess: Float[np.ndarray, " R"]


def _misfits(focus: Focus, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Half the sum of squares, as predicted and at the least that the surrogate's error allows."""
    likelihood, residuals = focus.target.likelihood, focus.evaluate(values).residuals
    share = (
        focus.variances(focus.setting.unit(values)).mean(axis=0)
        / focus.variances(focus.nodes).mean()
    )
    variances = _INFLATION * np.outer(share, likelihood.variances)
    predicted = (residuals**2).sum(axis=1) / 2
    forgiven = ((residuals @ likelihood.axes.T) ** 2 * variances / (1 + variances)).sum(axis=1) / 2
    return predicted, predicted - forgiven


def find_rivals(local: Focus, whole: Focus, draws: Float[np.ndarray, "K unknowns"]) -> Rivals:
    """The optima of either process that are apart from the `draws`, unsettled and not ruled out."""
    setting, best = local.setting, local.best
    optima = np.concatenate([local.optima.values, whole.optima.values])
    values = setting.values(setting.theta(optima), best)
    unit, anchors = setting.unit(values), setting.unit(draws)
    near = local.process.kernel.radius(unit) < local.target.radius

    close, far = _misfits(local, np.concatenate([values, best[None]])), _misfits(whole, values)
    predicted, least = (np.where(near, a[:-1], b) for a, b in zip(close, far, strict=True))
    excess, bound = predicted - close[0][-1], close[0][-1] + _MARGIN + len(setting.free)
    rows = np.flatnonzero((least < bound) & (predicted - least > _SETTLED))
    if not len(rows):
        return Rivals(values[:0], excess[:0])

    nearest = anchors[((unit[rows, None] - anchors) ** 2).sum(axis=2).argmin(axis=1)]
    way = unit[rows, None] + _WAY[:, None] * (nearest - unit[rows])[:, None]
    way, inside = way.reshape(-1, unit.shape[1]), np.repeat(near[rows], len(_WAY))
    outputs = np.where(inside[:, None], local.target.mean(way), whole.target.mean(way))
    heights = (setting.exact.evaluate(outputs, best).residuals ** 2).sum(axis=1) / 2
    heights = heights.reshape(len(rows), -1)
    rise = heights[:, :-1].max(axis=1) - np.maximum(heights[:, -1], predicted[rows])
    rows = rows[rise > _BARRIER + _BARRIER_SHARE * np.maximum(excess[rows], 0.0)]
    rows = rows[np.argsort(excess[rows])]
    return Rivals(values[rows], excess[rows])
