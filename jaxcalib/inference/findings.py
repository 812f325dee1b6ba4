"""Say in plain words what an engineer should know of a posterior.

Each mend holds wherever the posterior came from: a sampler, `calibrate` or a study.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxcalib.inference.diagnostics import LEAST_ESS, MOST_RHAT
from jaxcalib.inference.parameter_findings import PULLED, of_identifiability, of_shape
from jaxcalib.inference.patterns import OUTPUT_ORDER, ROW_ORDER
from jaxcalib.inference.surrogate_findings import (
    is_far_off,
    may_cause_misfit,
    of_global_surrogate,
    of_local_surrogate,
)
from jaxcalib.inference.verdict import Cause, Finding
from jaxcalib.surrogate.surrogate import surrogate_of

if TYPE_CHECKING:
    from jaxcalib.inference.posterior import Posterior

# If the failing region would hold these shares of the posterior, it matters; what is left misleads.
_SOME_FAILING, _MOSTLY_FAILING = 0.05, 0.75
# Fewer draws than this were the user's own choice, and may be too few for the thresholds.
_USUAL_DRAWS = 4000


def _of_sampler(posterior: "Posterior") -> Finding:
    found = posterior.diagnostics
    figures = f"R-hat {found.rhat.max():.3f}, least ESS {found.least_ess.min():.0f}"
    if posterior.divergences:
        figures += f", {posterior.divergences} steps diverged"
    if found.converged:
        return Finding(Cause.NOTE, f"The sampler converged ({figures}).")
    # Only the caller of `sample_posterior` can have asked for few draws, or be left with NUTS.
    if found.chains * found.draws < _USUAL_DRAWS and not posterior.divergences:
        mend = "ask for more draws="
    elif posterior.sampler != "smc":
        mend = 'use sampler="smc", which also weighs separate modes rightly'
    else:
        mend = "narrow the prior, or fix parameters that the data do not inform"
    worst = found.rhat.argmax() if found.rhat.max() >= MOST_RHAT else found.least_ess.argmin()
    return Finding(
        Cause.UNCONVERGED,
        f"The sampler did NOT converge, least of all for {posterior.names[worst]} ({figures}; "
        f"wanted are under {MOST_RHAT}, over {LEAST_ESS}, and no divergence). Do not use these "
        f"draws: {mend}.",
    )


def _of_failures(posterior: "Posterior", pulled: bool) -> Iterator[Finding]:
    """Where the model fails. If the data have `pulled` and no prior holds them, the failures do."""
    share, failing = posterior.undefined, posterior.check.failing if posterior.check else 0.0
    if share and surrogate_of(posterior.problem.model) is None:
        yield Finding(
            Cause.UNDEFINED,
            f"The model is NaN or not finite on {share:.1%} of the prior, and the posterior gives "
            "that part no mass. Narrow the prior, or mend the model there.",
        )
    elif share or failing:
        lost = f" Otherwise {failing:.0%} of the posterior would lie there." if failing else ""
        yield Finding(
            Cause.CUT_OFF if failing > _SOME_FAILING else Cause.NOTE,
            f"The simulator fails on about {share:.0%} of the prior, and the posterior gives that "
            f"part no mass.{lost}",
        )
    if failing > _MOSTLY_FAILING or (share and pulled):
        yield Finding(
            Cause.FAILING,
            "The data point to where the simulator fails, so the estimates are pressed against the "
            "edge of that region. Mend the simulator there.",
        )


def _of_residuals(posterior: "Posterior") -> Finding:
    """The finding on residuals that reject the stated errors."""
    problem, seen, pattern = posterior.problem, posterior.examination, posterior.examination.pattern
    if seen.too_large:
        symptom = f"the misfit is {seen.misfit_size:.1f} times the noise"
    else:
        symptom = f"the residuals follow a pattern along {pattern.along}"
    if surrogate_of(problem.model) is not None and may_cause_misfit(seen, posterior.check):
        return Finding(
            Cause.RUNS,
            f"At the best fit so far {symptom}, which may be the surrogate's own error. Make more "
            "runs before judging the model.",
        )
    bias, has_bias = "add a discrepancy", problem.discrepancy is not None
    if pattern.along == OUTPUT_ORDER or not posterior.data.x.shape[1]:
        bias += " with output_coordinates"
        has_bias = problem.discrepancy is not None and problem.discrepancy.coordinates is not None
    if seen.too_large:
        if seen.correlated:
            symptom += f", in a pattern along {pattern.along}"
        mend = "check the units, the model and the noise" + ("" if has_bias else f", or {bias}")
        return Finding(
            Cause.MISFIT,
            f"The model cannot match the data: {symptom}. The estimates are likely biased and too "
            f"narrow: {mend}.",
        )
    mend = f"or keep only one measurement in {np.ceil(2 * pattern.widening**2):.0f}"
    if not has_bias and pattern.along != ROW_ORDER:
        mend = f"{bias}, {mend}"
    return Finding(
        Cause.CORRELATED,
        f"The errors are not independent, or the model is biased: {symptom}, with neighbours "
        f"correlated at about {pattern.correlation:.2f}. The intervals are too narrow, by a factor "
        f"of about {pattern.widening:.1f} or more. Improve the model, {mend}.",
    )


def _of_fit(posterior: "Posterior") -> list[Finding]:
    """Where the data point, and whether the model can follow them there."""
    seen = posterior.examination
    if is_far_off(seen, posterior.check):
        # Where the data point may then be the surrogate's doing.
        found = list(_of_failures(posterior, pulled=False))
    else:
        shape = list(of_shape(posterior.problem, posterior.pooled, seen))
        held = any(finding.cause is Cause.PRIOR for finding in shape)
        found = [*_of_failures(posterior, not held and np.abs(seen.pull).max() > PULLED), *shape]
    if not seen.misfit:
        return found
    if any(finding.cause in (Cause.PRIOR, Cause.FAILING) for finding in found):
        return [
            *found,
            Finding(Cause.NOTE, "That leaves a misfit, which may be no fault of the model."),
        ]
    return [*found, _of_residuals(posterior)]


def findings(posterior: "Posterior") -> list[Finding]:
    """What stands out in the `posterior`."""
    problem, seen, check = posterior.problem, posterior.examination, posterior.check
    found = [_of_sampler(posterior), *_of_fit(posterior)]
    if problem.discrepancy is not None:
        text = (
            "A discrepancy can stand in for a change of the parameters, so their values depend on "
            "its prior. Trust predictions near the data more than the parameters themselves."
        )
        found.append(Finding(Cause.DISCREPANCY, text))
    if not is_far_off(seen, check):
        found += of_identifiability(problem.prior.free, seen)
    if (fitted := surrogate_of(problem.model)) is not None:
        found += of_local_surrogate(check) if check else of_global_surrogate(fitted, seen)
        if not any(finding.grave for finding in found):
            text = "To narrow the estimates, take more measurements rather than more runs."
            found.append(Finding(Cause.NOTE, text))
    return found
