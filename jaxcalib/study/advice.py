"""A study's verdict in one line, and what to do next."""

import json
from typing import Any, NamedTuple

from jaxcalib.inference.verdict import Cause, Finding, leading
from jaxcalib.study.study import RETRY, Study
lazy from jaxcalib.study.problem import measured_outputs

_STEPS = {
    Cause.FAILING: f"Mend the simulator where it fails; jaxcalib status says why. {RETRY}",
    Cause.SCATTER: "Raise [runs] budget; or average inside the simulator, and run with --fresh.",
    Cause.UNCONVERGED: "Narrow [parameters], or fix those that the data do not inform.",
    Cause.PRIOR: "Check the units, and widen the ranges in [parameters] that the verdict names.",
    Cause.MODES: "Narrow [parameters] to one mode, or read the draws in posterior.csv.",
    Cause.BOUND: "If the parameter at a bound may lie beyond it, widen its range in [parameters].",
}
# Failures are worth looking into above this share of the runs that finished.
_MANY_FAILURES = 0.1


class Headline(NamedTuple):
    """A sentence, whose `tone` is `"good"`, `"caution"` or `"bad"`."""

    tone: str
    text: str


def findings(results: dict[str, Any]) -> list[Finding]:
    """The findings on the calibration, then those on the robust estimate."""
    calibration, robust = results.get("calibration"), results.get("robust")
    return (calibration.posterior.findings if calibration else []) + (
        robust.estimate.findings if robust else []
    )


def headline(results: dict[str, Any]) -> Headline:
    """The most serious finding, or else what was achieved."""
    if (cause := leading(findings(results))) is not Cause.NOTE:
        return Headline(cause.tone, cause.headline)
    if "calibration" in results:
        return Headline("good", "The model fits the measurements, and the estimates can be used.")
    if "robust" in results:
        return Headline("good", "Robust parameters were found, and real runs bear them out.")
    if "design" in results:
        return Headline("good", "The measurements are planned.")
    return Headline("caution", "There are no results yet.")


def _better_errors(study: Study, calibration: Any) -> str:
    """The keys that state the likelihood which fits the residuals, if the checks found one."""
    better = calibration and calibration.posterior.examination.alternative
    if not (better and better.names):
        return ""
    errors = json.dumps(better.names[0])
    if len(set(better.names)) > 1:
        outputs = [output.name for output in measured_outputs(study)]
        pairs = dict(zip(outputs, better.names, strict=True)).items()
        errors = ", ".join(
            f'{json.dumps(output, ensure_ascii=False)} = "{name}"' for output, name in pairs
        )
        errors = f"{{ {errors} }}"
    stated = " in place of noise_sd" if study.spec.field.noise_sd not in (None, "unknown") else ""
    return f" These errors fit better: errors = {errors} in [field]{stated}."


def _remedies(study: Study, results: dict[str, Any]) -> dict[Cause, str]:
    """What a user of this study can do about each cause."""
    field, steps = study.spec.field, dict(_STEPS)
    if study.spec.simulator.runnable:
        steps[Cause.RUNS] = "Make more simulator runs: raise [runs] budget, and run again."
    else:
        steps[Cause.RUNS] = "Make more simulator runs: get them with jaxcalib ask and tell."
    steps[Cause.UNCHECKED] = "Run the simulator at the robust parameters, in a few environments."
    keys = [] if field.discrepancy else ["discrepancy = true"]
    if study.axes:
        keys = [] if "autocorrelated" in str(field.errors) else ['errors = "autocorrelated"']
    elif not study.varying("controls") and not field.output_coordinates:
        keys.append("output_coordinates")
    bias = f" If the model is biased, set {' and '.join(keys)} in [field]." if keys else ""
    better = _better_errors(study, results.get("calibration"))
    bias = "" if better and study.axes else bias
    steps[Cause.MISFIT] = f"Check the units, the model and [field] noise_sd.{bias}{better}"
    steps[Cause.CORRELATED] = f"Look at the residuals for what the model leaves out.{bias}{better}"
    steps[Cause.ERRORS] = f"State the errors as they are.{better}"
    return steps


def next_steps(study: Study, results: dict[str, Any]) -> list[str]:
    """What would help most, first."""
    counts, all_findings, remedies, steps = (
        study.counts(),
        findings(results),
        _remedies(study, results),
        [],
    )
    if counts["asked"]:
        steps.append(f"Tell the results of the {counts['asked']} runs that are out.")
    causes = {finding.cause for finding in all_findings}
    steps += [remedies[cause] for cause in Cause if cause in causes and cause in remedies]
    if counts["failed"] > _MANY_FAILURES * counts["done"] and Cause.FAILING not in causes:
        steps.append(f"Find out why {counts['failed']} runs failed, by jaxcalib status. {RETRY}")
    if "design" in results:
        steps.append("Take the planned measurements, and add them to the [field] file.")
    elif "calibration" in results and results["calibration"].posterior.reliable:
        where = " jaxcalib design says where." if study.varying("controls") else ""
        steps.append(f"To narrow the estimates, take more measurements.{where}")
    if not results:
        steps.append("Run jaxcalib design, calibrate or robust.")
    return steps
