import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import jaxcalib as jc
from tests.cases import FIVE, KEY, at, central_differences, information, kriging, linear_case

ROOT = Path(__file__).parents[2]
KL, SOV, MSE = jc.criteria.KL(), jc.criteria.SOV(), jc.criteria.MSE()


@pytest.mark.parametrize("criterion", [KL, SOV, MSE], ids=lambda c: c.label)
@pytest.mark.slow
def test_linear_closed_form_and_finite_differences(criterion):
    problem, x, covariance = linear_case(2, 1.0)
    objective = jc.design_objective(KEY, problem, criterion, 10, draws=2048, estimator="shared")
    both = jax.jit(jax.value_and_grad(objective))
    assert_allclose(
        both(x)[0], information(covariance) if criterion is KL else covariance.trace(), rtol=0.01
    )
    assert_allclose(both(x)[1], central_differences(lambda x: both(x)[0], x), atol=1e-7)


@pytest.mark.slow
def test_the_default_adapts_under_jit_and_its_gradient_is_exact():
    objective = jax.jit(
        jax.value_and_grad(
            lambda x, problem: jc.design_objective(KEY, problem, KL, 10, draws=256, nodes=1024)(x)
        )
    )
    for sd in 3.0, 0.01:
        problem, x, covariance = linear_case(2, sd)
        value, slope = objective(x, problem)
        assert_allclose(value, information(covariance), atol=0.03)
        assert_allclose(slope, x @ covariance / sd**2, atol=0.01)
        expected = central_differences(lambda x, problem=problem: objective(x, problem)[0], x)
        assert_allclose(slope, expected, atol=1e-5)


def plain_weights(gaussian_at, truths, normal, nodes):
    """Log likelihoods of each draw at its own truth and at every node, one solve at a time."""
    own = [stats.multivariate_normal(*gaussian_at(theta)) for theta in truths]
    y = np.array([g.mean + np.linalg.cholesky(g.cov) @ e for g, e in zip(own, normal, strict=True)])
    matrix = np.array(
        [stats.multivariate_normal(*gaussian_at(theta)).logpdf(y) for theta in nodes]
    ).T
    return np.array([g.logpdf(row) for g, row in zip(own, y, strict=True)]), matrix


@pytest.mark.parametrize("kind", ["surrogate", "sharp", "relative noise", "many points"])
def test_the_matrix_product_equals_the_plain_formulas(wave, kind):
    x, rng = np.linspace(0.1, 0.9, 130 if kind == "many points" else 5), np.random.default_rng(0)
    model, noise_sd = wave.surrogate, 0.3
    if kind == "sharp":
        model, noise_sd = wave.code, 1e-3
    elif kind == "relative noise":
        model, noise_sd = (
            (lambda x, theta: jnp.exp(-3 * theta[0] * x[0])),
            (lambda x, mean, theta: 0.3 * mean),
        )

    def gaussian_at(theta):
        if model is wave.surrogate:
            mean, covariance = kriging(model, at(x, theta))
            return mean, covariance + noise_sd**2 * np.eye(len(x))
        mean = np.array([model(row[None], theta) for row in x])
        sd = 0.3 * mean if callable(noise_sd) else np.full(5, noise_sd)
        return mean, stats.Covariance.from_diagonal(sd**2)

    truths, nodes, normal = (
        rng.uniform(5, 15, (12, 1)),
        rng.uniform(5, 15, (90, 1)),
        rng.normal(size=(12, len(x))),
    )
    own, matrix = plain_weights(gaussian_at, truths, normal, nodes)
    weights = softmax(matrix, axis=1)
    expected = [
        (KL, "nested", np.mean(own - logsumexp(matrix, axis=1) + np.log(90))),
        (KL, "shared", np.mean(np.log(90) - stats.entropy(weights, axis=1))),
        (MSE, "shared", np.mean((weights * (nodes.T - truths) ** 2).sum(axis=1))),
    ]
    problem = jc.Problem(model, wave.prior, noise_sd)
    for criterion, estimator, value in expected if kind == "surrogate" else expected[:1]:
        options = {"draws": (truths, normal), "nodes": nodes, "estimator": estimator}
        assert_allclose(
            jc.design_objective(KEY, problem, criterion, len(x), **options)(x), value, rtol=1e-6
        )


def test_surrogate_gradients_at_a_run_and_at_a_repeated_point(wave):
    objective = jc.design_objective(
        KEY, wave.problem, SOV, 5, draws=64, nodes=128, estimator="shared"
    )
    both, x = jax.jit(jax.value_and_grad(objective)), FIVE[:, None] - 0.05
    assert_allclose(both(x)[1], central_differences(lambda x: both(x)[0], x), rtol=1e-4, atol=1e-6)
    assert np.isfinite(both(wave.surrogate.runs.x[np.array([0, 0, 1, 2, 2])])[1]).all()
    with pytest.raises(ValueError, match=r"\(1, 5\).*transposed"):
        objective(x.T)
    with pytest.raises(ValueError, match=r"\(3, 1\).*n = 5"):
        objective(x[:3])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
@pytest.mark.slow
def test_twenty_thousand_draws_and_nodes_fit_in_a_gigabyte():
    command = [sys.executable, "-m", "benchmarks.memory", "exact", "shared"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert float(done.stdout.split()[-1]) < 1000
