"""How the runs turned out beside what was predicted of them."""

from collections import defaultdict
from itertools import takewhile

import numpy as np

from jaxcalib.inference.focus import Focus
from jaxcalib.loop.ledger import Run

# The surrogate's variance is judged by this many of the latest runs, or one for each input if more.
_LATEST = 4
# Errors below this share of the noise sd cannot matter, however they compare with the error bars.
_NEGLIGIBLE = 1e-4


def predict(focus: Focus, runs: list[Run]) -> None:
    """Note in each run the mean and the sd that `focus` gives its outputs."""
    setting, process = focus.setting, focus.process
    x = setting.domain.to_unit(np.array([run.x for run in runs]))
    z = process.kernel.whitened(setting.parameters.to_unit(np.array([run.theta for run in runs])))
    mean = process.mean(x, z)
    sd = np.sqrt(np.outer(process.variance(x, z), process.output_variance))
    for run, *both in zip(runs, mean, sd * process.transform.slope(mean), strict=True):
        run.predicted = np.array(both)


def _squares(runs: list[Run], noise_sd: np.ndarray) -> np.ndarray:
    """For each predicted run, its mean squared error and its mean variance, in noise units."""
    known = [(run.y, *run.predicted) for run in runs if run.predicted is not None]
    measured = np.isfinite(noise_sd)
    parts = np.reshape([(np.ravel(y) - mean, sd) for y, mean, sd in known], (-1, 2, len(noise_sd)))
    return ((parts / noise_sd)[:, :, measured] ** 2).mean(axis=2).T


def inflation(finished: list[Run], focus: Focus) -> float:
    """By how much the latest runs' squared errors exceeded their predicted variance; at least 1."""
    near = [run for run in finished if run.kind in ("targeted", "check")]
    errors, variances = _squares(near[-max(_LATEST, focus.setting.inputs) :], focus.runs.noise_sd)
    return max(float((errors / (variances + _NEGLIGIBLE**2)).sum() / max(len(errors), 1)), 1.0)


def last_checks(finished: list[Run]) -> list[Run]:
    """The draws from the posterior that end the runs so far."""
    return list(takewhile(lambda run: run.kind == "check", reversed(finished)))


def check_error(checks: list[Run], noise_sd: np.ndarray) -> tuple[int, float]:
    """How many of the `checks` were predicted, and their root-mean-square error in noise sds."""
    errors = _squares(checks, noise_sd)[0]
    return len(errors), float(np.sqrt(errors.sum() / max(len(errors), 1)))


def scatter(finished: list[Run], noise_sd: np.ndarray) -> float:
    """The sd of runs that repeat the same inputs, in noise sds; NaN if there are none."""
    groups = defaultdict(list)
    for run in finished:
        groups[run.x.tobytes(), run.theta.tobytes()].append(np.ravel(run.y) / noise_sd)  # type: ignore[arg-type]
    variances = [np.var(own, axis=0, ddof=1) for own in groups.values() if len(own) > 1]
    return (
        float(np.sqrt(np.mean(variances, axis=0)[np.isfinite(noise_sd)].mean()))
        if variances
        else np.nan
    )


def roughness(focus: Focus) -> float:
    """The nugget's sd in noise sds, if it is most of the error near the posterior; else 0."""
    process, runs = focus.process, focus.runs
    own = process.kernel.nugget + process.kernel.growth * process.remoteness[runs.judged]
    if np.median(own / process.leave_one_out()[1][runs.judged]) < 0.5:
        return 0.0
    slope = process.transform.slope(runs.y[runs.judged]) / runs.noise_sd
    variances = np.median(own) * process.output_variance * (slope**2).mean(axis=0)
    return float(np.sqrt(variances[np.isfinite(runs.noise_sd)].mean()))
