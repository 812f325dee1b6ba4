"""What a surrogate's error does to a posterior."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcalib._util.result import saved
from jaxcalib.inference.checks import PosteriorChecks
from jaxcalib.inference.verdict import Cause, Finding
from jaxcalib.surrogate.surrogate import Surrogate

# A posterior is usable while the surrogate's error is expected to move it by less than these nats.
USABLE = 0.1
# Beyond these nats, the posterior says nothing about the model.
_FAR_OFF = 1.0
# Scatter or roughness below this share of the noise sd is not worth a sentence.
NOTABLE_SCATTER = 0.1
# No run has tested a global surrogate at the posterior, so its divergence counts this many times.
_UNTESTED = 1.5
# A surrogate is far off if its error is this share of the error variance.
_OF_VARIANCE = 0.5
# A surrogate's real error is often up to three times its stated sd, so nine times its variance.
_OVERCONFIDENCE = 9.0


@saved(
    "surrogate check",
    "divergence",
    "checks",
    "check_error",
    "roughness",
    "random",
    "failing",
    "unexplored",
    "disagreement",
)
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
        disagreement: How the simulator's Jacobians disagree with its runs; empty if they do not.
    """

    divergence: float
    checks: int
    check_error: float
    roughness: float
    random: bool | None
    failing: float
    unexplored: bool
    disagreement: str = ""


def is_far_off(checks: PosteriorChecks, check: SurrogateCheck | None) -> bool:
    """Whether the surrogate is too poor to show what the simulator could fit or identify."""
    lost = check is not None and (check.unexplored or check.divergence > _FAR_OFF)
    return lost or checks.surrogate_variance > _OF_VARIANCE


def may_cause_misfit(checks: PosteriorChecks, check: SurrogateCheck | None) -> bool:
    """Whether the surrogate's error could be as large as what the noise fails to explain."""
    squares = checks.misfit_size**2
    unexplained = squares - 1 if checks.too_large else checks.pattern.correlation * squares
    possible = _OVERCONFIDENCE * checks.surrogate_variance
    if check is not None and check.checks:
        possible = max(checks.surrogate_variance, check.check_error**2)
    return is_far_off(checks, check) or possible > unexplained


def of_global_surrogate(surrogate: Surrogate, checks: PosteriorChecks) -> Iterator[Finding]:
    """The findings on a surrogate that was fitted without regard to the posterior."""
    share = checks.surrogate_share.max()
    if _UNTESTED * checks.divergence <= USABLE and checks.surrogate_variance <= _OF_VARIANCE:
        text = f"The surrogate's error makes up at most {max(share, 0.01):.0%} of any width."
        yield Finding(Cause.NOTE, text)
        return
    q2 = np.median(surrogate.validate().q2)
    fruitless = checks.width_ratio.min() > 0.8 or (q2 < 0.5 and checks.too_large)
    if checks.surrogate_variance > _OF_VARIANCE and fruitless:
        yield Finding(
            Cause.RUNS,
            "The surrogate cannot predict the simulator well enough for the data to count "
            f"(leave-one-out Q² {q2:.2f}). Make more runs.",
        )
    else:
        yield Finding(
            Cause.RUNS,
            f"The surrogate's error makes up {checks.surrogate_variance:.0%} of the error variance "
            f"and up to {share:.0%} of a parameter's width, and moves the posterior by about "
            f"{_UNTESTED * checks.divergence:.2g} nats: more simulator runs would help.",
        )


def of_local_surrogate(check: SurrogateCheck) -> Iterator[Finding]:
    """The findings on a surrogate that followed the posterior."""
    cause, mend = Cause.RUNS, "Make more runs."
    if check.disagreement:
        yield Finding(
            Cause.JACOBIAN,
            f"The simulator's Jacobian disagrees with its runs: {check.disagreement}. So it was "
            "not used. It must be in the parameters' own units and order, not their logs. Mend it; "
            "or if the simulator is rough or random, calibrate without it.",
        )
    if check.roughness > NOTABLE_SCATTER:
        kinds = {True: "has random scatter", False: "is rough", None: "is rough or random"}
        yield Finding(
            Cause.NOTE,
            f"The simulator {kinds[check.random]}: near the posterior its runs stray from any "
            f"smooth surrogate by {check.roughness:.2g} times the noise."
            + (" The estimates are for its mean." if check.random else ""),
        )
        if check.random:
            cause, mend = Cause.SCATTER, "Make more runs, or average inside the simulator."
    if check.unexplored:
        yield Finding(
            Cause.RUNS,
            "Parameters apart from these may fit the data as well, and too few runs have been made "
            "there. Make more runs.",
        )
    tested = ""
    if check.checks:
        tested = (
            f" The last {check.checks} runs, draws from the posterior, were predicted to "
            f"{check.check_error:.2g} times the noise."
        )
    if check.divergence > USABLE:
        yield Finding(
            cause,
            f"The surrogate's error still matters: it moves the posterior by about "
            f"{check.divergence:.2g} nats, and under {USABLE} is wanted.{tested} {mend}",
        )
    elif not check.unexplored:
        nats = max(check.divergence, 1e-4)
        text = f"The surrogate's error moves the posterior by about {nats:.1g} nats.{tested}"
        yield Finding(Cause.NOTE, text)
