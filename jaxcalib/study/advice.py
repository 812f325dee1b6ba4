"""A study's verdict in one line, and what to do next."""

from typing import Any, NamedTuple

import numpy as np

from jaxcalib.study.study import Study


class Headline(NamedTuple):
    """A sentence, whose `tone` is `"good"`, `"caution"` or `"bad"`."""

    tone: str
    text: str


def _weak_surrogate(results: dict[str, Any]) -> bool:
    calibration, robust = results.get("calibration"), results.get("robust")
    if calibration and calibration.posterior.needs_runs:
        return True
    return bool(robust and np.min(robust.surrogate.validate().q2) < 0.9)


def headline(results: dict[str, Any]) -> Headline:
    """The gravest thing that there is to say."""
    if calibration := results.get("calibration"):
        posterior, seen = calibration.posterior, calibration.posterior.examination
        if not posterior.converged:
            return Headline("bad", "Do not use these estimates: the sampler did not converge.")
        if posterior.needs_runs:
            return Headline("bad", "Do not rely on these estimates yet: they need more runs.")
        if seen.misfit:
            return Headline("bad", "The model does not match the measurements.")
        if not posterior.reliable:
            return Headline("bad", "Do not rely on these estimates; the verdict below says why.")
        if seen.unidentified.max() > 0.3:
            return Headline("caution", "The model fits, but the data do not fix every parameter.")
        if posterior.problem.discrepancy is not None:
            return Headline("caution", "The model fits, given an allowance for its bias.")
    if _weak_surrogate(results):
        return Headline("caution", "There are estimates, and more runs would sharpen them.")
    if calibration:
        return Headline("good", "The model fits the measurements, and the estimates can be used.")
    if "robust" in results:
        return Headline("good", "Robust parameters were found.")
    if "design" in results:
        return Headline("good", "The measurements are planned.")
    return Headline("caution", "There are no results yet.")


def next_steps(study: Study, results: dict[str, Any]) -> list[str]:
    """What would help most, first."""
    counts, calibration = study.counts(), results.get("calibration")
    posterior = calibration and calibration.posterior
    own = study.spec.simulator.runnable
    more = "raise [runs] budget and run again" if own else "get them with jaxcalib ask and tell"
    plan = " jaxcalib design says where." * bool(study.varying("controls"))
    steps = {
        f"Tell the results of the {counts['asked']} runs that are out.": counts["asked"],
        "Narrow the priors, or fix parameters that the data do not inform, and run again.": (
            posterior and not posterior.converged
        ),
        "Check the units and [field] noise_sd. If the model is biased, set discrepancy = true.": (
            posterior and posterior.examination.misfit and posterior.problem.discrepancy is None
        ),
        f"Make more simulator runs: {more}.": _weak_surrogate(results),
        f"Find out why {counts['failed']} runs failed: results near them rest on other runs.": (
            counts["failed"] > counts["done"] / 10
        ),
        "Take the planned measurements, and add them to the [field] file.": "design" in results,
        f"To narrow the estimates, take more measurements.{plan}": (
            posterior and "design" not in results
        ),
        "Run the simulator at the robust parameters, in a few environments, to confirm them.": (
            "robust" in results
        ),
        "Run jaxcalib design, calibrate or robust.": not results,
    }
    return [step for step, applies in steps.items() if applies]
