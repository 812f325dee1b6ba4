"""Leave-one-out validation, in closed form."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.surrogate.outputs import Outputs
from jaxcalib.surrogate.process import Process
from jaxcalib.surrogate.table import Table


@dataclass(frozen=True, repr=False)
class Validation:
    """Each run's output `y`, and the `mean` and `sd` that the other runs predict for it."""

    y: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        """The errors in units of `sd`: about standard normal, if the surrogate is honest."""
        return (self.y - self.mean) / self.sd

    @property
    def q2(self) -> np.ndarray:
        """The share of each output's variance that is predicted: 1 is perfect, 0 is useless."""
        floor = (1e-9 * np.abs(self.y).max(axis=0)) ** 2 + 1e-300
        return 1 - ((self.y - self.mean) ** 2).mean(axis=0) / (self.y.var(axis=0) + floor)

    @property
    def coverage(self) -> np.ndarray:
        """The share of runs inside their 95% band, for each output."""
        return (np.abs(self.residuals) <= 1.959964).mean(axis=0)

    def __repr__(self) -> str:
        return (
            f"Leave-one-out over {len(self.y)} runs: Q² {np.median(self.q2):.4f}, "
            f"95% bands hold {np.mean(self.coverage):.0%}"
        )


@jax.jit
def leave_one_out(
    process: Process, outputs: Outputs, table: Table
) -> tuple[Float[Array, "M q"], Float[Array, "M q"]]:
    """Each run's mean and variance given the others, with the trend refitted."""
    errors, variance = jax.vmap(lambda s: (s.errors, s.variance / s.precision_diagonal))(
        process.solved
    )
    return outputs.expand(outputs.reduce(table.y) - errors), outputs.expand_variance(variance)
