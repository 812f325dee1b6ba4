"""Runs as they really come."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc
from jaxcalib.gaussian import Factored
from tests.cases import FIVE, KEY

DOMAIN, PRIOR = jc.Box({"x": (0, 1)}), jc.Prior({"a": (5, 15)})
X, A = (np.asarray(part)[:, 0] for part in jc.plan_runs(KEY, DOMAIN, PRIOR, 24))


def smooth(x, a):
    return np.sin(3 * x) + 0.1 * a * x


def fit(x, a, y, **options):
    return jc.fit_surrogate(KEY, jc.Runs(x, a, y), DOMAIN, PRIOR, **options)


def error(surrogate):
    return np.abs(surrogate.predict(FIVE, [9.0]).mean - smooth(FIVE, 9.0)).max()


def test_an_equal_repeat_needs_no_nugget_and_an_unequal_one_gets_it():
    x, a = np.append(X, X[:4]), np.append(A, A[:4])
    equal, unequal = fit(x, a, smooth(x, a)), fit(x, a, smooth(x, a) + 0.1 * (np.arange(28) >= 24))
    assert error(equal) < 0.01 and equal.nugget_sd < 1e-3
    assert error(unequal) < 0.1 and 0.01 < unequal.nugget_sd < 0.1


def test_thirty_runs_within_a_billionth():
    x, a = np.append(X, 0.5 + 1e-9 * np.linspace(0, 1, 30)), np.append(A, np.full(30, 10.0))
    crowded, single = fit(x, a, smooth(x, a)), fit(x[:25], a[:25], smooth(x, a)[:25])
    assert error(crowded) < 0.01 and len(crowded.runs) == 54
    assert_allclose(crowded.predict(FIVE, [9.0]).sd, single.predict(FIVE, [9.0]).sd, rtol=0.1)


def test_a_rough_simulator_gets_a_nugget_that_counts_as_error():
    x, a = (np.asarray(part)[:, 0] for part in jc.plan_runs(KEY, DOMAIN, PRIOR, 250))
    surrogate = fit(x, a, smooth(x, a) + 0.05 * np.random.default_rng(0).normal(size=250))
    assert_allclose(surrogate.nugget_sd, 0.05, rtol=0.15)
    assert (surrogate.predict(FIVE, [9.0]).sd > surrogate.nugget_sd[0]).all()
    assert 0.92 <= surrogate.validate().coverage <= 0.98


@pytest.mark.parametrize("level", [0.0, 1.0, 2e11])
def test_a_constant_output_is_predicted(level):
    surrogate = fit(X, A, level * (1 + 2e-16 * (np.arange(24) % 2)))
    mean, variance = surrogate.predict(FIVE, [9.0])
    assert_allclose(mean, level, rtol=1e-12)
    assert (np.sqrt(variance) < 1e-9 * max(level, 1)).all() and surrogate.validate().q2 > 0.99


def test_units_do_not_matter(wave):
    runs, prior = wave.surrogate.runs, jc.Prior({"theta": (5e-13, 15e-13)})
    scaled = jc.Runs(2e11 * runs.x, 1e-13 * runs.theta, 1e6 * runs.y)
    found = jc.fit_surrogate(KEY, scaled, jc.Box({"x": (0, 2e11)}), prior).predict(
        2e11 * FIVE, [11e-13]
    )
    expected = wave.surrogate.predict(FIVE, [11.0])
    assert_allclose([found.mean / 1e6, found.variance / 1e12], expected, rtol=1e-4)


def test_failed_runs_are_left_out_with_a_warning():
    with pytest.warns(jc.CalibrationWarning, match="run 3"):
        surrogate = fit(X, A, np.where(np.arange(24) == 3, np.nan, smooth(X, A)))
    assert_allclose(surrogate.runs.y, np.delete(smooth(X, A), 3))
    assert error(surrogate) < 0.01


@pytest.mark.parametrize("outputs", [2, 40])
def test_vector_outputs(outputs):
    times = np.linspace(0, 1, outputs)

    def series(x, a):
        return np.exp(-np.outer(a, times) / 10) * (1 + x)[:, None]

    surrogate = fit(X, A, series(X, A))
    mean, variance = surrogate.predict(FIVE, [9.0])
    assert_allclose(mean, series(FIVE, np.full(5, 9.0)), atol=0.01)
    gaussian = jax.jit(type(surrogate).gaussian)(surrogate, FIVE[:, None], np.array([9.0]))
    assert isinstance(gaussian, Factored) == (outputs == 40)
    assert_allclose(gaussian.mean, mean.ravel(), atol=1e-7)
    assert_allclose(gaussian.variance, variance.ravel(), rtol=0.02, atol=1e-8)


def test_mistakes_are_named(wave):
    with pytest.raises(ValueError, match="at least 2"):
        fit(X[:1], A[:1], [1.0])
    with pytest.raises(ValueError, match=r"\(24, 2\).*\(rows, 1\)"):
        fit(np.column_stack([X, X]), A, X)
    with pytest.raises(ValueError, match="limit of 10,000"):
        fit(*np.ones((3, 10_001)))
    with pytest.raises(ValueError, match=r"\(5, 1\).*\(3, 1\)"):
        wave.surrogate.predict(FIVE, [7.0, 8.0, 9.0])
    with pytest.warns(jc.CalibrationWarning, match="extrapolation"):
        wave.surrogate.predict([2.0], [9.0])
