"""What a run budget is spent on."""

from abc import ABC, abstractmethod
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.failures import Inputs
from jaxcalib.loop.ledger import Run
from jaxcalib.space.box import Box
from jaxcalib.space.filling import plan_runs
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.surrogate import Surrogate


class Goal(ABC):
    """Says where to run, and what the runs lead to.

    Attributes:
        spaces: Where the controls and the parameters lie.
        frame: The shape of the surrogate.
        outputs: How many numbers one run returns.
    """

    spaces: tuple[Box | Prior, Box | Prior]
    frame: Frame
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

    def fill(self, key: PRNGKeyArray, count: int) -> Inputs:
        """Space-filling inputs."""
        return jax.device_get(plan_runs(key, *self.spaces, count))

    @abstractmethod
    def propose(
        self, key: PRNGKeyArray, surrogate: Surrogate, count: int, pending: Inputs, failed: Inputs
    ) -> list[Run]:
        """So many targeted runs, or none if more would change nothing."""

    @abstractmethod
    def conclude(
        self, key: PRNGKeyArray, surrogate: Surrogate, history: list[Run], stopped: str
    ) -> Any:
        """The result."""
