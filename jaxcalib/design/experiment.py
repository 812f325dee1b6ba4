"""A planned set of measurements, on top of any that were already made."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib.data import Observations
from jaxcalib.design.forecast import Forecast
from jaxcalib.gaussian import Gaussian
from jaxcalib.inference.frozen import FrozenCovariance, distinct_rows, with_model
from jaxcalib.problem.families.quadrature import NODES
from jaxcalib.problem.measurements import Measurements
from jaxcalib.problem.problem import Problem


class Experiment(eqx.Module):
    """Measurements planned at `x`, after the `given` ones.

    A row of `weight` w counts as w replicates, and one of weight 0 is left out.
    """

    problem: Problem
    x: Float[Array, "n d"]
    weight: Float[Array, " n"] | None
    given: Observations | None

    @property
    def size(self) -> int:
        """How many numbers will be measured."""
        return self.problem.size(self.x)

    @property
    def footprint(self) -> int:
        """About how many numbers one `forecast` keeps in memory, which sets block sizes."""
        return self.problem.cost(self.all_x)

    @property
    def draw_footprint(self) -> int:
        """The same, with the quadrature that measurements take unless they are `gaussian`."""
        return self.footprint + (0 if self.gaussian else NODES * self.problem.size(self.all_x))

    @property
    def all_x(self) -> Float[Array, "rows d"]:
        """The points already measured, then the planned ones."""
        return self.x if self.given is None else jnp.concatenate([self.given.x, self.x])

    def all_y(self, y: Float[Array, " m"]) -> Array:
        """The numbers already measured, then the new ones `y`."""
        return y if self.given is None else jnp.concatenate([self.given.flat, y])

    @property
    def gaussian(self) -> bool:
        """Whether the planned measurements, or their logs, are normal."""
        return self.problem.noise is None or self.problem.noise.gaussian

    @property
    def weights(self) -> Float[Array, " all"] | None:
        """How many times each number of `all_y` counts; `None` if all count once."""
        if self.weight is None and self.given is None:
            return None
        weight = jnp.ones(len(self.x)) if self.weight is None else self.weight
        weight = jnp.repeat(weight, self.size // len(self.x))
        return weight if self.given is None else jnp.concatenate([self.given.seen, weight])

    def measurements(self, values: Float[Array, " values"]) -> Measurements:
        """The given and the planned measurements, under any likelihood."""
        return self.problem.measurements(self.all_x, values, self.weights, self.given)

    def joint(self, values: Float[Array, " values"], y: Array | None = None) -> Gaussian:
        """The distribution of `all_y`, given the `values` of the unknowns.

        Unless the measurements are `gaussian`, it is the working Gaussian of the outcome `y`.
        """
        if self.gaussian or y is None:
            return self.problem.gaussian(self.all_x, values, self.weights, self.given)
        readings = y if self.given is None else jnp.concatenate([self.given.readings, y])
        return self.measurements(values).gaussian(readings, self.all_y(y))

    def expected(self, values: Float[Array, " values"]) -> Gaussian:
        """`joint`, with the given measurements treated as planned ones."""
        if self.problem.plain(self.given):
            return self.joint(values)
        return self.measurements(values).gaussian(jnp.zeros(0), jnp.zeros(0))

    def forecast(self, z: Float[Array, " latent"]) -> tuple[Float[Array, ""], Gaussian | Forecast]:
        """At latent `z`: the given data's log likelihood, and the new data's distribution.

        Where errors are normal in logs, the new data are the logs.
        """
        values, given = self.problem.unknowns.from_latent(z), self.given
        log_given, later = jnp.zeros(()), self.joint(values)
        if given is not None:
            earlier, later = later.split(given.flat)
            log_given = given.log_likelihood(earlier)
        if self.gaussian:
            return log_given, later
        measurements = self.measurements(values)
        planned = measurements.tail(0 if given is None else given.y.size)
        return log_given, Forecast.of(planned, None if measurements.independent else later)

    def frozen_at(self, z: Float[Array, " latent"]) -> "Experiment":
        """The same experiment, with the surrogate's covariance frozen at its value at `z`."""
        frozen = FrozenCovariance(self.problem.model, self.problem.model.gaussian(*self._inputs(z)))
        return replace(self, problem=with_model(self.problem, frozen))

    def model_mean(self, z: Float[Array, " latent"]) -> Float[Array, " all"]:
        """The model's mean at `z`, as `with_mean` takes it."""
        return self.problem.model.mean(*self._inputs(z)).ravel()

    def with_mean(self, mean: Float[Array, " all"]) -> "Experiment":
        """A frozen experiment for use at the one `z` whose `model_mean` is known already."""
        frozen = replace(self.problem.model, known_mean=mean)  # type: ignore[call-arg]
        return replace(self, problem=with_model(self.problem, frozen))

    def _inputs(self, z: Array) -> tuple[Array, Array]:
        prior = self.problem.prior
        return distinct_rows(self.all_x, self.given), prior.theta(z[: prior.dimension])


class SimulatedData(NamedTuple):
    """The measurements `y` of the draw numbered `draw`, and its row of `Samples.student`."""

    experiment: Experiment
    y: Float[Array, " m"]
    student: Float[Array, "L latent"]
    draw: Array
