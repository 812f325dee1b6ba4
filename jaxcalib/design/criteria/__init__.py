"""What makes one design better than another. Adding a criterion means adding one class."""

from jaxcalib.design.criteria.base import Criterion
from jaxcalib.design.criteria.fisher import Fisher
from jaxcalib.design.criteria.geometric import CodeVariation, Maximin
from jaxcalib.design.criteria.posterior import KL, MAE, MSE, SOV, PosteriorCovariance, PosteriorLoss
from jaxcalib.design.estimators import CriterionValue as Estimate

__all__ = [
    "KL",
    "MAE",
    "MSE",
    "SOV",
    "CodeVariation",
    "Criterion",
    "Estimate",
    "Fisher",
    "Maximin",
    "PosteriorCovariance",
    "PosteriorLoss",
]
