"""Calibrations with Jacobians, or of many parameters, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxcalib as jc
from jaxcalib.loop.jacobians import PairReader, differentiated
from jaxcalib.problem.black_box import OutputReader
from tests.cases import KEY
from tests.loop import test_following as decay

TIMES = decay.TIMES


def sloped(x, theta, factor=1.0):
    y = decay.series(x, theta)
    return y, np.column_stack([y / theta[0], -factor * TIMES * y])


def of_series(simulator, budget, **options):
    data = jc.Observations(None, decay.measured(TIMES, 0.05))
    return jc.calibrate(
        KEY, simulator, decay.NONE, decay.PRIOR, data, 0.05, budget=budget, **options
    )


def assert_exact(result, times=TIMES):
    y = decay.measured(times, 0.05)
    decay.assert_moments(result, decay.log_likelihoods(lambda t: decay.decay([times], t), y, 0.05))


def test_a_pair_is_read_in_the_order_of_the_measurements():
    read = PairReader(OutputReader(("u", "v")), ("a", "b"))
    rows = {"u": {"b": 4, "a": 3}, "v": [1, 2]}
    for jacobian in [[1, 2], [3, 4]], rows, {"b": [2, 4], "a": [1, 3]}:
        assert read(({"v": 0.5, "u": 0.7}, jacobian))[1].tolist() == [[3, 4], [1, 2]]
    assert read(np.nan)[1] is None
    with pytest.raises(ValueError, match="must return a tuple"):
        read(np.ones(2))
    with pytest.raises(ValueError, match=r"shape \(3, 2\), where \(2, 2\)"):
        read((np.ones(2), np.ones((3, 2))))


def test_auto_differentiates_named_outputs_and_refuses_numpy():
    fn = differentiated(lambda x, theta: {"v": theta.prod(), "u": x[0] * theta[1]}, (1, 2))
    y, jacobian = fn(np.array([5.0]), np.array([2.0, 3.0]))
    assert dict(zip(y, jacobian.tolist(), strict=True)) == {"v": [3, 2], "u": [0, 5]}
    with pytest.raises(TypeError, match="JAX can trace"):
        differentiated(lambda x, theta: np.exp(theta), (0, 2))


@pytest.mark.slow
def test_a_few_runs_give_the_posterior_and_are_saved_with_their_jacobians(tmp_path):
    jc.save(tmp_path / "result.npz", of_series(sloped, 8, jacobian=True))
    assert_exact(result := jc.load(tmp_path / "result.npz"))
    assert result.posterior.reliable
    assert_allclose(result.runs.jacobian[0], sloped(None, np.asarray(result.runs.theta[0]))[1])
    assert_exact(of_series(None, None, runs=result.runs))


@pytest.mark.slow
def test_controls_and_a_fixed_parameter_with_automatic_derivatives():
    prior = jc.Prior({"a": (1, 3), "fixed": 1.0, "b": (0.2, 2)})
    data = jc.Observations(decay.FOUR, decay.measured(decay.FOUR, 0.05))

    def model(x, theta):
        return theta[0] * theta[1] * jnp.exp(-theta[2] * x[0])

    result = jc.calibrate(KEY, model, decay.DOMAIN, prior, data, 0.05, budget=20, jacobian="auto")
    assert_exact(result, decay.FOUR)


@pytest.mark.slow
def test_a_wrong_jacobian_is_reported_and_not_used():
    with pytest.warns(jc.CalibrationWarning, match="column for b would fit if multiplied by -1"):
        result = of_series(lambda x, theta: sloped(x, theta, -1.0), 30, jacobian=True)
    assert not result.posterior.reliable
    assert_exact(result)


@pytest.mark.slow
def test_jacobians_that_are_never_finite_are_reported():
    with pytest.warns(jc.CalibrationWarning, match="only the values were used"):
        assert_exact(of_series(lambda x, theta: sloped(x, theta, np.nan), 30, jacobian=True))


@pytest.mark.slow
@pytest.mark.parametrize(("jacobian", "budget"), [(True, 20), (False, 120)])
def test_thirty_parameters_match_the_closed_form(jacobian, budget):
    rng = np.random.default_rng(0)
    matrix = np.geomspace(1, 0.01, 12)[:, None] * rng.normal(size=(12, 30))
    y = matrix @ rng.normal(size=30) + 0.1 * rng.normal(size=12)
    spaces = decay.NONE, jc.Prior({"k": dist.Normal(0, 1).expand([30])}), jc.Observations(None, y)

    def simulator(x, theta):
        return (matrix @ theta, matrix) if jacobian else matrix @ theta

    result = jc.calibrate(KEY, simulator, *spaces, 0.1, budget=budget, jacobian=jacobian)
    posterior, covariance = result.posterior, np.linalg.inv(matrix.T @ matrix / 0.01 + np.eye(30))
    sd, mean = np.sqrt(np.diag(covariance)), covariance @ matrix.T @ y / 0.01
    assert posterior.reliable
    assert_allclose((posterior.pooled.mean(axis=0) - mean) / sd, 0, atol=0.1)
    assert_allclose(posterior.pooled.std(axis=0), sd, rtol=0.08)
    evidence = multivariate_normal(cov=matrix @ matrix.T + 0.01 * np.eye(12)).logpdf(y)
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.15)
