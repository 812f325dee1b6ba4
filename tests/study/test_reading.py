"""Study files, tables and simulators' outputs, as people really write them."""

import math

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.outputs import parse_outputs
from jaxcalib.study.study import Study
from jaxcalib.tables import numerals
from tests.study.kit import calls, edit, run, write

CLEAN = "time,amount\n0.5,1.45\n1,0.94\n2,\n"
SPELLINGS = {
    "order and case": "AMOUNT , Time\n1.45,0.5\n0.94,1\n,2\n",
    "semicolons": "time;amount\r\n0,5;1,45\r\n1;0,94\r\n2;\r\n;\r\n",
    "quoted commas": 'time,amount\n"0,5","1,45"\n1,"0,94"\n2,NA\n',
    "tabs": "time\tamount\n5e-1\t1.45\n1\t9.4D-1\n2\t\n",
    "spaces": "# time   amount\n  0.5  1.45\n# moved the probe\n  1.0  0.94\n  2.0  nan\n",
    "title": "Température, série 3\n\ntime (s),amount [g],note\n0.5,1.45,a\n\n1,0.94,\n2,,lost\n",
    "units": "time,amount\ns,g\n0.5,1.45\n1,0.94\n2,-\n",
}


def assert_clean(study):
    field = Study(study).field
    np.testing.assert_equal([field["time"], field["amount"]], [[0.5, 1, 2], [1.45, 0.94, np.nan]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_a_table(tmp_path, text, encoding):
    study = write(tmp_path)
    (tmp_path / "field.csv").write_bytes(text.encode(encoding))
    assert_clean(study)


def test_one_unusual_sign_does_not_change_the_encoding(tmp_path):
    study = write(tmp_path)
    (tmp_path / "field.csv").write_text("time,amount\n1,−0.105\n", "utf-8")
    assert Study(study).field["amount"] == [-0.105]


def test_a_workbook(tmp_path):
    edit(study := write(tmp_path), "field.csv", "field.xlsx")
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in ["Trial 4"], [], ["Amount", "Time"], [1.45, 0.5], ["0.94", 1], [None, 2]:
        sheet.append(row)
    book.save(tmp_path / "field.xlsx")
    assert_clean(study)


def test_inputs_and_outputs_in_separate_files(tmp_path):
    edit(study := write(tmp_path), "[runs]", '[runs]\nfiles = ["in.csv", "out.csv"]')
    (tmp_path / "in.csv").write_text("run,rate,time\n1,0.5,3\n2,0.6,4\n")
    (tmp_path / "out.csv").write_text("run,amount\n2,\n1,0.25\n")
    (tmp_path / "field.csv").write_text("time,amount,Amount_SD\n1,0.9,0.2\n")
    done, failed = Study(study).given
    assert (done.inputs, done.outputs) == ({"time": 3, "rate": 0.5}, {"amount": 0.25})
    assert failed.failed and Study(study).field["amount_sd"] == [0.2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,amount\n1,0.9\n2,abc\n", "field.csv, row 3, column 'amount'"),
        ("time,amount\n,0.9\n", "row 2, column 'time' has no value"),
        ("time,amuont\n1,0.9\n", "did you mean 'amuont'"),
        ("time,amount\n1,0,9\n", "row 2 has 3 cells"),
        ('time,amount\n0.5,"1,450"\n', "decimals or thousands"),
        ("time,amount,Amount\n1,2,3\nTotal,2,3\n", "sums up"),
        ("1,0.9\n2,0.5\n", "needs a row of column names"),
        ("time,amount\n" + "1,1\n" * 200_001, "limit of 200,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    study = write(tmp_path)
    (tmp_path / "field.csv").write_text(text)
    assert message in run("calibrate", study, status=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("noise_sd", "noise", "did you mean 'noise_sd'"),
        ("[parameters]", "[parametres]", "did you mean 'parameters'"),
        ("workers", "budget", "it belongs in [runs]"),
        ("[0.2, 2]", "[2, 0.2]", "must be below"),
        ("[0.2, 2]", '{prior = "logunifrom", low = 1, high = 2}', "did you mean 'loguniform'"),
        ("budget = 20", "budget = 20000", "10000"),
        ("{rate}", "{rates}", "did you mean {rate}"),
        ('"sh"', '"./absent"', "not a program"),
    ],
)
def test_a_bad_study_is_named(tmp_path, old, new, message):
    edit(study := write(tmp_path), old, new)
    assert message in run("calibrate", study, status=2)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(".,"))
def test_every_number_reads_back(value, mark):
    assert numerals.parse(repr(value).replace(".", mark), {mark}) == value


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
