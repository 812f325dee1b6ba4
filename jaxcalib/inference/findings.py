"""Put the checks of a posterior into sentences for an engineer.

Each remedy applies wherever the posterior came from: a sampler, `calibrate` or a study.
"""

from collections.abc import Iterator

import numpy as np

from jaxcalib.inference.checks import PosteriorChecks
from jaxcalib.inference.diagnostics import MAX_RHAT, MIN_ESS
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
lazy from jaxcalib.inference.posterior import Posterior

# Shares of the posterior where the simulator fails: worth a caution, and too large to ignore.
_SOME_FAILING, _MOSTLY_FAILING = 0.05, 0.75
# Fewer draws than this were the user's own choice, and may be too few for the thresholds.
_USUAL_DRAWS = 4000


def _of_sampler(posterior: "Posterior") -> Finding:
    diagnostics = posterior.diagnostics
    figures = f"R-hat {diagnostics.rhat.max():.3f}, least ESS {diagnostics.least_ess.min():.0f}"
    if posterior.divergences:
        figures += f", {posterior.divergences} steps diverged"
    if diagnostics.converged:
        return Finding(Cause.NOTE, f"The sampler converged ({figures}).")
    # Only the caller of `sample_posterior` can have asked for few draws, or be left with NUTS.
    if diagnostics.chains * diagnostics.draws < _USUAL_DRAWS and not posterior.divergences:
        mend = "ask for more draws="
    elif posterior.sampler not in ("smc", "hmc"):
        mend = 'use sampler="smc", which also weighs separate modes rightly'
    else:
        mend = "narrow the prior, or fix parameters that the data do not inform"
    worst = (
        diagnostics.rhat.argmax()
        if diagnostics.rhat.max() >= MAX_RHAT
        else diagnostics.least_ess.argmin()
    )
    return Finding(
        Cause.UNCONVERGED,
        f"The sampler did NOT converge, least of all for {posterior.names[worst]} ({figures}; "
        f"wanted are under {MAX_RHAT}, over {MIN_ESS}, and no divergence). Do not use these "
        f"draws: {mend}.",
    )


def _of_failures(posterior: "Posterior", pulled: bool) -> Iterator[Finding]:
    """Where the model fails. `pulled` says that the data point away, but not out of the prior."""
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


def _alternative(checks: PosteriorChecks) -> str:
    """A sentence that names the likelihood that fits, if one was found."""
    if (better := checks.alternative) is None:
        return ""
    named = f' In a study, that is errors = "{better.names[0]}".' if len(better.names) == 1 else ""
    return f" These errors fit the residuals better: likelihood={better.code}.{named}"


def _of_residuals(posterior: "Posterior") -> Finding:
    """The finding on residuals that reject the stated errors."""
    problem, checks, pattern = (
        posterior.problem,
        posterior.examination,
        posterior.examination.pattern,
    )
    if checks.too_large:
        symptom = f"the misfit is {checks.misfit_size:.1f} times the noise"
    else:
        symptom = f"the residuals follow a pattern along {pattern.along}"
    if surrogate_of(problem.model) is not None and may_cause_misfit(checks, posterior.check):
        return Finding(
            Cause.RUNS,
            f"At the best fit so far {symptom}, which may be the surrogate's own error. Make more "
            "runs before judging the model.",
        )
    bias, has_bias = "add a discrepancy", problem.discrepancy is not None
    if pattern.along == OUTPUT_ORDER or not posterior.data.x.shape[1]:
        bias += " with output_coordinates"
        has_bias = problem.discrepancy is not None and problem.discrepancy.coordinates is not None
    if checks.too_large:
        if checks.correlated:
            symptom += f", in a pattern along {pattern.along}"
        mend = "check the units, the model and the noise" + ("" if has_bias else f", or {bias}")
        return Finding(
            Cause.MISFIT,
            f"The model cannot match the data: {symptom}. The estimates are likely biased and too "
            f"narrow: {mend}.{_alternative(checks)}",
        )
    thinning = int(np.ceil(2 * pattern.widening**2))
    mend = f"or keep only one measurement in {thinning}"
    if 3 * thinning > np.isfinite(checks.residuals).sum():
        mend = "or state the errors as correlated"
    if not has_bias and pattern.along != ROW_ORDER:
        mend = f"{bias}, {mend}"
    return Finding(
        Cause.CORRELATED,
        f"The errors are not independent, or the model is biased: {symptom}, with neighbours "
        f"correlated at about {pattern.correlation:.2f}. The intervals are too narrow, by a factor "
        f"of about {pattern.widening:.1f} or more. Improve the model, {mend}."
        f"{_alternative(checks)}",
    )


def _of_fit(posterior: "Posterior") -> list[Finding]:
    """Where the data point, and whether the model can follow them there."""
    checks = posterior.examination
    if is_far_off(checks, posterior.check):
        # A poor surrogate can cause a conflict with the prior, or separate modes, by itself.
        result = list(_of_failures(posterior, pulled=False))
    else:
        shape = list(of_shape(posterior.problem, posterior.pooled, checks))
        conflict = any(finding.cause is Cause.PRIOR for finding in shape)
        pulled = not conflict and np.abs(checks.pull).max() > PULLED
        result = [*_of_failures(posterior, pulled), *shape]
    if not checks.misfit:
        explained = is_far_off(checks, posterior.check) or any(f.grave for f in result)
        if checks.misshapen and not explained:
            text = (
                "The residuals do not scatter as the stated errors would, so the measurements are "
                f"weighed wrongly.{_alternative(checks)}"
            )
            result.append(Finding(Cause.ERRORS, text))
        return result
    if any(finding.cause in (Cause.PRIOR, Cause.FAILING) for finding in result):
        return [
            *result,
            Finding(Cause.NOTE, "That leaves a misfit, which may be no fault of the model."),
        ]
    return [*result, _of_residuals(posterior)]


def findings(posterior: "Posterior") -> list[Finding]:
    """All the findings on the `posterior`."""
    problem, checks, check = posterior.problem, posterior.examination, posterior.check
    result = [_of_sampler(posterior), *_of_fit(posterior)]
    if problem.discrepancy is not None:
        text = (
            "A discrepancy can stand in for a change of the parameters, so their values depend on "
            "its prior. Trust predictions near the data more than the parameters themselves."
        )
        result.append(Finding(Cause.DISCREPANCY, text))
    if not is_far_off(checks, check):
        result += of_identifiability(problem.prior.free, checks)
    if (fitted := surrogate_of(problem.model)) is not None:
        result += of_local_surrogate(check) if check else of_global_surrogate(fitted, checks)
        if not any(finding.grave for finding in result):
            text = "To narrow the estimates, take more measurements rather than more runs."
            result.append(Finding(Cause.NOTE, text))
    return result
