"""What is stored of each kind of object, and how it is rebuilt.

The kinds' and fields' names are the file format: they stay when the classes behind them change.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcalib.analysis.history import HistoryMatch
from jaxcalib.analysis.sensitivity import SobolIndices
from jaxcalib.arrays import leaf
from jaxcalib.black_box_model import BlackBox
from jaxcalib.callables import Carried
from jaxcalib.data import Columns, Observations, Runs, with_columns
from jaxcalib.design.optimize import Design, GainCurve
from jaxcalib.design.relax import Relaxation
from jaxcalib.design.scored import Comparison, Score
from jaxcalib.discrepancy import Discrepancy
from jaxcalib.inference.examination import Examination
from jaxcalib.inference.patterns import Pattern
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.surrogate_findings import SurrogateCheck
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
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.fit import frame_for
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.local.kernel import Kernel
from jaxcalib.surrogate.local.process import SeparableProcess
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, Part
from jaxcalib.surrogate.outputs import Components, Outputs, SharedKernel
from jaxcalib.surrogate.stationary import GlobalSurrogate, condition
from jaxcalib.surrogate.surrogate import SurrogateMean
from jaxcalib.surrogate.table import Table
from jaxcalib.surrogate.transform import Transform


class Code(NamedTuple):
    """A user's own `value`, which if it is code is not stored, but given to `load` as `role=`.

    If it is `optional`, the object can be rebuilt without it.
    """

    role: str
    value: Any
    optional: bool = False


class Kind(NamedTuple):
    """A class, the fields that are stored of it, and the function of those that rebuilds it."""

    cls: type
    fields: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, name) for name in names}


def _plain(cls: type, *names: str) -> Kind:
    return Kind(cls, _attributes(*names), cls)


def _of_data(cls: Any, *names: str) -> Kind:
    """Runs or observations, whose columns may have names."""

    def build(columns: tuple[Any, ...] = (), **fields: Any) -> Any:
        return with_columns(cls(**fields), Columns(*columns))

    return Kind(cls, _attributes(*names, "columns"), build)


def _frame(
    runs: Runs, distributions: Any, domain: Box, parameters: Box, kernel: Any, trend: Any
) -> Frame:
    if not isinstance(distributions, tuple):
        declared = distributions is None and _declared(domain) and _declared(parameters)
        distributions = (None, None) if declared else None
    frame = frame_for(domain, parameters, kernel, trend, runs.columns.y)
    return replace(frame, distributions=distributions)


def _declared(box: Box) -> bool:
    """Whether a box has ends that were typed, and not the extremes of a distribution's draws.

    Format 1 kept only a prior's box, which is the whole of a uniform or log-uniform one.
    """
    ends = np.append(box.low, box.high)
    return np.allclose([float(f"{end:.8g}") for end in ends], ends, rtol=1e-14, atol=0)


def _box_fields(box: Box) -> dict[str, Any]:
    ranges = dict(zip(box.names, np.column_stack([box.low, box.high]), strict=True))
    return {
        "ranges": ranges,
        "log": [name for name, log in zip(box.names, box.log, strict=True) if log],
    }


def _kernel_units(frame: Frame) -> tuple[Any, Any]:
    """A file holds the inverse length scales and the nugget in the units of the user's kernel."""
    if frame.kernel is None:
        return 1.0, 1.0
    return np.asarray(frame.kernel.lengths), np.asarray(frame.kernel.height)


def _surrogate_fields(surrogate: GlobalSurrogate) -> dict[str, Any]:
    frame, outputs, process = surrogate.frame, surrogate.outputs, surrogate.process
    lengths, height = _kernel_units(frame)
    return {
        **_attributes("runs", "domain", "parameters")(surrogate),
        **_attributes("spread", "projection")(frame),
        "distributions": Code("distributions", frame.distributions, True),
        **_attributes("centre", "scale")(outputs),
        # A shared kernel's axes follow from the runs.
        **({"axes": outputs.axes} if isinstance(outputs, Components) else {}),
        "rates": np.asarray(process.rates) * lengths,
        "nugget": np.asarray(process.nugget) * height,
        "kernel": Code("kernel", frame.kernel and frame.kernel.given.tree),
        "trend": Code(
            "trend", frame.basis.tree if isinstance(frame.basis, Carried) else frame.trend
        ),
        "capacity": len(surrogate.table.mask),
        "failures": surrogate.failures,
    }


