"""`calibrate` on default settings, against posteriors by quadrature."""

import importlib

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares
from scipy.special import logsumexp, softmax

import jaxcalib as jc
from tests.cases import KEY

PRIOR, DOMAIN, NONE = jc.Prior({"a": (1, 3), "b": (0.2, 2)}), jc.Box({"t": (0, 5)}), jc.Box({})
FOUR, TIMES = np.array([0.3, 1, 2, 4]), np.linspace(0, 5, 24)
GRID = np.stack(np.meshgrid(np.linspace(1, 3, 801), np.linspace(0.2, 2, 801)), -1).reshape(-1, 2)


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0])


def series(x, theta):
    return decay([TIMES], theta)


def measured(times, sd):
    return decay([times], [2, 0.7]) + sd * np.random.default_rng(0).normal(size=len(times))


def log_likelihoods(model, y, sd):
    squares = ((model(GRID.T[..., None]) - y) ** 2).sum(axis=1) / sd**2
    return -(squares + len(y) * np.log(2 * np.pi * sd**2)) / 2


def assert_moments(result, log_mass):
    mass = softmax(log_mass)
    mean, draws = mass @ GRID, result.posterior.pooled[:, :2]
    sd = np.sqrt(mass @ (GRID - mean) ** 2)
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.15)
    assert_allclose(draws.std(axis=0), sd, rtol=0.1)


def at_points(code=decay, sd=0.05, budget=60, **options):
    data = jc.Observations(FOUR, measured(FOUR, sd))
    return jc.calibrate(KEY, code, DOMAIN, PRIOR, data, sd, budget=budget, **options)


def of_series(code=series, y=None, noise=0.05, budget=60, **options):
    data = jc.Observations(None, measured(TIMES, 0.05) if y is None else y)
    return jc.calibrate(KEY, code, NONE, PRIOR, data, noise, budget=budget, **options)


def table(count, fails=lambda theta: False):
    theta = np.asarray(jc.plan_runs(KEY, NONE, PRIOR, count)[1])
    return jc.Runs(None, theta, [series(None, t) + (np.nan if fails(t) else 0) for t in theta])


EXACT = log_likelihoods(lambda theta: series(None, theta), measured(TIMES, 0.05), 0.05)


@pytest.fixture(scope="module")
def result():
    return of_series()


def test_it_stops_by_itself_at_the_exact_posterior_and_evidence(result):
    assert result.stopped == "converged" and len(result.runs) <= 25 and result.posterior.reliable
    assert_moments(result, EXACT)
    assert_allclose(result.posterior.log_evidence, logsumexp(EXACT) - np.log(len(GRID)), atol=0.1)
    assert_allclose(list(result.posterior.mode.values()), GRID[EXACT.argmax()], atol=0.005)


def test_each_run_was_predicted_and_the_last_are_posterior_draws(result):
    assert all(run.predicted is not None for run in result.history[8:])
    low, high = np.quantile(result.posterior.pooled, [0.0005, 0.9995], axis=0)
    for run in result.history[-3:]:
        assert run.kind == "check" and ((low < run.theta) & (run.theta < high)).all()
        assert_allclose(run.predicted[0], run.y, atol=0.005)


def test_the_best_run_is_the_run_of_least_squares(result):
    misfits = (((result.runs.y - measured(TIMES, 0.05)[None]) / 0.05) ** 2).sum(axis=1) / 2
    assert_array_equal(result.best.theta, result.runs.theta[misfits.argmin()])
    assert_allclose(result.best.misfit, misfits.min())


def test_the_surrogate_is_sharp_at_the_posterior_and_honest_elsewhere(result):
    for theta, widest in (result.posterior.pooled[::40], 0.005), (PRIOR.sample(KEY, 100), np.inf):
        predicted = result.surrogate.predict(None, theta)
        y = series(None, np.asarray(theta).T[..., None])
        assert np.mean(np.abs(y - predicted.mean) < 2 * predicted.sd + 5e-4) > 0.88
        assert np.quantile(predicted.sd, 0.9) < widest
    assert result.surrogate.validate().q2.min() > 0.9 and "length scales" in repr(result.surrogate)


def test_the_surrogate_serves_the_other_verbs_and_is_saved(result, tmp_path):
    jc.save(tmp_path / "result", result)
    loaded, far = jc.load(tmp_path / "result"), np.array([[2.9, 0.21], [1.1, 1.9]])
    assert str(loaded) == str(result) and loaded.best.misfit == result.best.misfit
    assert_allclose(loaded.surrogate.predict(None, far), result.surrogate.predict(None, far), 1e-6)

    y = series(None, far.T[..., None])
    updated = loaded.surrogate.update(jc.Runs(None, far, y))
    assert_allclose(updated.predict(None, far).mean, y, atol=0.01)
    exact = jc.sobol_indices(KEY, lambda theta: theta[0] * jax.numpy.exp(-theta[1] * TIMES), PRIOR)
    assert_allclose(jc.sobol_indices(KEY, updated).total, exact.total, atol=0.02)
    problem, mode = jc.Problem(updated, PRIOR, 0.05), GRID[EXACT.argmax()]
    density = jc.log_posterior(problem, result.posterior.data, mode)
    assert_allclose(density, EXACT.max() - np.log(2 * 1.8), atol=0.05)


