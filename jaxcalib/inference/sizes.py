"""Refuse, before any work, a likelihood that is too large to be evaluated many times."""

import jax
import numpy as np

from jaxcalib._util.limits import (
    MAX_DISCREPANCY_OPERATIONS,
    MAX_FIELD_POINTS,
    MAX_MEASUREMENTS,
    MAX_OPERATIONS,
    MAX_POINTS,
    MAX_POINTS_BY_RUNS,
)
from jaxcalib.data import Observations
from jaxcalib.problem.problem import Problem

_observed = jax.jit(Problem.observed)
_WITH_DISCREPANCY = (
    "Average neighbouring measurements onto fewer points, or leave out the discrepancy."
)
_WITH_SURROGATE = (
    "Use jc.calibrate without a rule, which scales further and takes runs= with or without the "
    "simulator; or take the surrogate as exact, with surrogate.mean_only()."
)


def _distinct_points(data: Observations) -> int:
    return len(np.unique(np.asarray(data.x), axis=0))


def check_field_points(data: Observations, runs: int) -> None:
    """Refuse pooled `data` that are too many for a global surrogate of this many `runs`."""
    check_measurements(data)
    points, limit = _distinct_points(data), min(MAX_FIELD_POINTS, MAX_POINTS_BY_RUNS // runs)
    if points > limit:
        raise ValueError(
            f"There are {points:,} distinct field points, above the limit of {limit:,} for this "
            f"surrogate. {_WITH_SURROGATE}"
        )


def check_measurements(data: Observations) -> None:
    """Refuse pooled `data` that are too many for any surrogate."""
    if (count := int(np.isfinite(np.asarray(data.y)).sum())) > MAX_MEASUREMENTS:
        raise ValueError(
            f"There are {count:,} measurements, counting replicates once, above the limit of "
            f"{MAX_MEASUREMENTS:,}. Average neighbouring ones, or round the controls so that "
            "they become replicates."
        )


def check_likelihood(problem: Problem, data: Observations, allowance: float = 1.0) -> int:
    """The operations that correlated errors take; refuse more than `allowance` times the limit."""
    if data.cov is not None and len(data.cov) > MAX_POINTS:
        raise ValueError(
            f"cov covers {len(data.cov):,} measurements, above the limit of {MAX_POINTS:,}. "
            "Average neighbouring ones, or give sd= if their errors are independent."
        )
    if problem.independent:
        return 0
    model, points = problem.model, _distinct_points(data)
    knots = getattr(model, "knots", None)
    has_discrepancy = problem.discrepancy is not None
    mend = _WITH_DISCREPANCY if has_discrepancy else _WITH_SURROGATE
    if points > MAX_POINTS and (has_discrepancy or knots is None):
        raise ValueError(
            f"There are {points:,} distinct field points with correlated errors, above the limit "
            f"of {MAX_POINTS:,}. {mend}"
        )
    gaussian = _observed.eval_shape(problem, data, np.zeros(len(problem.names)))
    rows = points if knots is None else len(knots)
    operations = gaussian.operations + rows * model.covariance_operations
    limit = allowance * (MAX_DISCREPANCY_OPERATIONS if has_discrepancy else MAX_OPERATIONS)
    if operations > limit:
        raise ValueError(
            f"With {points:,} field point(s) of {data.y.size // len(data):,} output(s), one "
            f"likelihood takes {operations:.2g} operations, above the limit of "
            f"{limit:.2g}. {mend}"
        )
    return operations
