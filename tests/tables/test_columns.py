"""Which column is which: names, units, outputs that are not declared, and joins."""

import numpy as np
import pytest

from jaxcalib.tables.headings import units_differ
from tests.cases import outside_data
from tests.tables.kit import assert_field, refusal, runs_of, study, with_field, with_runs


def with_both(folder, runs, field, **sections):
    files = {"r.csv": runs, "f.csv": field}
    sections = {"simulator": "", "runs": 'files = "r.csv"', "field": 'file = "f.csv"'} | sections
    return study(folder, files, **sections)


@pytest.mark.parametrize(
    ("runs", "field"),
    [
        ("t,k,depth (m)\n1,1,2\n", "t,depth (mm)\n1,2000\n"),
        ("t [s],k,depth\n1,1,2\n", "t (min),depth\n1,2\n"),
        ("t,k,depth\n,,m\n1,1,2\n", "t,depth\n,cm\n1,200\n"),
        ("t,k,depth\ns,-,m\n1,1,2\n", "t,Depth [cm]\n1,200\n"),
    ],
)
@pytest.mark.parametrize("simulator", ["", 'outputs = ["depth"]'])
def test_other_units_are_refused(tmp_path, runs, field, simulator):
    assert "not converted" in refusal(with_both(tmp_path, runs, field, simulator=simulator))


def test_the_study_and_each_stacked_file_have_one_unit(tmp_path):
    own = with_field(tmp_path, "t,y (mm)\n1,2\n", simulator='outputs = ["y (m)"]')
    assert "not converted" in refusal(own)
    assert "not converted" in refusal(
        with_runs(tmp_path, "t,k,y (m)\n1,1,2\n", "t,k,y (ft)\n1,1,2\n")
    )


def test_spellings_of_a_unit():
    same = ["s|sec", "[m]|M", "µm|um", "°C|degC", "m/s²|m s^-2", "1/s|s-1", "MPa|MPA", "m|", "m|-"]
    other = ["m|mm", "mW|MW", "°C|K", "m/s|m s", "m2|m3", "%|g", "kg/m3|g/cm3", "1e3 m|m"]
    assert [pair for pair in same + other if units_differ(*pair.split("|"))] == other


def test_names_that_differ_in_case_alone(tmp_path):
    controls = "t = [0, 5]\nT = [250, 400]"
    assert_field(
        with_field(tmp_path, "T (K),t (s),y\n300,1,2\n", controls=controls), t=[1], T=[300]
    )
    assert "no column 't'" in refusal(with_field(tmp_path, "T (K),y\n300,2\n", controls=controls))
    own = with_both(tmp_path, "t (s),k,T (K)\n1,1,305\n", "T (K),t (s)\n300,1\n")
    assert runs_of(own) == [[1, 1, 305]] and own.field["T (K)"] == [300]
    assert_field(with_field(tmp_path, "t,y,Y,Y_sd\n1,2,30,4\n"), y=[2], y_sd=[np.nan])


@pytest.mark.parametrize("name", ["y_sd", "Y SD", "y (sd)", "y_sd [sec]", "y (s)_sd"])
def test_spellings_of_an_sd(tmp_path, name):
    assert_field(with_field(tmp_path, f"t,y (s),{name}\n1,2,0.5\n2,1,\n"), y_sd=[0.5, np.nan])


@pytest.mark.parametrize(
    ("text", "sections", "message"),
    [
        ("t,y\n1,2\n1.3,2\n", {"controls": "t = 1"}, "row 3, column 't' is 1.3"),
        ("t,g,y\n1,1.6,2\n", {"parameters": "k = [0, 1]\ng = 9.8"}, "fixes 'g' at 9.8"),
        ("t,k,y\n1,0.5,2\n1,0.7,2\n", {}, "a table of runs"),
        ("t,u,y\n1,0.9,2\n", {"more": "[environment]\nu = [0, 1]"}, "move it to [controls]"),
    ],
)
def test_an_input_in_the_field_file_is_not_ignored(tmp_path, text, sections, message):
    assert message in refusal(with_field(tmp_path, text, **sections))


def test_a_fixed_input_may_be_repeated_or_rule_runs_out(tmp_path):
    own = with_both(tmp_path, "t,k,y\n1,1,2\n3,1,4\n", "t,k,y\n1.0,0.7,2\n", controls="t = 1")
    own.check_tables()
    assert runs_of(own) == [[1, 1, 2], [3, 1, 4]] and own.field["y"] == [2]
    assert own.readings[0].left_out == {"a fixed input has another value": [3]}


