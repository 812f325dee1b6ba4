"""Decide whether a posterior can be used, and say in plain words what an engineer should know."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcalib.inference.diagnostics import Diagnostics
from jaxcalib.inference.examination import MISFIT_P, Examination
from jaxcalib.problem import Problem
from jaxcalib.surrogate.surrogate import Surrogate, surrogate_of

# A posterior is usable while the surrogate's error is expected to move it by less than these nats.
USABLE = 0.1
# Beyond these nats, a misfit may well be the surrogate's.
_FAR_OFF = 1.0
# If the failing region would hold more of the posterior than this, what is left misleads.
_MOSTLY_FAILING = 0.75
# Scatter or roughness below this share of the noise sd is not worth a sentence.
NOTABLE_SCATTER = 0.1


class Finding(NamedTuple):
    """A sentence; if it is `grave`, the numbers should not be used as they are."""

    text: str
    grave: bool = False


class SurrogateCheck(NamedTuple):
    """What is known of the error of a surrogate that follows the posterior.

    Attributes:
        divergence: The nats expected between this posterior and the simulator's own, allowing for
            how well the latest runs were predicted.
        checks: How many of the latest runs were draws from the posterior.
        check_error: How far they were from their predictions, in noise sds, as a root mean square.
        roughness: The runs' scatter about the surrogate in noise sds, if it is their own; else 0.
        random: Whether repeated runs differ; `None` if none was repeated.
        failing: The share of the posterior that would lie where the simulator fails.
        unexplored: Whether a place apart from the runs may fit as well.
    """

    divergence: float
    checks: int
    check_error: float
    roughness: float
    random: bool | None
    failing: float
    unexplored: bool


def _listed(names: tuple[str, ...], chosen: np.ndarray) -> str:
    picked = [name for name, keep in zip(names, chosen, strict=True) if keep]
    return " and ".join(filter(None, [", ".join(picked[:-1]), *picked[-1:]]))


def sampler_verdict(
    names: tuple[str, ...], diagnostics: Diagnostics, adjustable: bool = True
) -> str:
    """One sentence on whether the draws can be used; the user sets the sampler if `adjustable`."""
    worst = int(np.argmax(diagnostics.rhat))
    figures = f"R-hat {diagnostics.rhat[worst]:.3f}, least ESS {diagnostics.ess.min():.0f}"
    if diagnostics.divergent:
        figures += f", {diagnostics.divergent:.1%} of steps diverged"
    if diagnostics.converged:
        return f"The sampler converged ({figures})."
    mend = "make more runs, or narrow the prior"
    if adjustable:
        mend = 'ask for more draws=, or use sampler="smc" if there may be several modes'
    return (
        f"The sampler did NOT converge, least of all for {names[worst]} ({figures}). Do not use "
        f"these draws: {mend}."
    )


def undefined_part(problem: Problem, share: float) -> str:
    """The statement that the model fails on some of the prior."""
    if surrogate_of(problem.model) is not None:
        return (
            f"The simulator fails on about {share:.0%} of the prior, and the posterior gives that "
            "part no mass."
        )
    return (
        f"The model is NaN or not finite on {share:.1%} of the prior, and the posterior gives that "
        "part no mass. Narrow the prior, or mend the model there."
    )


def _undefined(problem: Problem, share: float, failing: float) -> Iterator[Finding]:
    if share or failing:
        lost = f" Otherwise {failing:.0%} of the posterior would lie there." if failing else ""
        yield Finding(undefined_part(problem, share) + lost)
    if failing > _MOSTLY_FAILING:
        yield Finding(
            "The data point to where the simulator fails, so the estimates are pressed against the "
            "edge of that region. Mend the simulator there.",
            grave=True,
        )


def _fit(problem: Problem, seen: Examination, unsure: bool) -> Iterator[Finding]:
    suspect = "check the model and the noise" + ", or add a discrepancy" * (not problem.discrepancy)
    subject, suspect = ("best fit so far", "make more runs") if unsure else ("model", suspect)
    if seen.misfit_p < MISFIT_P:
        how = f"is {np.sqrt(np.nanmean(seen.residuals**2)):.1f} times the noise"
    else:
        how = "follows a pattern, in x or along the outputs"
    if seen.misfit:
        yield Finding(
            f"The {subject} cannot match the data: the misfit {how}. The estimates are likely "
            f"biased and too narrow: {suspect}.",
            grave=True,
        )


def _global_surrogate(surrogate: Surrogate, seen: Examination) -> Iterator[Finding]:
    q2, share = np.median(surrogate.validate().q2), seen.surrogate_share.max()
    fruitless = seen.width_ratio.min() > 0.8 or (q2 < 0.5 and seen.misfit_p < MISFIT_P)
    if seen.surrogate_variance > 0.5 and fruitless:
        yield Finding(
            "The surrogate cannot predict the simulator well enough for the data to count "
            f"(leave-one-out Q² {q2:.2f}); its length scales may have collapsed. Make more runs.",
            grave=True,
        )
    elif seen.needs_runs:
        yield Finding(
            f"The surrogate's error makes up {seen.surrogate_variance:.0%} of the error variance "
            f"and up to {share:.0%} of a parameter's width: more simulator runs would help.",
            grave=True,
        )
    else:
        yield Finding(
            f"The surrogate's error makes up at most {max(share, 0.01):.0%} of a parameter's "
            "width: to narrow it, take more measurements rather than more runs."
        )


def _local_surrogate(check: SurrogateCheck) -> Iterator[Finding]:
    scatters, mend = check.roughness > NOTABLE_SCATTER, "Make more runs."
    if scatters and check.random:
        mend = "Fix the simulator's seed, or average inside it."
    if scatters:
        causes = {True: "has random scatter", False: "is rough", None: "is rough or random"}
        yield Finding(
            f"The simulator {causes[check.random]}: near the posterior its runs stray from any "
            f"smooth surrogate by {check.roughness:.2g} times the noise."
        )
    if check.unexplored:
        yield Finding(
            "Parameters apart from these may fit the data as well, and too few runs have been made "
            "there. Make more runs.",
            grave=True,
        )
    tested = ""
    if check.checks:
        tested = (
            f" The last {check.checks} runs, draws from the posterior, were predicted to "
            f"{check.check_error:.2g} times the noise."
        )
    if check.divergence > USABLE:
        yield Finding(
            f"The surrogate's error still matters: it moves the posterior by about "
            f"{check.divergence:.2g} nats, and under {USABLE} is wanted.{tested} {mend}",
            grave=True,
        )
    elif not check.unexplored:
        yield Finding(
            f"The surrogate's error moves the posterior by about {max(check.divergence, 1e-4):.1g} "
            f"nats.{tested} To narrow it, take more measurements rather than more runs."
        )


def _shape(problem: Problem, draws: np.ndarray) -> Iterator[str]:
    box, prior = problem.prior.box(), problem.prior
    for name, column in zip(prior.free, draws.T, strict=False):
        index = box.names.index(name)
        values = np.stack([np.asarray(box.low), np.asarray(box.high)])[:, index]
        scaled, ends = (np.log(v) if box.log[index] else v for v in (column, values))
        # A gap: a stretch of the middle that is far emptier than what lies on either side.
        widths = np.diff(np.quantile(scaled, np.linspace(0.01, 0.99, 50)))
        left, right = np.minimum.accumulate(widths), np.minimum.accumulate(widths[::-1])[::-1]
        if len(scaled) >= 1000 and (widths > 6 * np.maximum(left, right)).any():
            yield f"The posterior of {name} has separate modes, so its mean and sd mislead."
        elif name in prior.bounded:
            for value, end in zip(values, ends, strict=True):
                if abs(np.median(scaled) - end) < 1.3 * scaled.std():
                    yield f"{name} is piled at the prior's bound {value:g}; it may lie beyond."


def _identifiability(problem: Problem, seen: Examination) -> Iterator[str]:
    loose = _listed(problem.prior.free, seen.unidentified > 0.9)
    tangled = _listed(problem.prior.free, (seen.unidentified > 0.02) & (seen.unidentified <= 0.9))
    if loose:
        yield f"Not identifiable from these data: {loose}. What is known comes from the prior."
    if tangled and loose:
        yield f"The width of {tangled} comes partly from {loose}: the data fix a combination."
    elif " and " in tangled:
        yield f"{tangled} are not identifiable apart: the data fix only a combination of them."


def needs_runs(seen: Examination, check: SurrogateCheck | None) -> bool:
    """Whether the surrogate's error matters to the posterior."""
    return seen.needs_runs if check is None else check.divergence > USABLE or check.unexplored


def findings(
    problem: Problem,
    draws: np.ndarray,
    diagnostics: Diagnostics,
    seen: Examination,
    undefined: float,
    check: SurrogateCheck | None,
) -> Iterator[Finding]:
    """What stands out in the posterior `draws[K, values]`."""
    verdict = sampler_verdict(problem.names, diagnostics, adjustable=check is None)
    yield Finding(verdict, grave=not diagnostics.converged)
    yield from _undefined(problem, undefined, check.failing if check else 0.0)
    unsure = seen.surrogate_variance > 0.5
    if check:
        unsure = unsure or check.unexplored or check.divergence > _FAR_OFF
    yield from _fit(problem, seen, unsure)
    if problem.discrepancy is not None:
        yield Finding(
            "A discrepancy can stand in for a change of the parameters, so their values depend on "
            "its prior. Trust predictions near the data more than the parameters themselves."
        )
    # A surrogate that is far off says nothing about what the data could identify.
    if not (check and unsure):
        yield from map(Finding, _identifiability(problem, seen))
    yield from map(Finding, _shape(problem, draws))
    if check:
        yield from _local_surrogate(check)
    elif isinstance(problem.model, Surrogate):
        yield from _global_surrogate(problem.model, seen)
