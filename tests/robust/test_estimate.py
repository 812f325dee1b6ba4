"""Robust estimates of costs that JAX can trace, against quadrature and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxcalib as jc
from tests.cases import KEY

R = jc.robust
BOX, UNIT = jc.Box({"k": (-1, 2)}), jc.Prior({"u": (0, 1)})


def bowl(offset):
    """`(k − u)² + offset`, whose least cost is `offset` everywhere."""
    return jax.tree_util.Partial(_bowl, jnp.float64(offset))


def _bowl(offset, theta, u):
    return (theta[0] - u[0]) ** 2 + offset


@pytest.fixture(scope="module")
def branin():
    return R.survey(KEY, *jc.examples.branin())


@pytest.mark.parametrize(
    ("objective", "value"),
    [
        (R.Mean(), 1.2330),
        (R.Variance(), 0.1042),
        (R.WorstCase(), 2.0305),
        (R.RelativeRegret(probability=0.9), 1.6462),
        (R.RelativeRegret(probability=0.95), 1.7711),
        (R.RelativeRegret(probability=1), 1.9486),
        (R.RelativeRegret(alpha=1.2), 0.6640),
        (R.RelativeRegret(alpha=1.5), 0.8190),
        (R.RelativeRegret(alpha=1.8), 0.9591),
    ],
    ids=str,
)
@pytest.mark.slow
def test_branin_meets_quadrature(branin, objective, value):
    found = branin.estimate(objective)
    assert abs(found.value - value) < 0.003
    assert found.interval[0] - 3e-4 < value < found.interval[1] + 3e-4


def test_the_modes_of_the_minimisers(branin):
    found = branin.estimate(R.MostProbable())
    assert 1.18 < found.theta[0] < 1.8
    assert_allclose(found.shares[:2], [0.608, 0.226], atol=0.01)
    assert abs(found.modes[1, 0] - 3.76) < 0.1


@pytest.mark.slow
def test_each_estimator_wins_by_its_own_objective(branin):
    figures = branin.compare().figures
    for name in figures["nominal fit"]:
        assert figures[name][name] <= min(row[name] for row in figures.values()) + 3e-4
    front = branin.pareto_front()
    assert (np.diff(front.mean) >= 0).all() and (np.diff(front.variance) <= 0).all()
    assert_allclose([front.mean[0], front.variance[-1]], [1.2330, 0.1042], atol=0.003)


@pytest.mark.slow
def test_two_parameters_and_two_environments():
    found = R.survey(KEY, *jc.examples.oscillator())
    assert abs(found.estimate(R.RelativeRegret(probability=0.9)).alpha - 1.915) < 0.01
    assert abs(found.estimate(R.RelativeRegret(alpha=1.5)).probability - 0.473) < 0.01


@pytest.mark.slow
def test_shallow_water():
    found = R.survey(KEY, *jc.examples.shallow_water())
    for probability, alpha in (0.9, 1.1710), (0.95, 1.1793), (1, 1.1824):
        assert abs(found.estimate(R.RelativeRegret(probability=probability)).alpha - alpha) < 0.003
    assert abs(found.estimate(R.Mean()).theta[0] - 0.1618) < 0.003


@given(offset=st.floats(1e-3, 1e3), probability=st.floats(0.2, 0.99))
@pytest.mark.slow
def test_a_bowl_has_a_closed_form(offset, probability):
    found = R.estimate(KEY, bowl(offset), BOX, UNIT, R.RelativeRegret(probability=probability))
    assert (found.alpha - 1) * offset == pytest.approx(probability**2 / 4, rel=0.01)


def test_a_ratio_is_never_taken_silently():
    relative = R.RelativeRegret(probability=0.9)
    for offset, cause in (0, "twin experiment"), (-1, "positive cost"):
        with pytest.raises(ValueError, match=cause):
            R.estimate(KEY, bowl(offset), BOX, UNIT, relative)
        additive = R.estimate(KEY, bowl(offset), BOX, UNIT, R.AdditiveRegret(probability=0.9))
        assert abs(additive.beta - 0.45**2) < 1e-3


def test_under_jit_and_grad():
    @jax.jit
    @jax.value_and_grad
    def alpha(offset):
        return R.estimate(KEY, bowl(offset), BOX, UNIT, R.RelativeRegret(probability=0.8)).alpha

    assert_allclose(alpha(0.5), [1 + 0.16 / 0.5, -0.16 / 0.25], rtol=0.003)
    assert np.isnan(alpha(0.0)[0]) and np.isnan(alpha(-1.0)[0])


def test_unbounded_and_recorded_environments():
    normal, objective = jc.Prior({"u": dist.Normal(0.5, 0.2)}), R.AdditiveRegret(probability=0.9)
    found = R.estimate(KEY, bowl(1), BOX, normal, objective)
    assert found.beta == pytest.approx((0.2 * norm.ppf(0.95)) ** 2, rel=0.01)
    with pytest.raises(ValueError, match="bounded"):
        R.estimate(KEY, bowl(1), BOX, normal, R.WorstCase())
    record = {"u": np.array([0.0, 0.1, 0.2, 1.0])}
    assert_allclose(R.estimate(KEY, bowl(1), BOX, record, R.WorstCase()).value, 1.25, rtol=1e-3)


def test_a_misfit_skips_what_was_not_measured():
    cost = R.misfit(lambda theta, u: theta * u, [1.0, np.nan, 4.0], sd=[1.0, 1.0, 0.5])
    assert cost(np.array([3.0, 3.0, 3.0]), np.ones(3)) == 0.5 * (4 + 4)
