"""What the results of both kinds of calibration have in common."""

from jaxcalib.data import Runs
from jaxcalib.loop.ledger import Run
from jaxcalib.surrogate.surrogate import Surrogate

_ENDINGS = {
    "budget": "the budget was spent",
    "converged": "more runs would not change the answer",
    "interrupted": "it was interrupted",
    "given": "no more runs were to be made",
}


class Outcome:
    """The runs that a loop made.

    Attributes:
        history: Every simulator run in the order started, failed ones too.
        stopped: `"budget"`, `"converged"`, `"interrupted"`, or `"given"` if it could make no runs.
    """

    history: list[Run]
    stopped: str
    surrogate: Surrogate

    @property
    def runs(self) -> Runs:
        """The finished runs."""
        return self.surrogate.runs

    @property
    def failures(self) -> list[Run]:
        """The failed runs, each with its `error`."""
        return [run for run in self.history if run.error]

    @property
    def ending(self) -> str:
        """How the loop went, in a sentence."""
        counts = f"{len(self.runs)} runs finished and {len(self.failures)} failed"
        return f"{counts}; the loop ended as {_ENDINGS[self.stopped]}."
