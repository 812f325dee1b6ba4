"""Questions that the runs cannot answer."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc
from tests.cases import FIVE, KEY

DOMAIN, PRIOR = jc.Box({"t": (0, 1)}), jc.Prior({"a": (1, 3), "b": (0.2, 2)})
T, THETA = map(np.asarray, jc.plan_runs(KEY, DOMAIN, PRIOR, 20))


def decay(t, theta):
    return theta[..., 0] * np.exp(-theta[..., 1] * t)


def runs_at(theta):
    return jc.Runs(T, theta, decay(T[:, 0], theta))


def near_two(wobble, **options):
    theta = np.column_stack([2 + wobble * (THETA[:, 0] - 2), THETA[:, 1]])
    return jc.fit_surrogate(KEY, runs_at(theta), DOMAIN, PRIOR, **options)


@pytest.mark.parametrize("trend", ["constant", "linear"])
def test_another_value_of_a_constant_input_gets_a_warning_and_a_wide_band(trend):
    surrogate, there = near_two(0.0, trend=trend), np.array([3.0, 0.7])
    assert_allclose(surrogate.predict(FIVE, [2.0, 0.7]).mean, 2 * np.exp(-0.7 * FIVE), atol=0.02)
    with pytest.warns(jc.CalibrationWarning, match="Every run has a = 2"):
        found = surrogate.predict(FIVE, there)
    assert (np.abs(found.mean - decay(FIVE, there)) < 3 * found.sd).all()


@pytest.mark.parametrize("wobble", [1e-6, 1e-4, 1e-2])
def test_a_nearly_constant_input_gets_an_honest_band_and_a_warning_of_its_prior(wobble):
    surrogate, there = near_two(wobble), np.array([3.0, 0.7])
    found = surrogate.predict(FIVE, there)
    assert (np.abs(found.mean - decay(FIVE, there)) < 3 * found.sd).all()
    with pytest.warns(jc.CalibrationWarning, match="runs have a from"):
        jc.Problem(surrogate, PRIOR, 0.05)


@pytest.mark.parametrize("wobble", [0.0, 1e-10, 1e-4])
def test_an_update_with_other_values_counts(wobble):
    found = near_two(wobble).update(runs_at(THETA)).predict(FIVE, [2.8, 0.7])
    assert_allclose(found.mean, 2.8 * np.exp(-0.7 * FIVE), atol=0.03)


def test_a_parameter_that_the_runs_never_varied_must_be_fixed():
    surrogate, data = near_two(0.0), jc.Observations(FIVE, 2 * np.exp(-0.7 * FIVE))
    with pytest.warns(jc.CalibrationWarning, match="runs have a from 2 to 2"):
        problem = jc.Problem(surrogate, PRIOR, 0.05)
    with pytest.raises(ValueError, match="Every run has a = 2"):
        jc.sample_posterior(KEY, problem, data)
    with pytest.raises(ValueError, match="Every run has a = 2"):
        jc.sobol_indices(KEY, surrogate)
    jc.Problem(surrogate, jc.Prior({"a": 2.0, "b": (0.2, 2)}), 0.05).check(data)


@pytest.mark.parametrize("wide", [(0, 20), (2.8, 5), dist.Normal(2, 10)])
def test_the_mean_alone_warns_of_a_prior_far_beyond_the_runs(wide):
    mean = near_two(1.0).mean_only()
    jc.Problem(mean, jc.Prior({"a": dist.Normal(2, 0.5), "b": (0.5, 0.6)}), 0.05)
    with pytest.warns(jc.CalibrationWarning, match="runs have a from .* extrapolation"):
        jc.Problem(mean, jc.Prior({"a": wide, "b": (0.2, 2)}), 0.05)
