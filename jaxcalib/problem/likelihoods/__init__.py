"""How measurements scatter about the model's outputs. Users know this as `jc.likelihoods`.

Each of a likelihood's numbers is given as `noise_sd` is: known, a function `(x, mean, theta)`, or
a NumPyro distribution, which makes it unknown.
"""

from jaxcalib.problem.likelihoods.base import Likelihood
from jaxcalib.problem.likelihoods.continuous import Autocorrelated, LogNormal, Normal, StudentT
from jaxcalib.problem.likelihoods.counts import Binomial, NegativeBinomial, Poisson
from jaxcalib.problem.likelihoods.wrappers import Censored

__all__ = [
    "Autocorrelated",
    "Binomial",
    "Censored",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
]