@pytest.mark.parametrize("sd", [1e-4, 1e-6])
@pytest.mark.slow
def test_a_tiny_noise_gives_the_least_squares_fit(sd):
    fit = least_squares(lambda theta: (decay([FOUR], theta) - measured(FOUR, sd)) / sd, [2, 0.7])
    spread, draws = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac))), at_points(sd=sd).posterior
    assert_allclose((draws.pooled.mean(axis=0) - fit.x) / spread, 0, atol=0.2)
    assert_allclose(draws.pooled.std(axis=0), spread, rtol=0.1)


@pytest.mark.slow
def test_a_rate_over_many_decades_takes_logs_by_itself():
    x = np.array([[kelvin, c] for kelvin in range(320, 481, 40) for c in (0.2, 1.5)])
    terms = np.column_stack([np.ones(10), (1 / 400 - 1 / x[:, 0]) / 8.314e-3, np.log(x[:, 1])])
    y = np.exp(terms @ [np.log(0.55), 70, 1.2] + 0.05 * np.random.default_rng(0).normal(size=10))

    def rate(x, theta):
        return theta[0] * np.exp(theta[1] * (1 / 400 - 1 / x[0]) / 8.314e-3) * x[1] ** theta[2]

    prior = jc.Prior({"k": dist.LogUniform(0.01, 10), "E": (40, 100), "n": (0.5, 2)})
    domain, data = jc.Box({"T": (320, 480), "c": (0.2, 1.5)}), jc.Observations(x, y, sd=0.05 * y)
    posterior = jc.calibrate(KEY, rate, domain, prior, data, budget=60).posterior
    draws = np.column_stack([np.log(posterior.pooled[:, 0]), posterior.pooled[:, 1:]])
    sd = 0.05 * np.sqrt(np.diag(np.linalg.inv(terms.T @ terms)))
    assert_allclose((draws.mean(axis=0) - np.linalg.lstsq(terms, np.log(y))[0]) / sd, 0, atol=0.4)
    assert_allclose(draws.std(axis=0), sd, rtol=0.1)
    assert "identifiable" not in str(posterior) and posterior.check.check_error < 0.1


def test_separate_modes_get_their_weights():
    def folded(x, theta):
        offset = theta[0] - 2
        return series(x, [1 + np.where(offset > 0, 2, 8) * offset**2, theta[1]])

    with pytest.warns(jc.CalibrationWarning, match="separate modes"):
        result = of_series(folded)
    mass = softmax(log_likelihoods(lambda theta: folded(None, theta), measured(TIMES, 0.05), 0.05))
    assert_allclose(np.mean(result.posterior.pooled[:, 0] > 2), mass @ (GRID[:, 0] > 2), atol=0.05)
    assert not result.posterior.reliable and not result.posterior.needs_runs


def test_an_imperfect_model_is_not_drawn_to_the_surrogates_error():
    y = measured(TIMES, 0.05) + 0.4 * np.sin(2 * TIMES)
    with pytest.warns(jc.CalibrationWarning, match="The model cannot match"):
        result = of_series(y=y)
    assert_moments(result, log_likelihoods(lambda theta: series(None, theta), y, 0.05))
    assert not result.posterior.reliable and not result.posterior.needs_runs


@pytest.mark.slow
def test_unknown_noise_and_a_discrepancy_match_the_exact_models_posterior():
    times = TIMES[::2]
    data = jc.Observations(times, measured(times, 0.02) + 0.1 * np.sin(2 * times))
    noise, bias = dist.LogUniform(0.003, 0.3), jc.Discrepancy(length=0.3)
    ours = jc.calibrate(KEY, decay, DOMAIN, PRIOR, data, noise, discrepancy=bias, budget=60)

    def model(x, theta):
        return theta[0] * jax.numpy.exp(-theta[1] * x[0])

    problem = jc.Problem(model, PRIOR, noise, domain=DOMAIN, discrepancy=bias)
    exact = jc.sample_posterior(KEY, problem, data).pooled
    found, wanted = (np.quantile(own, [0.1, 0.5, 0.9], 0) for own in (ours.posterior.pooled, exact))
    assert_allclose((found - wanted) / exact.std(axis=0), 0, atol=0.25)


@pytest.mark.slow
def test_too_few_runs_widen_the_posterior_and_are_not_reliable():
    def ringing(theta):
        return series(None, theta) * np.cos(3 * theta[1] * TIMES)

    theta, y = np.asarray(table(12).theta), ringing([2, 0.7])
    with pytest.warns(jc.CalibrationWarning, match="Make more runs"):
        posterior = of_series(
            None, y, runs=jc.Runs(None, theta, list(map(ringing, theta)))
        ).posterior
    mass = softmax(log_likelihoods(ringing, y, 0.05))
    assert (posterior.pooled.std(axis=0) > 1.2 * np.sqrt(mass @ (GRID - [2, 0.7]) ** 2)).all()
    assert not posterior.reliable and posterior.needs_runs


