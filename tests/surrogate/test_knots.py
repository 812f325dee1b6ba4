"""Many field points."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from tinygp import kernels

import jaxcalib as jc
from jaxcalib.surrogate.knots import choose_knots, spread_knots
from tests.cases import KEY, at, kriging

DOMAIN, PRIOR, SD = jc.Box({"t": (0, 4)}), jc.Prior({"b": (0.2, 2)}), 0.02
T, B = map(np.asarray, jc.plan_runs(KEY, DOMAIN, PRIOR, 14))


def decay(t, b, outputs=1):
    return np.squeeze(np.exp(-b * t * np.linspace(1, 0.5, outputs)))


def study(times, outputs=1, **options):
    runs = jc.Runs(T, B, decay(T, B, outputs))
    clean = decay(times[:, None], 0.7, outputs)
    y = clean + SD * np.random.default_rng(0).normal(size=clean.shape)
    surrogate = jc.fit_surrogate(KEY, runs, DOMAIN, PRIOR, **options)
    return jc.Problem(surrogate, PRIOR, SD), jc.Observations(times, y)


@pytest.mark.parametrize(
    ("outputs", "kernel", "repeats"),
    [(1, None, 2), (1, kernels.Matern52(), 1), (2, None, 1), (8, None, 1)],
)
@pytest.mark.slow
def test_twice_the_chosen_knots_keep_the_likelihood(outputs, kernel, repeats):
    problem, data = study(np.repeat(np.linspace(0, 4, 150), repeats), outputs, kernel=kernel)
    knots, enough = choose_knots(problem.model, problem, data)
    finer = spread_knots(problem.model, data, 2 * len(knots) - 1)
    cheap = jc.Problem(replace(problem.model, knots=finer), PRIOR, SD)
    found, exact = (
        np.array([jc.log_posterior(own, data, [b]) for b in (0.66, 0.7, 0.74)])
        for own in (cheap, problem)
    )
    assert enough and len(knots) <= 33
    assert_allclose(found - found[1], exact - exact[1], atol=0.05, rtol=0.04)


def test_an_unknown_noise_needs_the_knots_that_its_true_value_does():
    problem, data = study(np.linspace(0, 4, 400))
    unknown = jc.Problem(problem.model, PRIOR, dist.HalfNormal(10))
    found, expected = (choose_knots(problem.model, own, data) for own in (unknown, problem))
    assert found[1] and len(found[0]) == len(expected[0])
    assert not choose_knots(problem.model, jc.Problem(problem.model, PRIOR, 1e-6), data)[1]


# Fourteen runs are too few on purpose, so that the surrogate's covariance matters.
@pytest.mark.filterwarnings("ignore:.*more simulator runs would help")
@pytest.mark.slow
def test_a_thousand_field_points_give_the_dense_posterior_and_a_run_near_it():
    problem, data = study(np.linspace(0, 4, 1000))
    posterior = jc.sample_posterior(KEY, problem, data)
    draws = np.asarray(posterior.pooled)[:, 0]
    grid = draws.mean() + draws.std() * np.linspace(-4, 4, 9)

    def log_likelihood(b):
        mean, covariance = kriging(problem.model, at(data.x, [b]))
        lower = np.linalg.cholesky(covariance + SD**2 * np.eye(1000))
        return stats.multivariate_normal(mean, stats.Covariance.from_cholesky(lower)).logpdf(data.y)

    weights = np.asarray(jax.nn.softmax(np.array([log_likelihood(b) for b in grid])))
    assert abs(weights @ grid - draws.mean()) < 0.1 * draws.std()
    assert_allclose(np.sqrt(weights @ (grid - weights @ grid) ** 2), draws.std(), rtol=0.07)
    assert posterior.problem.model is problem.model
    proposal = jc.propose_runs(KEY, problem, data)
    assert abs(proposal.theta.item() - 0.7) < 0.1 and 0.1 < proposal.gain[0] < proposal.left
