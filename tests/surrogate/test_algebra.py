"""The surrogate against tinygp's own conditioning and against dense NumPy formulas."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tinygp
from numpy.testing import assert_allclose
from scipy import stats
from tinygp import kernels, transforms

import jaxcalib as jc
from tests.cases import FIVE, KEY, at, kriging, matern

POINTS = at(FIVE, [11.0])


def euclidean_matern(a, b, scales):
    r = np.sqrt(5) * np.linalg.norm((a[:, None] - b[None]) / scales, axis=2)
    return (1 + r + r**2 / 3) * np.exp(-r)


def own_terms(x, theta):
    return jnp.array([1.0, x[0] ** 2, 2 * x[0] ** 2])


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, {}),
        ({"trend": "linear"}, {"basis": lambda rows: np.column_stack([rows[:, 0] ** 0, rows])}),
        (
            {"trend": own_terms, "kernel": kernels.Matern52()},
            {"basis": lambda rows: rows[:, :1] ** [0, 2], "kernel": euclidean_matern},
        ),
    ],
    ids=["default", "linear trend", "a redundant basis, and a kernel that defaults to L1"],
)
def test_mean_and_covariance_match_dense_kriging(wave, options, reference):
    surrogate = jc.fit_surrogate(KEY, wave.surrogate.runs, wave.domain, wave.prior, **options)
    mean, covariance = kriging(surrogate, POINTS, **reference)
    gaussian, rows = (
        surrogate.gaussian(FIVE[:, None], jnp.array([11.0])),
        surrogate.predict(FIVE, [11.0]),
    )
    assert_allclose([gaussian.mean, rows.mean], [mean, mean], atol=1e-7)
    assert_allclose(gaussian.covariance, covariance, atol=1e-7)
    assert_allclose(rows.variance, np.diag(covariance), atol=1e-7)


def test_mean_covariance_and_likelihood_match_tinygp(wave):
    runs = wave.surrogate.runs
    surrogate = jc.fit_surrogate(KEY, runs, wave.domain, wave.prior, trend="none")
    y, scales = np.asarray(runs.y), np.concatenate(list(surrogate.length_scales.values())) * [1, 10]
    variance = float(surrogate.process.regression.variance[0]) * y.var()
    parts = (transforms.Subspace(j, kernels.Matern52(scale)) for j, scale in enumerate(scales))
    kernel, nugget = variance * next(parts) * next(parts), float(surrogate.nugget_sd[0]) ** 2
    gp = tinygp.GaussianProcess(
        kernel, jnp.column_stack([runs.x, runs.theta]), diag=nugget, mean=y.mean()
    )
    likelihood, conditioned = gp.condition(y, jnp.asarray(POINTS), diag=nugget)
    gaussian = surrogate.gaussian(FIVE[:, None], jnp.array([11.0]))
    assert_allclose(gaussian.mean, conditioned.mean, atol=1e-8)
    assert_allclose(gaussian.covariance, conditioned.covariance, atol=1e-8)
    assert_allclose(
        surrogate.process.regression.log_likelihood[0] - len(y) * np.log(y.std()), likelihood
    )


def test_the_fit_is_near_the_best_restricted_likelihood_on_a_grid(wave):
    runs = wave.surrogate.runs
    sites, y = np.column_stack([runs.x, runs.theta]), np.asarray(runs.y)
    contrasts = np.linalg.svd(np.ones((1, len(y))))[2][1:]

    def likelihood(scales):
        matrix = contrasts @ matern(sites, sites, np.multiply(scales, [1, 10])) @ contrasts.T
        variance = contrasts @ y @ np.linalg.solve(matrix, contrasts @ y) / len(matrix)
        return stats.multivariate_normal(cov=variance * matrix).logpdf(contrasts @ y)

    grid = np.geomspace(0.03, 1, 20)
    best = max(likelihood([a, b]) for a in grid for b in grid)
    assert likelihood(np.concatenate(list(wave.surrogate.length_scales.values()))) > best - 0.1


def test_leave_one_out_matches_leaving_each_run_out(wave):
    runs, found = wave.surrogate.runs, wave.surrogate.validate()
    sites = np.column_stack([runs.x, runs.theta])
    for index in 0, 7, 23:
        others = SimpleNamespace(
            **{
                name: getattr(wave.surrogate, name)
                for name in ("domain", "parameters", "length_scales", "process")
            },
            runs=runs[np.arange(24) != index],
        )
        assert_allclose(found.mean[index], kriging(others, sites[[index]])[0][0], atol=1e-7)
    assert_allclose(found.q2, 1 - np.mean((found.mean - runs.y) ** 2) / np.var(runs.y))
    # Standardised residuals of a fitted process have about unit variance.
    assert 0.5 < found.residuals.std() < 1.5


def test_an_update_conditions_on_the_new_runs_and_holds_the_length_scales(wave):
    updated = wave.surrogate.update(wave.example.runs(jax.random.key(1), 24))
    assert len(updated.runs) == 48 and updated.length_scales == wave.surrogate.length_scales
    assert_allclose(updated.predict(FIVE, [11.0]).mean, kriging(updated, POINTS)[0], atol=1e-6)


def test_expected_runs_lower_the_variance_and_keep_the_mean(wave):
    before = wave.surrogate.predict(FIVE, [11.0])
    after = wave.surrogate.kriging_believer(FIVE[:1, None], np.array([[11.0]])).predict(
        FIVE, [11.0]
    )
    covariance = kriging(wave.surrogate, POINTS)[1]
    assert_allclose(after.mean, before.mean, atol=1e-8)
    assert_allclose(
        after.variance, np.diag(covariance) - covariance[0] ** 2 / covariance[0, 0], atol=1e-7
    )
