"""The contract of a design criterion."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Float

from jaxcalib.design.estimators import CriterionValue
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import Samples, SampleSizes
from jaxcalib.problem.predictand import Predictand
from jaxcalib.problem.problem import Problem

# The width over which a search smooths a minimum of several terms; `None` leaves it exact.
Temperature = Array | None


class Criterion(eqx.Module):
    """A number that says how good a design is. A subclass gives `maximize` and `estimate`.

    >>> class Reach(jc.criteria.Criterion):
    ...     maximize = True
    ...     def estimate(self, experiment, samples, sizes, temperature):
    ...         return jc.criteria.Estimate(experiment.x.sum())
    >>> jc.score_design(key, problem, [0.5, 1.0], Reach()).value
    1.5
    """

    # Whether it simulates data and their posteriors, and so needs nodes as well as draws.
    simulates: ClassVar[bool] = False

    @property
    @abstractmethod
    def maximize(self) -> bool:
        """Whether higher is better."""

    @abstractmethod
    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        """The value on these `samples`. A `smooth` criterion gets no `temperature`."""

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
        """Whether the value is differentiable in the design, unlike a minimum of several terms."""
        return True

    def needs_local_nodes(self, problem: Problem) -> bool:
        """Whether shared nodes alone are unreliable, however large their effective sample size."""
        return False

    def caveat(self, sizes: SampleSizes) -> str:
        """The warning for a score whose weights are degenerate even at the largest `sizes`."""
        mend = "A Fisher criterion may suit." if sizes.fits else "Use the default estimator."
        return (
            f"This {self.label} may be off by more than its standard error: the posteriors are too "
            f"narrow or too scattered for {sizes}. {mend}"
        )

    def magnitude(self, value: ArrayLike) -> Array:
        """The unit that changes near `value` are measured in: one nat, or the value's own size."""
        return jnp.ones(()) if self.logarithmic else jnp.abs(value) + 1e-300


def soft_min(values: Array, temperature: Temperature) -> Array:
    """The least of `values`, smoothed if there is a `temperature`."""
    return values.min() if temperature is None else -temperature * logsumexp(-values / temperature)


def _names(names: Iterable[str] | None) -> tuple[str, ...] | None:
    names = [names] if isinstance(names, str) else names
    return None if names is None else tuple(dict.fromkeys(names))


class ParameterCriterion(Criterion):
    """A criterion about some or all of the parameters, in their own units or in prior sds.

    With a `target` it is about that prediction instead: a JAX function of theta, or points at which
    the model's outputs are to be predicted.
    """

    parameters: Any = eqx.field(static=True, default=None, kw_only=True, converter=_names)
    scale: str | None = eqx.field(static=True, default=None, kw_only=True)
    target: Any = eqx.field(default=None, kw_only=True, converter=Predictand.of)

    def __check_init__(self) -> None:
        if self.target is not None and self.parameters is not None:
            raise ValueError("Give target= or parameters=, not both.")
        if self.scale not in (None, "prior"):
            raise ValueError(f'scale= takes "prior", or None for your units; got {self.scale!r}.')

    @property
    def subject(self) -> str:
        """What follows the criterion's name in its label."""
        return "" if self.target is None else " of the target"

    @property
    def label(self) -> str:
        return super().label + self.subject

    def of_interest(self, problem: Problem) -> tuple[str, ...]:
        """The names of the parameters of interest."""
        free = problem.prior.free
        names = free if self.parameters is None else self.parameters
        if not names or set(names) - set(free):
            raise ValueError(f"parameters= must name some of the free {free}; got {names}.")
        return names

    def columns(self, problem: Problem) -> np.ndarray:
        """The positions of the parameters of interest among the problem's unknowns."""
        return np.array([problem.names.index(name) for name in self.of_interest(problem)])

    def measured(self, problem: Problem, values: Array) -> Float[Array, " interest"]:
        """The parameters of interest, or the target's numbers, at these `values`."""
        if self.target is None:
            return values[self.columns(problem)]
        return self.target(problem, values).ravel()

    def units(self, problem: Problem) -> Float[Array, " interest"] | float:
        """The unit that each of those is measured in."""
        if not self.scale:
            return 1.0
        sd = jax.vmap(partial(self.measured, problem))(problem.prior.spread()).std(axis=0)
        return jnp.where(sd > 0, sd, 1.0)

    def quantity(self, problem: Problem) -> Callable[[Array], Array]:
        """The map from latent coordinates to what is of interest, in its units."""
        units, unknowns = self.units(problem), problem.unknowns
        return lambda z: self.measured(problem, unknowns.from_latent(z)) / units
