"""A DC motor's five constants, from one start and stop."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.examples.problems import Example
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior

# The logger's step in s, and its number of samples: the motor settles within each half of them.
_STEP, _SAMPLES = 0.004, 50
MILLISECONDS = 1e3 * _STEP * np.arange(1, _SAMPLES + 1)
# The supply in V during each step: on for the first half, and then shorted, which brakes the motor.
_VOLTS = np.where(np.arange(_SAMPLES) < _SAMPLES // 2, 12.0, 0.0)
# Each channel's unit and noise sd; the noise is about 3% of the channel's peak.
CHANNELS = {"current": ("A", 0.25), "speed": ("rpm", 60.0)}
# The parameters are in a data sheet's units; `_TO_SI` converts them.
UNITS = {
    "resistance": "ohm",
    "inductance": "mH",
    "torque_constant": "mN·m/A",
    "inertia": "g·cm²",
    "friction": "µN·m·s",
}
_TO_SI = np.array([1.0, 1e-3, 1e-3, 1e-7, 1e-6])
_RPM = 60 / (2 * np.pi)


def _exponential(matrix: Float[Array, "2 2"]) -> Float[Array, "2 2"]:
    """`exp(A) = eᵐ (cosh(s) I + sinh(s)/s (A − mI))`, where `A` has the eigenvalues `m ± s`."""
    m = jnp.trace(matrix) / 2
    centred = matrix - m * jnp.eye(2)
    s = jnp.sqrt((centred @ centred)[0, 0] + 0j)
    return jnp.exp(m) * (jnp.cosh(s).real * jnp.eye(2) + jnp.sinc(1j * s / np.pi).real * centred)


@jax.jit
def _record(x: Array, theta: Array) -> Array:
    resistance, inductance, constant, inertia, friction = theta * _TO_SI
    electrical = jnp.array([-resistance, -constant]) / inductance
    mechanical = jnp.array([constant, -friction]) / inertia
    decay = _exponential(_STEP * jnp.stack([electrical, mechanical]))
    steady = jnp.array([friction, constant]) / (resistance * friction + constant**2)

    def step(state: Array, volts: Array) -> tuple[Array, Array]:
        state = volts * steady + decay @ (state - volts * steady)
        return state, state

    current, speed = jax.lax.scan(step, jnp.zeros(2), jnp.asarray(_VOLTS))[1].T
    return jnp.concatenate([current, _RPM * speed])


def motor() -> Example:
    """A DC motor that gets 12 V for 100 ms, and is then braked for 100 ms by a short circuit.

    The current `i` and the speed `ω` follow `L di/dt = V − Ri − Kω` and `J dω/dt = Ki − bω`. The
    parameters are `R` in Ω, `L` in mH, `K` in mN·m/A, `J` in g·cm² and `b` in µN·m·s. There are no
    controls. The outputs are 50 currents in A and then 50 speeds in rpm, 4 ms apart.

    >>> example = jc.examples.motor()
    >>> example.code(np.zeros(0), np.array(example.truth)).shape
    (100,)
    """
    ranges = (0.5, 3), (2, 20), (25, 100), (200, 1200), (0, 600)
    prior = Prior(dict(zip(UNITS, ranges, strict=True)))
    noise_sd = np.repeat([sd for _, sd in CHANNELS.values()], _SAMPLES)
    return Example(_record, Box({}), prior, noise_sd, (1.2, 9.0, 50.0, 450.0, 220.0))