def _surrogate(
    runs: Runs,
    domain: Box,
    parameters: Box,
    kernel: Any,
    trend: Any,
    capacity: int,
    failures: Any = None,
    distributions: Any = None,
    **arrays: Any,
) -> GlobalSurrogate:
    own = {name: leaf(array) for name, array in arrays.items()}
    frame = _frame(runs, distributions, domain, parameters, kernel, trend)
    frame = replace(frame, spread=own["spread"], projection=own["projection"])
    outputs: Outputs
    if "axes" in own:
        outputs = Components(own["centre"], own["scale"], own["axes"], leaf(0 * arrays["scale"]))
    else:
        outputs = SharedKernel.of(own["centre"], own["scale"])
    table, scalar = Table.of(runs, capacity), runs.y.ndim == 1
    lengths, height = _kernel_units(frame)
    rates, nugget = leaf(arrays["rates"] / lengths), leaf(arrays["nugget"] / height)
    return condition(frame, outputs, table, rates, nugget, scalar).failing(failures)


def _problem_fields(problem: Problem) -> dict[str, Any]:
    model, noise = problem.model, problem.noise
    return {
        "model": Code("model", model, True) if isinstance(model, Model | BlackBox) else model,
        "noise_sd": noise and Code("noise_sd", noise.given, not noise.prior.names),
        "prior": Code("prior", problem.prior),
        **_attributes("domain", "discrepancy")(problem),
    }


def _problem(model: Any, prior: Prior, **fields: Any) -> Problem:
    """A surrogate whose file did not hold its prior takes that of its problem."""
    if isinstance(model, GlobalSurrogate) and model.frame.distributions is None:
        model = replace(model, frame=replace(model.frame, distributions=(None, prior)))
    return Problem(model, prior, **fields)


def _part_fields(part: Part) -> dict[str, Any]:
    process, rows = part.trimmed()
    return {"rows": rows} | _attributes(*_PROCESS)(process)


def _local_fields(surrogate: LocalSurrogate) -> dict[str, Any]:
    parts = {name: _part_fields(getattr(surrogate, name)) for name in ("local", "whole")}
    own = _attributes("runs", "domain", "parameters", "trusted", "failures")(surrogate)
    return (
        parts | own | {"distributions": Code("distributions", surrogate.frame.distributions, True)}
    )


def _local(
    runs: Runs,
    domain: Box,
    parameters: Box,
    trusted: float,
    failures: Any,
    distributions: Any = None,
    **parts: Any,
) -> LocalSurrogate:
    y = np.asarray(runs.y).reshape(len(runs), -1)

    def part(rows: np.ndarray, **fields: Any) -> Part:
        return Part.of(SeparableProcess.condition(y=y[rows], **fields), rows)

    known = (
        _frame(runs, distributions, domain, parameters, None, "constant"),
        Table.of(runs),
        runs.y.ndim == 1,
    )
    local, whole = part(**parts["local"]), part(**parts["whole"])
    return LocalSurrogate(*known, local, whole, np.float64(trusted), failures=failures)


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
        scale = np.asarray(estimate.objective.scale(value[None], value, spread))
        check = Check(np.ptp(estimate.interval) / scale, scale, 0.0, 0.0)
        estimate = replace(estimate, check=check)
    return RobustCalibration(estimate, **fields)


def _of_arrays(cls: type, *names: str) -> Kind:
    """A kind whose fields are all NumPy arrays, even those that hold one number."""
    return Kind(cls, _attributes(*names), lambda **own: cls(**jax.tree.map(np.asarray, own)))