@pytest.mark.parametrize("label", ["Unnamed: 0", "", "...1", "job", "Run No.", "#", "sample_id"])
def test_labels_are_no_outputs(tmp_path, label):
    own = with_both(tmp_path, f"{label},t,k,y\n0,1,1,2\n1,2,1,3\n", f"{label},t,y\n0,1,2\n")
    assert own.outputs == ["y"]


def test_outputs_that_look_like_labels_and_labels_that_look_like_outputs(tmp_path):
    own = with_both(tmp_path, "t,k,index,y[1],y[2]\n1,1,1.33,2,3\n", "t,index,y[2]\n1,1.4,3\n")
    assert own.outputs == ["index", "y[2]"]
    runs = "X,t,k,y\n" + "".join(f"{row},1,1,2\n" for row in range(1, 7))
    assert "counts the rows" in refusal(with_both(tmp_path, runs, "X,t,y\n1,1,2\n"))
    assert "'~2' is not" in refusal(with_both(tmp_path, "t,k,y,z\n1,1,2,3\n", "t,y,z\n1,2,~2\n"))


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("t,k\n3,0.5\n4,0.6\n", "y\n7\n8\n"),
        ("run,t,k\n1,3,0.5\n2,4,0.6\n", "Run,y\n2.0,8\n1.0,7\n"),
        ("job,t,k\na,3,0.5\nb,4,0.6\n", "job,y\nb,8\na,7\n"),
        ("folder,t,k\na,3,0.5\nb,4,0.6\n", "y,folder\n8,b\n7,a\n"),
        ("job,t,k\n#1,3,0.5\n#2,4,0.6\n", "job,y\n#2,8\n#1,7\n"),
        (",t,k\n0,3,0.5\n1,4,0.6\n", "Unnamed: 0,y\n1,8\n0,7\n"),
        (",index,t,k\n0,0,3,0.5\n1,1,4,0.6\n", ",index,y\n0,1,8\n1,0,7\n"),
        (",job,t,k\n0,11,3,0.5\n1,12,4,0.6\n", ",job,y\n0,12,8\n1,11,7\n"),
        ('"t" "k"\n"1" 3 0.5\n"2" 4 0.6\n', '"y"\n"2" 8\n"1" 7\n'),
        ("t,k\n3,0.5\n4,0.6\n", "k,y\n0.6,8\n0.5,7\n"),
        ("t,k,seconds\n3,0.5,0.1\n4,0.6,0.2\n", "y,seconds\n7,81.5\n8,93.1\n"),
        (f"id,t,k\n{10**18},3,0.5\n{10**18 + 1},4,0.6\n", f"id,y\n{10**18 + 1},8\n{10**18},7\n"),
        ("t,k,y\n3,0.5,7\n", "Y;K;T\n8;0,6;4\n"),
    ],
)
def test_files_are_joined_by_what_they_share(tmp_path, inputs, outputs):
    assert runs_of(with_runs(tmp_path, inputs, outputs)) == [[3, 0.5, 7], [4, 0.6, 8]]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ("t,k\n3,0.5\n4,0.6\n", "y\n7\n\n", "has 2 rows and"),
        ("job,t,k\n1,3,0.5\n2,4,0.6\n", "job,y\n1,7\n3,8\n", "same labels"),
        (",t,k\n0,3,0.5\n1,4,0.6\n", ",y\n2,7\n1,8\n", "another order"),
        ("job,t,k\na,3,0.5\nb,4,0.6\n", "case,y\nb,8\na,7\n", "another order"),
        ("t,k\n3,0.5\n4,0.6\n", "job,y\n2,8\n1,7\n", "another order"),
        ("t,k\n3,0.5\n4,0.6\n", "file,y\nrun_10.out,8\nrun_9.out,7\n", "another order"),
        ("Nr,t,k\n7,3,1\n2,4,1\n4,5,1\n", "Versuch,y\n4,7.5\n7,8\n2,9\n", "another order"),
        ("lot,t,k\na,3,1\na,4,1\nb,5,1\n", "lot,y\na,7\nb,8\na,9\n", "different orders"),
        ("job,run,t,k\na,1,3,1\nb,2,4,1\n", "job,run,y\nb,1,8\na,2,7\n", "different orders"),
        ("t,k\n3,0.5\n4,0.6\n", "k,y\n0.5,7\n0.7,8\n", "row 3, column 'k' differs"),
    ],
)
def test_a_doubtful_join_is_refused(tmp_path, inputs, outputs, message):
    assert message in refusal(with_runs(tmp_path, inputs, outputs))


