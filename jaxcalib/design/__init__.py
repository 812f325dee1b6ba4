"""Where to measure: criteria for physical designs, their estimators, and searches."""

from jaxcalib.design import criteria

__all__ = ["criteria"]
