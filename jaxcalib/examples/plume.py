"""Where to drill six wells to monitor a CO₂ leak."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from jaxcalib.examples.problems import Example
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior

DAYS = np.geomspace(10, 360, 12)
# The released mass in g, the hydraulic gradient, the mixing without flow in m²/day, the depths of
# the leak and of the sensors in m, and the sensors' detection limit in g/m³.
_MASS, _GRADIENT, _MIXING, _LEAK, _SENSOR, _LIMIT = 5000.0, 0.002, 0.05, 3.0, 2.0, 1.0


@jax.jit
def _readings(x: Array, theta: Array) -> Array:
    longitudinal, transverse, porosity, permeability = theta
    speed = permeability * _GRADIENT / porosity
    along, across = (4 * (_MIXING + own * speed) * DAYS for own in (longitudinal, transverse))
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
