"""What is stored of each kind of object, and how it is rebuilt.

The kinds' and fields' names are the file format: they stay when the classes behind them change.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcalib.analysis.history import HistoryMatch
from jaxcalib.analysis.sensitivity import SobolIndices
from jaxcalib.arrays import leaf
from jaxcalib.black_box_model import BlackBox
from jaxcalib.columns import Columns, with_columns
from jaxcalib.data import Observations, Runs
from jaxcalib.design.optimize import Design, GainCurve
from jaxcalib.design.relax import Relaxation
from jaxcalib.design.scored import Comparison, Score
from jaxcalib.discrepancy import Discrepancy
from jaxcalib.inference.examination import Examination
from jaxcalib.inference.patterns import Pattern
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.surrogate_findings import SurrogateCheck
from jaxcalib.io.kinds import Code, Kind, attributes, plain, with_leaves
from jaxcalib.io.surrogates import SURROGATES
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.robust import RobustCalibration
from jaxcalib.model import Model
from jaxcalib.noise import Grouped
from jaxcalib.problem import Problem
from jaxcalib.robust.check import Check
from jaxcalib.robust.objectives import (
    AdditiveRegret,
    Mean,
    MostProbable,
    RelativeRegret,
    Threshold,
    Variance,
    WorstCase,
)
from jaxcalib.robust.results import Estimate, EstimatorTable, Family, Front
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.space.record import Record
from jaxcalib.surrogate.stationary import GlobalSurrogate


def _of_data(cls: Any, *names: str) -> Kind:
    """Runs or observations, whose columns may have names."""

    def build(columns: tuple[Any, ...] = (), **fields: Any) -> Any:
        return with_columns(cls(**fields), Columns(*columns))

    return Kind(cls, attributes(*names, "columns"), build)


def _box_fields(box: Box) -> dict[str, Any]:
    ranges = dict(zip(box.names, np.column_stack([box.low, box.high]), strict=True))
    return {
        "ranges": ranges,
        "log": [name for name, log in zip(box.names, box.log, strict=True) if log],
    }


def _problem_fields(problem: Problem) -> dict[str, Any]:
    model, noise = problem.model, problem.noise
    return {
        "model": Code("model", model, True) if isinstance(model, Model | BlackBox) else model,
        "noise_sd": noise and Code("noise_sd", noise.given, not noise.prior.names),
        "prior": Code("prior", problem.prior),
        **attributes("domain", "discrepancy")(problem),
    }


def _problem(model: Any, prior: Prior, **fields: Any) -> Problem:
    """A surrogate whose file did not hold its prior takes that of its problem."""
    if isinstance(model, GlobalSurrogate) and model.frame.distributions is None:
        model = replace(model, frame=replace(model.frame, distributions=(None, prior)))
    return Problem(model, prior, **fields)


def _examination(pattern_z: float | None = None, **fields: Any) -> Examination:
    """Format 1 has Moran's score alone, over about two pairs a residual, and no groups or pulls."""
    if pattern_z is not None:
        residuals, loose = fields["residuals"], fields["unidentified"]
        correlation = float(np.clip(pattern_z / np.sqrt(2 * residuals.size), 0, 0.99))
        widening = np.sqrt((1 + correlation) / (1 - correlation))
        fields |= {
            "misfit_size": float(np.sqrt(np.nanmean(residuals**2))),
            "pattern": Pattern(pattern_z, "the controls", correlation, widening),
            "groups": np.where(loose > 0.9, np.arange(len(loose)) + 1, 0),
            "pull": np.zeros(len(loose)),
            "divergence": float(((1 - fields["surrogate_share"].max() + 1e-9) ** -2 - 1) / 2),
        }
    return Examination(**fields)


def _robust_calibration(estimate: Estimate, **fields: Any) -> RobustCalibration:
    """Format 1 has no check, so its estimate is judged by its whole interval."""
    if estimate.check is None:
        value, spread = np.asarray(estimate.value), np.std(fields["surrogate"].runs.y)
        scale = np.asarray(estimate.objective.scale(leaf(value[None]), leaf(value), spread))
        check = Check(np.ptp(estimate.interval) / scale, scale, 0.0, 0.0)
        estimate = replace(estimate, check=check)
    return RobustCalibration(estimate, **fields)


