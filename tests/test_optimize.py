import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

from jaxcalib.optimize import minimize


@jax.jit
def bounded_least_squares(matrix, target):
    def squares(x):
        return ((matrix @ x - target) ** 2).sum()

    return minimize(squares, jnp.zeros(5), -0.3, 0.3, evaluations=300, tolerance=1e-14)


@given(st.integers(0, 2**32))
def test_agrees_with_scipy_on_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(8, 5)), rng.normal(size=8)
    expected = lsq_linear(matrix, target, (-0.3, 0.3), method="bvls").x
    assert_allclose(bounded_least_squares(matrix, target).x, expected, atol=1e-5)


def test_follows_a_curved_valley_and_stops():
    def rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    found = minimize(rosenbrock, jnp.array([-1.2, 1.0]), -jnp.inf, jnp.inf, evaluations=500)
    assert_allclose(found.x, 1, atol=1e-3)
    assert found.evaluations < 100


def test_steps_back_from_where_the_function_is_undefined():
    found = minimize(
        lambda x: (x - 0.01 * jnp.log(x)).sum(), jnp.ones(1), -5.0, 5.0, first_step=3.0
    )
    assert_allclose(found.x, 0.01, rtol=1e-2)
