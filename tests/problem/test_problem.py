import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from tests.cases import FIVE, at, kriging, line

PRIOR = jc.Prior({"a": (0, 2), "b": (0, 2)})
Y, VALUES = np.array([0.9, 1.1, np.nan, 1.6, 1.4]), np.array([0.8, 0.7])
MEAN, SEEN, LOG_PRIOR = 0.8 + 0.7 * FIVE, ~np.isnan(Y), -np.log(4)


@pytest.mark.parametrize(
    ("noise_sd", "own", "expected"),
    [
        (0.3, None, 0.3),
        (lambda x, mean, theta: 0.1 * mean + x[0] * theta[1], None, 0.1 * MEAN + 0.7 * FIVE),
        (None, FIVE, FIVE),
        (0.3, [0.1, np.nan, 0.1, 0.2, np.nan], np.array([0.1, 0.3, 0.1, 0.2, 0.3])),
    ],
)
def test_log_posterior_under_each_kind_of_noise(noise_sd, own, expected):
    found = jc.log_posterior(
        jc.Problem(line, PRIOR, noise_sd), jc.Observations(FIVE, Y, sd=own), VALUES
    )
    assert_allclose(found, LOG_PRIOR + stats.norm(MEAN, expected).logpdf(Y)[SEEN].sum())


def test_a_full_covariance_with_a_gap():
    cov = 0.1 * np.exp(-np.abs(FIVE[:, None] - FIVE))
    found = jc.log_posterior(jc.Problem(line, PRIOR), jc.Observations(FIVE, Y, cov=cov), VALUES)
    expected = stats.multivariate_normal(MEAN[SEEN], cov[np.ix_(SEEN, SEEN)]).logpdf(Y[SEEN])
    assert_allclose(found, LOG_PRIOR + expected)


def test_vector_outputs_with_an_unknown_noise_and_a_fixed_parameter():
    prior = jc.Prior({"a": (0, 2), "g": 3.0, "b": (0, 2)})
    model = jc.Model(lambda x, theta: x * theta[None, :2] + theta[2], batched=True)
    problem = jc.Problem(model, prior, [0.3, dist.HalfNormal(2)])
    y = np.column_stack([Y, 3 * FIVE])
    assert problem.names == ("a", "b", "noise_sd[1]")
    likelihood = stats.norm(FIVE[:, None] * [0.8, 3] + 0.7, [0.3, 0.5]).logpdf(y)
    expected = LOG_PRIOR + stats.halfnorm(scale=2).logpdf(0.5) + np.nansum(likelihood)
    assert_allclose(jc.log_posterior(problem, jc.Observations(FIVE, y), [0.8, 0.7, 0.5]), expected)


def test_surrogate_likelihood_includes_its_covariance_and_the_plug_in_does_not(wave):
    mean, covariance = kriging(wave.surrogate, at(wave.data.x, [11.0]))
    for model, extra in (wave.surrogate, covariance), (wave.surrogate.mean_only(), 0):
        expected = stats.multivariate_normal(mean, extra + 0.09 * np.eye(9)).logpdf(wave.data.y)
        found = jc.log_posterior(jc.Problem(model, wave.prior, 0.3), wave.data, [11.0])
        assert_allclose(found, expected - np.log(10), rtol=1e-7)


def test_outside_the_prior_or_the_model_is_minus_infinity_under_jit():
    prior = jc.Prior({"a": dist.Uniform(-1, 1), "b": dist.Gamma(2, 1)})
    problem = jc.Problem(lambda x, theta: jnp.sqrt(theta[0]) + theta[1] * x[0], prior, 0.3)
    points = np.array([[0.5, 1], [2, 1], [0.5, -1], [-0.5, 1]])
    each = jax.jit(jax.vmap(jc.log_posterior, (None, None, 0)))
    found = each(problem, jc.Observations(FIVE, Y), points)
    assert np.isfinite(found[0]) and (found[1:] == -np.inf).all()


def test_a_field_point_on_a_run_and_twice_has_finite_gradients(wave):
    runs = wave.surrogate.runs
    data = jc.Observations(runs.x[np.array([3, 3, 5])], [1.0, 1.1, 0.0])
    value, slope = jax.value_and_grad(jc.log_posterior, 2)(wave.problem, data, runs.theta[3])
    assert np.isfinite(value) and np.isfinite(slope).all()


def test_mistakes_are_named(wave):
    data = jc.Observations(FIVE, Y)
    with pytest.raises(ValueError, match="noise_sd"):
        jc.log_posterior(jc.Problem(line, PRIOR), data, VALUES)
    with pytest.raises(ValueError, match="positive"):
        jc.Problem(line, PRIOR, 0.0)
    with pytest.raises(ValueError, match="negative"):
        jc.Problem(line, PRIOR, dist.Normal(0, 1))
    with pytest.raises(ValueError, match=r"\(5,\).*\(5, 2\)"):
        jc.log_posterior(jc.Problem(lambda x, theta: theta, PRIOR, 1), data, VALUES)
    with pytest.raises(ValueError, match=r"\(3,\).*\(2,\)"):
        jc.log_posterior(jc.Problem(line, PRIOR, 1), data, [1, 2, 3])
    with pytest.raises(TypeError, match="black_box"):
        jc.log_posterior(jc.Problem(lambda x, theta: np.sin(theta[0]), PRIOR, 1), data, VALUES)
    with pytest.raises(ValueError, match=r"\('theta',\).*\('a', 'b'\)"):
        jc.Problem(wave.surrogate, PRIOR, 1)
    with pytest.warns(jc.CalibrationWarning, match="extrapolation"):
        jc.log_posterior(wave.problem, jc.Observations([1.5], [0.0]), [11.0])


@pytest.mark.parametrize("model", [lambda x, t: t[2] * x[0], lambda x, t: t[0] * x[1]])
def test_a_model_that_reads_past_its_inputs_is_refused(model):
    with pytest.raises(IndexError, match=r"1 value.* in x and 2 value.* in theta"):
        jc.log_posterior(jc.Problem(model, PRIOR, 1), jc.Observations(FIVE, Y), VALUES)
