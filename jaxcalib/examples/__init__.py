"""Built-in problems, for trying the library and for testing it."""

from jaxcalib.examples.costs import RobustExample, branin, oscillator, shallow_water
from jaxcalib.examples.dc_motor import motor
from jaxcalib.examples.problems import (
    Example,
    co2,
    oscillating,
    pharmacokinetics,
    quadratic,
    ripple,
)

__all__ = [
    "Example",
    "RobustExample",
    "branin",
    "co2",
    "motor",
    "oscillating",
    "oscillator",
    "pharmacokinetics",
    "quadratic",
    "ripple",
    "shallow_water",
]
