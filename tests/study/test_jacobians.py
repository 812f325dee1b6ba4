"""A study whose simulator gives its derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcalib.simulators.jobs import attend
from jaxcalib.study.field import Output
from jaxcalib.study.sampling import JacobianSampler
from jaxcalib.study.study import Study, record_result
from tests.study import kit, test_series

MORE = """held = { value = 1 }
twin = { tied = "rate", scale = 3 }
k = { low = 0, high = 9, size = 2, scale = 10 }
[simulator]
jacobian = true"""
NAMED = (
    "amount = 7\\ndamount/drate = 1\\ndamount/dtwin = 2\\ndamount/dk[0] = 4\\ndamount/dk[1] = 5\\n"
)
SERIES = """
import numpy as np

def f(a, b, c):
    t = np.linspace(0, 10, 41)
    level, flow = a * np.exp(b * t / 10) + c * t, a * b + 0 * t
    jacobian = {
        "level": np.column_stack([(level - c * t) / a, (level - c * t) * t / 10, t]),
        "flow": np.tile([b, a, 0], (41, 1)),
    }
    return {"time": t, "level": level, "flow": flow}, jacobian
"""


@pytest.mark.parametrize(
    "simulator",
    [
        "def f(x, theta): return 7, [1, 99, 2, 4, 5]",
        "def f(x, theta): return {'amount': 7}, {'amount': [1, 99, 2, 4, 5]}",
        ["printf", NAMED],
        ["echo", "7 1 2 4 5"],
    ],
)
def test_derivatives_are_chained_through_ties_and_scales(tmp_path, simulator):
    if isinstance(simulator, str):
        path = kit.with_function(tmp_path, simulator)
    else:
        path = kit.with_command(tmp_path, *simulator)
    kit.edit(path, "[simulator]", MORE)
    with (study := Study(path)).locked():
        run = kit.store_run(study, dict.fromkeys(study.spec.inputs, 1.0))
        record_result(run, attend(study.job(run)))
    assert run.outputs["amount"] == 7 and study.outputs == ["amount"]
    assert JacobianSampler(study.spec, [Output("amount")], list)(run).tolist() == [[7, 40, 50]]


@pytest.mark.slow
def test_a_series_is_calibrated_and_forecast_from_a_few_runs(tmp_path):
    t = np.arange(11.0)
    table = "time,level\n" + "".join(f"{s},{1.2 * np.exp(0.05 * s) + 2 * s}\n" for s in t)
    path = test_series.lay(tmp_path, table, model=SERIES)
    kit.edit(path, "workers = 2", "workers = 1\njacobian = true\n[runs]\nbudget = 14")
    found = kit.run("calibrate", path)
    assert found["reliable"]
    forecast = kit.table(tmp_path / "study-results" / "forecast.csv")
    assert {row["output"] for row in forecast} == {"level", "flow"}
    level = np.array(
        [[row["time"], row["median"]] for row in forecast if row["output"] == "level"], float
    )
    assert_allclose(level[:, 1], 1.2 * np.exp(0.05 * level[:, 0]) + 2 * level[:, 0], atol=0.05)


@pytest.mark.slow
def test_a_missing_derivative_is_named(tmp_path):
    path = test_series.lay(tmp_path, "time,level\n1,2\n2,3\n")
    kit.edit(path, "workers = 2", "workers = 2\njacobian = true")
    assert "gave no series 'dlevel/da'" in kit.run("calibrate", path, status=1)
