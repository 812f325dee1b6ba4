"""`calibrate`: make the runs that matter, and sample the posterior."""

from jaxcalib.study.commands import Answer
from jaxcalib.study.commands.report import solve_and_keep, with_report
from jaxcalib.study.study import Study


def calibrate(study: Study) -> Answer:
    """Make runs, and sample the posterior."""
    result = solve_and_keep(study, "calibration")
    summary = result.posterior.summary()
    figures = {"parameters": summary, "converged": result.posterior.converged}
    theta = dict(zip(result.posterior.problem.prior.names, result.best.theta.tolist(), strict=True))
    figures |= {"reliable": result.posterior.reliable, "verdict": summary.verdict}
    figures |= {"best": {"theta": theta, "misfit": result.best.misfit}, "stopped": result.stopped}
    return with_report(study, {"calibration": result}, figures, repr(result))
