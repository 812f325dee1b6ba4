"""Bring the fields of a format-1 file up to date, kind by kind, before the object is built."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcalib._util.arrays import leaf
from jaxcalib._util.result import SAVED

Fields = dict[str, Any]


def _examination(pattern_z: float, **fields: Any) -> Fields:
    """Format 1 has Moran's score alone, over about two pairs a residual, and no groups or pulls."""
    residuals, unidentified = fields["residuals"], fields["unidentified"]
    correlation = float(np.clip(pattern_z / np.sqrt(2 * residuals.size), 0, 0.99))
    widening = np.sqrt((1 + correlation) / (1 - correlation))
    return fields | {
        "misfit_size": float(np.sqrt(np.nanmean(residuals**2))),
        "pattern": SAVED["pattern"].build(pattern_z, "the controls", correlation, widening),
        "groups": np.where(unidentified > 0.9, np.arange(len(unidentified)) + 1, 0),
        "pull": np.zeros(len(unidentified)),
        "divergence": float(((1 - fields["surrogate_share"].max() + 1e-9) ** -2 - 1) / 2),
    }


def _robust_calibration(estimate: Any, **fields: Any) -> Fields:
    """Format 1 has no check by real runs, so its estimate is judged by its whole interval."""
    value, spread = np.asarray(estimate.value), np.std(fields["surrogate"].runs.y)
    scale = np.asarray(estimate.objective.scale(leaf(value[None]), leaf(value), spread))
    check = SAVED["robust check"].build(np.ptp(estimate.interval) / scale, scale, 0.0, 0.0)
    return fields | {"estimate": replace(estimate, check=check)}


FROM_FORMAT_1: dict[str, Any] = {
    "examination": _examination,
    "robust calibration": _robust_calibration,
}
