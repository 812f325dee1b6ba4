"""Each likelihood's density, quantiles and refusals, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from jaxcalib.gaussian import LowRank
from jaxcalib.problem.series import Markov, link

L = jc.likelihoods
PRIOR = jc.Prior({"a": (0.5, 1.5)})
X = np.random.default_rng(0).uniform(0, 4, 12)
MEAN = 20 * np.exp(-0.9 * X)
LAWS = {
    "relative": (L.Normal(0.3, 0.1), stats.norm(MEAN, np.hypot(0.3, 0.1 * MEAN))),
    "log-normal": (L.LogNormal(0.3), stats.lognorm(0.3, scale=MEAN)),
    "student": (L.StudentT(0.5, 3), stats.t(3, MEAN, 0.5)),
    "poisson": (L.Poisson(), stats.poisson(MEAN)),
    "negative binomial": (L.NegativeBinomial(2), stats.nbinom(2, 2 / (2 + MEAN))),
    "binomial": (L.Binomial(40), stats.binom(40, MEAN / 40)),
    "function": (lambda x, mean, theta: dist.Gamma(5.0, 5 / mean), stats.gamma(5, scale=MEAN / 5)),
}


def decay(x, theta):
    return 20 * theta[0] * jnp.exp(-0.9 * x[0])


def problem_of(name):
    model = (lambda x, theta: decay(x, theta) / 40) if name == "binomial" else decay
    return jc.Problem(model, PRIOR, likelihood=LAWS[name][0])


@jax.jit
def both_ways(problem, data):
    """The log likelihood, directly and by the working Gaussian; and its slope."""
    direct, slope = jax.value_and_grad(lambda v: problem.log_likelihood(data, v))(jnp.ones(1))
    return direct, data.log_likelihood(problem.observed(data, jnp.ones(1))), slope[0]


@pytest.mark.parametrize("name", LAWS)
def test_the_density_with_gaps_and_detection_limits_is_scipys(name):
    law, problem = LAWS[name][1], problem_of(name)
    y, counts = law.rvs(random_state=1).astype(float), hasattr(law.dist, "pmf")
    below, above = y < 2, y > 12
    terms = np.select(
        [below, above],
        [law.logcdf(2 - counts), law.logsf(12)],
        (law.logpmf if counts else law.logpdf)(y),
    )
    gap = np.flatnonzero(~below & ~above)[0]
    y = np.where(np.arange(len(y)) == gap, np.nan, np.clip(y, 2, 12))
    data = problem.check(jc.Observations(X, y, below=below, above=above))
    direct, working, slope = both_ways(problem, data)
    assert below.any() and above.any() and np.isfinite(slope)
    assert_allclose([direct, working], np.delete(terms, gap).sum(), atol=1e-6)


@pytest.mark.parametrize("name", LAWS)
def test_quantiles_are_scipys(name):
    @jax.jit
    def quantiles(problem, normal):
        family = problem.measurements(X[:, None], jnp.ones(1)).distributions.families[0]
        return family.quantile(normal)

    law, normal = LAWS[name][1], np.linspace(-2.7, 2.7, len(X))
    assert_allclose(quantiles(problem_of(name), normal), law.ppf(stats.norm.cdf(normal)), rtol=5e-3)


def test_each_output_has_its_own_likelihood_by_name(tmp_path):
    def model(x, theta):
        return {"level": 3 + theta[0] * x[0], "cells": decay(x, theta)}

    drift = L.Autocorrelated(dist.LogUniform(0.1, 1), 0.5, log=True)
    problem = jc.Problem(model, PRIOR, likelihood={"level": drift, "cells": L.Poisson()})
    rng = np.random.default_rng(2)
    y = pd.DataFrame({"cells": rng.poisson(MEAN), "level": (3 + X) * rng.lognormal(0, 0.2, 12)})
    below = pd.DataFrame({"level": np.zeros(12, bool), "cells": y.cells < 3})
    covariance = 0.09 * np.exp(-np.abs(X[:, None] - X) / 0.5)
    expected = stats.multivariate_normal.logpdf(np.log(y.level), np.log(3 + X), covariance)
    cells = np.where(
        below.cells, stats.poisson.logcdf(2, MEAN), stats.poisson.logpmf(y.cells, MEAN)
    )
    expected += cells.sum() - np.log(y.level).sum() - np.log(0.3 * np.log(10))
    data = jc.Observations(X, y.assign(cells=np.maximum(y.cells, 3)), below=below)
    jc.save(tmp_path / "both", [problem, data])
    for each in (problem, data), jc.load(tmp_path / "both", model=model):
        assert each[0].names == ("a", "noise_sd[0]")
        assert_allclose(jc.log_posterior(*each, [1.0, 0.3]), expected)


def test_a_joint_distribution_and_trials_by_row():
    covariance, y = np.array([[1, 0.6], [0.6, 2]]), np.column_stack([MEAN + 1, 2 * MEAN - 1])
    problem = jc.Problem(
        lambda x, theta: decay(x, theta) * jnp.array([1, 2]),
        PRIOR,
        likelihood=lambda x, mean, theta: dist.MultivariateNormal(mean, covariance),
    )
    expected = 12 * stats.multivariate_normal.logpdf([1, -1], cov=covariance)
    assert_allclose(both_ways(problem, problem.check(jc.Observations(X, y)))[:2], expected)
    trials = np.arange(5, 17)
    problem = jc.Problem(lambda x, theta: theta[0] / 3, PRIOR, likelihood=L.Binomial(trials))
    found = jc.log_posterior(problem, jc.Observations(X, trials - 4), [1.0])
    assert_allclose(found, stats.binom.logpmf(trials - 4, trials, 1 / 3).sum())
    assert_allclose(problem.noise_sd(X[:2, None], np.full(2, 0.5), np.ones(1)), np.sqrt(10) / 2)
    with pytest.raises(ValueError, match="12 trials"):
        problem.check(jc.Observations(X[:6], trials[:6]))


@jax.jit
def chain_algebra(scale, links, y):
    chain = Markov.of(jnp.zeros(len(y)), scale, links, jnp.full(len(y), 0.7), separate=False)
    head, rest = chain.split(y[:6])
    return (
        chain.covariance,
        chain.precisions,
        chain.log_prob(y),
        head.log_prob(y[:6]),
        rest.log_prob(y[6:]),
    )


@given(st.integers(0, 10**6))
def test_a_chain_is_the_dense_exponential_covariance(seed):
    rng = np.random.default_rng(seed)
    well, t, used = rng.integers(2, size=9), rng.uniform(0, 3, 9), rng.random(9) < 0.8
    scale, y = rng.uniform(0.5, 2, 9), rng.normal(size=9)
    together = (well[:, None] == well) & np.outer(used, used) | np.eye(9, dtype=bool)
    dense = together * np.outer(scale, scale) * np.exp(-np.abs(t[:, None] - t) / 0.7)
    links = jax.tree.map(np.ravel, link(np.column_stack([well, t]), 1, used[:, None]))
    covariance, precisions, whole, head, rest = chain_algebra(scale, links, y)
    assert_allclose(covariance, dense, atol=1e-10)
    assert_allclose(precisions, np.diag(np.linalg.inv(dense)), rtol=1e-6)
    assert_allclose([whole, head + rest], stats.multivariate_normal.logpdf(y, cov=dense), rtol=1e-6)
    assert_allclose(head, stats.multivariate_normal.logpdf(y[:6], cov=dense[:6, :6]), rtol=1e-6)


def test_a_long_chain_takes_a_surrogates_error_at_low_rank():
    rng, t = np.random.default_rng(0), np.arange(200.0)
    links = jax.tree.map(np.ravel, link(t[:, None], 0, np.ones((200, 1), bool)))
    factor, y = rng.normal(size=(200, 3)), rng.normal(size=200)

    @jax.jit
    def log_prob(y):
        chain = Markov.of(0 * y, 1 + 0 * y, links, 5 + 0 * y, separate=False)
        return chain.with_error(LowRank.of(0 * y, 0 * y, factor)).log_prob(y)

    dense = np.exp(-np.abs(t[:, None] - t) / 5) + factor @ factor.T
    assert_allclose(log_prob(y), stats.multivariate_normal.logpdf(y, cov=dense))


def test_series_along_the_outputs_are_independent_between_rows():
    y = np.random.default_rng(0).normal(size=(2, 12))
    y[0, 4] = np.nan
    drift = L.Autocorrelated(0.5, 2.0, X)
    problem = jc.Problem(lambda x, theta: 0 * theta[0] * X, PRIOR, likelihood=drift)
    dense = 0.25 * np.exp(-np.abs(X[:, None] - X) / 2)
    rows = [(row[seen], dense[seen][:, seen]) for row in y for seen in [~np.isnan(row)]]
    expected = sum(stats.multivariate_normal.logpdf(row, cov=cov) for row, cov in rows)
    assert_allclose(jc.log_posterior(problem, jc.Observations([1, 2], y), [1.0]), expected)


@pytest.mark.parametrize(
    ("likelihood", "x", "options", "message"),
    [
        (L.Poisson(), [0, 1], {"y": [1, 2.5]}, "whole numbers.*2.5 in y\\[1\\]"),
        (L.Poisson(), [0, 1], {"y": [1, 2], "sd": 0.1}, "own sds"),
        (L.LogNormal(0.1), [0, 1], {"y": [0, 2]}, "positive.*below="),
        (L.Binomial(3), [0, 1], {"y": [1, 4]}, "at most the trials"),
        (L.StudentT(1, 4), [0, 1], {"y": [1, 2], "cov": np.eye(2)}, "cov="),
        (L.Autocorrelated(1, 1), [1, 1], {"y": [1, 2]}, "same place"),
        (L.Autocorrelated(1, 1), [[0, 1], [1, 2]], {"y": [1, 2]}, "along="),
        (L.Autocorrelated(1, 1), [0, 1], {"y": [1, 2], "below": [True, False]}, "limits"),
        (L.Normal(1), [0, 1], {"y": [np.nan, 2], "below": [True, False]}, "hold the detection"),
        (L.Normal(1), [0, 1], {"y": [1, 2], "below": [0.01, 0]}, "True or False"),
        ([L.Poisson(), L.Normal(1)], [0, 1], {"y": [1, 2]}, "2 entries"),
        (L.Poisson, [0, 1], {"y": [1, 2]}, "Poisson\\(\\)"),
        (lambda x, mean, theta: 0.1, [0, 1], {"y": [1, 2]}, "use noise_sd="),
    ],
)
def test_what_a_likelihood_cannot_mean_is_refused(likelihood, x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        problem = jc.Problem(decay, PRIOR, likelihood=likelihood)
        jc.log_posterior(problem, jc.Observations(x, **options), [1.0])


def test_errors_are_stated_once_and_a_discrepancy_needs_normal_ones():
    with pytest.raises(ValueError, match="not both"):
        jc.Problem(decay, PRIOR, 0.1, likelihood=L.Poisson())
    with pytest.raises(ValueError, match="discrepancy needs"):
        jc.Problem(decay, PRIOR, likelihood=L.Poisson(), discrepancy=jc.Discrepancy())


def test_a_discrepancy_under_log_normal_errors_is_a_factor():
    y, bias = LAWS["log-normal"][1].rvs(random_state=0), jc.Discrepancy(sd=0.2, length=0.3)
    problem = jc.Problem(decay, PRIOR, likelihood=L.LogNormal(0.3), discrepancy=bias)
    r = np.sqrt(5) * np.abs(X[:, None] - X) / (0.3 * np.ptp(X))
    dense = 0.04 * (1 + r + r**2 / 3) * np.exp(-r) + 0.09 * np.eye(12)
    expected = stats.multivariate_normal.logpdf(np.log(y), np.log(MEAN), dense) - np.log(y).sum()
    assert_allclose(jc.log_posterior(problem, jc.Observations(X, y), [1.0]), expected)
