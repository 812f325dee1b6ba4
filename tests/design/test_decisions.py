"""Targets, choices of outputs and campaigns, against closed forms, quadrature and enumeration."""

from itertools import combinations

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import entr, ndtr

import jaxcalib as jc
from jaxcalib.design.outputs import best_outputs
from tests.cases import KEY, linear, normal_prior

C = jc.criteria
X, G = np.split(np.random.default_rng(0).normal(size=(8, 4)), [6])
PROBLEM, COVARIANCE = (
    jc.Problem(linear, normal_prior(4), 0.1),
    np.linalg.inv(np.eye(4) + 100 * X.T @ X),
)


def gain(rows):
    return (
        np.linalg.slogdet(rows @ rows.T)[1] - np.linalg.slogdet(rows @ COVARIANCE @ rows.T)[1]
    ) / 2


def test_fisher_of_a_target_is_c_and_i_optimality():
    for rows in G[:1], np.vstack([G, X]):
        criterion = C.Fisher("trace_inverse", over=np.zeros(4), target=rows)
        found = jc.score_design(KEY, PROBLEM, X, criterion).value
        assert found == pytest.approx(np.trace(rows @ COVARIANCE @ rows.T))
    with pytest.raises(ValueError, match="trace_inverse"):
        jc.score_design(KEY, PROBLEM, X, C.Fisher(target=X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (lambda theta: jnp.exp(G[0] @ theta), gain(G[:1])),
        (G, gain(G)),
        (np.vstack([G, G.sum(axis=0)]), gain(G)),
        (X, gain(np.eye(4))),
    ],
    ids=["skewed", "two", "redundant", "all"],
)
def test_the_gain_in_a_prediction_matches_the_closed_form(target, expected):
    assert jc.score_design(KEY, PROBLEM, X, C.KL(target=target)).value == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.slow
def test_its_variance_matches_too_and_the_posterior_predicts_it():
    expected = G @ COVARIANCE @ G.T
    found = jc.score_design(KEY, PROBLEM, X, C.SOV(target=lambda theta: G @ theta)).value
    assert found == pytest.approx(np.trace(expected), rel=0.03)
    posterior = jc.sample_posterior(KEY, PROBLEM, jc.Observations(X, X[:, 0]))
    for target in G, lambda theta: G @ theta:
        assert_allclose(posterior.predict(KEY, target=target).variance, np.diag(expected), rtol=0.1)


@pytest.mark.slow
def test_a_square_and_a_threshold_match_quadrature():
    problem, sd = jc.Problem(linear, normal_prior(2), 0.5), 0.5
    a, error = np.meshgrid(*[np.linspace(-7, 7, 701)] * 2)
    mass, y = np.exp(-(a**2 + error**2) / 2) * 0.02**2 / (2 * np.pi), a + sd * error
    # The square lacks only what the measurement says of the sign.
    square = np.log(1 + sd**-2) / 2 - np.log(2) + (mass * np.logaddexp(0, -2 * a * y / sd**2)).sum()
    before, after = ndtr(-0.8), ndtr((y / (1 + sd**2) - 0.8) * np.hypot(1, sd) / sd)
    above = entr(before) + entr(1 - before) - (mass * (entr(after) + entr(1 - after))).sum()
    for target, expected in (lambda t: t[0] ** 2, square), (lambda t: t[0] > 0.8, above):
        found = jc.score_design(KEY, problem, [[1.0, 0.0]], C.KL(target=target)).value
        assert found == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_a_search_for_a_slope_measures_at_the_ends_and_for_a_value_at_its_place():
    problem, domain = (
        jc.Problem(lambda x, t: t[0] + t[1] * x[0], normal_prior(2), 0.5),
        jc.Box({"x": (-1, 1)}),
    )
    assert_allclose(
        jc.optimize_design(KEY, problem, domain, 2, C.KL(target=lambda t: t[1])).x[:, 0], [-1, 1]
    )
    # One reading at `x` says most of the value at 0.3 where `(1 + 0.3x)² / (1.25 + x²)` peaks.
    found = jc.optimize_design(KEY, problem, domain, 1, C.KL(target=[0.3])).x
    assert float(found[0, 0]) == pytest.approx(0.375, abs=0.05)


@given(st.integers(0, 1000), st.booleans(), st.integers(1, 3))
def test_the_chosen_outputs_are_nearly_the_best_of_all_sets(seed, logarithmic, size):
    slopes, interest = np.split(np.random.default_rng(seed).normal(size=(9 + size, 3)), [9])

    def merit(rows):
        known = slopes[list(rows)]
        left = interest @ np.linalg.solve(np.eye(3) + known.T @ known, interest.T)
        return -np.linalg.slogdet(left)[1] if logarithmic else -np.trace(left)

    chosen = best_outputs(slopes[None], interest[None], 3, logarithmic)
    assert len(set(chosen)) == 3
    assert merit(chosen) - merit([]) > 0.85 * (
        max(map(merit, combinations(range(9), 3))) - merit([])
    )


@pytest.mark.slow
def test_outputs_are_chosen_among_points_with_their_own_noise(tmp_path):
    def model(x, theta):
        return {"u": x[0] * theta[0], "v": (3 - x[0]) * theta[1], "w": 9 * theta[1]}

    problem = jc.Problem(model, normal_prior(2), [1.0, 0.5, 90.0])
    jc.save(tmp_path / "chosen.npz", jc.choose_outputs(KEY, problem, 2, x=[0.0, 1.0, 2.0]))
    chosen = jc.load(tmp_path / "chosen.npz")
    assert (chosen.names, chosen.x.ravel().tolist()) == (("v", "u"), [0, 2])
    assert chosen.score.value == pytest.approx(np.log(37 * 5) / 2, abs=0.03)


LINE = jc.Problem(lambda x, t: t[0] + t[1] * x[0], normal_prior(2), 0.1), jc.Box({"x": (-1, 1)})


@pytest.mark.slow
def test_a_campaign_compiles_once_and_follows_the_exact_posterior():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(campaign, key):
        x = campaign.propose(key)
        return campaign.update(key, x, 0.5 - x[0])

    campaign = jc.Campaign.start(KEY, *LINE, steps=4)
    for key in jax.random.split(KEY, 4):
        campaign = step(campaign, key)
    rows = np.column_stack([np.ones(4), campaign.data.x])
    assert (np.abs(rows[:, 1]) > 0.8).all() and abs(rows[:, 1].sum()) < 0.4
    covariance = np.linalg.inv(np.eye(2) + 100 * rows.T @ rows)
    assert_allclose(
        campaign.values.mean(axis=0), covariance @ rows.T @ campaign.y * 100, atol=0.012
    )
    assert_allclose(campaign.values.std(axis=0), np.sqrt(np.diag(covariance)), rtol=0.12)
    with pytest.raises(ValueError, match="more steps"):
        campaign.update(KEY, [0.0], 0.5)
    assert np.isnan(jax.vmap(lambda y: campaign.update(KEY, [0.0], y).values)(jnp.ones(2))).all()


@pytest.mark.slow
def test_adapting_gains_nothing_on_a_linear_model():
    campaigns = jc.simulate_campaigns(KEY, *LINE, steps=4, count=300)
    assert float(campaigns.gain[:, -1].mean()) == pytest.approx(np.log(401), abs=0.2)
    assert np.std((campaigns.mean[:, -1] - campaigns.truth) / campaigns.sd[:, -1]) == pytest.approx(
        1, abs=0.1
    )
