"""A program's output is its last statement of that name, or the run has failed."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcalib.simulators.outputs import parse_outputs

LAST_LINES = [
    "y = 5.3 (converged)",
    "y = 5.3 mm",
    "y=5.3mm",
    "y = 5.3 m/s",
    "y = 5.3 +/- 0.1",
    "y = 5.3 after 12 iterations",
    "y = 5.3.",
    "y = 5.3 1/s",
    "y=5.3V",
    "results:\n  y: 5.3\ny converged",
    "y = 5.3\nWrote y to file\ntook 3 s total",
    "case,status,y\nA,ok,5.3",
    "z,y\n7,5.3\nsteps: 400",
    "y   =  5.300000e+00 at=  2.0e-03",
    "y: 0.53D+01",
    "y\t5.3",
    "y,5.3",
    "| y | 5.3 |",
    "y ........ 5.3",
    "y ....: 5.3",
    "y (mm) = 5.3",
    "y [m/s]: 5.3",
    "y -> 5.3",
    "y is 5.3",
    "y converged to 5.3",
    "Final y = 5.3",
    "The final value of y is 5.3",
    "step 12: y = 5.3, z = 7",
    "t=2.0 y=5.3 z=7",
    "iter 3 y 5.3 z 7",
    "[12:00:01] y = 5.3",
    "2027-01-04 12:00:01,123 - INFO - y = 5.3",
    "*** y = 5.3",
    '[1] "y = 5.3"',
    "\x1b[32my = 5.3\x1b[0m",
    "y = 2\ry = 5.3",
    "y =\n\n    5.3000\n\nsteps =\n\n   400",
    '{"y": 5.3, "error": {"y": 0.1}}',
    '{\n  "y": [\n    5.3\n  ],\n  "error": {\n    "y": 0.1\n  }\n}\nbye',
    "{'z': 1, 'y': np.float64(5.3)}",
    "z,y\n7,5.3",
    "peak flow   y\n7   5.3",
    "#  z (s)  y (m)\n------  -----\n 7  5.3\nDone in 3 s.",
    "y = 5.3\nsteps:\n400",
    "y = 5.3\nmax y = 9\ny_max = 9\ndy = 9\nx-y = 9\nerror in y = 9\nY = 9",
    "y = 5.3\nWriting y to out2.dat\nElapsed: 3 s",
    "y = 5.3\nbest y = 5.3",
    "y = 5.3\ny' = 9\ny+ = 9\n|y| = 9\nlog(y) = 9\ny (error) = 9\ntotal y = 9\ninlet y = 9",
    "y = 5.3\ny converged in 12 iterations",
    "y (min) = 2\ny (min) = 5.3",
    "y = 5.3, failed = 0",
    "y (arb. units) = 5.3",
    "y: MAX(v(out))=5.3 FROM 0 TO 0.001",
    "$y\n[1] 5.3",
]
FAILING_LINES = [
    *(f"y = {value}" for value in ["********", "-nan(ind)", "NaN", "-Infinity", "1.#INF00", "NA"]),
    *(f"y = {value}" for value in ["", "undefined", "1e999", "5,3", "1 234.5", "1.5 2.5", "1_000"]),
    *(f"y = {value}" for value in ["[1.5, 2]", "(1.5,2.0)", "1.5+2i", "1/3", "12:30", "0x1F"]),
    *(f"y = {value}" for value in ["5.3k", "5.3meg", "5.3e", "5.3e-", "5.3 x 10^-3", "5.3 E-03"]),
    *(f"y = {value}" for value in ["<0.01", "1.2.3", "2027-01-04", "1.5 -> 2.5", "1.5 nan"]),
    *(f"y {value}" for value in ["********", "N/A", "---", "with 100 cells: 2.5", "= 2*x = 6"]),
    *(f"y = 5.3 {remark}" for remark in ["(not converged)", "DIVERGED", "million"]),
    *(f"y {operator} 2.5" for operator in ["<=", ">=", "!=", "+=", "*="]),
    "y(f) = 2.5",
    "y (mm) = 2.5\ny (in) = 0.1",
    "y: 12 iterations",
    "took 3 y 200 d",
    "<y>2.5</y>",
    '{"z": 1, "y": 2.',
    'Measurement "y" FAIL\'ed',
    "y could not be computed",
    "ERROR: y is undefined",
    "ERROR y = NaN",
    "Could not compute y.",
    '{"final": {"y": 2.5}}',
    "y at t = 5: 2.5",
    "best y = 2.5",
    "x - y = 2.5",
    "u(y=0.5) = 3",
    "y(10) = 2.5",
    "# y = 2.5",
    "y =\n 1.5\n 2.5",
    "y =\n 1.0e+03 *\n 1.5",
    "t y\n0 1.5\n1 2.5",
    "t y\n0 1.5\nwarning: step halved\n1 2.5",
    "t y\n0 1.5\n1 2.5\nt y\n2 3.5",
    "t y\n0 ********",
    "final y,z\n2.5,7",
    "errors:\n  y: 0.1",
    "writing y\nstep 3",
    "t,y\nn/a,n/a",
    "y,y\n1.5,2.5",
    '{"y": null}',
    '{"y": true}',
]


@pytest.mark.parametrize("last", LAST_LINES)
def test_the_last_statement_counts(last):
    assert parse_outputs(f"y = 1.0\n{last}\n", ["y"]) == {"y": 5.3}


@pytest.mark.parametrize("last", FAILING_LINES)
def test_nothing_falls_back_to_an_earlier_statement(last):
    with pytest.raises(ValueError, match=r"y|cut short"):
        parse_outputs(f"y = 1.0\n{last}\n", ["y"])


@pytest.mark.parametrize(
    "text",
    [
        '{"B": 2, "a": [1.5]}',
        '[{"b": 2, "a": "1.5"}]',
        "[1.5, 2]",
        "[1.5 2. ]",
        "1.5\n2\n",
        "1.5,2",
        "# written by solver 2.1\n1.5 2",
        "# t b (m) a (s)\n7 2 1.5",
        "[1] 1.5 2.0",
        "ans =\n\n  1.5000  2.0000\n",
        "step 1\nb: 2\na = 1.5D0",
        "A = 1.5\nB = 2\nThat took a total of 3 s",
        "b,a\n2.0,1.5",
        "t b\n7 2.0\nt a\n7 1.5",
        ',"b","a"\r\n0,2.0,1.5\r\n',
        "b\ta\nm\ts\n2.0\t1.5",
    ],
)
def test_forms_of_output(text):
    assert parse_outputs(text, ["a", "b"]) == {"a": 1.5, "b": 2}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ERROR at step\n17",
        "Elapsed time\n0.35",
        "steps\n400",
        "# time (s)\n400",
        "1.0\n2.0",
        "1,5",
        ",1.5",
        "index diameter\n" + "".join(f"{row} 3.2\n" for row in range(1524)),
        "".join(f"{row / 10}\n" for row in range(1524)),
        "Diameter = 3",
        '[{"diameter": 1}, {"diameter": 2}]',
    ],
    ids=lambda text: text[:20],
)
def test_an_unrelated_number_is_no_output(text):
    with pytest.raises(ValueError, match=r"diameter|values for 1"):
        parse_outputs(text, ["diameter"], inputs=["Diameter"])


def test_a_letter_in_another_case_is_another_quantity():
    assert parse_outputs("T = 300\n" + "t = 5\n" * 3000, ["T"]) == {"T": 300}


def test_names_of_any_spelling():
    text = "v(out) = 0.1234-100\npeak flow: 2 m3/s\nFLOW = 3\ny[1] = 4\ny[10] = 5\npeak flow 6"
    found = parse_outputs(text, ["v(out)", "flow", "peak flow", "y[1]", "y[10]"])
    assert list(found.values()) == [0.1234e-100, 3, 6, 4, 5]


NAMES = ["y", "depth", "peak flow", "v(out)"]
FORMS = ["{n} = {v}", "  {n}: {v} mm", "{n} {v}", "step 3: {n}={v}, k=2", "{n} = {v} (converged)"]
NOISE = ["steps:\n400", "ERROR at step\n17", "", "-" * 40, "k = 3", "dt 1e-3 s", "max y = 9"]
SPELLINGS = [repr, "{:.16E}".format, lambda value: f"{value:+.16e}".replace("e", "D")]
finite = st.floats(allow_nan=False, allow_infinity=False)
broken = st.sampled_from(["********", "-nan(ind)", "Infinity", "NaN", "1.5 2.5", "n/a"])


@st.composite
def entries(draw):
    """A line or two of a log, and what they state; `None` for a value that cannot be used."""
    name, value = draw(st.sampled_from(NAMES)), draw(finite)
    form, text = draw(st.sampled_from(FORMS)), draw(st.sampled_from(SPELLINGS))(value)
    return draw(
        st.sampled_from(
            [
                (form.format(n=name, v=text), {name: value}),
                (json.dumps({name: value, "k": 1}), {name: value}),
                (f"{name} = {draw(broken)}", {name: None}),
                (draw(st.sampled_from(NOISE)), {}),
            ]
        )
    )


@settings(max_examples=150)
@given(st.lists(entries(), max_size=12), st.sampled_from(["\n", "\r\n"]), st.integers(0, 132))
def test_a_random_log_is_read_exactly_or_the_run_fails(log, newline, width):
    text = newline.join(line.ljust(width) for line, _ in log)
    last = {name: value for _, stated in log for name, value in stated.items()}
    if last and None not in last.values():
        assert parse_outputs(text, list(last)) == last
    for name in NAMES:
        if last.get(name) is None:
            with pytest.raises(ValueError):
                parse_outputs(text, [name])


@settings(max_examples=200)
@given(st.text('y=:,;#"{}[]()*.+-e01 \n\t\0İ²', max_size=30))
def test_any_text_gives_a_number_or_a_reason(text):
    with suppress(ValueError):
        assert isinstance(parse_outputs(text, ["y"])["y"], float)
