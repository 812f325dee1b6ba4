"""The distribution of one measurement, given the model's output and the likelihood's numbers.

base         the contract, and what follows from a log density alone
quadrature   cells that cover a distribution, for its quantiles and expectations
continuous   normal, log-normal and Student errors
counts       Poisson, negative binomial and binomial
censored     any of these behind detection limits
custom       any NumPyro distribution
"""
