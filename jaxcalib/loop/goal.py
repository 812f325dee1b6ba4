"""What a run budget is spent on."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.failures import Inputs
from jaxcalib.loop.ledger import Ledger, Run
from jaxcalib.space.box import Box
from jaxcalib.space.filling import plan_runs
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import fit
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.search import STARTS
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.training import capacity_for


class Stage(NamedTuple):
    """Where a loop stands: its key, its runs and its budget."""

    seed: PRNGKeyArray
    ledger: Ledger
    budget: int

    def key(self, purpose: int) -> PRNGKeyArray:
        """One of four keys that change with each new run."""
        return jax.random.fold_in(self.seed, 4 * len(self.ledger.entries) + purpose)

    @property
    def room(self) -> int:
        """How many more runs the budget allows."""
        return self.budget - len(self.ledger.entries)

    @property
    def capacity(self) -> int:
        """The size that runs are padded to: one up to 128 runs, and one more for each doubling."""
        count = len(self.ledger.entries)
        return min(capacity_for(max(self.budget, count)), max(128, 2 ** count.bit_length()))

    @property
    def unfinished(self) -> tuple[Inputs, Inputs]:
        """The inputs of the runs that are pending, and of those that failed."""
        return self.ledger.inputs(list(self.ledger.open)), self.ledger.inputs(self.ledger.failed)


class Goal(ABC):
    """Says where to run, and what the runs lead to.

    Attributes:
        spaces: Where the controls and the parameters lie.
        input_transform: The shape of the surrogate.
        outputs: How many numbers one run returns.
    """

    spaces: tuple[Box | Prior, Box | Prior]
    input_transform: InputTransform
    outputs: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of controls, parameters and outputs."""
        return len(self.spaces[0]), len(self.spaces[1]), self.outputs

    @property
    def inputs(self) -> int:
        """How many inputs vary."""
        return sum(len(s.free if isinstance(s, Prior) else s) for s in self.spaces)

    def initial(self, budget: int) -> int:
        """How many runs fill the space before targeting starts."""
        return max(min(budget // 2, 15 * self.inputs), self.inputs + 2)

    def fills(self, run: Run) -> bool:
        """Whether `run` counts among the `initial` ones."""
        return not (run.error and run.kind == "given")

    def fill(self, key: PRNGKeyArray, count: int) -> Inputs:
        """Space-filling inputs."""
        return jax.device_get(plan_runs(key, *self.spaces, count))

    @abstractmethod
    def propose(self, stage: Stage, count: int) -> list[Run]:
        """About so many runs or more, or none if more would change nothing."""

    @abstractmethod
    def conclude(self, stage: Stage, stopped: str) -> Any:
        """The result."""


class GlobalGoal(Goal):
    """A goal that works from one global surrogate of all the runs."""

    surrogate: GlobalSurrogate | None = None
    searched = 0

    def refit(self, stage: Stage, final: bool = False) -> GlobalSurrogate:
        """The surrogate of the runs finished so far."""
        runs = stage.ledger.runs()
        # Among many runs, one more hardly moves the length scales, and a search is expensive.
        due = len(runs) > 1.02 * self.searched or len(runs) <= 128
        starts = STARTS if final or self.surrogate is None else 3 * due
        self.surrogate = fit(
            stage.key(1),
            runs,
            self.input_transform,
            starts=starts,
            capacity=stage.capacity,
            previous=self.surrogate,
        )
        self.searched = len(runs) if starts else self.searched
        return self.surrogate
