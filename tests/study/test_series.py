"""Studies of series: matching the measurements, windows, forecasts, and the manual's examples."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm
from scipy.optimize import least_squares

from jaxcalib.analysis.scores import fit_scores
from jaxcalib.simulators.jobs import attend
from jaxcalib.study import problem, tasks
from jaxcalib.study.study import Study, record_result
from tests.study import kit

EXAMPLES = Path(__file__).parents[2] / "examples"
# Three series that are linear in the parameters, on steps that differ from run to run.
LINEAR = """
import os
import numpy as np

def f(a, b, c, soil="sand", doses=1):
    with open(os.path.dirname(__file__) + "/calls", "a") as calls:
        calls.write(f"start 0 0\\n")
    t = np.linspace(0, 10, 400 + int(100 * a))
    level = doses * (a + b * t) + {"sand": 0, "clay": 3, "loam": -1}[soil] * c
    return {"time": t, "level": level, "flow": c * np.sin(t / 3) + a, "store": b * t + c, "rain": t}
"""
STUDY = """
{controls}
[parameters]
a = [0, 2]
b = [-1, 1]
c = [0, 3]
[simulator]
python = "model:f"
series = {{ axis = "time" }}
workers = 2
[field]
{field}
"""


def lay(folder, table, field='file = "field.csv"\nnoise_sd = 0.1', model=LINEAR, controls=""):
    (folder / "model.py").write_text(model)
    (folder / "field.csv").write_text(table)
    (path := folder / "study.toml").write_text(STUDY.format(field=field, controls=controls))
    return path


def with_runs(path, count=2, **controls):
    with (study := Study(path)).locked():
        for step in range(count):
            run = kit.store_run(study, controls | {"a": 1.0 + step, "b": 0.5, "c": 2.0})
            record_result(run, attend(study.job(run)))
            study.store.save([run])
    return Study(path)


def measured(study):
    records = study.comparison.fitted.records
    return sorted(zip(records.name, records.at.tolist(), records.y.tolist(), strict=True))


WIDE = (
    "Time (h),Level,flow,rain,operator\n1,1.5,,1,ab\n2.5,2.25,2.4,2.5,ab\n2.5,2.5,,2.5,cd\n9,,,9,\n"
)
LONG = "probe;time;reading\nflow;2,5;2,4\nlevel;2,5;2,5\nLEVEL;1;1,5\nlevel;2,5;2,25\nflow;9;\n"
LONG_KEYS = 'file = "field.csv"\nlong = { name = "probe", value = "reading" }\nnoise_sd = 1'


def test_wide_long_and_separate_tables_give_the_same_measurements(tmp_path):
    expected = [("flow", 2.5, 2.4), ("level", 1, 1.5), ("level", 2.5, 2.25), ("level", 2.5, 2.5)]
    wide = with_runs(lay(tmp_path, WIDE))
    assert measured(wide) == expected and "rain: not fitted" in wide.notes[0]
    assert wide.readings[0].left_out == {"nothing measured": [5]}
    np.testing.assert_allclose(
        tasks.posterior_task(wide).sample(wide.runs()[0]),
        [1.5, 2.25, 1 + 2 * np.sin(2.5 / 3)],
        1e-4,
    )
    assert measured(Study(lay(tmp_path, LONG, LONG_KEYS))) == expected
    (tmp_path / "b.txt").write_text("# time (h), q (l/s)\n2.5 2.4\n")
    files = 'file = { level = "field.csv", flow = "b.txt" }\nnoise_sd = 1'
    assert measured(Study(lay(tmp_path, "time,h\n1,1.5\n2.5,2.25\n2.5,2.5\n", files))) == expected


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("time,level\n1,1\n10.01,2\n", "", "from 0 to 10, and so not at time = 10.01"),
        ("time,level\n2020-01-01,1\n", "", "as dates, and the simulator as numbers"),
        ("time,level\n1,1\n,2\n", "", "row 3, column 'time' has no value"),
        ("time,level,flows\n1,1,2\n", "", "spelt much like 'flow'"),
        ("time,head\n1,1\n", "", "no column for any output"),
        ("time,level\n1,1\n2,-9999\n3,2\n", "", "looks like a code"),
        ("time,level\n1,1\n", "calibrate = [2020-01-01, 2021-01-01]", "window of dates"),
        ("time,level\n1,1\n", "validate = [0, 2]", "no measurement to fit"),
        ("n,time,v\nlevl,1,1\n", 'long = { name = "n", value = "v" }', "did you mean 'level'"),
    ],
)
def test_measurements_that_cannot_be_matched_are_refused(tmp_path, table, keys, message):
    study = with_runs(lay(tmp_path, table, f'file = "field.csv"\nnoise_sd = 1\n{keys}'), 1)
    with pytest.raises(ValueError, match=message):
        study.compared()


def test_a_time_outside_the_run_is_refused_after_the_first_few_runs(tmp_path):
    error = kit.run("calibrate", lay(tmp_path, "time,level\n1,1\n11,2\n"), status=2)
    assert "Nothing is extrapolated" in error and len(kit.calls(tmp_path, "start")) <= 4


def test_a_window_of_days_takes_in_its_last_day(tmp_path):
    model = """
