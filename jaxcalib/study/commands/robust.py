"""`robust`: make runs, and find the parameters that stay good as the environment varies."""

from jaxcalib.study import kept
from jaxcalib.study.commands import Answer
from jaxcalib.study.commands.report import solve_and_keep, with_report
from jaxcalib.study.study import Study


def robust(study: Study) -> Answer:
    """Make runs, and find the robust parameters."""
    result = solve_and_keep(study, "robust")
    estimate = result.estimate
    figures = {
        "theta": dict(zip(estimate.names, estimate.theta.tolist(), strict=True)),
        "objective": repr(estimate.objective),
        "reliable": estimate.reliable,
        "verdict": [finding.text for finding in estimate.findings],
    }
    for name in "value", "interval", "alpha", "beta", "probability", "modes", "shares":
        if (value := getattr(estimate, name)) is not None:
            figures[name] = value.tolist()
    text = (
        f"{estimate!r}\n{kept.finished_runs(study, 'robust')} runs gave {len(result.runs)} costs."
    )
    if result.failures:
        text += f" {len(result.failures)} more lacked a run that failed."
    return with_report(study, {"robust": result}, figures, text)
