"""Unknown noise in a study, and the headline that follows the verdict."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import jaxcalib as jc
from jaxcalib.study.errors import noise_model
from jaxcalib.study.field import Output
from jaxcalib.study.noise import misfit_sd
from jaxcalib.study.problem import observations
from jaxcalib.study.spec import Spec
from jaxcalib.study.study import Study
from tests.study import kit

SERIES = {f"level_{day}": 2 + np.sin(day) for day in range(8)}


def spec(**field):
    return Spec.model_validate(
        {"parameters": {"a": [0, 1]}, "field": {"noise_sd": "unknown"} | field}
    )


def problem(measured, rows=1, **field):
    y = np.tile(list(measured.values()), (rows, 1))
    noise = noise_model(spec(**field), list(map(Output, measured)), jc.Observations(None, y))
    return jc.Problem(lambda x, theta: theta[0] * y[0], jc.Prior({"a": (0, 2)}), likelihood=noise)


@pytest.mark.parametrize(
    ("measured", "rows", "shared"),
    [
        ({"pressure": 101_000, "strain": 0.002}, 1, [0, 1]),
        ({"y1": 101_000, "y2": 0.002}, 1, [0, 1]),
        ({"y1": 1.4, "y2": 0.9, "y3": 0.1}, 1, [0, 0, 0]),
        ({"y1": 1.4, "y2": 0.9, "y3": 0.1}, 5, [0, 1, 2]),
        ({"flow": 1e-4} | SERIES | {"cost": 3.0}, 1, [0, *[1] * 8, 2]),
        (SERIES | {"level_8": 1e-16, "level_9": 1e7}, 4, [0] * 9 + [1]),
        (dict.fromkeys("abcdefgh", 1.0), 4, list(range(8))),
    ],
)
def test_only_outputs_of_one_kind_share_an_unknown_sd(measured, rows, shared, tmp_path):
    own = problem(measured, rows, errors="normal")
    jc.save(tmp_path / "problem", own)
    for each in own, jc.load(tmp_path / "problem"):
        sds, mean = 1 + np.arange(max(shared) + 1.0), np.ones((1, len(measured)))
        assert_allclose(each.noise_sd(np.zeros((1, 0)), mean, np.append(1, sds)), [sds[shared]])
    least = np.asarray(own.noise.prior.box().low)[shared]
    sizes = np.array(list(measured.values()))
    assert ((least < sizes / 100) | (sizes < 1e-15)).all()


def test_a_robust_cost_weighs_each_kind_by_its_spread_or_refuses():
    names, y = [Output("pressure"), Output("strain")], np.array([[101_000, 0.002]])
    many = y * [[0.9], [1.0], [1.1]]
    assert_allclose(misfit_sd(spec(), names, many, np.nan * many)[0], many.std(axis=0))
    with pytest.raises(ValueError, match="how to weigh 'pressure'"):
        misfit_sd(spec(), names, y, np.nan * y)
    assert_allclose(misfit_sd(spec(noise_sd=2), names, y, y * [np.nan, 1]), [[2, 0.002]])
    with pytest.raises(ValueError, match="how to weigh 'strain'"):
        misfit_sd(spec(noise_sd={"pressure": 9, "strain": "unknown"}), names, y, np.nan * y)


@pytest.mark.slow
def test_correlated_errors_turn_the_json_the_warning_and_the_headline(tmp_path):
    study, times = kit.write(tmp_path, budget=40), np.linspace(0.1, 4, 40)
    kit.edit(study, "noise_sd = 0.1", 'errors = "normal"')
    drift = lfilter([0.03], [1, -0.85], np.random.default_rng(0).normal(size=40))
    rows = np.column_stack([times, 2 * np.exp(-0.7 * times) + drift])
    np.savetxt(tmp_path / "field.csv", rows, "%.5f", ",", header="time,amount", comments="")
    answer, page = kit.run("calibrate", study), (tmp_path / "study-results/report.html").read_text()
    assert not answer["reliable"] and "pattern along time" in " ".join(answer["warnings"])
    assert 'class="verdict bad"' in page and "the errors are correlated" in page
    assert "About 1 is right" not in page and "discrepancy = true" in page
    assert 'errors = "autocorrelated"' in " ".join(answer["warnings"])
    assert "draws=" not in page and "field.csv" in page


def parts(y, x=None, names=("y",), controls=("t",), **field):
    ranges = {} if x is None else {name: [0, 1] for name in controls}
    study = Spec.model_validate(
        {"parameters": {"a": [0, 1]}, "controls": ranges, "field": {"noise_sd": "unknown"} | field}
    )
    return noise_model(study, list(map(Output, names)), jc.Observations(x, y)).parts


def test_unknown_noise_on_a_series_is_autocorrelated():
    t, y = np.linspace(0, 1, 10), np.arange(1.0, 11)
    assert parts(y, t)[0].serial and not parts(y, t, errors="normal")[0].serial
    assert not parts(y, t.round())[0].serial and not parts(y[:5], t[:5])[0].serial
    wells = np.column_stack([np.tile(t, 2), np.repeat([0, 1], 10)])
    assert parts(np.tile(y, 2), wells, controls=("t", "well"))[0].along == 0
    names = [f"h{well}_{day}" for well in (1, 2) for day in (0.5, *range(1, 10))]
    (part,) = parts(np.tile(y, 2), names=names)
    assert part.along == 1 and part.coordinates[10].tolist() == [2, 0.5]


def test_errors_are_named_by_series():
    names, y = [*SERIES, "cells", "dead"], [*SERIES.values(), 7, 3]
    errors = {"level": "Log-Normal", "cells": "poisson", "dead": "binomial"}
    found = [type(part).__name__ for part in parts(y, names=names, errors=errors, trials=5)]
    assert found == ["LogNormal", "Poisson", "Binomial"]
    for field, message in (
        ({"errors": "poison"}, "poisson"),
        ({"errors": {"cell": "poisson"}}, "cells"),
        ({"errors": "binomial"}, "trials"),
        ({"errors": "poisson", "noise_sd": 1}, "set their own"),
        ({"errors": {"cells": "autocorrelated"}}, "no series"),
    ):
        with pytest.raises(ValueError, match=message):
            parts(y, names=names, **field)


@pytest.mark.parametrize(
    "text",
    [
        "time,amount\n1,<0.05\n2,0.5\n3,>2\n",
        "Assay 7\nTime;Amount\n1;< 0,05\n\n2;0,5\n3;≥2\n",
        'time\tamount\n1\t"<=5e-2"\n2\t0.5\n3\t>2.0\n',
    ],
)
def test_detection_limits_in_a_table(tmp_path, text):
    path = kit.write(tmp_path)
    (tmp_path / "field.csv").write_text(text)
    data = observations(Study(path))
    assert data.y.ravel().tolist() == [0.05, 0.5, 2] and data.side.tolist() == [-1, 0, 1]
    (tmp_path / "field.csv").write_text("time,amount\n1,0.5\n2,<LOD\n")
    with pytest.raises(ValueError, match=r"row 3.*as in <0\.01"):
        observations(Study(path))
