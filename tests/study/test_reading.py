"""Study files and simulators' outputs, as people really write them."""

import math

import pytest

from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.outputs import parse_outputs
from jaxcalib.study.study import Study
from tests.study.kit import calls, edit, run, write


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("noise_sd", "noise", "did you mean 'noise_sd'"),
        ("[parameters]", "[parametres]", "did you mean 'parameters'"),
        ("workers", "budget", "it belongs in [runs]"),
        ("[0.2, 2]", "[2, 0.2]", "must be below"),
        ("[0.2, 2]", '{prior = "logunifrom", low = 1, high = 2}', "did you mean 'loguniform'"),
        ("budget = 20", "budget = 20000", "10000"),
        ("[runs]", "[design]\npoints = 2001\n[runs]", "2000"),
        ("workers = 1", 'sheet = "a"', "it belongs in [runs] or [field]"),
        ("{rate}", "{rates}", "did you mean {rate}"),
        ('"sh"', '"./absent"', "not a program"),
    ],
)
def test_a_bad_study_is_named(tmp_path, old, new, message):
    edit(study := write(tmp_path), old, new)
    assert message in run("calibrate", study, status=2)


@pytest.mark.parametrize(
    "text",
    ['{"B": 2, "a": [1.5]}', "[1.5, 2]", "1.5\n2\n", "step 1\nb: 2\na = 1.5D0", "log\n1.5 2"],
)
def test_forms_of_output(text):
    assert parse_outputs(text, ["a", "b"]) == {"a": 1.5, "b": 2}


@pytest.mark.parametrize(
    ("before", "retries", "reason", "starts"),
    [
        ("exit 0", 0, "without writing output.json", 1),
        ("""echo '{"amount": 1}' > "$3"; exit 1""", 1, "status 1", 2),
        ("""[ -e tried ] || { touch tried; echo '{"amount": 9}' > "$3"; exit 1; }""", 2, "", 2),
    ],
)
def test_how_a_run_ends(tmp_path, before, retries, reason, starts):
    study = Study(write(tmp_path, simulator=f"retries = {retries}", before=before))
    job = study.program.job(study.results, 1, {"time": 1.0, "rate": 1.0})
    assert (result := attend(job)) == attend(job) and reason in result.reason
    assert result.outputs == (None if reason else {"amount": pytest.approx(2 / math.e)})
    assert len(calls(tmp_path, "start")) == starts
