"""How large the local surrogate's errors really are, judged by runs that it had not seen."""

from itertools import takewhile

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.fitted import FittedProcess
from jaxcalib.loop.store import Run

# Older runs tested older fits, so only the latest count: this many, or one for each input if more.
_LATEST = 4
# A random simulator's errors are mostly its scatter, whose size takes this many to judge.
_LATEST_IF_RANDOM = 24
# Errors below this share of the noise sd cannot matter, however they compare with the error bars.
_NEGLIGIBLE = 1e-4
# Repeated runs agree if they differ by less than this share, which parallel sums can cause.
_ROUNDING = 1e-6
# This quantile of squared Gaussian errors is about their mean, and outliers do not move it.
_TYPICAL_QUANTILE = 0.7


def record_predictions(fitted: FittedProcess, runs: list[Run]) -> None:
    """Set each run's `predicted` to the mean and the sd that `fitted` gives its outputs."""
    if not runs:
        return
    setting, process = fitted.setting, fitted.process
    x = setting.domain.to_unit(np.array([run.x for run in runs]))
    unit = setting.parameters.to_unit(np.array([run.theta for run in runs]))
    z = process.kernel.whitened(unit)
    means = process.mean(x, z)
    scatter = process.kernel.scatter(np.column_stack([x, unit]))
    sds = np.sqrt(np.outer(process.variance(x, z) + scatter, process.output_variance))
    for run, mean, sd in zip(runs, means, sds * process.transform.slope(means), strict=True):
        run.predicted = np.array([mean, sd])


def _mean_squares(
    fitted: FittedProcess, runs: list[Run], errors: Float[np.ndarray, "*k runs q"]
) -> Float[np.ndarray, "*k runs"]:
    """For each run, the mean square of its `errors` in noise sds, over the measured outputs."""
    if not runs:
        return errors.sum(axis=-1)
    inputs = np.array([run.x for run in runs]), np.array([run.theta for run in runs])
    sd = fitted.noise_at(fitted.setting.scaled(*inputs))
    return ((errors / sd) ** 2).sum(axis=-1) / np.maximum(np.isfinite(sd).sum(axis=1), 1)


def _errors_and_variances(fitted: FittedProcess, runs: list[Run]) -> Float[np.ndarray, "2 runs"]:
    """For each run that was predicted, its squared error and its variance, in noise sds."""
    runs = [run for run in runs if run.predicted is not None]
    shape = len(runs), 2, fitted.runs.y.shape[1]
    mean, sd = np.array([run.predicted for run in runs]).reshape(shape).swapaxes(0, 1)
    errors = np.array([run.y for run in runs]).reshape(mean.shape) - mean
    return _mean_squares(fitted, runs, np.stack([errors, sd]))


def variance_inflation(fitted: FittedProcess, finished: list[Run]) -> float:
    """The mean ratio of the latest runs' squared errors to their predicted variance; at least 1."""
    near_posterior = [run for run in finished if run.kind in ("targeted", "check")]
    latest = near_posterior[
        -max(_LATEST_IF_RANDOM if fitted.runs.random else _LATEST, fitted.setting.inputs) :
    ]
    errors, variances = _errors_and_variances(fitted, latest)
    return max(float((errors / (variances + _NEGLIGIBLE**2)).sum() / max(len(errors), 1)), 1.0)


def has_too_few_runs(fitted: FittedProcess) -> bool:
    """Whether the error cannot be judged yet: the runs are under twice as many as fix a plane."""
    return len(fitted.rows) < 2 * (fitted.setting.inputs + 1)


def last_checks(runs: list[Run]) -> list[Run]:
    """The check runs at the end of the `runs`, the latest first."""
    return list(takewhile(lambda run: run.kind == "check", reversed(runs)))


def check_error(fitted: FittedProcess, checks: list[Run]) -> tuple[int, float]:
    """How many of the `checks` were predicted, and their root-mean-square error in noise sds."""
    errors = _errors_and_variances(fitted, checks)[0]
    return len(errors), float(np.sqrt(errors.sum() / max(len(errors), 1)))


def leave_one_out_error(fitted: FittedProcess, finished: list[Run]) -> float:
    """The typical leave-one-out error of the runs near the posterior, in noise sds."""
    process, judged = fitted.process, fitted.runs.judged
    errors = process.leave_one_out()[0][judged] * process.transform.slope(fitted.runs.y[judged])
    runs = [finished[row] for row in fitted.rows[judged]]
    return float(np.sqrt(np.quantile(_mean_squares(fitted, runs, errors), _TYPICAL_QUANTILE)))


def nugget_dominates(fitted: FittedProcess) -> bool:
    """Whether the nugget is most of the error near the posterior, as for a rough simulator."""
    process, judged = fitted.process, fitted.runs.judged
    nugget = process.kernel.nugget + process.kernel.growth * process.remoteness[judged]
    return bool(np.median(nugget / process.leave_one_out()[1][judged]) > 0.5)


def scatter_size(fitted: FittedProcess, finished: list[Run]) -> float:
    """How far runs near the posterior stray from any smooth surrogate, in noise sds."""
    if not fitted.runs.random:
        return leave_one_out_error(fitted, finished)
    process, core = fitted.process, slice(fitted.runs.core)
    sds = np.sqrt(np.outer(process.kernel.scatter(process.unit[core]), process.output_variance))
    return float(
        np.sqrt(_mean_squares(fitted, [finished[i] for i in fitted.rows[core]], sds).mean())
    )


def _repeats(finished: list[Run]) -> list[tuple[Run, np.ndarray]]:
    """Each run whose inputs had been run before, and the first outputs there."""
    firsts: dict[bytes, Run] = {}
    pairs = [
        (firsts.setdefault(run.x.tobytes() + run.theta.tobytes(), run), run) for run in finished
    ]
    return [(run, np.asarray(first.y)) for first, run in pairs if first is not run]


def is_stochastic(finished: list[Run]) -> bool | None:
    """Whether runs with the same inputs gave different outputs; `None` if none was repeated."""
    if not (repeats := _repeats(finished)):
        return None
    return not all(np.allclose(np.asarray(run.y), y, _ROUNDING, atol=0) for run, y in repeats)


def scatter_of_repeats(fitted: FittedProcess, finished: list[Run]) -> float:
    """The sd of repeated runs, in noise sds; 0 if none was repeated."""
    if not (repeats := _repeats(finished)):
        return 0.0
    differences = np.array([np.ravel(run.y - y) for run, y in repeats])
    return float(
        np.sqrt(_mean_squares(fitted, [run for run, _ in repeats], differences).mean() / 2)
    )
