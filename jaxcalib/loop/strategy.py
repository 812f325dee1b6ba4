"""The interface between the loop and the method that chooses its runs."""

import zlib
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import check_count
from jaxcalib._util.keys import host_keys
from jaxcalib._util.limits import MAX_RUN_NUMBERS
from jaxcalib.acquisition.base import Inputs
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.store import Run
from jaxcalib.space.box import Box
from jaxcalib.space.filling import plan_runs
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import fit
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.search import STARTS
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.training import capacity_for

# Space-filling runs for each input: enough for a global surrogate to find its length scales.
_INITIAL_PER_INPUT = 15
# Up to this many runs a fit is cheap, so all use one padded size and search their length scales.
_FEW_RUNS = 128
# Beyond that, one run hardly moves the length scales. They are searched after this much growth.
_GROWTH_PER_SEARCH = 1.02
# A search that begins at the previous length scales needs only this many starts.
_REFIT_STARTS = 3


def padded_size(budget: int, count: int) -> int:
    """The rows that `count` runs are padded to, in a loop with this `budget`."""
    return min(capacity_for(max(budget, count)), max(_FEW_RUNS, 2 ** count.bit_length()))


class LoopState(NamedTuple):
    """What a strategy is told: the loop's random key, its runs so far and its budget."""

    root_key: PRNGKeyArray
    log: RunLog
    budget: int

    def key(self, purpose: str) -> PRNGKeyArray:
        """A key for this `purpose` that changes with each new run."""
        return next(host_keys(self.root_key, len(self.log.runs), zlib.crc32(purpose.encode())))

    @property
    def remaining(self) -> int:
        """How many more runs the budget allows."""
        return self.budget - len(self.log.runs)

    @property
    def capacity(self) -> int:
        """The number of rows that the runs are padded to. It seldom changes, as that recompiles."""
        return padded_size(self.budget, len(self.log.runs))

    @property
    def pending_and_failed(self) -> tuple[Inputs, Inputs]:
        """The inputs of the runs that a proposal should keep away from."""
        return self.log.inputs(self.log.pending), self.log.inputs(self.log.infeasible)


class Strategy(ABC):
    """Chooses the loop's runs, and turns them into a result.

    Attributes:
        spaces: Where the controls and the parameters lie.
        input_transform: The surrogate's inputs, kernel and trend.
        outputs: How many numbers one run returns.
    """

    spaces: tuple[Box | Prior, Box | Prior]
    input_transform: InputTransform
    outputs: int

    @property
    def names(self) -> tuple[str, ...]:
        """The controls, then the parameters."""
        return self.spaces[0].names + self.spaces[1].names

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of controls and of parameters."""
        return len(self.spaces[0]), len(self.spaces[1])

    @property
    def dimension(self) -> int:
        """How many inputs vary."""
        return sum(len(space.free if isinstance(space, Prior) else space) for space in self.spaces)

    @property
    def fewest_runs(self) -> int:
        """Enough runs to fit a plane, and one more to estimate its error."""
        return self.dimension + 2

    def check_budget(self, budget: int) -> None:
        """Refuse a budget whose outputs would be too many to hold."""
        check_count(budget * self.outputs, "The budget × the outputs", 0, MAX_RUN_NUMBERS)

    def initial_size(self, budget: int) -> int:
        """How many runs the initial, space-filling design has."""
        return max(min(budget // 2, _INITIAL_PER_INPUT * self.dimension), self.fewest_runs)

    def counts_as_initial(self, run: Run) -> bool:
        """Whether an existing run takes the place of one in the initial design."""
        return not (run.failed and run.kind == "given")

    def space_filling(self, key: PRNGKeyArray, count: int) -> Inputs:
        """The inputs of `count` space-filling runs."""
        return jax.device_get(plan_runs(key, *self.spaces, count))

    @abstractmethod
    def propose(self, state: LoopState, count: int) -> list[Run]:
        """About `count` runs or more; none if more runs would not change the result."""

    @abstractmethod
    def conclude(self, state: LoopState, stopped: str) -> Any:
        """The result of the runs so far. `stopped` says why there are no more."""


class GlobalStrategy(Strategy):
    """A strategy that works from one global surrogate of all the runs."""

    _surrogate: GlobalSurrogate | None = None
    _runs_at_last_search = 0

    def refit(self, state: LoopState, final: bool = False) -> GlobalSurrogate:
        """The surrogate of the runs finished so far."""
        runs, starts = state.log.training_set(), 0
        if final or self._surrogate is None:
            starts = STARTS
        elif len(runs) <= _FEW_RUNS or len(runs) > _GROWTH_PER_SEARCH * self._runs_at_last_search:
            starts = _REFIT_STARTS
        if starts:
            self._runs_at_last_search = len(runs)
        self._surrogate = fit(
            state.key("fit"),
            runs,
            self.input_transform,
            starts=starts,
            capacity=state.capacity,
            previous=self._surrogate,
        )
        return self._surrogate
