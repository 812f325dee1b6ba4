"""Markers and patterns, and the files of PEST and of Dakota."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcalib.simulators.dakota import read_results
from jaxcalib.simulators.instructions import Instructions
from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.markers import Marker
from jaxcalib.simulators.pest_templates import PestTemplate, fitted
from jaxcalib.study.study import Study
from tests.cases import outside_data
from tests.study import kit

LOG = """
Peak flow (m3/s) ..... 1.5
Node  J1   JUNCTION   0.25   -1.75e+01  12:30  4
Peak flow (m3/s) .....2.5 at 14:00
Totals
  in    out
  3.5   4,5
"""


@pytest.mark.parametrize(
    ("marker", "text"),
    [
        (Marker("Peak flow"), "2.5"),
        (Marker("J1", number=2), "-1.75e+01"),
        (Marker("J1", number=4), "4"),
        (Marker("Totals", lines=2), "3.5"),
        (Marker("Totals", lines=2, number=2), "4,5"),
        (Marker(pattern=r"JUNCTION +(\S+)"), "0.25"),
        (Marker("Totals"), None),
        (Marker("Volume"), None),
    ],
)
def test_a_marker_gives_the_last_value_whole(marker, text):
    assert marker.find(LOG) == text


def test_a_study_reads_markers_from_any_file_and_fails_on_an_overflow(tmp_path):
    script = (
        "echo 'Peak (m3/s) 2.5' > r.rpt; echo 'n=7; amount = 1'; [ {rate} = 1.0 ] || echo n=****"
    )
    study = kit.with_command(tmp_path, "sh", "-c", script)
    places = "peak = { after = 'Peak', file = 'r.rpt' }, n = { pattern = 'n=([^;\\s]+)' }"
    kit.edit(study, 'outputs = ["amount"]', f"outputs = {{ amount = {{}}, {places} }}")
    assert attend(kit.add_job(study)).outputs == {"amount": 1, "peak": 2.5, "n": 7}
    assert "n = ****" in attend(kit.add_job(study, rate=2.0)).reason


def test_each_kind_of_instruction():
    text = """pif #
    #TIME# #=# !t!
    l1 w w !a! #%# !dum! !B!
    & t22 !c!
    l2 [d]1:4 [e]5:9 (f)13:14
    """
    output = "TIME 1\nTIME = 2.5\n x 3% skip,4.0 junk99 5\n\n1.252.5D1  -7.125 8\n"
    instructions = Instructions.parse(text, "a.ins", "a.out")
    expected = {"t": "2.5", "a": "3", "b": "4.0", "c": "5", "d": "1.25", "e": "2.5D1"}
    assert instructions.read(output) == expected | {"f": "-7.125"}
    assert instructions.names == list("tabcdef")
    with pytest.raises(ValueError, match=r"a\.out without 'd' in line 5"):
        instructions.read(output[: output.index("\n\n")])
    with pytest.raises(ValueError, match="line 2: 'x3'"):
        Instructions.parse("pif #\nl1 x3 !a!", "a.ins", "a.out")


def test_the_instruction_files_of_pest_read_the_listed_values():
    folder = outside_data("pest_files")
    listed = dict(map(str.split, (folder / "out1.dat.obf").read_text().splitlines()))
    output = (folder / "out1_copy.dat").read_text()
    for name, skipped in ("out1.dat.ins", set()), ("out1dum.dat.ins", {"h01_03", "h01_07"}):
        read = Instructions.parse((folder / name).read_text(), name, "out").read(output)
        assert listed.keys() - read.keys() == skipped
        for key in listed.keys() - skipped:
            assert float(read[key]) == pytest.approx(float(listed[key]), rel=1e-6)
    instructions = Instructions.parse((folder / "AOC_obs.txt.ins").read_text(), "ins", "out")
    table = (folder / "AOC_obs.txt").read_text()
    rows = [line.replace("%", " ").split()[1:12] for line in table.splitlines()[1:]]
    assert list(instructions.read(table).values()) == [cell for row in rows for cell in row]


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-90, 1e90), st.sampled_from([-1, 1]), st.integers(8, 26))
def test_a_value_fills_its_slot_with_nearly_all_the_digits_that_fit(size, sign, width):
    text = fitted(sign * size, width)
    assert len(text) <= width and "." in text
    assert float(text) == pytest.approx(sign * size, rel=5.1 * 10.0 ** (6 - width), abs=0)


def test_a_pest_template_keeps_its_columns():
    template = PestTemplate("ptf $\r\n{a} $K1   $$k2$ 7\r\n", "a.tpl")
    assert template.widths == {"k1": 7, "k2": 4}
    assert template.fill({"k1": "1.5", "k2": "2.25"}) == "{a}     1.52.25 7\r\n"


def test_results_are_read_as_dakota_reads_them():
    assert read_results("1.5 b\n2.5 a\n[ 1 2 ]\n", ["a", "b"]) == ["2.5", "1.5"]
    assert read_results("1.5 f1 2.5\n", ["a", "b"]) == ["1.5", "2.5"]
    with pytest.raises(ValueError, match="failure"):
        read_results("FAIL\n", ["a"])


@pytest.mark.parametrize(
    ("style", "reading"),
    [
        ("true", 'NR == 1 { n = $1 } NR == 2 { t = $1 } $2 == "rate" { r = $1 }'),
        ('"aprepro"', '$2 == "DAKOTA_VARS" { n = $4 } $2 == "time" { t = $4 } NR == 3 { r = $4 }'),
    ],
)
def test_a_dakota_driver_runs_as_it_is(tmp_path, style, reading):
    program = f'{reading} END {{ printf "%.15e f\\n", n * exp(-t * r) }}'
    (driver := tmp_path / "driver.sh").write_text(f'#!/bin/sh\nawk \'{program}\' "$1" > "$2"\n')
    driver.chmod(0o755)
    study = kit.with_command(tmp_path, "./driver.sh", simulator=f"dakota = {style}")
    assert attend(kit.add_job(study, 0.3)).outputs["amount"] == pytest.approx(2 * np.exp(-0.3))


CONTROL = """pcf
* control data
restart estimation
5 {count} 1 0 2
1 1 double point 1 0 0
10.0 -3.0 0.3 0.03 10
10.0 10.0 0.001
0.1
20 0.005 4 4 0.005 4
1 1 1
* parameter groups
all relative 0.01 0.0 switch 2.0 parabolic
* parameter data
A none relative 1.0 -2.0 6.0 all 2.0 -1.0 1
b log factor 0.5 0.01 10.0 all 1.0 0.0 1
c tied factor 1.5 0.01 30.0 all 1.0 0.25 1
d fixed factor 0.3 0.1 1.0 all 10.0 0.0 1
e none relative 0.1 -3.0 3.0 all 1.0 0.0 1
c b
* observation groups
early
late
* observation data
{rows}
* model command line
sh model.sh > model.out
* model input/output
model.tpl model.in
model.ins model.out
"""


def test_a_pest_set_up_calibrates_after_import(tmp_path):
    t = np.arange(1, 13.0)
    slopes = np.column_stack([2 + 0 * t, t + 3 * np.sin(t), np.cos(t)])
    rest = -1 + 0.25 * np.sin(t) + 3 * t**2 / 100
    sd = np.where(t < 7, 0.05, 0.2)
    y = slopes @ [1.7, 0.8, -0.6] + rest + sd * np.random.default_rng(0).normal(size=12)
    weights = np.append(1 / sd[:-1], 0)
    rows = (f"Y{i} {y[i]} {weights[i]} {'early' if i < 6 else 'late'}" for i in range(12))
    formula = "$1 + $2 * t + $3 * sin(t) + $4 * t * t / 100 + $5 * cos(t)"
    loop = f'for (t = 1; t < 13; t++) printf "t = %d %.9f\\n", t, {formula}'
    files = {
        "case.pst": CONTROL.format(count=12, rows="\n".join(rows)),
        "model.tpl": "ptf @\n" + " ".join(f"@{name:<12}@" for name in "aBcde") + "\n",
        "model.ins": "pif @\n" + "".join(f"@t =@ w w !y{i}!\n" for i in range(12)),
        "model.sh": f"awk '{{ {loop} }}' model.in",
        "model.out": "stale",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    said = kit.run("import", tmp_path / "case.pst")
    assert "1 / sd" in said["weights"] and said["next"].startswith("Next")
    assert "would be overwritten" in kit.run("import", tmp_path / "case.pst", status=2)

    found = kit.run("calibrate", tmp_path / "case.toml")
    white = slopes * weights[:, None]
    covariance = np.linalg.inv(white.T @ white)
    mean = covariance @ white.T @ (weights * (y - rest))
    for name, centre, width in zip("abe", mean, np.sqrt(np.diag(covariance)), strict=True):
        assert found["parameters"][name]["mean"] == pytest.approx(centre, abs=0.15 * width)
        assert found["parameters"][name]["sd"] == pytest.approx(width, rel=0.1)
    first = (study := Study(tmp_path / "case.toml")).runs()[0]
    assert (first.kind, first.inputs["b"]) == ("start", 0.5)
    received = json.loads((study.folder_of(first) / "input.json").read_text())
    assert received == {"a": 1, "b": 0.5, "c": 1.75, "d": 3, "e": 0.1}
    (unfitted,) = kit.table(tmp_path / "case-results" / "forecast.csv")
    width = np.sqrt(slopes[-1] @ covariance @ slopes[-1])
    assert float(unfitted["high"]) == pytest.approx(
        slopes[-1] @ mean + rest[-1] + 1.96 * width, abs=0.3 * width
    )
    best = np.loadtxt(tmp_path / "case-results" / "best" / "model.in")
    assert best[1] == pytest.approx(found["best"]["theta"]["b"], rel=1e-9)
    assert (tmp_path / "model.out").read_text() == "stale"
