"""Small calibration problems from the literature, each with a cheap stand-in for a simulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from jaxcalib._util.arrays import in_order
from jaxcalib._util.keys import as_key
from jaxcalib.data import Observations, Runs
from jaxcalib.problem.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.filling import plan_runs
from jaxcalib.space.prior import Prior


class Example(NamedTuple):
    """A JAX function `code(x, theta)`, with its domain, prior, noise and true parameters.

    >>> jc.examples.quadratic().measure(key, [[1.0, 2.0]]).y.shape
    (1,)
    """

    code: Callable[[Any, Any], Array]
    domain: Box
    prior: Prior
    noise_sd: Any
    truth: tuple[float, ...]

    @property
    def problem(self) -> Problem:
        """The exact problem."""
        return Problem(self.code, self.prior, self.noise_sd, domain=self.domain)

    def runs(self, key: PRNGKeyArray, count: int) -> Runs:
        """Space-filling runs of the code."""
        x, theta = plan_runs(key, self.domain, self.prior, count)
        return Runs(x, theta, jax.jit(jax.vmap(self.code))(x, theta))

    def measure(self, key: PRNGKeyArray, x: Any, truth: Any = None) -> Observations:
        """Simulated measurements at `x`."""
        x = self.domain.rows(x)
        truth = in_order(self.truth if truth is None else truth, self.problem.names, "truth")
        return Observations(x, _measure(as_key(key), self.problem, x, truth))


@jax.jit
def _measure(key: PRNGKeyArray, problem: Problem, x: Array, truth: Array) -> Array:
    normal = jax.random.normal(key, (problem.size(x),))
    return problem.gaussian(x, truth).sample(normal).reshape(problem.output_shape(x))


@jax.jit
def _ripple(x: Array, theta: Array) -> Array:
    shape = jnp.exp(-(x @ x)) + 2 * np.pi * jnp.sinc(2 * x[1])
    return shape * (theta[0] ** 2 * x[0] + theta[0] * theta[1] / 100)


def ripple() -> Example:
    """`(exp(−x₁² − x₂²) + sin(2πx₂)/x₂)(a²x₁ + ab/100)`, from Barry et al. (2023).

    The true `a` lies on the prior's bound, and `b` is nearly unidentifiable.

    >>> jc.examples.ripple().problem.names
    ('a', 'b')
    """
    domain, prior = Box({"x1": (-2, 6), "x2": (-2, 6)}), Prior({"a": (2, 4), "b": (0, 8)})
    return Example(_ripple, domain, prior, (0.05 * 2216) ** 0.5, (2.0, 5.0))


@jax.jit
def _oscillating(x: Array, theta: Array) -> Array:
    return (6 * x[0] - 2) ** 2 * jnp.sin(theta[0] * x[0] - 4)


def oscillating() -> Example:
    """`(6x − 2)² sin(θx − 4)`, whose posterior often has several modes.

    >>> jc.examples.oscillating().truth
    (12.0,)
    """
    return Example(_oscillating, Box({"x": (0, 1)}), Prior({"theta": (5, 15)}), 0.3, (12.0,))


@jax.jit
def _quadratic(x: Array, theta: Array) -> Array:
    return theta @ x**2 + theta.prod() * x.prod() + 5


def quadratic() -> Example:
    """`a x₁² + b x₂² + ab x₁x₂ + 5`, which a surrogate learns easily.

    >>> jc.examples.quadratic().domain
    Box(x1: -2 to 2, x2: -2 to 2)
    """
    domain, prior = Box({"x1": (-2, 2), "x2": (-2, 2)}), Prior({"a": (0, 5), "b": (0, 5)})
    return Example(_quadratic, domain, prior, 0.5, (2.0, 3.0))


@jax.jit
def _concentration(x: Array, theta: Array) -> Array:
    elimination, absorption, volume = theta
    decay = jnp.exp(-elimination * x[0]) - jnp.exp(-absorption * x[0])
    return 400 / volume * absorption / (absorption - elimination) * decay


def _assay_sd(x: Array, mean: Array, theta: Array) -> Array:
    return jnp.sqrt(0.1 + 0.01 * mean**2)


def pharmacokinetics() -> Example:
    """A drug's concentration over a day, with noise that grows with it: when to take blood?

    >>> jc.examples.pharmacokinetics().problem.names
    ('elimination', 'absorption', 'volume')
    """
    medians = {"elimination": 0.1, "absorption": 1.0, "volume": 20.0}
    prior = Prior({name: dist.LogNormal(np.log(m), 0.05**0.5) for name, m in medians.items()})
    return Example(
        _concentration, Box({"hours": (0, 24)}), prior, _assay_sd, tuple(medians.values())
    )


DAYS = np.geomspace(10, 360, 12)
# The released mass in g, the hydraulic gradient, the mixing without flow in m²/day, the depths of
# the leak and of the sensors in m, and the sensors' detection limit in g/m³.
_MASS, _GRADIENT, _MIXING, _LEAK, _SENSOR, _LIMIT = 5000.0, 0.002, 0.05, 3.0, 2.0, 1.0


@jax.jit
def _readings(x: Array, theta: Array) -> Array:
    longitudinal, transverse, porosity, permeability = theta
    speed = permeability * _GRADIENT / porosity
    along, across = (4 * (_MIXING + length * speed) * DAYS for length in (longitudinal, transverse))
    plan = jnp.exp(-((x[0] - speed * DAYS) ** 2) / along - x[1] ** 2 / across)
    # The water table reflects the plume, as if a mirrored leak stood above it.
    depth = sum(jnp.exp(-((_SENSOR + side * _LEAK) ** 2) / across) for side in (-1, 1))
    concentration = _MASS / porosity * plan * depth / (np.pi**1.5 * jnp.sqrt(along) * across)
    return jnp.log1p(concentration / _LIMIT)


def co2() -> Example:
    """Dissolved CO₂ that spreads in three dimensions from a sudden leak, by advection-dispersion.

    It stands in for the flow model of Barry et al. (2023), and has their four parameters and
    ranges, with the permeability read as m/day. A well at `(downstream, sideways)`, in metres,
    gives `log(1 + concentration)` on 12 days over a year.

    >>> example = jc.examples.co2()
    >>> example.code(np.array([3.0, 1.0]), np.array(example.truth)).shape
    (12,)
    """
    prior = Prior(
        {
            "longitudinal": (0.13, 4.5),
            "transverse": (0.04, 1.5),
            "porosity": (0.2, 0.45),
            "permeability": dist.LogUniform(0.1, 48.24),
        }
    )
    domain = Box({"downstream": (0, 20), "sideways": (0, 10)})
    return Example(_readings, domain, prior, 0.2, (1.5, 0.4, 0.3, 5.0))