def _with_leaves(cls: type, *names: str) -> Callable[..., Any]:
    return lambda **fields: cls(**(fields | {name: leaf(fields[name]) for name in names}))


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
_PROCESS = "kernel", "transform", "unit", "remoteness", "offset", "errors", "rest"
_KERNEL = "centre", "whitener", "warp", "rates", "metric", "level", "slope", "nugget", "growth"
_FAILURES = "offset", "slope", "inverse_lengths", "centres", "weights"
_CHECK = "divergence", "checks", "check_error", "roughness", "random", "failing", "unexplored"
_EXAMINATION = (
    "residuals", "misfit_p", "misfit_size", "pattern", "width_ratio", "unidentified", "groups",
    "pull", "surrogate_share", "surrogate_variance", "divergence",
)  # fmt: skip

KINDS = {
    "box": Kind(Box, _box_fields, Box),
    "prior": _plain(Prior, "entries"),
    "record": Kind(Record, _attributes("u", "names"), _with_leaves(Record, "u")),
    "runs": _of_data(Runs, "x", "theta", "y"),
    "observations": _of_data(Observations, "x", "y", "sd", "cov"),
    "surrogate": Kind(GlobalSurrogate, _surrogate_fields, _surrogate),
    "local surrogate": Kind(LocalSurrogate, _local_fields, _local),
    "local kernel": _of_arrays(Kernel, *_KERNEL),
    "output transform": _of_arrays(Transform, "curved", "knee"),
    "failure region": _of_arrays(FailureRegion, *_FAILURES),
    "surrogate mean": _plain(SurrogateMean, "surrogate"),
    "discrepancy": Kind(Discrepancy, lambda discrepancy: discrepancy.given, Discrepancy),
    "grouped noise": _plain(Grouped, "entries", "places"),
    "problem": Kind(Problem, _problem_fields, _problem),
    "examination": Kind(Examination, _attributes(*_EXAMINATION), _examination),
    "pattern": _plain(Pattern, "z", "along", "correlation", "widening"),
    "posterior": Kind(
        Posterior, _attributes(*_POSTERIOR, "examination", "check"), Posterior.examined
    ),
    "surrogate check": _plain(SurrogateCheck, *_CHECK),
    "run": _plain(Run, "x", "theta", "kind", "gain", "y", "error", "predicted"),
    "calibration": _plain(Calibration, "posterior", "history", "stopped"),
    "mean": _plain(Mean),
    "variance": _plain(Variance),
    "worst case": _plain(WorstCase),
    "most probable": _plain(MostProbable, "bandwidth"),
    "relative regret": _regret(RelativeRegret),
    "additive regret": _regret(AdditiveRegret),
    "robust estimate": _plain(Estimate, *_ESTIMATE),
    "robust check": _plain(
        Check, "error", "scale", "runs", "surprise", "shortfall", "stray", "failed"
    ),
    "robust calibration": Kind(
        RobustCalibration,
        _attributes("estimate", "surrogate", "history", "stopped"),
        _robust_calibration,
    ),
    "pareto front": _plain(Front, "names", "theta", "mean", "variance"),
    "regret family": _plain(Family, "names", "level_name", "level", "probability", "theta"),
    "estimator table": _plain(EstimatorTable, "names", "theta", "figures"),
    "sobol indices": _plain(SobolIndices, *_SOBOL),
    "history match": _plain(HistoryMatch, "names", "theta", "implausibility", "threshold"),
    "score": _plain(Score, "criterion", "replicates", "bias", "ess", "method"),
    "design": Kind(
        Design, _attributes("names", "x", "score", "history"), _with_leaves(Design, "x")
    ),
    "relaxation": Kind(
        Relaxation, _attributes(*_RELAXATION), _with_leaves(Relaxation, *_RELAXATION[:3])
    ),
    "comparison": Kind(
        Comparison, lambda c: {"scores": dict(c), "maximize": c.maximize}, Comparison
    ),
    "gain curve": Kind(
        GainCurve, lambda c: {"scores": dict(c), **_attributes("maximize", "designs")(c)}, GainCurve
    ),
}
