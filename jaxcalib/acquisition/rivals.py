"""Rival modes: other parameters that might fit the data as well, if the surrogate is wrong there.

A misfit here is half the sum of squared residuals, in nats. Its excess is over the best fit's.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtrc

from jaxcalib.inference.checks import MISFIT_P
from jaxcalib.inference.local.fitted import FittedProcess
from jaxcalib.inference.patterns import strongest_pattern
from jaxcalib.inference.residuals import to_quantile_residuals
from jaxcalib.surrogate.failures import FailureRegion

# Far from the runs a surrogate is often overconfident, so its variance is multiplied by this.
_INFLATION = 4.0
# A rival is ruled out if even then its excess is this large, plus one for each parameter.
_RULED_OUT = 6.0
# A rival needs no run once the surrogate's error could lower its misfit by less than this.
_SETTLED = 0.5
# It is a separate mode if the misfit on the line to the nearest draw rises by this much, plus this
# share of its excess. The line is checked at these fractions of its length.
_BARRIER, _BARRIER_SHARE, _FRACTIONS = 2.0, 0.1, np.linspace(0, 1, 5)
# A rival is promising if its excess is below this share of the median misfit of some prior draws.
_PROMISING_SHARE, _PRIOR_DRAWS = 0.02, 32
# Runs per input that may search the whole prior while the residuals are too large to be noise; and
# fewer while they only follow a pattern, as they do around most real models.
_MISFIT_RUNS, _PATTERN_RUNS = 6, 3
# A pattern above this normal score is hardly chance, and so is worth those runs.
_CLEAR_PATTERN = 3.5


class Rivals(NamedTuple):
    """The `values` of the unknowns at each rival mode, the best first.

    Attributes:
        promising: Whether the first fits far better than a typical draw from the prior.
        sign_changes: Those rivals that are the best fit with one parameter's sign changed.
    """

    values: Float[np.ndarray, "R unknowns"]
    promising: bool
    sign_changes: Float[np.ndarray, "S unknowns"]


def search_allowance(local: FittedProcess) -> int:
    """How many runs per input may be spent in search of a better fit than the best so far."""
    setting = local.setting
    white = local.evaluate(local.best[None]).widened[0] * setting.seen.ravel()
    outputs = local.outputs(local.best[None])[0]
    white += to_quantile_residuals(setting.exact.problem, setting.data, outputs, local.best)
    if chdtrc(setting.seen.sum(), white @ white) < MISFIT_P:
        return _MISFIT_RUNS
    pattern = strongest_pattern(np.asarray(setting.data.x), setting.seen, white)
    return _PATTERN_RUNS if pattern.z > _CLEAR_PATTERN else 0


def _misfits(fitted: FittedProcess, values: np.ndarray) -> Float[np.ndarray, "2 K"]:
    """The predicted misfit, and the least misfit that the surrogate's error allows."""
    likelihood, residuals = fitted.target.likelihood, fitted.evaluate(values).residuals
    # The frozen covariance is scaled to each theta's own variance.
    variance = fitted.variances(fitted.setting.unit(values)).mean(axis=0)
    ratio = variance / fitted.variances(fitted.nodes).mean()
    variances = _INFLATION * np.outer(ratio, likelihood.variances)
    predicted = (residuals**2).sum(axis=1) / 2
    explicable = ((residuals @ likelihood.axes.T) ** 2 * variances / (1 + variances)).sum(axis=1)
    return np.array([predicted, predicted - explicable / 2])


def _sign_changes(local: FittedProcess, draws: np.ndarray) -> np.ndarray:
    """The best fit with one parameter's sign changed, where the prior allows it and no draw has."""
    prior, count = local.setting.prior_draws, len(local.setting.free)
    flipped = local.best * (1 - 2 * np.eye(count, len(local.best)))
    allowed = ((prior.min(axis=0) <= flipped) & (flipped <= prior.max(axis=0))).all(axis=1)
    return flipped[allowed & (draws * local.best > 0).all(axis=0)[:count]]


def _behind_barrier(
    local: FittedProcess,
    whole: FittedProcess,
    unit: np.ndarray,
    excess: np.ndarray,
    draws: np.ndarray,
) -> np.ndarray:
    """Whether the misfit rises on the line from each scaled theta to the nearest of the `draws`."""
    draws = local.setting.unit(draws)
    nearest = draws[((unit[:, None] - draws) ** 2).sum(axis=2).argmin(axis=1)]
    lines = unit[:, None] + _FRACTIONS[:, None] * (nearest - unit)[:, None]
    lines = lines.reshape(-1, unit.shape[1])
    is_local = np.repeat(local.holds(unit), len(_FRACTIONS))[:, None]
    outputs = np.where(is_local, local.target.mean(lines), whole.target.mean(lines))
    residuals = local.setting.exact.evaluate(outputs, local.best).residuals
    misfits = (residuals**2).sum(axis=1).reshape(len(unit), -1) / 2
    rise = misfits[:, 1:-1].max(axis=1) - misfits[:, [0, -1]].max(axis=1)
    return rise > _BARRIER + _BARRIER_SHARE * np.maximum(excess, 0.0)


def find_rivals(
    local: FittedProcess, whole: FittedProcess, draws: np.ndarray, failures: FailureRegion | None
) -> Rivals:
    """The optima of either surrogate that lie apart from the posterior's `draws` and need a run."""
    setting, best = local.setting, local.best
    flips = _sign_changes(local, draws)
    optima = np.concatenate([flips, local.optima.values, whole.optima.values])
    values = setting.values(setting.theta(optima), best)
    unit = setting.unit(values)

    by_local = _misfits(local, np.concatenate([values, best[None]]))
    misfits = np.where(local.holds(unit), by_local[:, :-1], _misfits(whole, values))
    excess, least_excess = misfits - by_local[0, -1]
    possible = least_excess < _RULED_OUT + len(setting.free)
    if possible.any():
        possible[possible] = _behind_barrier(local, whole, unit[possible], excess[possible], draws)
    # A change of sign is a common symmetry, which a stationary process cannot rule out.
    possible[: len(flips)] = True
    if failures is not None:
        possible &= ~failures.contains(unit)
    rows = np.flatnonzero(possible & (excess - least_excess > _SETTLED))
    if not len(rows):
        return Rivals(values[:0], False, values[:0])

    rows = rows[excess[rows].argsort()]
    from_prior = setting.values(setting.theta(setting.prior_draws[:_PRIOR_DRAWS]), best)
    promising = excess[rows[0]] < _PROMISING_SHARE * np.median(_misfits(whole, from_prior)[0])
    return Rivals(values[rows], bool(promising), values[rows[rows < len(flips)]])
