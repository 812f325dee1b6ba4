"""Posteriors, verdicts, predictions and exports under other errors than normal ones."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter

import jaxcalib as jc
from jaxcalib.inference.alternatives import better_likelihood, is_suspect
from jaxcalib.inference.pointwise import pointwise_log_likelihood
from jaxcalib.inference.residuals import to_quantile_residuals
from tests.cases import KEY

L = jc.likelihoods
DOMAIN, PRIOR = jc.Box({"t": (0, 6)}), jc.Prior({"a": (10, 60), "b": (0.3, 1.5)})
T = np.linspace(0, 6, 80)
MEAN = 30 * np.exp(-0.8 * T)


def decay(x, theta):
    return theta[0] * jnp.exp(-theta[1] * x[0])


def assert_near_quadrature(posterior, log_density, shift, spread):
    grid = np.stack(np.meshgrid(np.linspace(10, 60, 200), np.linspace(0.3, 1.5, 200)), -1).reshape(
        -1, 2
    )
    logs = log_density(grid[:, :1] * np.exp(-grid[:, 1:] * T)).sum(axis=1)
    weights = np.exp(logs - logs.max())
    mean = np.average(grid, 0, weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, 0, weights))
    assert (np.abs(posterior.pooled.mean(axis=0) - mean) < shift * sd).all()
    assert_allclose(posterior.pooled.std(axis=0), sd, rtol=spread)


def test_counts_from_the_posterior_to_arviz():
    y = np.random.default_rng(0).poisson(MEAN).astype(float)
    y[5] = np.nan
    problem = jc.Problem(decay, PRIOR, likelihood=L.Poisson())
    posterior = jc.sample_posterior(KEY, problem, jc.Observations(T, y))
    assert posterior.reliable and 0.8 < posterior.examination.misfit_size < 1.2
    assert_near_quadrature(
        posterior, lambda m: np.nan_to_num(stats.poisson.logpmf(y, m)), 0.1, 0.08
    )

    tree, (a, b) = jc.to_arviz(posterior), posterior.pooled[0]
    expected = np.delete(stats.poisson.logpmf(y, a * np.exp(-b * T)), 5)
    assert_allclose(tree.log_likelihood["y"][0, 0], expected, atol=1e-6)
    counts = tree.posterior_predictive["y"].values
    assert counts.min() == 0 and not (counts % 1).any() and 1 < az.loo(tree).p < 3
    assert_allclose(counts[..., 10].var(), counts[..., 10].mean(), rtol=0.15)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"rule": jc.rules.ParameterGain()}, marks=pytest.mark.slow)]
)
def test_calibrate_with_a_detection_limit(options):
    y = np.random.default_rng(1).lognormal(np.log(MEAN), 0.3)
    data = jc.Observations(T, np.maximum(y, 1), below=y < 1)
    result = jc.calibrate(
        KEY, decay, DOMAIN, PRIOR, data, likelihood=L.LogNormal(0.3), budget=60, **options
    )

    def log_density(mean):
        law = stats.lognorm(0.3, scale=mean)
        return np.where(y < 1, law.logcdf(1), law.logpdf(y))

    assert_near_quadrature(result.posterior, log_density, 0.3, 0.2)
    assert result.posterior.predict(KEY, T, noise=True).samples.min() > 0


def test_a_correlated_measurement_is_scored_given_the_others():
    t, y = T[:9], MEAN[:9] + np.random.default_rng(0).normal(size=9)
    problem = jc.Problem(decay, PRIOR, likelihood=L.Autocorrelated(1, 0.3))
    dense, errors = np.exp(-np.abs(t[:, None] - t) / 0.3), y - MEAN[:9]
    rests = [np.arange(9) != i for i in range(9)]
    expected = [
        stats.multivariate_normal.logpdf(errors, cov=dense)
        - stats.multivariate_normal.logpdf(errors[rest], cov=dense[rest][:, rest])
        for rest in rests
    ]
    found = pointwise_log_likelihood(problem, jc.Observations(t, y), np.array([[30, 0.8]]))
    assert_allclose(found[0], expected)


def test_residuals_of_rare_censored_counts_are_standard_normal():
    mean = np.geomspace(0.01, 10, 4000)
    y = np.random.default_rng(3).poisson(mean)
    data = jc.Observations(None, np.minimum(y, 6), above=y > 6)
    problem = jc.Problem(lambda x, theta: mean + 0 * theta[0], PRIOR, likelihood=L.Poisson())
    gaussian = problem.observed(data, jnp.ones(2))
    deviance = np.asarray(gaussian.whiten(data.flat - gaussian.mean))
    residuals = deviance + to_quantile_residuals(problem, data, mean, np.ones(2))
    assert stats.kstest(residuals, "norm").pvalue > 0.01 > stats.kstest(deviance, "norm").pvalue


def drift(rng):
    return lfilter([np.sqrt(1 - 0.85**2)], [1, -0.85], rng.normal(size=len(T)))


@pytest.mark.parametrize(
    ("name", "simulate"),
    [
        ("lognormal", lambda rng: rng.lognormal(np.log(MEAN), 0.5)),
        ("student", lambda rng: MEAN + rng.standard_t(1.5, len(T))),
        ("poisson", lambda rng: rng.poisson(MEAN)),
        ("negative_binomial", lambda rng: rng.negative_binomial(1, 1 / (1 + MEAN))),
        ("autocorrelated", lambda rng: MEAN + drift(rng)),
        ("autocorrelated_log", lambda rng: MEAN * np.exp(0.5 * drift(rng))),
        (None, lambda rng: rng.normal(MEAN)),
    ],
)
def test_the_likelihood_that_fits_is_named_as_code(name, simulate):
    y, problem = simulate(np.random.default_rng(1)), jc.Problem(decay, PRIOR, dist.HalfNormal(5))
    data, errors = jc.Observations(T, y), y - MEAN
    better = better_likelihood(
        problem, data, MEAN, stats.norm.logpdf(errors, 0, errors.std()).sum()
    )
    if name is None:
        assert better is None and not is_suspect(errors, MEAN)
        return
    assert better.names == (name,) and better.harmful
    jc.Problem(decay, PRIOR, likelihood=eval(better.code)).check(data)