def _regret(cls: type[Threshold]) -> Kind:
    return Kind(cls, lambda own: {cls.level_name: own.level, "probability": own.probability}, cls)


_ESTIMATE = (
    "names", "objective", "theta", "value", "interval", "level", "probability", "modes", "shares",
    "undefined", "check",
)  # fmt: skip
_SOBOL = (
    "names", "first_order", "total", "first_order_interval", "total_interval",
    "first_order_by_output", "total_by_output",
)  # fmt: skip
_POSTERIOR = "problem", "data", "values", "sampler", "divergences", "log_evidence", "undefined"
_RELAXATION = "candidates", "weights", "x", "score", "efficiency", "weights_efficiency"
_CHECK = "divergence", "checks", "check_error", "roughness", "random", "failing", "unexplored"
_EXAMINATION = (
    "residuals", "misfit_p", "misfit_size", "pattern", "width_ratio", "unidentified", "groups",
    "pull", "surrogate_share", "surrogate_variance", "divergence",
)  # fmt: skip

KINDS = {
    **SURROGATES,
    "box": Kind(Box, _box_fields, Box),
    "prior": plain(Prior, "entries"),
    "record": Kind(Record, attributes("u", "names"), with_leaves(Record, "u")),
    "runs": _of_data(Runs, "x", "theta", "y"),
    "observations": _of_data(Observations, "x", "y", "sd", "cov"),
    "discrepancy": Kind(Discrepancy, lambda discrepancy: discrepancy.given, Discrepancy),
    "grouped noise": plain(Grouped, "entries", "places"),
    "problem": Kind(Problem, _problem_fields, _problem),
    "examination": Kind(Examination, attributes(*_EXAMINATION), _examination),
    "pattern": plain(Pattern, "z", "along", "correlation", "widening"),
    "posterior": Kind(
        Posterior, attributes(*_POSTERIOR, "examination", "check"), Posterior.examined
    ),
    "surrogate check": plain(SurrogateCheck, *_CHECK),
    "run": plain(Run, "x", "theta", "kind", "gain", "y", "error", "predicted"),
    "calibration": plain(Calibration, "posterior", "history", "stopped"),
    "mean": plain(Mean),
    "variance": plain(Variance),
    "worst case": plain(WorstCase),
    "most probable": plain(MostProbable, "bandwidth"),
    "relative regret": _regret(RelativeRegret),
    "additive regret": _regret(AdditiveRegret),
    "robust estimate": plain(Estimate, *_ESTIMATE),
    "robust check": plain(
        Check, "error", "scale", "runs", "surprise", "shortfall", "stray", "failed"
    ),
    "robust calibration": Kind(
        RobustCalibration,
        attributes("estimate", "surrogate", "history", "stopped"),
        _robust_calibration,
    ),
    "pareto front": plain(Front, "names", "theta", "mean", "variance"),
    "regret family": plain(Family, "names", "level_name", "level", "probability", "theta"),
    "estimator table": plain(EstimatorTable, "names", "theta", "figures"),
    "sobol indices": plain(SobolIndices, *_SOBOL),
    "history match": plain(HistoryMatch, "names", "theta", "implausibility", "threshold"),
    "score": plain(Score, "criterion", "replicates", "bias", "ess", "method"),
    "design": Kind(Design, attributes("names", "x", "score", "history"), with_leaves(Design, "x")),
    "relaxation": Kind(
        Relaxation, attributes(*_RELAXATION), with_leaves(Relaxation, *_RELAXATION[:3])
    ),
    "comparison": Kind(
        Comparison, lambda c: {"scores": dict(c), "maximize": c.maximize}, Comparison
    ),
    "gain curve": Kind(
        GainCurve, lambda c: {"scores": dict(c), **attributes("maximize", "designs")(c)}, GainCurve
    ),
}
