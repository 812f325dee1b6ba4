import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxcalib as jc
from tests.cases import KEY, at, kriging

PRIOR = jc.Prior({"a": (0, 1)})
GRID = np.stack(np.meshgrid(np.linspace(0, 1, 20), np.linspace(0, 1, 20)), axis=-1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("where", "length", "value", "error"),
    [
        (np.linspace(0, 1, 200)[:, None], 0.02, 0.02, 1e-9),
        (np.geomspace(1e-3, 1, 600)[:, None], 0.05, 0.05, 1e-4),
        (np.linspace(0, 1, 600)[:, None], dist.LogUniform(0.01, 1), 0.02, 1e-2),
        (GRID, None, 0.2, 1e-2),
    ],
)
def test_the_covariance_along_many_outputs_is_materns(where, length, value, error):
    bias, q = jc.Discrepancy(sd=1.0, length=length, output_coordinates=where * 70), len(where)
    problem = jc.Problem(
        lambda x, t: t * np.ones(q), PRIOR, 0.1, domain=jc.Box({}), discrepancy=bias
    )
    values = np.full(len(problem.names), value)
    found = jax.jit(lambda own: own.gaussian(np.zeros((1, 0)), values).covariance)(problem)
    r = np.sqrt(5) * np.abs(where[:, None] - where[None]) / np.ptp(where, axis=0).max() / value
    expected = ((1 + r + r**2 / 3) * np.exp(-r)).prod(axis=2) + 0.01 * np.eye(q)
    assert_allclose(np.diag(found), 1.01, rtol=1e-7)
    assert_allclose(found, expected, atol=error)


def test_too_many_knots_are_refused():
    with pytest.raises(ValueError, match="longer length="):
        jc.Discrepancy(length=1e-4, output_coordinates=np.arange(2100))


# A line through 0, with a normal prior and a known discrepancy, has Gaussian answers throughout.
DOMAIN, SLOPE = jc.Box({"x": (0, 1)}), jc.Prior({"a": dist.Normal(0, 1)})
BIAS, X = jc.Discrepancy(sd=0.3, length=0.5), np.array([0.1, 0.4, 0.7, 1.0])
DATA = jc.Observations(X, 0.8 * X + 0.3 * np.cos(3 * X))
LINE = jc.Problem(lambda x, theta: theta[0] * x[0], SLOPE, 0.1, domain=DOMAIN, discrepancy=BIAS)


def errors(x):
    r = np.sqrt(5) * np.abs(x[:, None] - x[None]) / 0.5
    return 0.3**2 * (1 + r + r**2 / 3) * np.exp(-r) + 0.1**2 * np.eye(len(x))


def precision(x):
    return 1 + x @ np.linalg.solve(errors(x), x)


def assert_exact(posterior):
    mean, sd = X @ np.linalg.solve(errors(X), DATA.y) / precision(X), precision(X) ** -0.5
    assert_allclose([posterior.pooled.mean(), posterior.pooled.std()], [mean, sd], atol=0.08 * sd)


@pytest.mark.slow
def test_sampling_integrates_the_discrepancy_out():
    assert_exact(jc.sample_posterior(KEY, LINE, DATA))


@pytest.mark.slow
def test_a_design_gains_only_what_the_discrepancy_lets_it():
    assert_allclose(jc.score_design(KEY, LINE, X).value, np.log(precision(X)) / 2, atol=0.01)
    grid = np.linspace(0, 1, 21)
    best = max(precision(np.array([a, b])) for a in grid for b in grid)
    design = jc.optimize_design(KEY, LINE, DOMAIN, 2, jc.criteria.Fisher(over=[0.0]))
    assert design.score.value == pytest.approx(np.log(best), abs=1e-3)


@pytest.mark.slow
def test_a_proposed_runs_gain_allows_for_the_discrepancy():
    x, theta = map(np.asarray, jc.plan_runs(KEY, DOMAIN, SLOPE, 8))
    surrogate = jc.fit_surrogate(KEY, jc.Runs(x, theta, np.sin(3 * x * theta)[:, 0]), DOMAIN, SLOPE)
    problem = jc.Problem(surrogate, SLOPE, 0.1, discrepancy=BIAS)
    proposal = jc.propose_runs(KEY, problem, DATA, rule=jc.rules.Information())
    grid, gains, logs = np.linspace(-4, 4, 161), [], []
    for a in grid:
        rows = np.vstack([at(X[:, None], [a]), np.hstack([proposal.x, proposal.theta])])
        mean, joint = kriging(surrogate, rows)
        before = joint[:4, :4] + errors(X)
        after = before - np.outer(joint[4, :4], joint[4, :4]) / joint[4, 4]
        gains.append((np.linalg.slogdet(before)[1] - np.linalg.slogdet(after)[1]) / 2)
        logs.append(stats.multivariate_normal(mean[:4], before).logpdf(DATA.y) - a**2 / 2)
    assert_allclose(proposal.gain[0], special.softmax(logs) @ gains, rtol=0.15)


@pytest.mark.slow
def test_the_loop_finds_the_posterior_with_a_discrepancy():
    result = jc.calibrate(KEY, np.dot, DOMAIN, SLOPE, DATA, 0.1, budget=25, discrepancy=BIAS)
    assert_exact(result.posterior)
