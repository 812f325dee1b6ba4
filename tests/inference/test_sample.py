import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from blackjax.diagnostics import ess_bulk, ess_tail, rhat
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import jaxcalib as jc
from jaxcalib.inference.diagnostics import diagnose
from tests.cases import (
    FIVE,
    KEY,
    at,
    grid_moments,
    kriging,
    line,
    linear,
    normal_prior,
    outside_data,
)

SAMPLERS = ["blackjax", "numpyro", "smc"]
SQUARE = jc.Prior({"a": (0, 1), "b": (0, 1)})


def assert_moments(draws, mean, sd):
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.12)
    assert_allclose(draws.std(axis=0), sd, rtol=0.08)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.slow
def test_a_correlation_of_four_nines_matches_the_closed_form(sampler):
    x, y = np.column_stack([np.ones(5), 1 + 0.04 * FIVE]), 1 + 0.01 * FIVE
    covariance = np.linalg.inv(np.eye(2) + x.T @ x / 1e-6)
    assert covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]) < -0.9999
    posterior = jc.sample_posterior(
        KEY, jc.Problem(linear, normal_prior(2), 1e-3), jc.Observations(x, y), sampler=sampler
    )
    assert posterior.converged and posterior.samples["t1"].shape == (4, 1000)
    assert_moments(
        posterior.pooled @ np.linalg.cholesky(np.linalg.inv(covariance)),
        covariance @ x.T @ y / 1e-6 @ np.linalg.cholesky(np.linalg.inv(covariance)),
        1,
    )
    evidence = stats.multivariate_normal(cov=x @ x.T + 1e-6 * np.eye(5)).logpdf(y)
    assert_allclose(posterior.log_evidence, evidence, atol=0.3)


@pytest.mark.parametrize(
    ("sampler", "plug_in"), [("auto", False), ("blackjax", False), ("smc", True), ("numpyro", True)]
)
@pytest.mark.slow
def test_a_surrogates_posterior_matches_quadrature(wave, sampler, plug_in):
    surrogate = wave.surrogate.update(wave.example.runs(jax.random.key(1), 24))
    grid = np.linspace(10.5, 13.5, 600)
    gaussians = (kriging(surrogate, at(wave.data.x, [theta])) for theta in grid)
    density = [
        stats.multivariate_normal(m, c * (not plug_in) + 0.09 * np.eye(9)).logpdf(wave.data.y)
        for m, c in gaussians
    ]
    problem = jc.Problem(surrogate.mean_only() if plug_in else surrogate, wave.prior, 0.3)
    with pytest.warns(jc.CalibrationWarning, match="more simulator runs"):
        posterior = jc.sample_posterior(KEY, problem, wave.data, sampler=sampler)
    assert_moments(posterior.pooled, *grid_moments(np.array(density), grid))


def test_separate_modes_get_their_mass_and_nuts_admits_that_it_cannot():
    problem = jc.Problem(
        lambda x, t: t[0] ** 2 * x[0], jc.Prior({"a": dist.Normal(np.log(2), 1)}), 0.001
    )
    with pytest.warns(jc.CalibrationWarning, match="separate modes"):
        posterior = jc.sample_posterior(KEY, problem, jc.Observations(FIVE, FIVE))
    assert_allclose((posterior.pooled > 0).mean(), 0.8, atol=0.03)
    with pytest.warns(jc.CalibrationWarning, match="NOT converge"):
        assert not jc.sample_posterior(
            KEY, problem, posterior.data, sampler="blackjax", draws=100
        ).converged


@pytest.mark.slow
def test_a_needle_beside_a_broad_mode():
    def model(x, theta):
        return jnp.where(theta[0] > 0, 3000 * (theta[0] - 0.5), theta[0] + 0.5) * x

    def noise_sd(x, mean, theta):
        return jnp.array([0.05, jnp.where(theta[0] > 0, 1 / 12000, 1.0)])

    problem = jc.Problem(model, jc.Prior({"a": (-1, 1)}), noise_sd)
    with pytest.warns(jc.CalibrationWarning, match="separate modes"):
        posterior = jc.sample_posterior(KEY, problem, jc.Observations([[1.0, 0.0]], [[0.0, 0.0]]))
    assert_allclose((posterior.pooled > 0).mean(), 0.8, atol=0.03)


NIST = {
    "BoxBOD": lambda x, b: b[0] * (1 - jnp.exp(-b[1] * x[0])),
    "Misra1a": lambda x, b: b[0] * (1 - jnp.exp(-b[1] * x[0])),
    "Chwirut2": lambda x, b: jnp.exp(-b[0] * x[0]) / (b[1] + b[2] * x[0]),
    "MGH09": lambda x, b: b[0] * (x[0] ** 2 + x[0] * b[1]) / (x[0] ** 2 + x[0] * b[2] + b[3]),
    "Rat42": lambda x, b: b[0] / (1 + jnp.exp(b[1] - b[2] * x[0])),
}