def test_a_header_of_outputs_that_are_not_declared(tmp_path):
    outputs = "Project,Alpha\n\njob,depth\n-,mm\n2,8\n1,7\n"
    own = with_runs(tmp_path, "job,t,k\n1,3,0.5\n2,4,0.6\n", outputs, simulator="")
    assert own.outputs == ["depth"] and runs_of(own) == [[3, 0.5, 7], [4, 0.6, 8]]


@pytest.mark.parametrize(
    ("same", "other", "field"),
    [
        ("mm", "m", "# t y\n# s mm\n1 2\n"),
        ("mm", "m", "t,y\n#1/s,mm\n1,2\n"),
        ("mm", "m", "t,y\nTime,Depth\ns,mm\n1,2\n"),
        ("mm", "m", "t,y,unit\n1,2,mm\n"),
        ("%", "-", "t,y (%)\n1,2\n"),
        ("W/(m K)", "mW/(m K)", "t,y (W/(m K))\n1,2\n"),
    ],
)
def test_a_unit_counts_wherever_it_stands(tmp_path, same, other, field):
    def with_unit(unit):
        files = {"r.csv": f"t,k,y ({unit})\n1,1,2\n", "f.csv": field}
        return study(tmp_path, files, runs='files = ["r.csv"]', field='file = "f.csv"')

    with_unit(same).check_tables()
    assert "not converted" in refusal(with_unit(other))


def test_a_file_is_not_counted_twice(tmp_path):
    own = study(tmp_path, {"f.csv": "t,y\n1,2\n"}, field='file = ["f.csv", "./f.csv"]')
    assert "twice" in refusal(own)


def test_how_given_runs_ended(tmp_path):
    rows = ["7,ok", ",", "NaN,", "crashed,", "*****,", "0,FAILED", ",pending"]
    own = with_runs(tmp_path, "t,k,y,status\n" + "".join(f"1,1,{row}\n" for row in rows))
    assert runs_of(own) == [[1, 1, 7]] + [[1, 1]] * 5
    assert own.readings[0].left_out == {"not finished": [8]}
    assert "5 of the rows used are failed runs" in own.readings[0].sentence


def test_a_run_that_may_not_have_finished_is_no_result(tmp_path):
    text = "t,k,y,converged\n1,1,7,TRUE\n1,1,0.5,FALSE\n"
    assert runs_of(with_runs(tmp_path, text)) == [[1, 1, 7], [1, 1]]
    text = "t,k,y,status\n1,1,7,COMPLETED\n1,1,0,OUT_OF_MEMORY\n1,1,0,NODE_LOST\n"
    assert "row 4, column 'status' is 'node_lost'" in refusal(with_runs(tmp_path, text))


def test_environments_and_candidates_are_tables_too(tmp_path):
    files = {"u.csv": "day;U (m)\nMon;1,5\nTue;-9999\nWed;2,5\n", "c.csv": "T,h\n1,2\n3,2\n"}
    more = '[design]\ncandidates = "c.csv"\n[environment]\nu = {{ file = "u.csv"{} }}'
    assert "in [environment]" in refusal(study(tmp_path, files, more=more.format("")))
    own = study(tmp_path, more=(more := more.format(", missing = [-9999]")))
    assert own.environment["u"].tolist() == [1.5, 2.5] and own.candidates.tolist() == [[1], [3]]
    assert [reading.rows_left_out for reading in own.readings] == [1, 0]
    assert "fixes 'h' at 1" in refusal(study(tmp_path, more=more, controls="t = [0, 5]\nh = 1"))


def test_the_flyer_plate_is_joined_by_row(tmp_path):
    names = "Al.trial5.design.txt", "features_cdf104S.csv", "features_cdf_obs104S.csv"
    design, runs, field = (str(outside_data(f"al5083_flyer/{name}")) for name in names)
    sections = {"runs": f"files = {[design, runs]}", "field": f"file = {[field]}"}
    own = study(
        tmp_path, controls="", parameters="a = [0, 1]\nG1 = [0, 1]", simulator="", **sections
    )
    expected = (
        np.loadtxt(design, skiprows=1)[:, [0, 8]],
        np.loadtxt(runs, delimiter=",", skiprows=1),
    )
    np.testing.assert_equal(runs_of(own), np.hstack(expected))
