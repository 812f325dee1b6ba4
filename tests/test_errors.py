"""Imperfect models, many outputs and correlated errors, against dense formulas and known truths."""

import warnings
from itertools import product

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxcalib as jc
from tests.cases import FIVE, KEY, grid_moments, line, matern

UNIT, SQUARE = jc.Box({"x": (0, 1)}), jc.Prior({"a": (-5, 5), "b": (-5, 5)})


def series(times):
    return lambda x, theta: theta[0] * times + theta[1] * x[0]


@pytest.mark.parametrize(
    ("q", "along", "tolerance"), [(1, 0, 0), (3, 0, 0), (4, 1, 0), (40, 1, 0.02)]
)
def test_a_discrepancy_is_the_dense_formula_with_gaps(q, along, tolerance):
    times, rng = np.linspace(0, 1, q), np.random.default_rng(0)
    bias = jc.Discrepancy(0.3, 0.8, times if along else None)
    problem = jc.Problem(series(times), SQUARE, 0.2, domain=UNIT, discrepancy=bias)
    mean = (times + 2 * FIVE[:, None]).ravel()
    y = np.where(rng.random(5 * q) < 0.2, np.nan, mean + 0.2 * rng.normal(size=5 * q))
    across, within = (matern(own[:, None], own[:, None], 0.8) for own in (FIVE, times))
    covariance = 0.09 * np.kron(across, within if along else np.eye(q)) + 0.04 * np.eye(5 * q)
    seen = ~np.isnan(y)
    exact = multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(y[seen])
    found = jc.log_posterior(problem, jc.Observations(FIVE, y.reshape(5, q)), [1.0, 2.0])
    assert_allclose(found, exact - np.log(100), atol=tolerance + 1e-8)


@pytest.mark.slow
def test_a_biased_code_predicts_well_only_with_a_discrepancy():
    def reality(x):
        return 1 + 2 * x + 0.4 * np.sin(7 * x)

    rng, x, fresh = np.random.default_rng(0), np.linspace(0, 1, 30), np.linspace(0, 1, 200)
    errors, covered = [], []
    for _, bias in product(range(8), [None, jc.Discrepancy()]):
        data = jc.Observations(x, reality(x) + 0.05 * rng.normal(size=30))
        problem = jc.Problem(line, SQUARE, dist.LogUniform(1e-3, 1), domain=UNIT, discrepancy=bias)
        with warnings.catch_warnings(action="ignore", category=jc.CalibrationWarning):
            posterior = jc.sample_posterior(KEY, problem, data)
        assert bias is not None or not posterior.reliable
        found = posterior.predict(KEY, fresh, noise=True)
        later, (low, high) = reality(fresh) + 0.05 * rng.normal(size=200), found.band()
        errors.append(np.sqrt(np.mean((found.mean - reality(fresh)) ** 2)))
        covered.append((low < later) & (later < high))
    assert 0.9 <= np.mean(covered[1::2]) <= 0.99 and sum(errors[1::2]) < 0.2 * sum(errors[::2])
    alone = posterior.predict(KEY, fresh, discrepancy=False).mean
    assert_allclose(np.diff(alone, 2), 0, atol=1e-9)


def test_a_discrepancy_is_stored(tmp_path):
    bias = jc.Discrepancy(dist.HalfNormal(1), output_coordinates=FIVE)
    problem = jc.Problem(model := series(FIVE), SQUARE, 0.2, domain=UNIT, discrepancy=bias)
    jc.save(tmp_path / "problem", problem)
    loaded, data = jc.load(tmp_path / "problem", model=model), jc.Observations(FIVE, np.eye(5))
    values = np.full(len(problem.names), 0.7)
    assert loaded.names == problem.names
    assert jc.log_posterior(loaded, data, values) == jc.log_posterior(problem, data, values)


@pytest.mark.slow
def test_a_long_series_through_a_surrogate_gives_the_exact_posterior():
    times = np.linspace(0, 4, 500)
    prior, rng = jc.Prior({"start": (1, 3), "rate": (0.2, 2)}), np.random.default_rng(0)

    def code(x, theta):
        return theta[0] * np.exp(-theta[1] * times)

    y = np.where(rng.random(500) < 0.1, np.nan, code(None, [2, 0.7]) + 0.2 * rng.normal(size=500))
    result = jc.calibrate(KEY, code, jc.Box({}), prior, jc.Observations(None, y), 0.2, budget=40)
    grid = np.stack(np.meshgrid(np.linspace(1.7, 2.3, 80), np.linspace(0.55, 0.85, 80)), -1)
    grid = grid.reshape(-1, 2)
    log_mass = np.array([-0.5 * np.nansum((code(None, row) - y) ** 2) / 0.04 for row in grid])
    mean, sd = grid_moments(log_mass, grid)
    assert_allclose((result.posterior.pooled.mean(axis=0) - mean) / sd, 0, atol=0.15)
    assert_allclose(result.posterior.pooled.std(axis=0), sd, rtol=0.1)
