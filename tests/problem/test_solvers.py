"""ODE models as users write them, against the closed form of two compartments."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxcalib as jc
from jaxcalib.design.tabulated import ACCURATE, tabulated
from tests.cases import KEY

PRIOR = jc.Prior(
    {"ka": (2, 4), "ke": (0.1, 0.4), "k12": (0.2, 0.6), "k21": (0.1, 0.5), "v": (8, 15)}
)
DOMAIN, TRUTH = jc.Box({"t": (0, 24)}), np.array([3, 0.25, 0.4, 0.3, 10])
# Out of order, with a repeat, and at the start.
TIMES, DOSE = np.array([8, 0.5, 0, 2, 24, 4, 2.0])[:, None], np.array([100.0, 0, 0])
slow = pytest.mark.slow


def slope(t, y, theta):
    ka, ke, k12, k21, _ = theta
    exchange = k12 * y[1] - k21 * y[2]
    return jnp.stack([-ka * y[0], ka * y[0] - ke * y[1] - exchange, exchange])


def by_diffrax(solver=diffrax.Tsit5, **options):
    def solve(x, theta):
        steps = diffrax.PIDController(1e-7, 1e-7)
        settings = {"saveat": diffrax.SaveAt(ts=x[:, 0]), "stepsize_controller": steps} | options
        term, start = diffrax.ODETerm(slope), jnp.asarray(DOSE)
        return (
            diffrax.diffeqsolve(term, solver(), 0, 24, None, start, theta, **settings).ys[:, 1:]
            / theta[4]
        )

    return solve


def by_odeint(x, theta):
    times = jnp.append(0.0, x[:, -1])
    return odeint(lambda y, t: slope(t, y, theta), jnp.asarray(DOSE), times)[1:, 1:] / theta[4]


def closed_form(x, theta):
    ka, ke, k12, k21, v = theta
    total = ke + k12 + k21
    a, b = (total + sign * jnp.sqrt(total**2 - 4 * ke * k21) for sign in (1, -1))
    rates = (ka, a / 2, b / 2), (a / 2, ka, b / 2), (b / 2, ka, a / 2)
    terms = (
        jnp.stack([k21 - r, k12]) * jnp.exp(-r * x[0]) / ((s - r) * (u - r)) for r, s, u in rates
    )
    return 100 * ka / v * sum(terms)


def problem_of(fn):
    return jc.Problem(jc.Model(fn, batched=fn is not closed_form), PRIOR, 0.1, domain=DOMAIN)


@pytest.fixture(scope="module")
def data():
    clean = problem_of(closed_form).model.mean(jnp.asarray(TIMES), jnp.asarray(TRUTH))
    return jc.Observations(TIMES, clean + 0.1 * np.random.default_rng(0).normal(size=clean.shape))


@pytest.mark.parametrize(
    ("fn", "tolerance"),
    [
        (by_diffrax(), 1e-3),
        (by_diffrax(adjoint=diffrax.ForwardMode()), 1e-3),
        (by_odeint, 1e-3),
        pytest.param(by_diffrax(adjoint=diffrax.DirectAdjoint()), 1e-3, marks=slow),
        pytest.param(by_diffrax(diffrax.Kvaerno5), 1e-2, marks=slow),
    ],
    ids=["default", "forward", "odeint", "direct", "implicit"],
)
def test_the_density_and_its_gradient_are_those_of_the_closed_form(data, fn, tolerance):
    density = jax.value_and_grad(jc.log_posterior, 2)
    (value, gradient), expected = (density(problem_of(f), data, TRUTH) for f in (fn, closed_form))
    assert abs(value - expected[0]) < 1e-3
    assert_allclose(gradient, expected[1], rtol=1e-2, atol=tolerance)


def test_odeint_gets_rising_times_from_any_column(data):
    x = jnp.column_stack([jnp.zeros(len(TIMES)), TIMES])
    expected = problem_of(closed_form).model.mean(data.x, jnp.asarray(TRUTH))
    assert_allclose(
        jc.Model(by_odeint, batched=True).mean(x, jnp.asarray(TRUTH)), expected, atol=1e-5
    )


def test_a_batched_model_gets_its_rows_in_order_of_time():
    def ranks(x, theta):
        return theta[0] * jnp.arange(len(x))

    x, one, prior = jnp.array([[2.0, 5], [0, 7], [1, 6]]), jnp.ones(1), jc.Prior({"a": (0, 1)})
    domain = jc.Box({"dose": (0, 2), "Time": (5, 7)})
    named = jc.Problem(jc.Model(ranks, batched=True), prior, 1, domain=domain).model
    assert named.mean(x, one).tolist() == [0, 2, 1]
    assert jc.Model(ranks, batched=True).mean(x, one).tolist() == [2, 0, 1]
    assert jc.Model(ranks, batched=True, sort=False).mean(x, one).tolist() == [0, 1, 2]


def test_a_failed_solve_has_no_mass_and_spoils_no_other(data):
    problem = problem_of(by_diffrax(max_steps=256))
    thetas = jnp.array([TRUTH, TRUTH * [1e4, 1, 1, 1, 1]])
    outputs = jax.vmap(problem.model.mean, (None, 0))(data.x, thetas)
    assert np.isfinite(outputs[0]).all() and np.isnan(outputs[1]).all()


@pytest.mark.slow
def test_a_table_of_solutions_is_accurate_or_is_not_used():
    found, theta = tabulated(KEY, problem_of(by_odeint), DOMAIN), jnp.asarray(TRUTH)
    expected = problem_of(closed_form).model.mean(jnp.asarray(TIMES), theta)
    assert found.error <= ACCURATE
    assert_allclose(found.problem.model.mean(jnp.asarray(TIMES), theta), expected, atol=0.005)
    waves = jc.Model(lambda x, theta: jnp.sin(x[:, 0] * theta[0] * theta[4]), batched=True)
    assert tabulated(KEY, jc.Problem(waves, PRIOR, 0.1), DOMAIN) is None


@slow
def test_the_posterior_is_that_of_the_closed_form(data):
    ours, exact = (
        jc.sample_posterior(KEY, problem_of(f), data).pooled for f in (by_diffrax(), closed_form)
    )
    assert (np.abs(ours.mean(axis=0) - exact.mean(axis=0)) < 0.1 * exact.std(axis=0)).all()
    assert_allclose(ours.std(axis=0), exact.std(axis=0), rtol=0.1)


@slow
@pytest.mark.parametrize(
    ("criterion", "measured", "loss"),
    # A Fisher matrix of 5 parameters has 99% efficiency within 0.05 of the best log determinant.
    [
        (jc.criteria.Fisher(), False, 0.05),
        (jc.criteria.KL(), False, 0.03),
        (jc.criteria.KL(), True, 0.03),
    ],
    ids=["fisher", "kl", "given"],
)
def test_a_design_is_as_good_as_that_of_the_closed_form(data, criterion, measured, loss):
    exact, given = problem_of(closed_form), data if measured else None
    designs = {
        name: jc.optimize_design(KEY, problem, DOMAIN, 4, criterion, given=given)
        for name, problem in [("ode", problem_of(by_diffrax())), ("exact", exact)]
    }
    scores = jc.compare_designs(KEY, exact, designs, criterion, given=given)
    assert scores["ode"].value > scores["exact"].value - loss
    assert designs["ode"].score.value == pytest.approx(scores["ode"].value, abs=0.04)


@slow
def test_without_a_table_or_a_second_derivative_a_search_goes_on():
    def decay(x, theta):
        term, at = diffrax.ODETerm(lambda t, y, _: -theta[0] * y), diffrax.SaveAt(ts=x[:, 1])
        return x[:, 0] * diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 4, 0.5, 1.0, saveat=at).ys

    problem = jc.Problem(jc.Model(decay, batched=True), jc.Prior({"k": (0.2, 2)}), 0.1)
    domain = jc.Box({"dose": (0, 1), "t": (0, 4)})
    best = jc.optimize_design(KEY, problem, domain, 1, jc.criteria.Fisher(over=[0.5]))
    assert_allclose(best.x, [[1, 2]], atol=0.05)
