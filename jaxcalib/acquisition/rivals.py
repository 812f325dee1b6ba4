"""Whether other parameters might fit the data as well, if the surrogate is wrong there."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtrc

from jaxcalib.inference.examination import MISFIT_P
from jaxcalib.inference.local.focus import Focus
from jaxcalib.inference.patterns import strongest_pattern
from jaxcalib.surrogate.failures import FailureRegion

# A place is given the benefit of this multiple of the surrogate's variance.
_INFLATION = 4.0
# It is ruled out if even then it is this many nats, and one for each parameter, above the best fit.
_MARGIN = 6.0
# It is settled once the surrogate's error could move its misfit by less than this many nats.
_SETTLED = 0.5
# It is apart if the misfit on the straight way to the nearest draw rises by this many nats, and by
# this share of the place's own excess.
_BARRIER, _BARRIER_SHARE = 2.0, 0.1
_WAY = np.linspace(0, 1, 5)
# A rival is promising if its excess misfit is below this share of the median misfit of so many
# draws from the prior.
_PROMISING, _TYPICAL_DRAWS = 0.02, 32
# Runs for each input that may search the whole prior while the residuals are too large to be noise,
# and while they only follow a pattern, as they do around most real models.
_MISFIT_RUNS, _PATTERN_RUNS = 6, 3
# A pattern is worth those runs above this normal score.
_CLEAR_PATTERN = 3.5


class Rivals(NamedTuple):
    """Places to try, the best first.

    Attributes:
        promising: Whether the first fits far better than a run at random does.
        sign_changes: Those among them that are the best fit with a sign changed.
    """

    values: Float[np.ndarray, "R unknowns"]
    promising: bool
    sign_changes: Float[np.ndarray, "S unknowns"]


def search_allowance(local: Focus) -> int:
    """How many runs for each input may go in search of a better fit than the best so far."""
    setting = local.setting
    white = local.evaluate(local.best[None]).widened[0] * setting.seen.ravel()
    if chdtrc(setting.seen.sum(), white @ white) < MISFIT_P:
        return _MISFIT_RUNS
    pattern = strongest_pattern(np.asarray(setting.data.x), setting.seen, white)
    return _PATTERN_RUNS if pattern.z > _CLEAR_PATTERN else 0


def _misfits(focus: Focus, values: np.ndarray) -> Float[np.ndarray, "2 K"]:
    """Half the sum of squares, as predicted and at the least that the surrogate's error allows."""
    likelihood, residuals = focus.target.likelihood, focus.evaluate(values).residuals
    share = (
        focus.variances(focus.setting.unit(values)).mean(axis=0)
        / focus.variances(focus.nodes).mean()
    )
    variances = _INFLATION * np.outer(share, likelihood.variances)
    predicted = (residuals**2).sum(axis=1) / 2
    forgiven = ((residuals @ likelihood.axes.T) ** 2 * variances / (1 + variances)).sum(axis=1) / 2
    return np.array([predicted, predicted - forgiven])


def _sign_changes(local: Focus, draws: np.ndarray) -> np.ndarray:
    """The best fit with one parameter's sign changed, where the prior allows it and no draw has."""
    prior, count = local.setting.prior_draws, len(local.setting.free)
    flipped = local.best * (1 - 2 * np.eye(count, len(local.best)))
    allowed = ((prior.min(axis=0) <= flipped) & (flipped <= prior.max(axis=0))).all(axis=1)
    return flipped[allowed & (draws * local.best > 0).all(axis=0)[:count]]


def _behind_barrier(
    local: Focus, whole: Focus, unit: np.ndarray, excess: np.ndarray, anchors: np.ndarray
) -> np.ndarray:
    """Whether the misfit rises on the straight way from each row to the nearest anchor."""
    nearest = anchors[((unit[:, None] - anchors) ** 2).sum(axis=2).argmin(axis=1)]
    way = (unit[:, None] + _WAY[:, None] * (nearest - unit)[:, None]).reshape(-1, unit.shape[1])
    near = np.repeat(local.holds(unit), len(_WAY))[:, None]
    outputs = np.where(near, local.target.mean(way), whole.target.mean(way))
    residuals = local.setting.exact.evaluate(outputs, local.best).residuals
    heights = (residuals**2).sum(axis=1).reshape(len(unit), -1) / 2
    rise = heights[:, 1:-1].max(axis=1) - heights[:, [0, -1]].max(axis=1)
    return rise > _BARRIER + _BARRIER_SHARE * np.maximum(excess, 0.0)


def find_rivals(
    local: Focus, whole: Focus, draws: np.ndarray, failures: FailureRegion | None
) -> Rivals:
    """The optima of either process that are apart from the `draws`, unsettled and not ruled out."""
    setting, best = local.setting, local.best
    optima, flips = [local.optima.values, whole.optima.values], _sign_changes(local, draws)
    values = setting.values(setting.theta(np.concatenate([flips, *optima])), best)
    unit = setting.unit(values)
    close, far = _misfits(local, np.concatenate([values, best[None]])), _misfits(whole, values)
    excess, least = np.where(local.holds(unit), close[:, :-1], far) - close[0, -1]
    possible = least < _MARGIN + len(setting.free)
    if possible.any():
        anchors = setting.unit(draws)
        possible[possible] = _behind_barrier(
            local, whole, unit[possible], excess[possible], anchors
        )
    # A change of sign is a common symmetry, which a stationary process cannot rule out.
    possible[: len(flips)] = True
    unsettled = excess - least > _SETTLED
    rows = np.flatnonzero(possible & unsettled & (failures is None or ~failures.contains(unit)))
    if not len(rows):
        return Rivals(values[:0], False, values[:0])
    rows = rows[excess[rows].argsort()]
    at_random = setting.values(setting.theta(setting.prior_draws[:_TYPICAL_DRAWS]), best)
    promising = excess[rows[0]] < _PROMISING * np.median(_misfits(whole, at_random)[0])
    return Rivals(values[rows], bool(promising), values[rows[rows < len(flips)]])
