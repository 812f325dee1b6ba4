"""Whatever has names is read by name, or refused."""

from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcalib as jc
from jaxcalib._util.arrays import table
from jaxcalib.surrogate.fit import check_runs, input_transform_for
from tests.cases import KEY

DOMAIN, PRIOR = jc.Box({"t": (0, 1), "x": (2, 3)}), jc.Prior({"a": (0, 1), "b": (4, 6)})
FRAME = input_transform_for(DOMAIN, PRIOR, None, "constant")
RANDOM = np.random.default_rng(0)
X, THETA = DOMAIN.from_unit(RANDOM.random((24, 2))), PRIOR.box().from_unit(RANDOM.random((24, 2)))


def code(x, theta):
    return theta[0] * x[0] + theta[1], theta[1] * x[1]


def named_code(x, theta):
    return dict(zip("pq", code(x, theta), strict=True))


Y = np.transpose(code(X.T, THETA.T))
MEASURED = np.transpose(code(X[:3].T, [0.5, 5.0]))


def backwards(array, names):
    return pd.DataFrame(array, columns=list(names)).iloc[:, ::-1]


SPELLINGS = [
    lambda frame: frame,
    lambda frame: frame.astype("Float64"),
    lambda frame: frame.to_dict("list"),
    lambda frame: frame.to_dict("series"),
    lambda frame: frame.to_dict("records"),
    lambda frame: frame.to_records(index=False),
    lambda frame: np.ma.array(frame.to_records(index=False)),
    lambda frame: list(frame.itertuples(index=False)),
    lambda frame: [row for _, row in frame.iterrows()],
]


@given(st.permutations(["x", "f2", "f1", "name"]), st.integers(1, 4), st.integers(1, 5))
def test_a_table_in_any_spelling_and_order_is_read_exactly(names, width, rows):
    names = tuple(names[:width])
    array = np.arange(rows * width, dtype=float).reshape(rows, width)
    frame = pd.DataFrame(array, columns=names)[sorted(names)]
    for spell in SPELLINGS:
        assert_array_equal(table(spell(frame), "x", names), array)
        runs = jc.Runs(None, spell(frame), array[:, 0]).arranged((), names)
        assert_array_equal(runs.theta, array)
        with pytest.raises(ValueError, match="lacks 'other'"):
            table(spell(frame), "x", (*names[1:], "other"))


def test_labels_that_are_no_names_are_taken_by_position():
    for unnamed in pd.DataFrame(X), pd.DataFrame(X, columns=[3, 4]), np.rec.fromarrays(X.T):
        assert_array_equal(DOMAIN.rows(unnamed), X)
    assert table({"f0": 0, "f1": 1}, "x", ("f1", "f0")).tolist() == [[1, 0]]
    time = pd.Series([0.1, 0.2], index=["first", "second"], name="seconds")
    assert_array_equal(jc.Box({"t": (0, 1)}).rows(time), [[0.1], [0.2]])
    assert jc.Observations(time, time).y.shape == (2,)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: DOMAIN.rows({"t": [0], "x": [2], "T": [9]}), "has the unknown 'T'"),
        (lambda: DOMAIN.rows(pd.DataFrame([[0, 2, 3]], columns=list("txx"))), "repeats 'x'"),
        (lambda: DOMAIN.rows({"t": [0, 1], "x": [2, 2, 2]}), "one length"),
        (lambda: DOMAIN.rows({"t": pd.to_timedelta([1], "s"), "x": [2]}), "times as numbers"),
        (lambda: DOMAIN.rows(np.ma.masked_less(X, 0.1)), "nan.*Correct that row"),
        (lambda: jc.Observations([1, 2], {"p": [1, 2], "q": ["1", "n/a"]}), r"y\['q'\]"),
        (lambda: jc.Observations(X, Y, sd={"q": 1, "p": 2}), "y has none"),
        (lambda: jc.Runs(pd.DataFrame(X)[::-1], THETA, pd.DataFrame(Y)), "different orders"),
        (
            lambda: jc.Runs(
                pd.Series([1, 2], name="a"), pd.Series([3, 4], name="t"), [5, 6]
            ).arranged(("t",), ("a",)),
            r"jc\.Runs\(x, theta, y\)",
        ),
        (
            lambda: check_runs(jc.Runs(backwards(X, "tx"), THETA, Y) + jc.Runs(X, THETA, Y), FRAME),
            "without names were joined",
        ),
        (
            lambda: jc.Observations(None, pd.Series([1, 2], [0.5, 1.5])).arranged((), ("0.5", "2")),
            "lacks '2'",
        ),
    ],
)
def test_what_is_uncertain_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_what_is_masked_is_missing():
    y = np.ma.masked_equal([[1, -9999], [3, 4]], -9999)
    for spelling in y, list(y), {"p": y[:, 0], "q": y[:, 1]}, pd.DataFrame(y).astype("Int64"):
        assert_array_equal(jc.Observations([0, 1], spelling).y, [[1, np.nan], [3, 4]])
        assert jc.Runs([0, 1], [0, 1], spelling).finished.tolist() == [False, True]
    assert_array_equal(jc.Runs([0, 1], [0, 1], [np.nan, {"p": 1, "q": 2}]).finished, [False, True])


