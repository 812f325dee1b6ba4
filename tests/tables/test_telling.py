"""`tell` stores a result with the run that it is of, or stores nothing."""

import pytest

from jaxcalib.study.commands.tell import tell
from tests.study.kit import store_run
from tests.tables.kit import study

ASKED = [(1.23456789, 7.2345678e-7), (4.0, 0.02), (2.0, 0.5), (2.0001, 0.5)]


def told(folder, text, **sections):
    parameters = 'k = { prior = "loguniform", low = 1e-8, high = 1 }'
    own = study(folder, {"told.csv": text}, parameters=parameters, **sections)
    own.results.mkdir(exist_ok=True)
    for t, k in ASKED:
        store_run(own, {"t": t, "k": k}, "asked")
    try:
        tell(own, [folder / "told.csv"])
    except ValueError as error:
        assert {record.status for record in own.store.runs()} == {"asked"}
        return str(error)
    assert own.readings[-1].role == "tell"
    return [(record.outputs or {}).get("y", record.status) for record in own.store.runs()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run,t,k,y\n1,1.235,7.23e-7,5\n", [5, "asked", "asked", "asked"]),
        ("t,k,y\n2.0001,0.5,6\n1.235,7.23e-7,5\n", [5, "asked", "asked", 6]),
        ('"run" "y"\n"1" 1 5\n"2" 2 NA\n"3" 3 NaN\n', [5, "asked", "failed", "asked"]),
        ("run,y\n1,\n2,#N/A\n3,-\n4,failed\n", ["asked", "asked", "asked", "failed"]),
        ("run,y,status\n1,5,ok\n2,0,Failed\n3,NA,timeout\n", [5, "failed", "failed", "asked"]),
    ],
)
def test_results_go_to_their_runs(tmp_path, text, expected):
    assert told(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run,t,k,y\n2,4,0.02,1\n1,1.2346,0.0000,5\n", "row 3, column 'k' is not the input"),
        ("run,t,k,y\n1,1.2346,0.000001,5\n", "column 'k' is not the input"),
        ("t,k,y\n1.2346,0.0000,5\n", "column 'k' is not the input"),
        ("run,t,y\n2,1.2346,5\n", "column 't' is not the input"),
        ("t,k,y\n2.00,0.5,6\n", "could be several runs"),
        ("run,y\n9,5\n", "not the number of a run"),
        ("run,y\n,5\n", "not the number of a run"),
        ("run,y\n1,5\n1,6\n", "row 3 conflicts"),
        ("run,y\n1,5\n2,-9999\n", "missing = [-9999.0] in [runs]"),
        ("run,y,status\n1,0,running\n", "may not be final"),
    ],
)
def test_a_doubtful_result_stores_nothing(tmp_path, text, message):
    assert message in told(tmp_path, text)


def test_a_named_code_is_a_failure(tmp_path):
    assert told(tmp_path, "run,y\n1,5\n2,-9999\n", runs="missing = [-9999]")[:2] == [5, "failed"]


def test_a_run_with_some_of_its_outputs_is_refused(tmp_path):
    assert "'z' is blank" in told(tmp_path, "run,y,z\n1,5,NA\n", simulator='outputs = ["y", "z"]')


def test_results_have_the_unit_of_the_measurements(tmp_path):
    (tmp_path / "f.csv").write_text("t,y (m)\n1,2\n")
    assert "not converted" in told(tmp_path, "run,y (mm)\n1,5\n", field='file = "f.csv"')
