"""Plots of designs, posteriors and surrogates. Each returns a Matplotlib figure."""

from jaxcalib.plot.designs import design, gain_curve, search
from jaxcalib.plot.posteriors import pairs, predictive, trace
from jaxcalib.plot.surrogates import validation

__all__ = ["design", "gain_curve", "pairs", "predictive", "search", "trace", "validation"]
