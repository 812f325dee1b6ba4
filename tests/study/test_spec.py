"""Mistakes in a study file are named."""

import pytest

from tests.study.kit import edit, run, write


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("noise_sd", "noise", "did you mean 'noise_sd'"),
        ("[parameters]", "[parametres]", "did you mean 'parameters'"),
        ("workers", "budget", "it belongs in [runs]"),
        ("[0.2, 2]", "[2, 0.2]", "must be below"),
        ("[0.2, 2]", '{prior = "logunifrom", low = 1, high = 2}', "did you mean 'loguniform'"),
        ("budget = 20", "budget = 20000", "10000"),
        ("[runs]", "[design]\npoints = 2001\n[runs]", "[design] points"),
        pytest.param("0.1", "[" * 2000, "not valid TOML", id="nested"),
        ("workers = 1", 'sheet = "a"', "it belongs in [runs] or [field]"),
        ("{rate}", "{rates}", "did you mean {rate}"),
        ('"sh"', '"./absent"', "not a program"),
    ],
)
def test_a_bad_study_is_named(tmp_path, old, new, message):
    edit(study := write(tmp_path), old, new)
    assert message in run("calibrate", study, status=2)
