"""Design criteria under other errors than normal ones, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import entr

import jaxcalib as jc
from tests.cases import KEY, line, normal_prior

L = jc.likelihoods
PRIOR, X = jc.Prior({"a": (1, 12)}), np.array([0.2, 1.5])
SHAPE = np.exp(-X)
MEAN = 4 * SHAPE
Z = 2 - MEAN
TOBIT = stats.norm.sf(Z) + Z * stats.norm.pdf(Z) + stats.norm.pdf(Z) ** 2 / stats.norm.cdf(Z)


def decay(x, theta):
    return theta[0] * jnp.exp(-x[0])


@pytest.mark.parametrize(
    ("likelihood", "of_mean"),
    [
        (L.Poisson(), 1 / MEAN),
        (L.NegativeBinomial(2), 1 / (MEAN + MEAN**2 / 2)),
        (L.LogNormal(0.3), 1 / (0.3 * MEAN) ** 2),
        (L.StudentT(0.5, 3), 4 / 6 / 0.25),
        (L.Normal(relative=0.5), (4 + 2) / MEAN**2),
        (L.Normal(lambda x, mean, theta: theta[0] / 8), 4 + 2 / MEAN**2),
        (L.Censored(L.Normal(1), below=2), TOBIT),
        (lambda x, mean, theta: dist.Gamma(5.0, 5 / mean), 5 / MEAN**2),
    ],
)
def test_the_fisher_matrix_is_the_likelihoods_own(likelihood, of_mean):
    problem, local = (
        jc.Problem(decay, PRIOR, likelihood=likelihood),
        jc.criteria.Fisher("trace", [4]),
    )
    assert_allclose(
        jc.score_design(KEY, problem, X, local).value,
        of_mean @ SHAPE**2 if np.ndim(of_mean) else of_mean * SHAPE @ SHAPE,
        rtol=1e-4,
    )


def test_the_fisher_matrix_of_a_series_counts_its_covariance():
    def covariance(a):
        sd = 0.3 * a * np.exp(-t)
        return np.outer(sd, sd) * np.exp(-np.abs(t[:, None] - t) * a / 2)

    t = np.array([1.0, 0.2, 2.5, 0.6])
    drift = L.Autocorrelated(0, lambda x, mean, theta: 2 / theta[0], relative=0.3)
    inverse = np.linalg.inv(covariance(4))
    slope = inverse @ (covariance(4.0001) - covariance(3.9999)) / 2e-4
    expected = np.exp(-t) @ inverse @ np.exp(-t) + np.trace(slope @ slope) / 2
    problem, local = jc.Problem(decay, PRIOR, likelihood=drift), jc.criteria.Fisher("trace", [4])
    assert_allclose(jc.score_design(KEY, problem, t, local).value, expected, rtol=1e-6)


def gain_by_quadrature(cells, weights=1.0):
    """The mutual information, from two measurements' probabilities on a grid of outcomes."""
    means = np.outer(1 + 11 * (np.arange(200) + 0.5) / 200, SHAPE)
    first, second = (cells(means[:, [j]]) for j in (0, 1))
    weights = np.broadcast_to(weights, 200) / np.broadcast_to(weights, 200).sum()
    joint = (weights[:, None] * first).T @ second
    return entr(joint).sum() - weights @ (entr(first).sum(axis=1) + entr(second).sum(axis=1))


EDGES = np.concatenate([[-np.inf], np.linspace(2, 16, 281), [np.inf]])
OUTCOMES = {
    "poisson": (L.Poisson(), lambda m: stats.poisson.pmf(np.arange(50), m)),
    "censored": (L.Censored(L.Normal(1), below=2), lambda m: np.diff(stats.norm.cdf(EDGES, m))),
    "log-normal": (
        L.LogNormal(0.3),
        lambda m: np.diff(stats.norm.cdf(np.linspace(-4, 5, 600), np.log(m), 0.3)),
    ),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_gain_matches_quadrature(name):
    likelihood, cells = OUTCOMES[name]
    score = jc.score_design(
        KEY, jc.Problem(decay, PRIOR, likelihood=likelihood), X, jc.criteria.KL()
    )
    assert abs(score.value - gain_by_quadrature(cells)) < 0.01


@pytest.mark.slow
def test_the_gain_after_censored_counts_matches_quadrature():
    grid = 1 + 11 * (np.arange(200) + 0.5) / 200
    posterior = stats.poisson.pmf(6, grid) * stats.poisson.cdf(1, grid * np.exp(-1))
    given = jc.Observations([0, 1], [6, 2], below=[False, True])
    problem = jc.Problem(decay, PRIOR, likelihood=L.Poisson())
    score = jc.score_design(KEY, problem, X, jc.criteria.KL(), given=given)
    assert abs(score.value - gain_by_quadrature(OUTCOMES["poisson"][1], posterior)) < 0.01


@pytest.mark.slow
def test_planned_errors_are_correlated_with_those_already_measured():
    def information(t):
        slopes = np.column_stack([np.ones(len(t)), t])
        return np.eye(2) + slopes.T @ np.linalg.solve(np.exp(-np.abs(t[:, None] - t)), slopes)

    old, problem = (
        np.array([0, 1.0, 2]),
        jc.Problem(line, normal_prior(2), likelihood=L.Autocorrelated(1, 1)),
    )
    given = jc.Observations(old, [0.3, -0.2, 1.0])
    score = jc.score_design(KEY, problem, [3.0, 1.5], jc.criteria.KL(), given=given)
    both = np.linalg.det(information(np.append(old, [3, 1.5])))
    assert abs(score.value - np.log(both / np.linalg.det(information(old))) / 2) < 0.01


@pytest.mark.slow
def test_counts_are_best_taken_where_they_are_many():
    domain = jc.Box({"x": (0, 3)})
    problem = jc.Problem(lambda x, theta: 5 * x[0] * decay(x, theta), PRIOR, likelihood=L.Poisson())
    assert_allclose(jc.optimize_design(KEY, problem, domain, 2, jc.criteria.KL()).x, 1, atol=0.25)
    with pytest.raises(ValueError, match="fraction of a measurement"):
        jc.relax_design(KEY, problem, [0.5, 1.0], 2, jc.criteria.KL())
