"""The one place that decides whether a result can be used."""

from abc import abstractmethod
from enum import Enum
from typing import NamedTuple

from jaxcalib._util.arrays import warn


class Cause(Enum):
    """What a finding is about, with its `tone` and the `headline` of a report that it leads.

    A `"bad"` tone makes the result unreliable. The first member that applies leads, so root causes
    are listed before their symptoms.
    """

    FAILING = "bad", "Do not rely on these estimates: the simulator fails where they point."
    JACOBIAN = "bad", "Do not rely on these estimates: the Jacobian disagrees with the runs."
    SCATTER = "bad", "Do not rely on these estimates: the simulator's own scatter is too large."
    RUNS = "bad", "Do not rely on these estimates yet: they need more simulator runs."
    UNCONVERGED = "bad", "Do not use these estimates: the sampler did not converge."
    PRIOR = "bad", "Do not rely on these estimates: the data point outside the prior."
    MISFIT = "bad", "Do not rely on these estimates: the model does not match the measurements."
    CORRELATED = "bad", "Do not rely on these intervals: the errors are correlated."
    ERRORS = "bad", "Do not rely on these intervals: the errors are not of the stated kind."
    MODES = "bad", "Do not use the means and sds: separate sets of parameters fit the data."
    UNIDENTIFIED = "caution", "The model fits, but the data do not fix every parameter."
    BOUND = "caution", "The model fits, but an estimate lies at a bound of its prior."
    MINOR_MODE = "caution", "The model fits, but other parameters have a small chance too."
    DISCREPANCY = "caution", "The model fits, given an allowance for its bias."
    UNCHECKED = "caution", "There are estimates, but no real run has checked them."
    CUT_OFF = "caution", "The estimates leave out good parameters at which the simulator fails."
    UNDEFINED = "caution", "The estimates leave out the parameters at which the model fails."
    NOTE = "good", "The estimates can be used."

    def __init__(self, tone: str, headline: str) -> None:
        self.tone, self.headline = tone, headline


class Finding(NamedTuple):
    """A sentence about a result, with the remedy if there is one."""

    cause: Cause
    text: str

    @property
    def grave(self) -> bool:
        """Whether it says that the numbers should not be used as they are."""
        return self.cause.tone == "bad"


def leading(findings: list[Finding]) -> Cause:
    """The cause that heads a report of these findings."""
    causes = {finding.cause for finding in findings}
    return next((cause for cause in Cause if cause in causes), Cause.NOTE)


class Judged:
    """A result that says whether it can be used."""

    @property
    @abstractmethod
    def findings(self) -> list[Finding]:
        """The verdict's sentences, each with its cause."""

    @property
    def reliable(self) -> bool:
        """False if any finding says that the numbers should not be used as they are."""
        return not any(finding.grave for finding in self.findings)


def warn_of(result: Judged) -> None:
    """Issue one warning if the result is not reliable, or leaves part of the space out."""
    serious = [f.text for f in result.findings if f.grave or f.cause is Cause.UNDEFINED]
    if serious:
        warn(" ".join(serious))
