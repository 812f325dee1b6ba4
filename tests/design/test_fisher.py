import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc
from tests.cases import FIVE, KEY, linear

Fisher = jc.criteria.Fisher
FLAT = jc.Problem(linear, jc.Prior({"a": (0, 1), "b": (0, 6)}), 1.0)
X = np.array([[1.0, 2.0], [3.0, -1.0], [0.5, 0.5]])


def value(problem, x, criterion, **options):
    return jc.score_design(KEY, problem, x, criterion, **options).value


@pytest.mark.parametrize(
    ("psi", "expected"),
    [
        ("logdet", lambda m: np.linalg.slogdet(m)[1]),
        ("det", np.linalg.det),
        ("trace", np.trace),
        ("trace_inverse", lambda m: np.linalg.inv(m).trace()),
        ("min_eigenvalue", lambda m: np.linalg.eigvalsh(m)[0]),
        ("max_eigenvalue", lambda m: np.linalg.eigvalsh(m)[1]),
    ],
)
def test_each_psi(psi, expected):
    criterion = Fisher(psi, over={"a": 0.5, "b": 3})
    assert_allclose(value(FLAT, X, criterion), expected(X.T @ X))
    assert criterion.maximize == (psi != "trace_inverse")


def test_trace_inverse_prefers_balanced_information():
    designs = {"lopsided": np.diag([10, 0.1]), "balanced": np.diag([2**0.5] * 2)}
    assert (
        jc.compare_designs(KEY, FLAT, designs, Fisher("trace_inverse", [0.5, 3])).best == "balanced"
    )


def test_interest_scale_given_data_and_a_psi_of_ones_own():
    criterion = Fisher(lambda m: m[0, 0], [0.5, 3], maximize=True, parameters=["b"], scale="prior")
    found = value(FLAT, X[1:], criterion, given=jc.Observations(X[:1], [1.0], sd=0.5))
    matrix = 4 * np.outer(X[0], X[0]) + X[1:].T @ X[1:]
    assert_allclose(found, 3 / np.linalg.inv(matrix)[1, 1], rtol=1e-3)
    with pytest.raises(ValueError, match="maximize"):
        Fisher(jnp.trace)


def test_prior_precision_is_added_and_never_negative():
    problem = jc.Problem(
        linear, jc.Prior({"a": dist.Normal(0, 0.5), "b": dist.LogUniform(0.1, 9)}), 1.0
    )
    assert_allclose(value(problem, X, Fisher()), np.linalg.slogdet(X.T @ X + np.diag([4, 0]))[1])


def test_mean_and_worst_case_over_the_prior():
    problem = jc.Problem(
        lambda x, t: (t[0] + (t[0] - 0.3137) ** 3) * x[0], jc.Prior({"a": (0, 1)}), 1.0
    )
    slopes = 1 + 3 * (np.linspace(0, 1, 20001) - 0.3137) ** 2
    assert_allclose(value(problem, [2.0], Fisher("trace")), 4 * np.mean(slopes**2), rtol=1e-4)
    assert_allclose(value(problem, [2.0], Fisher("trace", "worst")), 4, rtol=1e-6)


def test_a_model_with_only_a_reverse_rule():
    @jax.custom_vjp
    def double(theta):
        return 2 * theta

    double.defvjp(lambda theta: (2 * theta, None), lambda _, cotangent: (2 * cotangent,))
    problem = jc.Problem(lambda x, theta: double(theta) @ x, FLAT.prior, 1.0)
    assert_allclose(value(problem, X, Fisher("trace", [0.5, 3])), 4 * (X**2).sum())


def test_a_singular_design_is_said_to_be_so():
    with pytest.warns(jc.CalibrationWarning, match="singular"):
        value(FLAT, X[:1], Fisher("logdet", [0.5, 3]))


def test_geometric_criteria():
    problem = jc.Problem(linear, jc.Prior({"a": (0, 1)}), 1.0)
    assert_allclose(
        value(problem, FIVE, jc.criteria.Maximin(), given=jc.Observations([0.5], [0.0])), 0.05
    )
    assert_allclose(
        value(problem, FIVE, jc.criteria.CodeVariation()),
        np.sqrt(np.mean(FIVE**2) / 12 * 0.225),
        rtol=1e-4,
    )
