"""How far a robust estimate from a surrogate can be trusted, and the verdict on any estimate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib._util.result import saved
from jaxcalib.inference.verdict import Cause, Finding

# The surrogate's error, and what other parameters might gain, may be this share of the scale.
TOLERATED = 0.3
# A check takes at least this many real runs at the estimate.
FEWEST_CHECKS = 3
# Without a check, the surrogate's error bars must be this many times smaller.
_UNCHECKED_MARGIN = 2.0
# One run at the estimate may fail by chance, but hardly this many.
_FAILURES = 2


@saved("robust check", "error", "scale", "runs", "surprise", "shortfall", "stray", "failed")
class RobustCheck(NamedTuple):
    """What is known of a surrogate's error in a robust figure.

    Attributes:
        error: The width of the 95% interval that it causes, over the figure's scale.
        scale: The scale for an error in the figure.
        runs: How many real runs lie at the estimate.
        surprise: How far each was from what the other runs predict, in the surrogate's own sds, as
            a root mean square.
        shortfall: How much better other parameters may be, over the figure's scale.
        stray: The share of environments in which it predicts a least cost of 0 or less, where a
            ratio to that is needed.
        failed: How many runs at the estimate failed.
    """

    error: Float[Any, ""]
    scale: Float[Any, ""]
    runs: Float[Any, ""]
    surprise: Float[Any, ""]
    shortfall: Float[Any, ""] | float = 0.0
    stray: Float[Any, ""] | float = 0.0
    failed: int = 0


def _mend(checked: bool) -> str:
    return "Make more runs" + ("." if checked else ", some of them at these parameters.")


def of_check(check: RobustCheck) -> Iterator[Finding]:
    """The findings on the surrogate of a cost."""
    checked = check.runs >= FEWEST_CHECKS
    if check.failed >= _FAILURES:
        text = f"{check.failed} runs at these parameters failed. Mend the simulator there, or"
        yield Finding(Cause.FAILING, f"{text} narrow the ranges.")
    if check.stray:
        yield Finding(
            Cause.UNDEFINED,
            f"The surrogate predicts a least cost J* ≤ 0 in {check.stray:.1%} of the environments, "
            "where the ratio J/J* means nothing. Those count as not acceptable.",
        )
    tested = "No real runs at these parameters check the surrogate."
    if checked:
        tested = f"{check.runs:.0f} real runs at these parameters back the figure."
    if not check.error <= TOLERATED / (1 if checked else _UNCHECKED_MARGIN):
        size = f"{check.error:.0%} of" if np.isfinite(check.error) else "more than"
        yield Finding(
            Cause.RUNS,
            f"The surrogate's error still matters: it leaves the figure open by {size} its scale. "
            f"{_mend(checked)}",
        )
    elif check.shortfall > TOLERATED:
        yield Finding(
            Cause.RUNS, f"{tested} But other parameters may be clearly better. {_mend(checked)}"
        )
    else:
        yield Finding(Cause.NOTE if checked else Cause.UNCHECKED, tested)
