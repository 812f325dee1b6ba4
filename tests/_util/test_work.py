"""Default sample sizes follow the work that a user's function takes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcalib as jc
from jaxcalib.robust.cost import as_cost
from tests.cases import KEY

BOX, ENVIRONMENT = jc.Box({"k": (2, 3)}), jc.Prior({"w": (0, 1)})


def costs(turns):
    def step(state, theta, u):
        return state + jnp.sin(state * theta[0] + u[0]) * np.arange(10) / 100

    def counted(theta, u):
        return jax.lax.fori_loop(0, turns, lambda _, s: step(s, theta, u), jnp.ones(10)).sum()

    def open_ended(theta, u):
        def turn(state):
            return state[0] + 1, step(state[1], theta, u)

        return jax.lax.while_loop(lambda s: s[0] < turns, turn, (0, jnp.ones(10)))[1].sum()

    return counted, open_ended


def test_a_loop_weighs_what_its_turns_do():
    few, many = (as_cost(costs(turns)[0], BOX, ENVIRONMENT).operations for turns in (100, 10_000))
    assert many == pytest.approx(100 * few, 0.1)


def test_a_call_back_into_python_is_expensive():
    def cost(theta, u):
        shape = jax.ShapeDtypeStruct((), float)
        return jax.pure_callback(np.dot, shape, theta, u, vmap_method="sequential")

    assert as_cost(cost, BOX, ENVIRONMENT).operations > 10_000


def test_constants_and_error_checks_weigh_next_to_nothing():
    table = np.ones(10**6, np.float32)

    def cost(theta, u):
        theta = eqx.error_if(theta, theta[0] < 0, "negative")
        return (2 * jnp.asarray(table, float))[u[0].astype(int)] * theta[0]

    assert as_cost(cost, BOX, ENVIRONMENT).operations < 1000


def test_a_cheap_cost_gets_all_its_environments_however_it_loops():
    for cost in costs(20):
        assert jax.eval_shape(
            lambda own=cost: jc.robust.survey(KEY, own, BOX, ENVIRONMENT).u
        ).shape == (4096, 1)
