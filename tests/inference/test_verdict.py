"""The verdict names the true cause, and `reliable` and the warning follow it."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.legendre import legvander
from scipy.optimize import least_squares
from scipy.signal import lfilter
from scipy.special import exp1, ndtr

import jaxcalib as jc
from jaxcalib.inference.diagnostics import Diagnostics
from jaxcalib.inference.patterns import strongest_pattern
from jaxcalib.inference.verdict import Cause, leading
from tests.cases import FIVE, KEY, line, outside_data

SQUARE = jc.Prior({"a": (0, 1), "b": (0, 1)})
TIMES = np.linspace(0, 1, 25)


def judged(problem, x, y, **options):
    """The leading cause and the verdict, once the warning is seen to agree with them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jc.CalibrationWarning)
        posterior = jc.sample_posterior(KEY, problem, jc.Observations(x, y), **options)
    cause = leading(posterior.findings)
    said = [str(own.message) for own in caught if own.category is jc.CalibrationWarning]
    assert posterior.reliable == (cause.tone != "bad") == (not said)
    assert all(finding.text in said[0] for finding in posterior.findings if finding.grave)
    return cause, " ".join(posterior.verdict)


def drifting(rng, correlation, *shape):
    """Errors of unit sd that follow an autoregression along the last axis."""
    shocks = rng.normal(size=shape)
    shocks[..., 1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], shocks)


@pytest.mark.parametrize(
    ("x", "y", "cause", "text"),
    [
        (FIVE, 0.3 + 0.5 * FIVE, Cause.NOTE, "converged"),
        (FIVE, 0.2 + np.abs(FIVE - 0.5) + 0.4 * FIVE, Cause.MISFIT, "cannot match the data"),
        (FIVE, 0.3 + 1.0 * FIVE, Cause.BOUND, "b is piled at the prior's bound 1; it may"),
        (FIVE, 0.3 + 1.15 * FIVE, Cause.PRIOR, "bound 1, and the data point beyond it"),
        (FIVE, 0.3 - 3 * FIVE, Cause.PRIOR, "b is piled at the prior's bound 0, and"),
        (np.ones(5), np.full(5, 2.1), Cause.PRIOR, "a is piled at the prior's bound 1, and"),
        (np.ones(5), np.full(5, 0.9), Cause.UNIDENTIFIED, "a and b are not identifiable apart"),
        (np.zeros(5), np.full(5, 0.5), Cause.UNIDENTIFIED, "b has no effect"),
        (FIVE / 50, np.full(5, 0.5), Cause.UNIDENTIFIED, "Not identifiable from these data: b"),
    ],
)
def test_the_verdict_names_what_is_wrong_and_only_that(x, y, cause, text):
    found, verdict = judged(jc.Problem(line, SQUARE, 0.05), x, y)
    assert found is cause and text in verdict
    assert ("cannot match" in verdict) == (cause is Cause.MISFIT)


@pytest.mark.slow
def test_data_far_in_the_tail_of_a_prior_without_bounds():
    prior = jc.Prior({"a": dist.Normal(0, 0.1), "b": dist.HalfNormal(1)})
    problem = jc.Problem(line, prior, 0.05)
    assert "a far above" in judged(problem, FIVE, 0.6 + 0.5 * FIVE)[1]
    assert "b far below" in judged(problem, FIVE, 0.1 - 0.3 * FIVE)[1]
    assert judged(problem, FIVE, 0.1 + 0 * FIVE)[0] is Cause.NOTE


@pytest.mark.slow
def test_each_trade_off_and_an_unused_parameter_are_named_apart():
    def model(x, t):
        return t[0] + t[1] + t[3] * t[4] * x[0]

    problem = jc.Problem(model, jc.Prior(dict.fromkeys("abcde", (0.5, 2))), 0.02)
    verdict = judged(problem, FIVE, 2.5 + FIVE)[1]
    assert "c has no effect" in verdict and "piled" not in verdict
    assert "a and b are not identifiable apart" in verdict and "d and e are not" in verdict


def test_correlation_is_found_although_an_unknown_noise_absorbs_it():
    problem, rng = jc.Problem(line, SQUARE, dist.LogUniform(1e-3, 1)), np.random.default_rng(2)
    y = 0.3 + 0.5 * TIMES + 0.05 * drifting(rng, 0.8, 25)
    shuffled = rng.permutation(25)
    cause, verdict = judged(problem, TIMES[shuffled], y[shuffled])
    assert cause is Cause.CORRELATED and "pattern along x" in verdict
    assert judged(problem, TIMES, 0.3 + 0.5 * TIMES + 0.05 * rng.normal(size=25))[0] is Cause.NOTE


@pytest.mark.slow
def test_a_falling_ball_without_drag_leaves_a_pattern():
    height, time = np.loadtxt(outside_data("wiffle_ball/ball.csv"), delimiter=",").T
    problem = jc.Problem(
        lambda x, g: jnp.sqrt(2 * x[0] / g[0]), jc.Prior({"g": (6, 15)}), dist.HalfNormal(1)
    )
    assert judged(problem, height, time)[0] is Cause.CORRELATED


