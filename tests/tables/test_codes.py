"""Codes for missing values are refused until they are named, and honest data are not."""

import numpy as np
import pytest

from tests.tables.kit import assert_field, refusal, runs_of, with_field, with_runs

RNG = np.random.default_rng(0)
DECAY, EVEN = [2.05, 0.94, 0.52, 0.1], RNG.uniform(0, 1, 355)


def table(values):
    return "t,k,y\n" + "".join(f"1,1,{float(value)!r}\n" for value in values)


CODED = {
    **{f"one {code}": (DECAY, code, 1) for code in (-9999, -999.25, -99.9, 999, 9999, -32768, -1)},
    **{f"a fill of {code}": (DECAY, code, 1) for code in (1e20, -1e30, 9.969209968386869e36)},
    "eights": (DECAY, -888, 1),
    "a blow-up": (DECAY, -1.23e34, 1),
    "a million": (DECAY, -1e6, 1),
    "a few among few": ([12.5, 31.2, 58.9, 97.1], -1, 2),
    "nothing else": ([], -9999, 2),
    "the only negative": (5e4 * EVEN, -9999, 1),
    "far below": (101_000 + EVEN, 999, 1),
    "a pile below": (100 * EVEN, -1, 145),
    "a pile of huge": (EVEN, -1e10, 145),
    "a pile within": (4 * EVEN - 2, -1, 145),
    "a pile among counts": (np.round(30 * EVEN), -1, 145),
    "a penalty": (EVEN, 5000, 50),
    "zero kelvin": (290 + 20 * EVEN, 0, 50),
}
HONEST = {
    "many zeros": np.maximum(EVEN - 0.6, 0),
    "zeros below a threshold": np.where(EVEN < 0.5, 0, 10 * EVEN),
    "saturation": np.clip(4 * EVEN - 2, -1, 1),
    "a meter's end": np.minimum(1500 * EVEN, 999),
    "999 among hundreds": [870, 910, 999, 905],
    "999 after hundreds": [120, 260, 510, 999],
    "-999 within": [-2500, -999, -300, 1200],
    "-1 among -2 to 2": np.round(4 * EVEN - 2, 1),
    "-1 in a line": [-1, 0, 1, 2],
    "-1 at the end": [-1, 0.5, 1.5, 2],
    "whole degrees": np.round(RNG.laplace(-1, 1.5, 700)),
    "decades": [10, 100, 1000, 10_000],
    "a correlation": [-1, 0.62, 0.87, 0.95, 1],
    "signs": np.sign(EVEN - 0.5),
    "decibels": [-60, -85, -99, -110],
    "huge": [1e9, 2.5e9, 1e10, 2e10],
    "a fast decay": [1.5, 2e-20, 3e-41, 4e-62],
    "a constant": [5] * 20,
}


@pytest.mark.parametrize(("values", "code", "count"), CODED.values(), ids=CODED)
def test_a_code_is_refused_until_it_is_named(tmp_path, values, code, count):
    text = table([*values, *[code] * count])
    assert f"missing = [{float(code)!r}] in [runs]" in refusal(with_runs(tmp_path, text))
    named = runs_of(with_runs(tmp_path, text, options=f"missing = [{code}]"))
    assert named == [[1, 1, value] for value in values] + [[1, 1]] * count
    for options in "missing = []", f"not_missing = [{code}]":
        assert runs_of(with_runs(tmp_path, text, options=options))[-1] == [1, 1, code]


@pytest.mark.parametrize("values", HONEST.values(), ids=HONEST)
def test_honest_values_are_read(tmp_path, values):
    assert_field(with_field(tmp_path, table(values)), y=list(values))


def test_codes_in_the_field_file(tmp_path):
    text = "t,y,y_sd\n0,1.5,-9999\n1,-9999.0,0\n2,lost,\n3,0.5,0.1\n"
    assert "missing = ['lost', -9999.0] in [field]" in refusal(
        with_field(tmp_path, text, 'missing = "lost"')
    )
    own = with_field(tmp_path, text, 'missing = [-9999, "lost", 0]')
    assert_field(own, t=[0, 3], y=[1.5, 0.5], y_sd=[np.nan, 0.1])


def test_a_control_is_a_code_only_outside_its_range(tmp_path):
    text = "t,y\n1,2\n999,1\n"
    assert "column 't': 999 looks like" in refusal(with_field(tmp_path, text))
    assert "has no value" in refusal(with_field(tmp_path, text, "missing = [999]"))
    assert_field(with_field(tmp_path, text, controls="t = [0, 1000]"), t=[1, 999])


def test_one_row_is_judged_by_its_other_outputs(tmp_path):
    sections = {"controls": "", "simulator": 'outputs = ["a", "b"]'}
    assert_field(with_field(tmp_path, "a,b\n1020,999\n", **sections), b=[999])
    assert "looks like a code" in refusal(with_field(tmp_path, "a,b\n1.2,999\n", **sections))
