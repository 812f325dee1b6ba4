"""The pure functions inside a caller's jit, vmap and grad."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc
from tests.cases import FIVE, KEY, central_differences

X = FIVE[:, None]


class Decay(eqx.Module):
    rate: jax.Array
    squash: object = jnp.tanh

    def __call__(self, x, theta):
        return theta[0] * jnp.exp(-self.rate * x[0]) + self.squash(theta[1]) * x[0]


def problem_of(numbers):
    rate, noise_sd, scale, shape = numbers
    return jc.Problem(
        Decay(rate), jc.Prior({"a": dist.Normal(1, scale), "b": dist.Gamma(shape, 2)}), noise_sd
    )


def gain(problem, x):
    options = {"draws": 128, "nodes": 256, "estimator": "shared"}
    return jc.design_objective(KEY, problem, jc.criteria.KL(), 5, **options)(x)


def density(problem, x):
    return jc.log_posterior(problem, jc.Observations(x, np.cos(FIVE)), jnp.array([1.2, 0.4]))


@pytest.mark.parametrize("fn", [gain, density])
def test_gradients_reach_the_model_the_noise_and_the_prior(fn):
    numbers = np.array([0.7, 0.5, 0.8, 3.0])
    both = jax.jit(jax.value_and_grad(lambda numbers: fn(problem_of(numbers), X)))
    expected = central_differences(lambda numbers: both(numbers)[0], numbers)
    assert np.abs(expected).min() > 1e-3
    assert_allclose(both(numbers)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("fn", [gain, density])
def test_new_values_of_the_same_shape_do_not_recompile(fn):
    chex.clear_trace_counter()
    each = jax.jit(jax.vmap(chex.assert_max_traces(fn, n=1), (None, 0)))
    first = each(problem_of([0.7, 0.5, 0.8, 3.0]), np.stack([X, X / 2]))
    second = each(problem_of([0.2, 1, 2, 4]), np.stack([X, X / 2]))
    assert len({*first.tolist(), *second.tolist()}) == 4


def test_surrogates_of_other_runs_share_one_compiled_prediction(wave):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def slopes(surrogate, x, theta):
        return jax.vmap(jax.grad(lambda t, x: sum(surrogate.predict(x, t))))(theta, x)

    theta = 5 + 10 * X
    grown = wave.surrogate.update(wave.example.runs(jax.random.key(1), 24)[:5])
    for surrogate in wave.surrogate, grown:
        ahead, behind = (sum(surrogate.predict(X, theta + step)) for step in (1e-5, -1e-5))
        assert_allclose(slopes(surrogate, X, theta)[:, 0], (ahead - behind) / 2e-5, rtol=1e-4)


def test_predict_and_an_objective_can_be_handed_to_jit_as_they_are(wave):
    assert_allclose(jax.jit(wave.surrogate.predict)(X, 5 + X), wave.surrogate.predict(X, 5 + X))
    objective = jc.design_objective(KEY, wave.example.problem, jc.criteria.Maximin(), 5)
    assert_allclose(jax.jit(objective)(X), 0.225)


def test_a_problem_with_an_unknown_noise_can_be_built_under_jit():
    def build_and_evaluate(x):
        problem = jc.Problem(Decay(0.5), jc.Prior({"a": (0, 2), "b": (0, 1)}), dist.LogNormal(0, 1))
        return jc.log_posterior(problem, jc.Observations(x, FIVE), [1.0, 0.5, 0.3])

    assert_allclose(jax.jit(build_and_evaluate)(X), build_and_evaluate(X))


def test_a_surrogate_can_be_fitted_under_jit(wave):
    def prediction(y):
        runs = jc.Runs(wave.surrogate.runs.x, wave.surrogate.runs.theta, y)
        return jc.fit_surrogate(KEY, runs, wave.domain, wave.prior).predict(X, [11.0]).mean

    found = jax.jit(prediction)(wave.surrogate.runs.y)
    assert_allclose(found, wave.surrogate.predict(X, [11.0]).mean, atol=1e-5)
