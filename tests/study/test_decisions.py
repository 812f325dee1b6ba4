"""A study's design for a target, and its choice of sensors."""

import numpy as np
import pytest

from tests.study import kit, test_series


@pytest.mark.slow
def test_sensors_come_from_the_stored_series_with_no_new_runs(tmp_path):
    path = test_series.lay(tmp_path, "time,level\n1,1.5\n5,3.5\n9,5.5\n")
    kit.run("calibrate", path)
    made = len(kit.calls(tmp_path, "start"))
    path.write_text(path.read_text() + '[design]\npoints = 2\nmeasure = ["level"]\n')
    found = kit.run("design", path)
    assert sorted(row["at"] for row in found["design"]) == [0, 10]
    # The level's slope shows `b`, so a target of the store at the end needs its own series.
    kit.edit(path, 'measure = ["level"]', 'target = { output = "store", at = { time = 10 } }')
    first = kit.run("design", path)["design"][0]
    assert first["series"] == "store" and first["at"] > 9
    assert len(kit.calls(tmp_path, "start")) == made
    assert len(kit.table(tmp_path / "study-results" / "design.csv")) == 2


@pytest.mark.slow
def test_sensors_before_any_run_or_measurement(tmp_path):
    field = "noise_sd = 0.1\n[design]\npoints = 3\n[runs]\nbudget = 30"
    path = test_series.lay(tmp_path, "", field, controls='[controls]\nsoil = ["sand", "clay"]')
    assert ("level", "clay") in {
        (row["series"], row["soil"]) for row in kit.run("design", path)["design"]
    }


@pytest.mark.slow
def test_a_design_aims_at_an_output_that_is_not_measured(tmp_path):
    source = "def f(time, rate, k): return {'amount': rate * time + k * (5 - time), 'peak': k**2}"
    path = kit.with_function(tmp_path, source, budget=40, simulator="workers = 2")
    kit.edit(path, 'outputs = ["amount"]', 'outputs = ["amount", "peak"]')
    kit.edit(path, "[simulator]", "k = [1, 2]\n[simulator]")
    design = '[design]\nmeasure = "amount"\npoints = 1\ntarget = "peak"'
    kit.edit(path, '[field]\nfile = "field.csv"', f"{design}\n[field]")
    assert "needs at = { time = ... }" in kit.run("design", path, status=2)
    kit.edit(path, '"peak"\n', '{ output = "peak", at = { time = 1 } }\n')
    found = kit.run("design", path)
    assert np.isclose(found["design"][0]["time"], 0, atol=0.1)
    assert found["score"]["criterion"] == "KL of the target"
