"""Robust calibration from few runs of a cost."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import owens_t

import jaxcalib as jc
from jaxcalib.robust.rules import uncertainty_reduction
from tests.cases import KEY

R, EXAMPLE = jc.robust, jc.examples.branin()
SPACES, OBJECTIVE = EXAMPLE[1:], R.RelativeRegret(probability=0.9)


def fitted(cost, count=30):
    u, theta = map(np.asarray, jc.plan_runs(KEY, *SPACES[::-1], count))
    costs = [cost(*row) for row in zip(theta, u, strict=True)]
    return jc.fit_surrogate(KEY, jc.Runs(u, theta, costs), *SPACES[::-1])


@pytest.mark.slow
def test_forty_five_runs_give_alpha_despite_failures(tmp_path):
    calls = []

    def cost(theta, u):
        calls.append((*theta, *u))
        return np.nan if len(calls) in (7, 20) else float(EXAMPLE.cost(theta, u))

    result = R.calibrate(KEY, cost, *SPACES, OBJECTIVE, budget=47)
    low, high = result.estimate.interval
    assert abs(result.estimate.alpha - 1.6462) < 0.005 and low < 1.6462 < high < low + 0.05
    assert len(result.failures) == 2 and len(set(calls)) == 47
    checks = [run.theta for run in result.history if run.kind == "check"]
    assert len(checks) == 5 and result.estimate.reliable and "real runs" in repr(result)
    assert_allclose(np.ravel(checks), result.estimate.theta[0], atol=0.05)
    jc.save(tmp_path / "robust", result)
    assert repr(jc.load(tmp_path / "robust")) == repr(result)


def test_runs_that_fail_at_the_estimate_make_it_unreliable():
    calls = []

    def cost(theta, u):
        calls.append(theta)
        return np.nan if len(calls) > 42 else float(EXAMPLE.cost(theta, u))

    with pytest.warns(jc.CalibrationWarning, match="runs at these parameters failed"):
        assert not R.calibrate(KEY, cost, *SPACES, OBJECTIVE, budget=47).estimate.reliable


def test_a_surrogate_without_runs_at_its_estimate_says_so():
    with pytest.warns(jc.CalibrationWarning, match="some of them at these parameters"):
        assert not R.estimate(KEY, fitted(EXAMPLE.cost, 8), *SPACES, R.Mean()).reliable
    found = R.estimate(KEY, fitted(lambda theta, u: 1 + (theta[0] - u[0]) ** 2), *SPACES, R.Mean())
    assert found.reliable and "No real runs" in found.verdict


@pytest.mark.slow
def test_the_interval_holds_a_polynomials_true_worst_case():
    def cost(theta, u):
        x, y = theta[0] + u[0], theta[1] + u[1]
        own = np.polyval([2, -12.2, 21.2, -6.4, -4.7, 6.2, 0], x)
        own += np.polyval([1, -11, 43.3, -74.8, 56.9, -10, 0], y)
        return own + x * y * (0.4 * x + 0.4 * y - 0.1 * x * y - 4.1)

    box = jc.Box({"x": (-0.95, 3.2), "y": (-0.45, 4.4)})
    shifts = jc.Prior({"dx": (-0.5, 0.5), "dy": (-0.5, 0.5)})
    with pytest.warns(jc.CalibrationWarning, match="Make more runs"):
        found = R.calibrate(KEY, cost, box, shifts, R.WorstCase(), budget=80).estimate
    worst = cost(np.asarray(found.theta), np.meshgrid(*[np.linspace(-0.5, 0.5, 201)] * 2)).max()
    assert found.interval[0] - 1e-3 < worst < min(found.interval[1], 15)
    assert found.check.runs >= 3 and not found.reliable


@pytest.mark.parametrize("rule", sorted(set(R.rules.__all__) - {"Alternate", "Rule"}))
@pytest.mark.slow
def test_each_rule_finds_the_known_alpha_and_spreads_a_batch(rule):
    rule = getattr(R.rules, rule)()
    result = R.calibrate(KEY, EXAMPLE.cost, *SPACES, OBJECTIVE, budget=47, rule=rule)
    assert abs(result.estimate.alpha - 1.6462) < 0.02
    runs = np.hstack(R.propose_runs(KEY, result.surrogate, *SPACES, OBJECTIVE, 3, rule=rule))
    assert len(np.unique(runs, axis=0)) == 3 and ((runs >= 0) & (runs <= 5)).all()


def test_a_rule_of_the_other_family_is_refused(wave):
    with pytest.raises(TypeError, match="EIVAR chooses runs for a posterior"):
        R.calibrate(KEY, EXAMPLE.cost, *SPACES, OBJECTIVE, budget=47, rule=jc.rules.EIVAR())
    with pytest.raises(TypeError, match="PEI chooses runs for a robust estimate"):
        jc.propose_runs(KEY, wave.problem, wave.data, rule=R.rules.PEI())


def test_a_surrogate_that_dips_below_zero_is_named():
    surrogate = fitted(lambda theta, u: 1e-6 + np.sin(theta[0] - u[0]) ** 4)
    with pytest.raises(ValueError, match=r"surrogate predicts a least cost J\* ≤ 0"):
        R.estimate(KEY, surrogate, *SPACES, OBJECTIVE)


def test_runs_at_one_environment_say_nothing_of_the_others():
    theta = np.linspace(0, 5, 30)
    surrogate = jc.fit_surrogate(KEY, jc.Runs(np.full(30, 2), theta, 1 + theta), *SPACES[::-1])
    with pytest.raises(ValueError, match="Every run has u = 2"):
        R.estimate(KEY, surrogate, *SPACES, OBJECTIVE)


def test_the_look_ahead_is_owens_t():
    score, share = np.meshgrid(np.linspace(-3, 3, 7), [0.01, 0.5, 0.99])
    exact = 2 * owens_t(score, 1) - 2 * owens_t(score, np.sqrt((1 - share) / (1 + share)))
    assert_allclose(uncertainty_reduction(score, share), exact, atol=1e-5)
