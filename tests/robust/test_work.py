"""How a cost is written does not change the effort that it gets."""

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


@pytest.mark.parametrize("turns", [3, 10_000])
def test_a_while_loop_weighs_what_its_turns_do(turns):
    counted, open_ended = costs(turns)

    def nested(theta, u):
        def either(shift):
            return jax.lax.cond(theta[0] > 1, jax.jit(open_ended), lambda *_: 0.0, theta + shift, u)

        return jax.lax.map(either, jnp.arange(2.0)).sum()

    work = as_cost(counted, BOX, ENVIRONMENT).work
    assert as_cost(open_ended, BOX, ENVIRONMENT).work == pytest.approx(work, 0.1)
    assert as_cost(nested, BOX, ENVIRONMENT).work == pytest.approx(2 * work, 0.1)


def test_constants_and_error_checks_weigh_next_to_nothing():
    table = np.ones(10**6, np.float32)

    def cost(theta, u):
        theta = eqx.error_if(theta, theta[0] < 0, "negative")
        return (2 * jnp.asarray(table, float))[u[0].astype(int)] * theta[0]

    assert as_cost(cost, BOX, ENVIRONMENT).work < 100


def test_a_cheap_cost_gets_all_its_environments_however_it_loops():
    for cost in costs(20):
        assert jax.eval_shape(
            lambda own=cost: jc.robust.survey(KEY, own, BOX, ENVIRONMENT).u
        ).shape == (4096, 1)
