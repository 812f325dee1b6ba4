"""Costs with an uncertain environment, for robust calibration."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.robust.least_squares import misfit
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior


class RobustExample(NamedTuple):
    """A JAX function `cost(theta, u)`, the parameters' ranges and the environment's prior.

    >>> cost, box, environment = jc.examples.branin()
    >>> box.names, environment.names
    (('theta',), ('u',))
    """

    cost: Callable[[Any, Any], Array]
    box: Box
    environment: Prior


@jax.jit
def _branin(theta: Array, u: Array) -> Array:
    a, b = 3 * theta[0] - 5, 3 * u[0]
    valley = (b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6) ** 2
    return (valley + (10 - 80 / np.pi) * jnp.cos(a) - 44.81) / 51.95 + 2


def branin() -> RobustExample:
    """Branin's function as Trappler scales it. Its best parameter jumps between three valleys.

    >>> jc.examples.branin().box
    Box(theta: 0 to 5)
    """
    return RobustExample(_branin, Box({"theta": (0, 5)}), Prior({"u": (0, 5)}))


_TIMES = np.arange(1, 13) / 4


@jax.jit
def _swing(theta: Array, u: Array) -> Array:
    return u[0] * jnp.exp(-theta[0] * _TIMES) * jnp.cos(theta[1] * _TIMES + u[1])


def oscillator() -> RobustExample:
    """Fit the damping and frequency of an oscillation whose amplitude and phase are uncertain.

    >>> jc.examples.oscillator().environment
    Prior(amplitude, phase)
    """
    y = np.exp(-0.4 * _TIMES) * np.cos(2 * _TIMES) + 0.15 * np.sin(5 * _TIMES)
    box = Box({"damping": (0.1, 0.9), "frequency": (1.4, 2.6)})
    return RobustExample(
        misfit(_swing, y), box, Prior({"amplitude": (0.7, 1.3), "phase": (-0.4, 0.4)})
    )


_CELLS, _DX, _DT, _STEPS, _GRAVITY = 200, 0.5, 0.03, 1666, 9.81
_X = (np.arange(_CELLS) + 0.5) * _DX
_BED = 0.1 * _X + 0.5 * np.cos(_X / 3) + 3 / (1 + np.exp(-3 * (_X - 50)))


def _inverse_cube_root(h: Array) -> Array:
    """By Newton's method: exact to rounding for depths of 2 to 40, and quicker than a power."""
    root = 0.27 + 1.2 / h
    for _ in range(5):
        root = root * (4 - h * root * root * root) * (1 / 3)
    return root


def _heights(friction: Float[Array, " cells"], period: Array) -> Float[Array, "steps 4"]:
    """The water height at four gauges after each step of the Lax-Friedrichs scheme."""
    slope = _GRAVITY * (_BED[2:] - _BED[:-2]) / (2 * _DX)

    def carried(amount: Array, flux: Array) -> Array:
        return (amount[2:] + amount[:-2]) / 2 - _DT / (2 * _DX) * (flux[2:] - flux[:-2])

    def step(state: tuple[Array, Array], tide: Array) -> tuple[tuple[Array, Array], Array]:
        h, q = state
        drag = friction * q * jnp.abs(q) * _inverse_cube_root(h) ** 7
        # Without the barriers, XLA computes each term again for every neighbour that uses it.
        flux, drag = jax.lax.optimization_barrier((q**2 / h + _GRAVITY * h**2 / 2, drag))
        flow = carried(q, flux) - _DT * (slope * h[1:-1] + drag[1:-1])
        flow, inner = jax.lax.optimization_barrier((flow, carried(h, q)))
        h = jnp.concatenate([tide[None], inner, inner[-1:]])
        return (h, jnp.pad(flow, 1)), h[49::50]

    tides = 20 + 5 * jnp.sin(2 * np.pi * np.arange(_STEPS) * _DT / period)
    return jax.lax.scan(step, (jnp.asarray(20 - _BED), jnp.zeros(_CELLS)), tides)[1]


@jax.jit
def _zoned(theta: Array, u: Array) -> Array:
    return _heights(theta[np.arange(_CELLS) * len(theta) // _CELLS], u[0])


@cache
def _gauges() -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(_zoned(0.2 * (1 + np.sin(2 * np.pi * _X / 100)), np.array([15.0])))


def shallow_water(zones: int = 1) -> RobustExample:
    """Bottom friction in a channel, under a tide whose period is uncertain (after Trappler).

    The measurements come from a friction that varies along the channel, and a period of 15 s. The
    model has one friction for each of `zones` equal stretches, counted from the sea.

    >>> round(float(jc.examples.shallow_water().cost(np.array([0.1]), np.array([15.0]))), 4)
    13.9235
    """
    names = ["friction"] if zones == 1 else [f"friction{i + 1}" for i in range(zones)]
    box = Box(dict.fromkeys(names, (0, 1)))
    return RobustExample(misfit(_zoned, _gauges()), box, Prior({"period": (14.7, 15.3)}))
