"""The contract of a design criterion."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxcalib.design.budget import Budget
from jaxcalib.design.estimators import Estimate
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import Samples
from jaxcalib.problem.problem import Problem


class Criterion(eqx.Module):
    """A number that says how good a design is.

    >>> class Reach(jc.criteria.Criterion):
    ...     maximize = True
    ...     def estimate(self, experiment, samples, budget, softness):
    ...         return jc.criteria.Estimate(experiment.x.sum())
    >>> jc.score_design(key, problem, [0.5, 1.0], Reach()).value
    1.5
    """

    # Whether it simulates experiments, and so needs nodes as well as draws.
    simulates: ClassVar[bool] = False

    @property
    @abstractmethod
    def maximize(self) -> bool:
        """Whether higher is better."""

    @abstractmethod
    def estimate(
        self, experiment: Experiment, samples: Samples, budget: Budget, softness: Array | None
    ) -> Estimate:
        """The value. A search may pass a `softness`, by which to round off a minimum's corners."""

    @property
    def label(self) -> str:
        """A short name for tables and plots."""
        return type(self).__name__

    @property
    def logarithmic(self) -> bool:
        """Whether differences in the value matter, as for nats; otherwise ratios do."""
        return False

    @property
    def random(self) -> bool:
        """Whether the value depends on the draws."""
        return True

    @property
    def smooth(self) -> bool:
        """Whether the value is free of the corners that `softness` rounds off."""
        return True

    def needs_local_nodes(self, problem: Problem) -> bool:
        """Whether shared nodes alone cannot be trusted, however many of them count."""
        return False

    def caveat(self, budget: Budget) -> str:
        """What to tell the user if an estimate's strain stays high."""
        mend = "A Fisher criterion may suit." if budget.starts else "Use the default estimator."
        return (
            f"This {self.label} may be off by more than its standard error: the posteriors are too "
            f"narrow or too scattered for {budget}. {mend}"
        )

    def size(self, value: Array) -> Array:
        """The change that counts as large near `value`."""
        return jnp.ones(()) if self.logarithmic else jnp.abs(value) + 1e-300


def _names(names: Iterable[str] | None) -> tuple[str, ...] | None:
    names = [names] if isinstance(names, str) else names
    return None if names is None else tuple(dict.fromkeys(names))


class ParameterCriterion(Criterion):
    """A criterion about some or all of the parameters, in their own units or in prior sds."""

    parameters: Any = eqx.field(static=True, default=None, kw_only=True, converter=_names)
    scale: str | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.scale not in (None, "prior"):
            raise ValueError(f'scale= takes "prior", or None for your units; got {self.scale!r}.')

    def chosen(self, problem: Problem) -> tuple[str, ...]:
        """The names of the parameters of interest."""
        free = problem.prior.free
        chosen = free if self.parameters is None else self.parameters
        if not chosen or set(chosen) - set(free):
            raise ValueError(f"parameters= must name some of the free {free}; got {chosen}.")
        return chosen

    def columns(self, problem: Problem) -> np.ndarray:
        """Where the parameters of interest stand among the `values`."""
        return np.array([problem.names.index(name) for name in self.chosen(problem)])

    def units(self, problem: Problem) -> Float[Array, " chosen"]:
        """The unit that each parameter of interest is measured in."""
        columns = self.columns(problem)
        return problem.prior.sd()[columns] if self.scale else jnp.ones(len(columns))

    def measure(self, problem: Problem) -> Callable[[Array], Float[Array, " chosen"]]:
        """The map from latent coordinates to the parameters of interest, in their units."""
        columns, units, unknowns = self.columns(problem), self.units(problem), problem.unknowns
        return lambda z: unknowns.from_latent(z)[columns] / units


def soft_least(values: Array, width: Array | None) -> Array:
    """The least of `values`, with its corners rounded over `width` if there is one."""
    return values.min() if width is None else -width * logsumexp(-values / width)