# MGH09's sds hang on a far tail: from 4,000 independent draws they would scatter by 6%. Some of
# these real measurements have correlated errors.
@pytest.mark.filterwarnings("ignore:The errors are not independent")
@pytest.mark.parametrize(
    ("name", "draws"),
    [(name, 1000) for name in NIST if name != "MGH09"] + [("MGH09", 6000)],
)
@pytest.mark.slow
def test_nist_modes_and_moments(name, draws):
    text = outside_data(f"nist_strd/{name}.dat").read_text()
    rows = np.loadtxt(re.findall(r"^\s*b\d\s*=(.*)$", text, re.M))
    noise_sd = float(re.search(r"Residual Standard Deviation:\s*(\S+)", text)[1])
    (y, x), high = np.loadtxt(text.splitlines()[60:]).T, 2 * rows[:, :3].max(axis=1)
    prior = jc.Prior({f"b{i}": (0, end) for i, end in enumerate(high)})
    posterior = jc.sample_posterior(
        KEY, jc.Problem(NIST[name], prior, noise_sd), jc.Observations(x, y), draws=draws
    )
    assert_allclose((list(posterior.mode.values()) - rows[:, 2]) / rows[:, 3], 0, atol=0.01)

    # Importance sampling in logs, from a heavy-tailed proposal twice as wide as the draws.
    logs = np.log(posterior.pooled)
    proposal = stats.multivariate_t(logs.mean(axis=0), 3 * np.cov(logs.T), 3, seed=0)
    logs = proposal.rvs(400 * draws)
    logs = logs[(logs < np.log(high)).all(axis=1) & (logs > -30).all(axis=1)]
    squares = sum(
        (np.asarray(NIST[name]([a], np.exp(logs).T)) - b) ** 2 for a, b in zip(x, y, strict=True)
    )
    log_weight = -0.5 * squares / noise_sd**2 + logs.sum(axis=1) - proposal.logpdf(logs)
    assert_moments(posterior.pooled, *grid_moments(log_weight, np.exp(logs)))


def test_unknown_noise_matches_the_student_posterior_and_predicts():
    x = np.linspace(0, 1, 12)
    y = 1 + 2 * x + 0.2 * np.random.default_rng(1).normal(size=12)
    problem = jc.Problem(
        line, jc.Prior({"a": (-50, 50), "b": (-50, 50)}), dist.LogUniform(1e-3, 1e2)
    )
    posterior, fit = (
        jc.sample_posterior(KEY, problem, jc.Observations(x, y)),
        stats.linregress(x, y),
    )
    widening = np.sqrt(10 / 8)
    assert_moments(
        posterior.pooled[:, :2],
        [fit.intercept, fit.slope],
        widening * np.array([fit.intercept_stderr, fit.stderr]),
    )
    model, measured = (posterior.predict(KEY, [0.0], noise=noise) for noise in (False, True))
    assert_allclose(
        model.band()[:, 0],
        stats.t(10, fit.intercept, fit.intercept_stderr).ppf([0.025, 0.975]),
        atol=0.03,
    )
    assert_allclose(
        measured.variance - model.variance, np.mean(posterior.samples["noise_sd"] ** 2), rtol=0.12
    )


@pytest.mark.slow
def test_the_posterior_is_the_same_in_any_units():
    data, prior = (
        jc.Observations(FIVE, 0.3 + 0.5 * FIVE),
        jc.Prior({"a": (0, 1e-13), "b": (0, 2e11)}),
    )
    scaled = jc.Problem(lambda x, t: 1e6 * (1e13 * t[0] + t[1] / 2e11 * x[0]), prior, 0.05e6)
    found = jc.sample_posterior(KEY, scaled, jc.Observations(FIVE, 1e6 * data.y)).pooled / [
        1e-13,
        2e11,
    ]
    expected = jc.sample_posterior(KEY, jc.Problem(line, SQUARE, 0.05), data).pooled
    assert_moments(found, expected.mean(axis=0), expected.std(axis=0))


def test_a_black_box_that_fails_on_part_of_the_prior():
    model = jc.black_box(lambda x, theta: math.sqrt(theta[0]) * x[0])
    problem, data = jc.Problem(model, jc.Prior({"a": (-1, 3)}), 0.5), jc.Observations([1.0], [0.2])
    with pytest.warns(jc.CalibrationWarning, match=r"NaN.*2[45]\.\d% of the prior"):
        posterior = jc.sample_posterior(KEY, problem, data)
    grid = np.linspace(0, 3, 3001)
    assert posterior.pooled.min() >= 0
    assert_moments(
        posterior.pooled, *grid_moments(stats.norm(np.sqrt(grid), 0.5).logpdf(0.2), grid)
    )
    with pytest.raises(TypeError, match="gradients"):
        jc.sample_posterior(KEY, problem, data, sampler="blackjax")
    with pytest.raises(ValueError, match="whole prior"):
        jc.sample_posterior(KEY, jc.Problem(model, jc.Prior({"a": (-3, -1)}), 0.5), data)


def test_diagnostics_match_blackjax_and_a_stuck_chain_never_converges():
    draws = np.random.default_rng(0).normal(size=(4, 1004))
    draws = sum(draws[:, lag : lag + 1000] for lag in range(4))
    found = diagnose(draws[..., None])
    assert found.converged
    assert_allclose(found.rhat, jax.jit(rhat)(draws), rtol=1e-3)
    assert_allclose(found.ess, jax.jit(ess_bulk)(draws), rtol=0.1)
    assert_allclose(found.ess_tail, jax.jit(ess_tail)(draws), rtol=0.1)
    assert not diagnose(draws[..., None] + np.array([0, 0, 0, 9])[:, None, None]).converged
    assert not diagnose(np.zeros((4, 1000, 1))).converged
    draws[2] = 0.0
    assert not diagnose(draws[..., None]).converged


def test_the_numpyro_model_has_the_same_density():
    problem = jc.Problem(line, jc.Prior({"a": dist.Gamma(2, 1), "b": (0, 2)}), 0.3)
    data, sites = (
        jc.Observations(FIVE, FIVE),
        {"prior[a]": jnp.array([0.4]), "prior[b]": jnp.array([0.7])},
    )
    found, trace = log_density(jc.numpyro_model(problem, data), (), {}, sites)
    expected = (
        stats.gamma(2).logpdf(0.4)
        - np.log(2)
        + stats.norm(0.4 + 0.7 * FIVE, 0.3).logpdf(FIVE).sum()
    )
    assert_allclose([found, trace["b"]["value"]], [expected, 0.7])