def test_a_table_alone_and_no_mass_where_its_runs_fail():
    assert_moments(of_series(None, runs=table(50)), EXACT)
    runs = table(60, lambda theta: theta[1] < 0.7)
    with pytest.warns(jc.CalibrationWarning, match="not finite|simulator fails"):
        problem = jc.Problem(jc.fit_surrogate(KEY, runs, NONE, PRIOR), PRIOR, 0.05)
        whole = jc.sample_posterior(KEY, problem, jc.Observations(None, measured(TIMES, 0.05)))
    last_failure = np.asarray(runs.theta)[~runs.finished, 1].max()
    for posterior in whole, of_series(None, runs=runs).posterior:
        assert posterior.pooled[:, 1].min() > last_failure - 0.01
        assert "The simulator fails on about" in str(posterior)
        assert_allclose(posterior.undefined, 0.5 / 1.8, atol=0.04)


@pytest.mark.slow
def test_data_that_point_to_where_the_simulator_fails_are_not_reliable():
    with pytest.warns(jc.CalibrationWarning, match="point to where the simulator fails"):
        posterior = at_points(lambda x, t: np.nan if t[1] < 1.1 else decay(x, t)).posterior
    assert not posterior.reliable and posterior.pooled[:, 1].min() > 1.08


def test_runs_that_never_vary_a_parameter_are_refused():
    theta = np.column_stack([np.full(20, 2.0), np.linspace(0.2, 2, 20)])
    with pytest.raises(ValueError, match="Every run has a = 2"):
        of_series(None, runs=jc.Runs(None, theta, series(None, theta.T[..., None])))


@pytest.mark.filterwarnings("ignore::jaxcalib.CalibrationWarning")
@pytest.mark.parametrize("calibrate", [at_points, of_series])
@pytest.mark.slow
def test_random_scatter_is_named(calibrate):
    rng, code = np.random.default_rng(0), series if calibrate is of_series else decay
    result = calibrate(lambda x, theta: rng.normal(code(x, theta), 0.04))
    assert "has random scatter" in str(result) and 0.4 < result.posterior.check.roughness < 2
    runs, x = result.runs, None if calibrate is of_series else [[1.0]]
    assert len(np.unique(np.hstack([runs.x, runs.theta]), axis=0)) < len(runs) - 2
    assert 0.02 < np.median(result.surrogate.scatter_sd(x, [2, 0.7])) < 0.07
    assert np.median(result.surrogate.predict(x, [2, 0.7]).variance) < 0.03**2


@pytest.mark.slow
def test_a_thousand_field_points():
    times = np.linspace(0, 5, 1000)
    y = measured(times, 0.05)
    result = jc.calibrate(KEY, decay, DOMAIN, PRIOR, jc.Observations(times, y), 0.05, budget=40)
    fit = least_squares(lambda theta: (decay([times], theta) - y) / 0.05, [2, 0.7])
    spread = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    assert_allclose((result.posterior.pooled.mean(axis=0) - fit.x) / spread, 0, atol=0.2)


@pytest.mark.slow
def test_the_answer_does_not_depend_on_units():
    prior = jc.Prior({"a": (1e-13, 3e-13), "b": (0.2e11, 2e11)})
    data = jc.Observations(None, 1e6 * measured(TIMES, 0.05))

    def code(x, theta):
        return 1e6 * series(x, theta * [1e13, 1e-11])

    draws = jc.calibrate(KEY, code, NONE, prior, data, 5e4, budget=60).posterior.pooled
    assert_allclose(draws.mean(axis=0) * [1e13, 1e-11], softmax(EXACT) @ GRID, atol=0.004)


@pytest.mark.filterwarnings("ignore::jaxcalib.CalibrationWarning")
@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("tracer", 100),
        *((n, 75) for n in ("epidemic", "record")),
    ],
)
@pytest.mark.slow
def test_the_suite(name, budget):
    suite = pytest.importorskip("benchmarks.suite")
    record = importlib.import_module("hymod_record")
    case = suite.CASES.get(name, record.CASE)
    y = record.MEASURED if name == "record" else case.data(0)[1]
    exact = np.load(suite.FOLDER / "exact.npz")["hymod_record" if name == "record" else f"{name}-0"]
    result = jc.calibrate(KEY, *suite.arguments(case, y), case.sd, budget=budget)
    assert suite.gskl(case.unit(result.posterior.pooled), exact.astype(float)) < 0.1
    # The real record's residuals are strongly correlated.
    assert result.posterior.reliable == (name != "record")


@pytest.mark.slow
def test_a_wide_posterior_gets_the_runs_that_its_verdict_would_ask_for():
    def summed(x, theta):
        return series(x, [theta[0] + theta[1], 0.7])

    prior = jc.Prior({"a": (0, 2), "b": (0, 2), "c": (0, 1)})
    data = jc.Observations(None, measured(TIMES, 0.05))
    result = jc.calibrate(KEY, summed, jc.Box({}), prior, data, 0.05, budget=30)
    assert result.stopped == "converged" and result.posterior.reliable
    assert "c has no effect" in str(result) and "a and b are not identifiable apart" in str(result)
