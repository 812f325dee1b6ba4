"""Pooled replicates against the dense normal density of every measurement."""

import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from jaxcalib.problem.replicates import pooled
from tests.cases import KEY

PRIOR, ROWS = jc.Prior({"a": (1, 3)}), 150
NOISES = {
    "known": ([0.1, 0.3], [], lambda mean: np.array([0.1, 0.3])),
    "unknown": (dist.Uniform(0, 1), [0.2], lambda mean: 0.2),
    "relative": (lambda x, mean, theta: 0.1 * mean, [], lambda mean: 0.1 * mean),
}


def line(x, theta):
    return (theta[0] * x[0] + 1) * np.array([1.0, 2.0])


def replicated(seed):
    """Three points with gaps and some own errors, and a fourth that is measured once."""
    rng = np.random.default_rng(seed)
    x = np.append(np.resize([0.9, 0.2, 0.5], ROWS - 1), 0.7)
    mean = np.outer(2 * x + 1, [1, 2])
    y = np.where(rng.random(mean.shape) < 0.1, np.nan, rng.normal(mean, 0.2))
    sd = np.where(rng.random(mean.shape) < 0.3, rng.uniform(0.1, 1, mean.shape), np.nan)
    y[-1], sd[-1] = mean[-1], np.nan
    return x, y, sd, mean


@pytest.mark.parametrize("kind", NOISES)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_pooling_keeps_the_likelihood(kind, seed):
    (noise, nuisance, usual), (x, y, sd, mean) = NOISES[kind], replicated(seed)
    problem = jc.Problem(line, PRIOR, noise)
    fewer = pooled(jc.Observations(x, y, sd=sd), problem.noise)
    right = np.nansum(stats.norm.logpdf(y, mean, np.where(np.isnan(sd), usual(mean), sd)))
    assert len(fewer) <= 10
    assert_allclose(jc.log_posterior(problem, fewer, [2.0, *nuisance]), right - np.log(2))


def test_pooling_keeps_the_likelihood_of_a_discrepancy_and_of_equal_replicates():
    x, y, _, _ = replicated(0)
    y[x == 0.2, 0] = 1.5
    problem = jc.Problem(line, PRIOR, dist.Uniform(0, 1), discrepancy=jc.Discrepancy())
    data, values = jc.Observations(x, y), [2.0, 0.2, 0.3, 0.5]
    both = (jc.log_posterior(problem, own, values) for own in (data, pooled(data, problem.noise)))
    assert_allclose(*both)


@pytest.mark.slow
def test_a_calibration_of_many_replicates_has_their_posterior_and_each_residual():
    rng, domain = np.random.default_rng(0), jc.Box({"x": (0, 1)})
    x, (at, a) = np.resize([0.9, 0.2, 0.5], 3000), rng.uniform([0, 1], [1, 3], (20, 2)).T
    y = rng.normal(2 * x, 0.2)
    question = domain, PRIOR, jc.Observations(x, y), dist.Uniform(0, 1)
    result = jc.calibrate(KEY, None, *question, runs=jc.Runs(at, a, at * a))
    posterior, slope = result.posterior, x @ y / (x @ x)
    sd = (y - slope * x).std()
    widths = np.array([sd / np.sqrt(x @ x), sd / np.sqrt(2 * len(x))])
    assert_allclose((posterior.pooled.mean(axis=0) - [slope, sd]) / widths, 0, atol=0.15)
    assert_allclose(posterior.pooled.std(axis=0), widths, rtol=0.1)
    assert_allclose(posterior.examination.residuals, (y - slope * x) / sd, atol=0.06)
    peak = stats.norm.logpdf(y, slope * x, sd).sum()
    assert_allclose(posterior.log_evidence, peak + np.log(np.pi * widths.prod()), atol=0.2)
    best = a[np.abs(a - slope).argmin()]
    assert result.best.theta == best
    assert_allclose(result.best.misfit, (((y - best * x) / sd) ** 2).sum() / 2, rtol=0.01)