def test_a_real_pumping_test_has_correlated_residuals():
    wells = {r: np.loadtxt(outside_data(f"oude_korendijk/piezometer_h{r}.txt")) for r in (30, 90)}
    r, t, head = np.vstack([np.insert(rows, 0, r, axis=1) for r, rows in wells.items()]).T

    def missed(logs):
        transmissivity, storativity = np.exp(logs)
        well = exp1(r**2 * storativity / (4 * transmissivity * t / 1440))
        return 788 / (4 * np.pi * transmissivity) * well - np.abs(head)

    fit, seen = least_squares(missed, np.log([400, 2e-4])), np.ones((len(t), 1), bool)
    found = strongest_pattern(
        np.column_stack([r, t]), seen, fit.fun / fit.fun.std(), fit.jac, ["r", "t"]
    )
    assert found.z > 4 and found.along == "t" and found.correlation > 0.9


def layouts(rng):
    """Points, the errors' place among the measurements, and the model's slopes at 50 of them."""
    t, shuffled = np.linspace(-1, 1, 50), rng.permutation(50)
    yield t[:, None], np.arange(50)[:, None], legvander(t, 3)
    yield t[shuffled, None], shuffled[:, None], legvander(t[shuffled], 3)
    yield t[shuffled, None], np.arange(50)[:, None], legvander(t[shuffled], 3)
    yield np.zeros((1, 0)), np.arange(50)[None], legvander(t, 3)


def test_false_alarms_are_rare_and_a_correlation_of_seven_tenths_is_found():
    rng, alarms = np.random.default_rng(0), {0.0: [], 0.7: []}
    for x, places, slopes in layouts(rng):
        for correlation, found in alarms.items():
            for errors in drifting(rng, correlation, 100, 50):
                white = errors[places.ravel()]
                found.append(strongest_pattern(x, places >= 0, white, slopes).significant)
    assert np.mean(alarms[0.0]) < 0.04 and np.mean(alarms[0.7]) > 0.95


def test_the_chance_of_a_pattern_is_that_of_simulated_noise():
    rng, t = np.random.default_rng(1), np.linspace(-1, 1, 14)
    slopes, white = legvander(t, 2), 2 * rng.normal(size=14) + np.sin(5 * t)
    errors = np.vstack([white, rng.normal(size=(100_000, 14))])
    errors -= errors @ slopes @ np.linalg.pinv(slopes)
    ratios = (errors[:, 1:] * errors[:, :-1]).sum(axis=1) / (errors**2).sum(axis=1)
    found = strongest_pattern(t[:, None], np.ones((14, 1), bool), white, slopes)
    assert 0.5 < ndtr(-found.z) / np.mean(ratios > ratios[0]) < 3


def test_one_drifting_series_is_found_among_others_and_across_gaps():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 120)
    white = np.column_stack([rng.normal(size=(120, 3)), drifting(rng, 0.8, 120)])
    seen = rng.random(white.shape) > 0.2
    assert strongest_pattern(t[:, None], seen, white.ravel()).z > 4
    in_turn = np.ravel([drifting(rng, 0.8, 60), drifting(rng, 0.8, 60)], order="F")
    assert strongest_pattern(np.zeros((1, 0)), np.ones((1, 120), bool), in_turn).z > 4


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 3), st.integers(0, 2**16))
def test_any_layout_gives_a_pattern_that_no_unit_or_fitted_part_changes(n, q, d, seed):
    rng = np.random.default_rng(seed)
    x, seen = rng.integers(0, 4, (n, d)) * 1.0, rng.random((n, q)) > 0.2
    white, slopes = 3 * drifting(rng, 0.8, n * q), rng.normal(size=(n * q, 2))
    found = strongest_pattern(x, seen, white, slopes)
    other = strongest_pattern(1024 * x, seen, white + slopes @ [5.0, -2.0], 1e3 * slopes)
    assert 0 <= found.correlation < 1 <= found.widening
    assert other.z == pytest.approx(found.z, abs=1e-6)


@pytest.mark.parametrize(
    "wrong", [{"rhat": [1.011]}, {"ess": [399]}, {"ess_tail": [399]}, {"divergent": 0.001}]
)
def test_the_published_thresholds_hold(wrong):
    good = Diagnostics(np.array([1.009]), np.array([401]), np.array([401]), 0.0, 4, 1000)
    assert good.converged
    assert not good._replace(**{key: np.array(value) for key, value in wrong.items()}).converged


def test_too_few_draws_are_named_as_the_cause():
    cause, verdict = judged(jc.Problem(line, SQUARE, 0.05), FIVE, 0.3 + 0.5 * FIVE, draws=50)
    assert cause is Cause.UNCONVERGED and "more draws=" in verdict


@pytest.mark.slow
def test_a_useless_surrogate_is_named_as_the_cause(wave):
    runs = wave.surrogate.runs
    noise = jc.Runs(runs.x, runs.theta, 5 * np.random.default_rng(0).normal(size=24))
    problem = jc.Problem(jc.fit_surrogate(KEY, noise, wave.domain, wave.prior), wave.prior, 0.3)
    cause, verdict = judged(problem, wave.data.x, wave.data.y + 20)
    assert cause is Cause.RUNS and "surrogate cannot predict" in verdict


@pytest.mark.parametrize("plug_in", [False, True])
@pytest.mark.slow
def test_a_poor_surrogate_of_a_perfect_model_takes_the_blame(wave, plug_in):
    problem = wave.problem.plug_in() if plug_in else wave.problem
    cause, verdict = judged(problem, wave.data.x, wave.data.y)
    assert cause is Cause.RUNS and "surrogate" in verdict
    assert "cannot match" not in verdict and "more measurements" not in verdict
