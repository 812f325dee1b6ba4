"""How the runs turned out beside what was predicted of them."""

from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.focus import Focus
from jaxcalib.loop.ledger import Run

# The surrogate's variance is judged by this many of the latest runs, or one for each input if more.
_LATEST = 4
# Errors below this share of the noise sd cannot matter, however they compare with the error bars.
_NEGLIGIBLE = 1e-4
# Repeated runs agree if they differ by less than this share, which parallel sums can cause.
_ROUNDING = 1e-6


def predict(focus: Focus, runs: list[Run]) -> None:
    """Note in each run the mean and the sd that `focus` gives its outputs."""
    if not runs:
        return
    setting, process = focus.setting, focus.process
    x = setting.domain.to_unit(np.array([run.x for run in runs]))
    z = process.kernel.whitened(setting.parameters.to_unit(np.array([run.theta for run in runs])))
    mean = process.mean(x, z)
    sd = np.sqrt(np.outer(process.variance(x, z), process.output_variance))
    for run, *both in zip(runs, mean, sd * process.transform.slope(mean), strict=True):
        run.predicted = np.array(both)


def _in_noise_sds(focus: Focus, runs: list[Run], errors: Float[np.ndarray, "*k K q"]) -> np.ndarray:
    """For each run, the mean square of its row of `errors`, over the outputs that are measured."""
    if not runs:
        return errors.sum(axis=-1)
    inputs = np.array([run.x for run in runs]), np.array([run.theta for run in runs])
    sd = focus.noise_at(focus.setting.scaled(*inputs))
    return ((errors / sd) ** 2).sum(axis=-1) / np.maximum(np.isfinite(sd).sum(axis=1), 1)


def _squares(focus: Focus, runs: list[Run]) -> Float[np.ndarray, "2 K"]:
    """For each run that was predicted, its squared error and its variance, in noise sds."""
    known = [run for run in runs if run.predicted is not None]
    pairs = np.array([run.predicted for run in known]).reshape(len(known), 2, focus.runs.y.shape[1])
    errors, sds = (
        np.array([run.y for run in known]).reshape(pairs[:, 0].shape) - pairs[:, 0],
        pairs[:, 1],
    )
    return _in_noise_sds(focus, known, np.stack([errors, sds]))


def inflation(focus: Focus, finished: list[Run]) -> float:
    """By how much the latest runs' squared errors exceeded their predicted variance; at least 1."""
    near = [run for run in finished if run.kind in ("targeted", "check")]
    errors, variances = _squares(focus, near[-max(_LATEST, focus.setting.inputs) :])
    return max(float((errors / (variances + _NEGLIGIBLE**2)).sum() / max(len(errors), 1)), 1.0)


def is_too_short(focus: Focus) -> bool:
    """Whether the runs are too few to judge the surrogate's error by: under twice a plane's."""
    return len(focus.rows) < 2 * (focus.setting.inputs + 1)


def last_checks(runs: list[Run]) -> list[Run]:
    """The checks that end the `runs`, the latest first."""
    return list(takewhile(lambda run: run.kind == "check", reversed(runs)))


def check_error(focus: Focus, checks: list[Run]) -> tuple[int, float]:
    """How many of the `checks` were predicted, and their root-mean-square error in noise sds."""
    errors = _squares(focus, checks)[0]
    return len(errors), float(np.sqrt(errors.sum() / max(len(errors), 1)))


def left_out_error(focus: Focus, finished: list[Run]) -> float:
    """The typical leave-one-out error of the runs near the posterior, in noise sds."""
    process, judged = focus.process, focus.runs.judged
    errors = process.leave_one_out()[0][judged] * process.transform.slope(focus.runs.y[judged])
    runs = [finished[row] for row in focus.rows[judged]]
    return float(np.sqrt(np.quantile(_in_noise_sds(focus, runs, errors), 0.7)))


def is_rough(focus: Focus) -> bool:
    """Whether the nugget is most of the error near the posterior."""
    process, judged = focus.process, focus.runs.judged
    own = process.kernel.nugget + process.kernel.growth * process.remoteness[judged]
    return bool(np.median(own / process.leave_one_out()[1][judged]) > 0.5)


def is_random(finished: list[Run]) -> bool | None:
    """Whether runs with the same inputs gave different outputs; `None` if none was repeated."""
    groups: dict[tuple[bytes, bytes], list[Any]] = {}
    for run in finished:
        groups.setdefault((run.x.tobytes(), run.theta.tobytes()), []).append(run.y)
    repeated = (own for own in groups.values() if len(own) > 1)
    repeats = [not np.allclose(own, own[0], rtol=_ROUNDING, atol=0) for own in repeated]
    return any(repeats) if repeats else None
