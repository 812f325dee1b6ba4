"""Which simulation to run next."""

from jaxcalib.acquisition import rules

__all__ = ["rules"]
