from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import jaxcalib as jc
from jaxcalib.design.problem import DesignProblem, SampleAverage, evaluate
from jaxcalib.design.samples import SampleSizes, independent_samples
from tests.cases import (
    FIVE,
    KEY,
    at,
    information,
    known_scores,
    kriging,
    line,
    linear,
    linear_case,
    separable_case,
)

C = jc.criteria
CASES = known_scores()


@pytest.mark.parametrize(
    "name",
    [
        name
        if name.startswith(("linear, p = 2", "Huan"))
        else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
def test_the_default_gain_is_right_at_any_noise(name):
    problem, x, gain, _ = CASES[name]
    assert_allclose(jc.score_design(KEY, problem, x).value, gain, atol=0.02)


@pytest.mark.parametrize("name", ["linear, p = 2, sd 1", "linear, p = 2, sd 0.01", "ridge"])
@pytest.mark.slow
def test_the_default_variance_is_right_at_any_noise(name):
    problem, x, _, variance = CASES[name]
    assert_allclose(jc.score_design(KEY, problem, x, C.SOV()).value, variance, rtol=0.025)


def test_the_stated_error_matches_the_real_one():
    problem, x, gain, _ = CASES["linear, p = 2, sd 0.01"]
    scores = [jc.score_design(jax.random.key(seed), problem, x) for seed in range(20)]
    ratios = np.array([(score.value - gain) / score.stderr for score in scores])
    assert 0.5 < np.sqrt(np.mean(ratios**2)) < 1.7
    assert np.median(scores[0].ess) > 50


def test_shared_nodes_alone_say_when_they_collapse():
    problem, x, gain, _ = CASES["linear, p = 2, sd 0.01"]
    with pytest.warns(jc.CalibrationWarning, match="default estimator"):
        score = jc.score_design(KEY, problem, x, estimator="shared", draws=512)
    assert score.value < gain - 2 and np.median(score.ess) < 2


def test_other_posterior_criteria_match_closed_forms():
    problem, x, covariance = linear_case(2, 2.0)
    first = covariance[0, 0]
    for criterion, expected in [
        (C.MAE(), np.mean(2 * np.sqrt(np.diag(covariance) / np.pi))),
        (
            C.PosteriorLoss(lambda theta, truth: (theta[0] - truth[0]) ** 4, parameters="t0"),
            12 * first**2,
        ),
        (C.PosteriorCovariance("logdet"), np.linalg.slogdet(covariance)[1]),
    ]:
        assert_allclose(jc.score_design(KEY, problem, x, criterion).value, expected, rtol=0.02)


def test_gain_about_one_of_two_correlated_parameters():
    _, x, _ = linear_case(2, 1.0)
    before = np.array([[1.0, 0.8], [0.8, 2.0]])
    after = np.linalg.inv(np.linalg.inv(before) + x.T @ x / 0.05**2)
    problem = jc.Problem(
        linear, jc.Prior({("a", "b"): dist.MultivariateNormal(jnp.zeros(2), before)}), 0.05
    )
    score = jc.score_design(KEY, problem, x, C.KL(parameters=["b"]))
    assert_allclose(score.value, 0.5 * np.log(before[1, 1] / after[1, 1]), atol=0.02)


def test_an_unknown_noise_is_integrated_out():
    problem = jc.Problem(linear, jc.Prior({"a": dist.Normal(0, 1)}), dist.LogUniform(0.1, 1))
    y, sd = np.linspace(-9, 9, 9001)[:, None], np.geomspace(0.1, 1, 801)[1::2]

    def entropy(variance):
        density = stats.norm(0, np.sqrt(variance)).pdf(y).mean(axis=1)
        return -(density * np.log(density)).sum() * 0.002

    assert_allclose(
        jc.score_design(KEY, problem, [1.0]).value, entropy(1 + sd**2) - entropy(sd**2), atol=0.015
    )


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.slow
def test_a_surrogate_against_quadrature(wave, sequential):
    """One new measurement; an earlier one beside it shares the surrogate's error."""
    theta, y = 5 + (np.arange(500) + 0.5) / 50, np.linspace(-25, 25, 2001)[:, None]
    means, covariances = map(
        np.array, zip(*(kriging(wave.surrogate, at([0.72, 0.8], [t])) for t in theta), strict=True)
    )
    old, link, new = covariances[:, 0, 0] + 0.09, covariances[:, 0, 1], covariances[:, 1, 1] + 0.09
    log_mass, mean = np.zeros(500), means[:, 1]
    if sequential:
        log_mass = stats.norm(means[:, 0], np.sqrt(old)).logpdf(2.0)
        mean, new = mean + link / old * (2.0 - means[:, 0]), new - link**2 / old
    log_likelihood = stats.norm(mean, np.sqrt(new)).logpdf(y)
    log_joint = log_likelihood + log_mass - logsumexp(log_mass)
    log_evidence = logsumexp(log_joint, axis=1, keepdims=True)
    joint, centres = np.exp(log_joint) * 0.025, np.exp(log_joint - log_evidence) @ theta
    given = jc.Observations([0.72], [2.0]) if sequential else None
    gain, variance = (
        jc.score_design(KEY, wave.problem, [0.8], c, given=given).value for c in (C.KL(), C.SOV())
    )
    assert_allclose(gain, (joint * (log_likelihood - log_evidence)).sum(), atol=0.02)
    assert_allclose(variance, (joint * (theta - centres[:, None]) ** 2).sum(), rtol=0.03)


@pytest.mark.slow
def test_an_informative_sequential_design():
    problem, x, first = linear_case(2, 0.3)
    given, later = jc.Observations(x, x @ [0.5, -1.0]), 100 * x[:3]
    second = np.linalg.inv(np.linalg.inv(first) + later.T @ later / 0.09)
    score = jc.score_design(KEY, problem, later, given=given)
    assert_allclose(score.value, information(second) - information(first), atol=0.03)


def test_the_gain_is_the_same_in_any_units():
    plain = jc.Problem(line, jc.Prior({"a": (1, 2), "b": (1, 3)}), 0.2)
    prior = jc.Prior({"a": (1e-13, 2e-13), "b": (1e11, 3e11)})
    scaled = jc.Problem(
        lambda x, theta: 1e6 * (1e13 * theta[0] + 1e-11 * theta[1] * x[0]), prior, 0.2e6
    )
    assert_allclose(
        *(jc.score_design(KEY, problem, FIVE).value for problem in (plain, scaled)), rtol=1e-9
    )


def test_a_model_that_is_nan_on_part_of_the_prior_is_named():
    problem = jc.Problem(lambda x, theta: jnp.sqrt(theta[0]) * x[0], jc.Prior({"a": (-1, 3)}), 0.3)
    with pytest.raises(ValueError, match=r"NaN.*25\.0% of the prior, such as a = -"):
        jc.score_design(KEY, problem, FIVE)


def test_common_draws_make_differences_precise():
    problem, x, covariance = linear_case(2, 1.0)
    comparison = jc.compare_designs(KEY, problem, {"wider": 1.01 * x, "plain": x})
    difference, error = comparison.difference("wider", "plain")
    expected = information(np.linalg.inv(np.eye(2) + 1.01**2 * x.T @ x)) - information(covariance)
    assert (
        comparison.best == "wider"
        and abs(difference - expected) < 4 * error < comparison["plain"].stderr
    )


@pytest.mark.slow
def test_freezing_an_accurate_surrogates_covariance_changes_little(wave):
    surrogate = wave.surrogate.update(wave.example.runs(KEY, 276))
    problem = jc.Problem(surrogate, wave.prior, 1.0)
    design_problem = DesignProblem.checked(problem, C.KL(), wave.example.measure(KEY, [0.2]))
    sizes, x = SampleSizes(128, 256, 2, 16, 3), np.array([[0.1], [0.7]])
    rng, given = np.random.default_rng(0), design_problem.given
    samples = next(independent_samples(rng, problem, given, sizes, 2))
    frozen, full = (
        evaluate(SampleAverage(design_problem, samples, replace(sizes, frozen=frozen)), x).value
        for frozen in (True, False)
    )
    assert abs(frozen - full) < 0.01


def test_the_error_is_the_replicates_scatter_and_the_allowance_covers_an_unseen_case():
    problem, x, gain = separable_case(3, 0.1)
    score = jc.score_design(KEY, problem, x)
    assert_allclose(score.stderr, stats.sem(score.replicates))
    assert score.bias > 0 and abs(score.value - gain) < 3 * score.total_error < 0.02
    assert "bias allowance" in repr(score)