@pytest.mark.parametrize("model", [named_code, jc.black_box(named_code)])
def test_the_likelihood_pairs_outputs_and_errors_by_name(model):
    sd = np.array([0.1, 0.7])
    exact = stats.norm(np.transpose(code(X[:3].T, [0.4, 5.1])), sd).logpdf(MEASURED).sum()
    x, y = backwards(X[:3], "tx"), backwards(MEASURED, "pq")
    for data, noise_sd in [
        (jc.Observations(x, y, sd={"p_sd": 0.1, "q_sd": 0.7}), None),
        (jc.Observations(x, y, cov=np.diag(np.tile(sd[::-1] ** 2, 3))), None),
        (jc.Observations(x, y), pd.Series({"p": 0.1, "q": 0.7})),
    ]:
        problem = jc.Problem(model, PRIOR, noise_sd, domain=DOMAIN)
        assert_allclose(jc.log_posterior(problem, data, {"b": 5.1, "a": 0.4}), exact - np.log(2))
    with pytest.raises(ValueError, match="which output each noise_sd is for"):
        jc.Problem(model, PRIOR, sd, domain=DOMAIN).check(jc.Observations(x, y))


@pytest.fixture(scope="module")
def fitted():
    runs = jc.Runs(backwards(X, "tx"), backwards(THETA, "ab"), backwards(Y, "pq"))
    return jc.fit_surrogate(KEY, runs[:20], DOMAIN, PRIOR)


def test_a_surrogate_reads_by_name_also_once_updated_and_saved(fitted, tmp_path):
    more = jc.Runs(X[20:], backwards(THETA[20:], "ab"), pd.DataFrame(Y[20:], columns=["p", "q"]))
    jc.save(tmp_path / "stored", [fitted.update(more), more])
    surrogate, more = jc.load(tmp_path / "stored")
    assert surrogate.output_names == ("q", "p") and more.columns.theta == ("b", "a")
    theta = namedtuple("Theta", "b a")(5.0, 0.5)
    assert_allclose(surrogate.predict(backwards(X[:3], "tx"), theta).mean, MEASURED[:, ::-1], 2e-3)
    problem = jc.Problem(surrogate.mean_only(), PRIOR, {"p": 0.1, "q": 1})
    data = jc.Observations(X[:3], {"p": MEASURED[:, 0] + 1, "q": MEASURED[:, 1]})
    assert_allclose(jc.implausibility(problem, data, pd.Series({"b": 5, "a": 0.5})), 10, 1e-2)


def test_a_design_is_scored_by_name():
    problem = jc.Problem(lambda x, theta: jnp.array(code(x, theta)), PRIOR, 1.0, domain=DOMAIN)
    criterion = jc.criteria.Fisher("trace", over=pd.Series({"b": 5, "a": 0.5}))
    objective = jc.design_objective(KEY, problem, criterion, 3)
    frame = backwards(X[:3], "tx")
    for design in frame, jc.Observations(frame, MEASURED):
        assert_allclose(objective(design), (X[:3] ** 2).sum() + 3)


def test_a_misfit_pairs_outputs_by_name():
    def model(theta, u):
        return named_code(theta, u)

    cost = jc.robust.misfit(model, {"q": 12.0, "p": 5.0}, sd={"p": 1.0, "q": 0.5})
    assert cost([1.0, 2.0], [1.0, 5.0]) == (1**2 + 4**2) / 2


@pytest.mark.slow
def test_a_calibration_reads_its_runs_data_and_simulator_by_name():
    runs = jc.Runs(backwards(X[:6], "tx"), backwards(THETA[:6], "ab"), backwards(Y[:6], "pq"))
    data = jc.Observations(backwards(X[:3], "tx"), pd.DataFrame(MEASURED, columns=["p", "q"]))
    noise_sd = {"p": 0.01, "q": 0.02}
    result = jc.calibrate(KEY, named_code, DOMAIN, PRIOR, data, noise_sd, budget=40, runs=runs)
    assert_allclose(result.posterior.pooled.mean(axis=0), [0.5, 5], atol=0.02)
    predicted = result.posterior.predict(KEY, backwards(X[:3], "tx")).mean
    assert_allclose(predicted, MEASURED[:, ::-1], atol=0.02)
    with pytest.raises(ValueError, match="lacks 'q'"):
        jc.calibrate(KEY, lambda x, theta: {"p": 1, "r": 2}, DOMAIN, PRIOR, data, 0.1, budget=20)


@pytest.mark.slow
def test_a_robust_estimate_reads_its_environments_by_name():
    runs = jc.Runs(X, THETA, (THETA[:, 0] - X[:, 0]) ** 2 + (THETA[:, 1] - 2 * X[:, 1]) ** 2)
    surrogate = jc.fit_surrogate(KEY, runs, DOMAIN, PRIOR)
    survey = jc.robust.survey(KEY, surrogate, PRIOR, backwards(X, "tx"))
    assert_array_equal(survey.u, X)
    exact = X[:, 0].var() + 4 * X[:, 1].var()
    best = {"b": 2 * X[:, 1].mean(), "a": X[:, 0].mean()}
    assert_allclose(survey.evaluate(jc.robust.Mean(), best), exact, 0.3)
