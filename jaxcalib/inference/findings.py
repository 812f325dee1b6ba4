"""Say in plain words what an engineer should know before using a posterior."""

from collections.abc import Iterator

import numpy as np

from jaxcalib.inference.diagnostics import Diagnostics
from jaxcalib.inference.examination import Examination
from jaxcalib.problem import Problem
from jaxcalib.surrogate.surrogate import Surrogate


def _listed(names: tuple[str, ...], chosen: np.ndarray) -> str:
    picked = [name for name, keep in zip(names, chosen, strict=True) if keep]
    return " and ".join(filter(None, [", ".join(picked[:-1]), *picked[-1:]]))


def sampler_verdict(names: tuple[str, ...], diagnostics: Diagnostics) -> str:
    """One sentence on whether the draws can be used."""
    worst = int(np.argmax(diagnostics.rhat))
    figures = f"R-hat {diagnostics.rhat[worst]:.3f}, least ESS {diagnostics.ess.min():.0f}"
    if diagnostics.divergent:
        figures += f", {diagnostics.divergent:.1%} of steps diverged"
    if diagnostics.converged:
        return f"The sampler converged ({figures})."
    return (
        f"The sampler did NOT converge, least of all for {names[worst]} ({figures}). Do not use "
        'these draws: ask for more draws=, or use sampler="smc" if there may be several modes.'
    )


def undefined_part(share: float) -> str:
    """The statement that the model fails on some of the prior."""
    return (
        f"The model is NaN or not finite on {share:.1%} of the prior, and the posterior gives that "
        "part no mass. Narrow the prior, or mend the model there."
    )


def _fit(problem: Problem, seen: Examination) -> Iterator[str]:
    suspect = "check the model and the noise" + ", or add a discrepancy" * (not problem.discrepancy)
    suspect = "make more runs" if seen.surrogate_variance > 0.5 else suspect
    advice = f"The estimates are likely biased and too narrow: {suspect}."
    if seen.misfit_p < 1e-3:
        size = np.sqrt(np.nanmean(seen.residuals**2))
        yield f"The model cannot match the data: the misfit is {size:.1f} times the noise. {advice}"
    elif seen.misfit:
        yield f"The model cannot match the data: the misfit follows a pattern in x. {advice}"


def _surrogate(problem: Problem, seen: Examination) -> Iterator[str]:
    if not isinstance(problem.model, Surrogate):
        return
    q2, share = np.median(problem.model.validate().q2), seen.surrogate_share.max()
    fruitless = seen.width_ratio.min() > 0.8 or (q2 < 0.5 and seen.misfit_p < 1e-3)
    if seen.surrogate_variance > 0.5 and fruitless:
        yield (
            "The surrogate cannot predict the simulator well enough for the data to count "
            f"(leave-one-out Q² {q2:.2f}); its length scales may have collapsed. Make more runs."
        )
    elif seen.needs_runs:
        yield (
            f"The surrogate's error makes up {seen.surrogate_variance:.0%} of the error variance "
            f"and up to {share:.0%} of a parameter's width: more simulator runs would help."
        )
    else:
        yield (
            f"The surrogate's error makes up at most {max(share, 0.01):.0%} of a parameter's "
            "width: to narrow it, take more measurements rather than more runs."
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


def findings(problem: Problem, draws: np.ndarray, seen: Examination) -> Iterator[str]:
    """What stands out in the posterior `draws[K, values]`, the gravest first."""
    yield from _fit(problem, seen)
    if problem.discrepancy is not None:
        yield (
            "A discrepancy can stand in for a change of the parameters, so their values depend on "
            "its prior. Trust predictions near the data more than the parameters themselves."
        )
    loose = _listed(problem.prior.free, seen.unidentified > 0.9)
    tangled = _listed(problem.prior.free, (seen.unidentified > 0.02) & (seen.unidentified <= 0.9))
    if loose:
        yield f"Not identifiable from these data: {loose}. What is known comes from the prior."
    if tangled and loose:
        yield f"The width of {tangled} comes partly from {loose}: the data fix a combination."
    elif " and " in tangled:
        yield f"{tangled} are not identifiable apart: the data fix only a combination of them."
    yield from _shape(problem, draws)
    yield from _surrogate(problem, seen)