import pandas as pd
def f(a, b, c):
    return pd.Series(a, pd.date_range("2020-01-01", "2020-01-20", freq="h"), name="level")
"""
    rows = "13/01/2020 00:00,bad\n14/01/2020 00:00,1\n15/01/2020 23:00,2\n16/01/2020 00:00,3\n"
    windows = "calibrate = [2020-01-14, 2020-01-15]\nvalidate = [2020-01-16, 2020-01-31]"
    study = with_runs(lay(tmp_path, f"time,level\n{rows}", f'file = "field.csv"\n{windows}', model))
    assert study.comparison.fitted.y.tolist() == [[1, 2]] and study.comparison.held_out.y == [3]


def test_series_of_one_kind_share_their_unknown_errors(tmp_path):
    model = 'def f(a, b, c): return dict.fromkeys(["time", "h1", "h2", "h3", "q"], range(40))'
    noise = np.random.default_rng(0).normal(size=(40, 4)) * [1, 1.3, 20, 1]
    table = pd.DataFrame(noise, columns=["h1", "h2", "h3", "q"]).to_csv(index_label="time")
    study = with_runs(lay(tmp_path, table, 'file = "field.csv"\nerrors = "normal"', model), 1)
    names = problem.noise_model(study, problem.observations(study)).prior.free
    assert names == ("noise_sd[h1 and 1 more]", "noise_sd[h3]", "noise_sd[q]")


def test_a_long_table_serves_a_table_of_runs(tmp_path):
    (tmp_path / "runs.csv").write_text("a,u,v\n0.1,1.5,2.5\n0.7,3.5,0.5\n")
    (tmp_path / "field.csv").write_text("probe,reading,sd\nv,2.25,0.5\n")
    keys = f"[parameters]\na = [0, 1]\n[runs]\nfiles = 'runs.csv'\n[field]\n{LONG_KEYS}"
    (tmp_path / "study.toml").write_text(keys)
    fitted = Study(tmp_path / "study.toml").comparison.fitted
    assert (fitted.outputs[0].name, fitted.y.tolist(), fitted.sd.tolist()) == (
        "v",
        [[2.25]],
        [[0.5]],
    )


def test_the_scores_match_their_definitions():
    measured = np.array([1.0, 2, 3, 6])
    scores = fit_scores(measured, 2 * measured)
    assert scores == pytest.approx((4, np.sqrt(12.5), 1 - 12.5 / 3.5, 1 - np.sqrt(2)))
    assert np.isnan(fit_scores(measured - 3, measured).kge)


def test_a_study_forecasts_and_takes_new_measurements_without_new_runs(tmp_path):
    t, rng = np.linspace(0.2, 9.8, 49), np.random.default_rng(1)
    one, zero = np.ones_like(t), np.zeros_like(t)
    slopes = np.array([[one, t, zero], [one, zero, np.sin(t / 3)]]).transpose(2, 0, 1)
    y = slopes @ [1.2, 0.3, 2] + 0.1 * rng.normal(size=(49, 2))
    y[t > 7.1] += 5  # The validation window must not pull the fit.
    y[3, 0] = np.nan

    def table():
        return pd.DataFrame({"time": t, "level": y[:, 0], "flow": y[:, 1]}).to_csv(index=False)

    def assert_exact(found):
        used = np.isfinite(y) & ((t > 0.5) & (t < 7.1))[:, None]
        covariance = np.linalg.inv(slopes[used].T @ slopes[used]) * 0.01
        mean = covariance @ slopes[used].T @ y[used] / 0.01
        for name, centre, sd in zip("abc", mean, np.sqrt(np.diag(covariance)), strict=True):
            assert found["parameters"][name]["mean"] == pytest.approx(centre, abs=0.1 * sd)
            assert found["parameters"][name]["sd"] == pytest.approx(sd, rel=0.07)
        return mean, covariance

    keys = 'file = "field.csv"\nnoise_sd = 0.1\ncalibrate = [0.5, 10]\nvalidate = [7.1, 10]'
    study = lay(tmp_path, table(), keys)
    mean, covariance = assert_exact(found := kit.run("calibrate", study, "--budget", 16))
    scores = {(each["output"], each["window"]): each for each in found["scores"]}
    assert scores["flow", "validation"]["rmse"] == pytest.approx(5, abs=0.1)
    assert scores["flow", "validation"]["inside_band"] == 0
    forecast = pd.read_csv(found["forecast"]).groupby("output").last()
    for name, slope, noise, column in [
        ("store", np.array([0, 10, 1]), 0, "high"),
        ("level", np.array([1, 10, 0]), 0.1, "measurement_high"),
    ]:
        sd = np.sqrt(slope @ covariance @ slope + noise**2)
        assert forecast.loc[name, column] == pytest.approx(slope @ mean + 1.96 * sd, abs=0.2 * sd)
    page = Path(found["report"]).read_text()
    for words in "NSE", "Forecasts", "The best run", "affects", "series level, flow, store, rain":
        assert words in page

    calls, y[3, 0] = len(kit.calls(tmp_path, "start")), 2.4
    kit.run("prune", study)
    assert_exact(kit.run("calibrate", lay(tmp_path, table(), keys), "--budget", calls))
    assert len(kit.calls(tmp_path, "start")) == calls
    assert kit.run("report", study)["scores"][0]["measurements"] == 33


@pytest.mark.slow
def test_controls_may_be_named_levels_and_integers(tmp_path):
    t, rng, rows, slopes = np.linspace(1, 9, 9), np.random.default_rng(2), [], []
    for soil, shift, doses in ("Clay", 3, 1), ("loam", -1, 2):
        slopes += [[doses, doses * each, shift] for each in t]
        rows += [(soil, doses, each) for each in t]
    y = np.array(slopes) @ [1.2, 0.3, 2] + 0.1 * rng.normal(size=18)
    table = (
        pd.DataFrame(rows, columns=["soil", "doses", "time"]).assign(level=y).to_csv(index=False)
    )
    controls = "[controls]\nsoil = ['sand', 'clay', 'loam']\n"
    controls += "doses = { low = 1, high = 3, integer = true }"
    found = kit.run("calibrate", study := lay(tmp_path, table, controls=controls))
    covariance = np.linalg.inv(np.transpose(slopes) @ slopes) * 0.01
    mean = covariance @ np.transpose(slopes) @ y / 0.01
    for name, centre, sd in zip("abc", mean, np.sqrt(np.diag(covariance)), strict=True):
        assert found["parameters"][name]["mean"] == pytest.approx(centre, abs=0.2 * sd)
    runs = kit.table(tmp_path / "study-results" / "runs.csv")
    assert {run["soil"] for run in runs} <= {"sand", "clay", "loam"}
    assert {run["doses"] for run in runs} <= set("123") and found["runs"]["failed"] == 0
    # The store holds a level's name, which survives a change of their order.
    kit.edit(study, "'sand', 'clay', 'loam'", "'loam', 'sand', 'clay'")
    with (reordered := Study(study)).locked(keep_runs=True):
        named = [reordered.spec.named(run.inputs)["soil"] for run in reordered.runs()]
    assert named == [run["soil"] for run in runs]


def test_a_store_of_format_1_takes_series_after_its_upgrade(tmp_path):
    (tmp_path / "study-results").mkdir()
    store = shutil.copy(
        Path(__file__).with_name("format-1.sqlite"), tmp_path / "study-results/runs.sqlite"
    )
    query = "SELECT * FROM runs ORDER BY id"
    with closing(sqlite3.connect(store)) as connection:
        before = connection.execute(query).fetchall()
    with (study := Study(lay(tmp_path, WIDE))).locked(fresh=True):
        pass
    assert with_runs(study.path).witnesses()[0][0].names == ["level", "flow", "store", "rain"]
    with closing(sqlite3.connect(store)) as connection:
        assert connection.execute(query).fetchall()[: len(before)] == before


def test_a_measurement_may_be_added_to_the_file_that_drives_the_model(tmp_path):
    shutil.copytree(EXAMPLES / "hymod", tmp_path, dirs_exist_ok=True)
    inputs = {
        "capacity": 200,
        "shape": 0.5,
        "quick_share": 0.5,
        "slow_rate": 0.05,
        "quick_rate": 0.5,
    }
    with (study := Study(tmp_path / "study.toml")).locked():
        record_result(run := kit.store_run(study, inputs), attend(study.job(run)))
        study.store.save([run])
    record = pd.read_csv(tmp_path / "record.csv", sep=";")
    for column, changes in ("flow (mm)", []), ("rain (mm)", ["file record.csv"]):
        record.loc[410, column] = 1.23
        record.to_csv(tmp_path / "record.csv", sep=";", index=False)
        assert Study(study.path).store.changes() == changes


@pytest.mark.skipif(not shutil.which("ngspice"), reason="ngspice is not installed")
def test_the_circuit_of_the_manual_matches_its_closed_form(tmp_path):
    shutil.copytree(EXAMPLES / "rlc", tmp_path, dirs_exist_ok=True)
    found = kit.run("calibrate", tmp_path / "study.toml")
    time, *measured = np.loadtxt(tmp_path / "scope.csv", delimiter=",", skiprows=1).T

    def residuals(logs):
        step, load, coil, inductance, capacitance = np.exp(logs)
        matrix = np.array([[-50 - coil, -1], [1, -1 / load]]) / [[inductance], [capacitance]]
        steady = -np.linalg.solve(matrix, [step / inductance, 0])
        current, out = (steady - expm(matrix * (time - 5e-7)[:, None, None]) @ steady).T
        return np.ravel(np.array([step - 50 * current, out]) - measured) / 0.03

    fit = least_squares(residuals, np.log([5, 1000, 12, 0.01, 1e-6]))
    sds = np.exp(fit.x) * np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    for own, best, sd in zip(found["parameters"].values(), np.exp(fit.x), sds, strict=True):
        assert abs(own["q50"] - best) < 0.25 * sd and own["sd"] == pytest.approx(sd, rel=0.12)
    netlist = (tmp_path / "study-results" / "best" / "parts.inc").read_text()
    assert found["reliable"] and f"Rcoil a n {found['best']['theta']['coil']}" in netlist


@pytest.mark.slow
def test_the_catchment_of_the_manual_gives_back_its_parameters(tmp_path):
    shutil.copytree(EXAMPLES / "hymod", tmp_path, dirs_exist_ok=True)
    found = kit.run("calibrate", tmp_path / "study.toml")
    for own, truth in zip(
        found["parameters"].values(), [220, 0.6, 0.6, 0.03, 0.5, 0.05, 2.8], strict=True
    ):
        assert abs(own["mean"] - truth) < 3 * own["sd"]
    assert found["reliable"] and found["scores"][1]["inside_band"] > 0.9
