"""Built-in problems, for trying the library and for testing it."""

from jaxcalib.examples.problems import Example, oscillating, pharmacokinetics, quadratic, ripple

__all__ = ["Example", "oscillating", "pharmacokinetics", "quadratic", "ripple"]
