"""Plots of designs, posteriors, surrogates and robust estimates. Each returns a figure."""

from jaxcalib.plot.designs import design, gain_curve, search
from jaxcalib.plot.posteriors import marginals, pairs, predictive, trace
from jaxcalib.plot.robustness import cost, family, gamma, minimizers, pareto
from jaxcalib.plot.surrogates import validation

__all__ = [
    "cost",
    "design",
    "family",
    "gain_curve",
    "gamma",
    "marginals",
    "minimizers",
    "pairs",
    "pareto",
    "predictive",
    "search",
    "trace",
    "validation",
]
